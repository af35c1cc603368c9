"""Registered workers, by model and routing group.

Dynamo's instance is one engine, and it has one listener per data-parallel rank. Each listener is a
worker of its own in the index, since each has its own socket and sequence.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from kvatlas.clients.credentials import Credentials
from kvatlas.engines import DEFAULT_ENGINE, engine_named
from kvatlas.engines.adapter import EngineAdapter, EngineInfo
from kvatlas.feeds.endpoint import Endpoint, Side, check_url
from kvatlas.feeds.recovery import Feed, RecoverySources, recover_url
from kvatlas.feeds.subscribe import subscribe
from kvatlas.feeds.subscription import Subscription
from kvatlas.index import Index
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.indexer.schema import DEFAULT_GROUP, Register, Unregister
from kvatlas.keys import SaltScheme
from kvatlas.web.http import HttpError


@dataclass(frozen=True, slots=True)
class Listener:
    name: str
    """In its group's index."""
    instance_id: int
    rank: int
    registered: Register
    subscriber: Subscription
    engine: EngineAdapter


@dataclass(frozen=True, slots=True)
class Group:
    model: str
    name: str
    block_size: int
    index: Index
    listeners: dict[str, Listener]

    @property
    def title(self) -> str:
        return f"{self.model}:{self.name}"

    def worker(self, name: str) -> WorkerIndex | None:
        return self.listeners[name].subscriber.worker if name in self.listeners else None

    def __str__(self) -> str:
        return f"model={self.model} routing_group={self.name}"


class Registry:
    def __init__(self, salt_scheme: SaltScheme, credentials: Credentials) -> None:
        self.salt_scheme, self.credentials = salt_scheme, credentials
        self._groups: dict[tuple[str, str], Group] = {}
        self._inherited: set[tuple[str, str, str]] = set()
        """Listeners that came from a peer, and that nobody has registered here yet."""

    def __iter__(self) -> Iterator[Group]:
        return iter(list(self._groups.values()))

    def group(self, model: str, name: str | None) -> Group:
        name = name or DEFAULT_GROUP
        if (group := self._groups.get((model, name))) is None:
            raise HttpError(404, f"no indexer for model={model} routing_group={name}")
        return group

    def takes_wide_tokens(self, model: str) -> bool:
        listeners = (
            one for group in self if group.model == model for one in group.listeners.values()
        )
        return any(listener.engine.cache_rules.wide_media_tokens for listener in listeners)

    def inherit(self, request: Register) -> None:
        if self._find(request) is None:
            self.register(request)
            self._inherited.add(_identity(request))

    def register(self, request: Register) -> Listener:
        if _identity(request) in self._inherited and (found := self._find(request)):
            self._inherited.remove(_identity(request))
            if _essence(found[1].registered) == _essence(request):
                return found[1]
            self._remove(*found)
        *_, name = _identity(request)
        key, rank = _identity(request)[:2], request.dp_rank or 0
        group = self._groups.get(key) or Group(
            *key, request.block_size, Index(salt_scheme=self.salt_scheme), {}
        )
        try:
            endpoint = Endpoint.of_events(request.endpoint, Side.CONNECT, request.pod_name)
            replay, recover = request.replay_endpoint, request.recover_endpoint
            recovery = RecoverySources(
                Endpoint.parse(replay, Side.CONNECT) if replay else None,
                recover_url(check_url(recover)) if recover else None,
                self.credentials,
            )
            self._check_conflicts(group, name, request, endpoint)
            engine = engine_named(request.engine or DEFAULT_ENGINE.name)
            info = EngineInfo(block_size=request.block_size, match_unit=request.match_unit)
            feed, model = Feed(endpoint, recovery, self.credentials), group.model
            subscriber = subscribe(
                group.index, name, feed, engine, info, model=model, rank=rank, topics=[model]
            )
        except (ValueError, OSError) as error:
            raise HttpError(400, str(error)) from None
        group.listeners[name] = Listener(
            name, request.instance_id, rank, request, subscriber, engine
        )
        self._groups[key] = group
        return group.listeners[name]

    def _find(self, request: Register) -> tuple[Group, Listener] | None:
        model, routing_group, name = _identity(request)
        group = self._groups.get((model, routing_group))
        return (group, group.listeners[name]) if group and name in group.listeners else None

    def _check_conflicts(
        self, group: Group, name: str, request: Register, endpoint: Endpoint
    ) -> None:
        if name in group.listeners:
            listener = f"instance {request.instance_id} dp_rank {request.dp_rank or 0}"
            raise HttpError(409, f"{listener} already registered")
        if request.block_size != group.block_size:
            sizes = f"existing={group.block_size}, requested={request.block_size}"
            raise HttpError(409, f"block_size mismatch for {group}: {sizes}")
        if endpoint.side is Side.POLL:
            polled = (one.subscriber.address for other in self for one in other.listeners.values())
            if endpoint.address in polled:
                raise HttpError(409, f"{endpoint.address} is already polled, for all its ranks")

    def unregister(self, request: Unregister) -> None:
        """As with Dynamo, the rank counts only together with a routing group."""
        rank = None if request.routing_group is None else request.dp_rank
        leaving = [
            (group, listener)
            for group in self
            if group.model == request.model_name and request.routing_group in (None, group.name)
            for listener in group.listeners.values()
            if listener.instance_id == request.instance_id and rank in (None, listener.rank)
        ]
        if not leaving:
            which = "" if rank is None else f" dp_rank {rank}"
            raise HttpError(404, f"instance {request.instance_id}{which} not found")
        for group, listener in leaving:
            self._remove(group, listener)

    def close(self) -> None:
        for group in self:
            for listener in list(group.listeners.values()):
                self._remove(group, listener)

    def _remove(self, group: Group, listener: Listener) -> None:
        self._inherited.discard((group.model, group.name, listener.name))
        listener.subscriber.close()
        group.index.remove_worker(listener.name)
        del group.listeners[listener.name]
        if not group.listeners:
            del self._groups[group.model, group.name]


def _identity(request: Register) -> tuple[str, str, str]:
    name = f"{request.instance_id}:{request.dp_rank or 0}"
    return request.model_name, request.routing_group or DEFAULT_GROUP, name


def _essence(request: Register) -> Register:
    """Without the fields that `_identity` has."""
    return replace(request, dp_rank=None, routing_group=None)
