"""This module keeps the registered workers, by model and routing group.

In Dynamo's API an instance is one engine, with one listener for each data-parallel rank. Each
listener is a separate worker in the index, because it has its own socket and sequence numbers.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from kvatlas._native import Chain, QueryAnswer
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
from kvatlas.scope import Prompt
from kvatlas.web.http import HttpError


@dataclass(frozen=True, slots=True)
class RegisteredRank:
    """This is one registered rank of an instance, which Dynamo's API calls a listener."""

    name: str
    """The routing group's index knows the rank as a worker of this name."""
    instance_id: int
    rank: int
    registration: Register
    subscription: Subscription
    engine: EngineAdapter


@dataclass(frozen=True, slots=True)
class RoutingGroup:
    """A routing group holds the workers of one model that are queried together, in one index."""

    model: str
    name: str
    block_size: int
    index: Index
    listeners: dict[str, RegisteredRank] = field(default_factory=dict)
    engines: Counter[EngineAdapter] = field(default_factory=Counter)
    """This counts the listeners of each engine."""
    _answer: QueryAnswer = field(default_factory=QueryAnswer)

    @property
    def section_name(self) -> str:
        """Return the key of this group in `/dump`."""
        return f"{self.model}:{self.name}"

    def add(self, listener: RegisteredRank) -> None:
        """Add a listener whose worker is in the index already."""
        pod = listener.registration.pod_name
        more_fields = "" if pod is None else f',"pod_name":{msgspec.json.encode(pod).decode()}'
        worker_id = self.index.worker(listener.name).id
        self._answer.add_listener(listener.instance_id, worker_id, more_fields)
        self.listeners[listener.name] = listener
        self.engines[listener.engine] += 1

    def remove(self, listener: RegisteredRank) -> None:
        """Remove a listener, and its worker from the index."""
        self._answer.remove_listener(self.index.worker(listener.name).id)
        self.index.remove_worker(listener.name)
        del self.listeners[listener.name]
        self.engines[listener.engine] -= 1

    def answer(self, query: Prompt | Chain) -> bytes:
        """Return the JSON that answers a query by tokens or by block hashes."""
        matcher = self.index.matcher
        matcher.predict(self.model, query)
        return self._answer.write(matcher.hits)

    def worker(self, name: str) -> WorkerIndex | None:
        """Return a listener's part of the index, or None if it is no longer registered."""
        return self.listeners[name].subscription.worker if name in self.listeners else None

    def __str__(self) -> str:
        return f"model={self.model} routing_group={self.name}"


class _ListenerKey(NamedTuple):
    model: str
    routing_group: str
    name: str


class WorkerRegistry:
    """The registry subscribes to each registered worker. Its methods refuse with HttpError."""

    def __init__(self, salt_scheme: SaltScheme, credentials: Credentials) -> None:
        self.salt_scheme = salt_scheme
        self.credentials = credentials
        self._groups: dict[tuple[str, str], RoutingGroup] = {}
        self._inherited: set[_ListenerKey] = set()
        """These listeners were copied from a peer, and no client has registered them here yet."""

    def __iter__(self) -> Iterator[RoutingGroup]:
        return iter(list(self._groups.values()))

    def group(self, model: str, name: str | None) -> RoutingGroup:
        name = name or DEFAULT_GROUP
        group = self._groups.get((model, name))
        if group is None:
            raise HttpError(404, f"no indexer for model={model} routing_group={name}")
        return group

    def takes_wide_tokens(self, model: str) -> bool:
        """Return whether any engine of this model gives media token ids of more than 32 bits."""
        return any(
            engine.cache_rules.wide_media_tokens
            for group in self
            if group.model == model
            for engine in +group.engines
        )

    def inherit(self, request: Register) -> None:
        """Register a peer's listener, unless it is registered already."""
        key = _listener_key(request)
        if self._find(key) is None:
            self.register(request)
            self._inherited.add(key)

    def register(self, request: Register) -> RegisteredRank:
        """Subscribe to one rank of an instance.

        A duplicate is refused, except for the first registration of an inherited listener. That
        registration keeps the listener and its blocks if the fields agree, and else replaces it.
        """
        key = _listener_key(request)
        found = self._find(key)
        if found is not None and key in self._inherited:
            self._inherited.remove(key)
            its_group, inherited = found
            if _same_fields(inherited.registration, request):
                return inherited
            self._remove(its_group, inherited)

        group = self._groups.get((key.model, key.routing_group))
        if group is None:
            index = Index(salt_scheme=self.salt_scheme)
            group = RoutingGroup(key.model, key.routing_group, request.block_size, index)
        try:
            listener = self._subscribe(group, key.name, request)
        except (ValueError, OSError) as error:
            raise HttpError(400, str(error)) from None
        group.add(listener)
        self._groups[key.model, key.routing_group] = group
        return listener

    def _subscribe(self, group: RoutingGroup, name: str, request: Register) -> RegisteredRank:
        """Open a listener. Raises ValueError or OSError for a bad endpoint, engine or size."""
        endpoint = Endpoint.of_events(request.endpoint, Side.CONNECT, request.pod_name)
        feed = Feed(endpoint, self._recovery_sources(request), self.credentials)
        self._check_conflicts(group, name, request, endpoint)
        engine = engine_named(request.engine or DEFAULT_ENGINE.name)
        info = EngineInfo(block_size=request.block_size, match_unit=request.match_unit)
        rank = request.dp_rank or 0
        subscription = subscribe(
            group.index,
            name,
            feed,
            engine,
            info,
            model=group.model,
            rank=rank,
            topics=[group.model],
        )
        return RegisteredRank(name, request.instance_id, rank, request, subscription, engine)

    def _recovery_sources(self, request: Register) -> RecoverySources:
        replay = None
        if request.replay_endpoint:
            replay = Endpoint.parse(request.replay_endpoint, Side.CONNECT)
        recover = None
        if request.recover_endpoint:
            recover = recover_url(check_url(request.recover_endpoint))
        return RecoverySources(replay, recover, self.credentials)

    def _find(self, key: _ListenerKey) -> tuple[RoutingGroup, RegisteredRank] | None:
        group = self._groups.get((key.model, key.routing_group))
        if group is None or key.name not in group.listeners:
            return None
        return group, group.listeners[key.name]

    def _check_conflicts(
        self, group: RoutingGroup, name: str, request: Register, endpoint: Endpoint
    ) -> None:
        if name in group.listeners:
            listener = f"instance {request.instance_id} dp_rank {request.dp_rank or 0}"
            raise HttpError(409, f"{listener} already registered")
        if request.block_size != group.block_size:
            sizes = f"existing={group.block_size}, requested={request.block_size}"
            raise HttpError(409, f"block_size mismatch for {group}: {sizes}")
        if endpoint.side is Side.POLL:
            # Polling empties the engine's queue, so two pollers would each miss events.
            followed = (
                rank.subscription.address for other in self for rank in other.listeners.values()
            )
            if endpoint.address in followed:
                raise HttpError(409, f"{endpoint.address} is already polled, for all its ranks")

    def unregister(self, request: Unregister) -> None:
        """Remove an instance or one rank. As in Dynamo, `dp_rank` needs a routing group."""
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

    def _remove(self, group: RoutingGroup, listener: RegisteredRank) -> None:
        self._inherited.discard(_ListenerKey(group.model, group.name, listener.name))
        listener.subscription.close()
        group.remove(listener)
        if not group.listeners:
            del self._groups[group.model, group.name]


def _listener_key(request: Register) -> _ListenerKey:
    name = f"{request.instance_id}:{request.dp_rank or 0}"
    return _ListenerKey(request.model_name, request.routing_group or DEFAULT_GROUP, name)


def _same_fields(one: Register, other: Register) -> bool:
    """Compare two registrations of one listener, either of which may leave out a default."""
    return replace(one, dp_rank=other.dp_rank, routing_group=other.routing_group) == other
