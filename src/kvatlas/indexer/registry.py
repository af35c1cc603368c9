"""Registered workers, by model and routing group.

Dynamo's instance is one engine, and it has one listener per data-parallel rank. Each listener is a
worker of its own in the index, since each has its own socket and sequence.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kvatlas.feeds.endpoint import Endpoint, Side
from kvatlas.feeds.subscriber import Subscriber
from kvatlas.index import Index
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
    subscriber: Subscriber


@dataclass(frozen=True, slots=True)
class Group:
    model: str
    name: str
    block_size: int
    index: Index
    listeners: dict[str, Listener]

    def __str__(self) -> str:
        return f"model={self.model} routing_group={self.name}"


class Registry:
    def __init__(self, salt_scheme: SaltScheme) -> None:
        self._salt_scheme = salt_scheme
        self._groups: dict[tuple[str, str], Group] = {}

    def __iter__(self) -> Iterator[Group]:
        return iter(list(self._groups.values()))

    def group(self, model: str, name: str | None) -> Group:
        name = name or DEFAULT_GROUP
        if (group := self._groups.get((model, name))) is None:
            raise HttpError(404, f"no indexer for model={model} routing_group={name}")
        return group

    def register(self, request: Register) -> None:
        key = request.model_name, request.routing_group or DEFAULT_GROUP
        group = self._groups.get(key) or Group(
            *key, request.block_size, Index(salt_scheme=self._salt_scheme), {}
        )
        rank = request.dp_rank or 0
        name = f"{request.instance_id}:{rank}"
        try:
            endpoint = Endpoint.parse(request.endpoint, Side.CONNECT)
            if request.replay_endpoint:
                Endpoint.parse(request.replay_endpoint, Side.CONNECT)
            self._check_conflicts(group, name, request)
            group.index.add_worker(
                name,
                model=group.model,
                block_size=request.block_size,
                engine=request.engine or "vllm",
                rank=rank,
            )
        except ValueError as error:
            raise HttpError(400, str(error)) from None
        try:
            subscriber = Subscriber(group.index, name, endpoint)
        except OSError as error:
            group.index.remove_worker(name)
            raise HttpError(400, str(error)) from None
        group.listeners[name] = Listener(name, request.instance_id, rank, request, subscriber)
        self._groups[key] = group

    @staticmethod
    def _check_conflicts(group: Group, name: str, request: Register) -> None:
        if name in group.listeners:
            listener = f"instance {request.instance_id} dp_rank {request.dp_rank or 0}"
            raise HttpError(409, f"{listener} already registered")
        if request.block_size != group.block_size:
            sizes = f"existing={group.block_size}, requested={request.block_size}"
            raise HttpError(409, f"block_size mismatch for {group}: {sizes}")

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
        listener.subscriber.close()
        group.index.remove_worker(listener.name)
        del group.listeners[listener.name]
        if not group.listeners:
            del self._groups[group.model, group.name]
