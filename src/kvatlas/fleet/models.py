"""Which workers serve each model name that a client may ask for."""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from kvatlas.clients.engine import EngineClient
from kvatlas.engines.adapter import EngineAdapter, EngineInfo
from kvatlas.engines.models import ServedModel
from kvatlas.routing.types import Abilities
from kvatlas.scope import Adapter, Scope

_LONGEST_NAME = 1024


class ModelServer(Protocol):
    """What a `Worker` and a front's copy of one have in common. `Worker` describes each field."""

    url: str
    base_url: str
    client: EngineClient
    engine: EngineAdapter
    info: EngineInfo
    models: dict[ServedModel, dict[str, Any]]
    base_model: ServedModel | None
    is_up: bool
    has_left: bool

    @property
    def abilities(self) -> Abilities: ...


@dataclass(eq=False)
class ModelPool:
    """The workers on which one model name means the same weights, context length and engine."""

    id: str
    """The pool's name in the router."""
    name: str
    base_model: ServedModel
    adapter: Adapter | None
    engine: EngineAdapter
    workers: list[ModelServer] = field(default_factory=list)
    workers_up: list[ModelServer] = field(default_factory=list)
    senders: set[ModelServer] = field(default_factory=set)
    """The workers, up or down, whose blocks the gateway has other workers fetch."""

    @property
    def display_name(self) -> str:
        return self.base_model.id if self.adapter is None else self.adapter.name

    def scope(self, salt: str | None) -> Scope:
        if salt is None:
            return self._unsalted_scope
        return Scope(self.base_model.id, self.adapter, salt)

    @functools.cached_property
    def _unsalted_scope(self) -> Scope:
        return Scope(self.base_model.id, self.adapter, None)


MayUse = Callable[[str, ModelPool], bool]
"""Tells whether a caller may use a model pool under a name."""


class ModelCatalog:
    """The fleet's model pools. A pool lasts as long as some worker lists its model."""

    def __init__(self, aliases: Mapping[str, str]) -> None:
        self._aliases = aliases
        self._by_id: dict[str, ModelPool] = {}
        self._by_name: dict[str, list[ModelPool]] = {}
        self._memberships: dict[ModelServer, dict[ModelPool, dict[str, Any]]] = {}
        """For each worker, its pools, each with the worker's entry in `/v1/models`."""
        self._pools_while_up: dict[ModelServer, set[ModelPool]] = {}
        self._default_name: str | None = None
        """The cached result of `_name_by_default`, or None if a worker has changed since."""

    def update(self, worker: ModelServer) -> frozenset[str]:
        """Take in a worker's models and state. Return the ids of the pools that it serves now."""
        self._default_name = None
        before = self._memberships.pop(worker, {})
        pools = {}
        if not worker.has_left:
            pools = {self._pool_of(worker, model): entry for model, entry in worker.models.items()}
            self._memberships[worker] = pools
        were_up = self._pools_while_up.pop(worker, set())
        are_up = set(pools) if worker.is_up else set()
        if are_up:
            self._pools_while_up[worker] = are_up
        for pool in pools.keys() - before:
            pool.workers.append(worker)
        for pool in are_up - were_up:
            pool.workers_up.append(worker)
        for pool in were_up - are_up:
            pool.workers_up = _without(pool.workers_up, worker)
        abilities = worker.abilities
        for pool in before:
            pool.senders.discard(worker)
        for pool in pools if abilities.hands_off or abilities.is_source else ():
            pool.senders.add(worker)
        for pool in before.keys() - pools:
            pool.workers = _without(pool.workers, worker)
            if not pool.workers:
                self._remove(pool)
        return frozenset(pool.id for pool in pools if worker.is_up)

    def aliased_model(self, name: str | None) -> str | None:
        """Return the model that a name is an alias of. The name of a served model is never one."""
        if not name or not self._aliases or self.named(name):
            return None
        if name in self._aliases:
            return self._aliases[name]
        patterns = (alias for alias in self._aliases if "*" in alias)
        matching = (one for one in patterns if _matches(name[:_LONGEST_NAME], one))
        return next((self._aliases[alias] for alias in matching), None)

    def all_available(self, may_use: MayUse) -> list[ModelPool]:
        """Return one pool for each kind of worker that is up, for requests that name no model."""
        pools = (pool for pool in self._by_id.values() if pool.name == pool.base_model.id)
        return [pool for pool in pools if pool.workers_up and may_use(pool.name, pool)]

    def available(self, name: str | None, may_use: MayUse) -> list[ModelPool]:
        """Return the pools that can serve a name now, and that the caller may use."""
        name = name or self._name_by_default()
        return [pool for pool in self.named(name) if pool.workers_up and may_use(name, pool)]

    def named(self, name: str) -> list[ModelPool]:
        """Return the pools of a name. A LoRA adapter may also be named as `BASE:ADAPTER`."""
        if name in self._by_name:
            return self._by_name[name]
        base_name, _, adapter_name = name.partition(":")
        pools = self._by_name.get(adapter_name, ())
        return [pool for pool in pools if pool.adapter and pool.base_model.id == base_name]

    def by_id(self, pool_id: str) -> ModelPool | None:
        """Return a pool, or None if no worker lists its model any more."""
        return self._by_id.get(pool_id)

    def entries(self, workers: Iterable[ModelServer], may_use: MayUse) -> list[dict[str, Any]]:
        """Return the entries for `/v1/models`, each as the first worker that is up lists it."""
        entries: dict[str, dict[str, Any]] = {}
        for worker in workers:
            for pool, entry in self._memberships.get(worker, {}).items():
                if worker.is_up and pool.name not in entries and may_use(pool.name, pool):
                    entries[pool.name] = entry
        for alias, model in self._aliases.items():
            if model in entries and alias not in entries and "*" not in alias:
                entries[alias] = {**entries[model], "id": alias}
        return list(entries.values())

    def _name_by_default(self) -> str:
        """Return the fleet's only base model, or "". As with vLLM, a request may then omit it."""
        if self._default_name is None:
            base_names = {one.base_model.id for one in self._memberships if one.base_model}
            self._default_name = base_names.pop() if len(base_names) == 1 else ""
        return self._default_name

    def _pool_of(self, worker: ModelServer, model: ServedModel) -> ModelPool:
        assert worker.base_model is not None
        adapter = None if model.parent is None else Adapter(model.id, None, model.lora_int_id)
        # Further names for the same weights share the cache of the first name.
        shares_weights = adapter is not None or model.root == worker.base_model.root
        base_model = worker.base_model if shares_weights else model
        pool_id = ascii((model.id, base_model, adapter, worker.engine.name))
        if pool_id not in self._by_id:
            self._by_id[pool_id] = ModelPool(pool_id, model.id, base_model, adapter, worker.engine)
            self._by_name.setdefault(model.id, []).append(self._by_id[pool_id])
        return self._by_id[pool_id]

    def _remove(self, pool: ModelPool) -> None:
        del self._by_id[pool.id]
        self._by_name[pool.name].remove(pool)
        if not self._by_name[pool.name]:
            del self._by_name[pool.name]


def _without(workers: list[ModelServer], worker: ModelServer) -> list[ModelServer]:
    """Return a copy without one worker, since a request may still be using the old list."""
    rest = workers.copy()
    rest.remove(worker)
    return rest


def _matches(name: str, pattern: str) -> bool:
    """Tell whether a name fits a pattern in which only `*` is a wildcard."""
    return fnmatch.fnmatchcase(name, re.sub(r"[\[?]", r"[\g<0>]", pattern))
