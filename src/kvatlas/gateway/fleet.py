"""The workers, and which of them can serve each name that a client may ask for."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from kvatlas.engines.models import ServedModel
from kvatlas.gateway.settings import WorkerSpec
from kvatlas.gateway.worker import Worker
from kvatlas.scope import Adapter, Scope
from kvatlas.web.http import HttpError

_log = logging.getLogger(__name__)
_SPACING_SECONDS = 0.1
_PATIENCE_SECONDS = 2.0


@dataclass
class Offer:
    """The workers on which one name means the same weights."""

    name: str
    base: ServedModel
    adapter: Adapter | None
    workers: list[Worker] = field(default_factory=list)

    def scope(self, salt: str | None) -> Scope:
        return Scope(self.base.id, self.adapter, salt)

    def name_on(self, worker: Worker) -> str | None:
        """For an adapter. Under its plain name, SGLang would silently serve the base model."""
        if self.adapter is None:
            return None
        return worker.engine.lora_model_name(self.base.id, self.adapter.name)

    def up(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.up]


Permits = Callable[[str, Offer], bool]
"""Whether the caller may use an offer under a name."""


class Watcher(Protocol):
    def worker_joined(self, worker: Worker) -> None:
        """It has come up, perhaps not for the first time."""

    async def read_load(self, worker: Worker) -> None: ...


class Fleet:
    def __init__(self, new_worker: Callable[[WorkerSpec], Worker], watcher: Watcher) -> None:
        self.workers: list[Worker] = []
        self.on_leave: list[Callable[[Worker], None]] = []
        self._new_worker, self._watcher = new_worker, watcher
        self._offers: dict[str, list[Offer]] = {}
        self._refreshes: dict[Worker, asyncio.Task[None]] = {}
        self._reports: dict[Worker, asyncio.Task[None]] = {}
        self._farewells: set[asyncio.Task[None]] = set()
        self._asked = 0.0

    @contextlib.asynccontextmanager
    async def watching(self, seconds: float) -> AsyncIterator[None]:
        """Ask every worker every few `seconds`, each on its own."""
        poller = asyncio.create_task(self._poll(seconds))
        try:
            yield
        finally:
            poller.cancel()
            self.become([])
            await asyncio.wait([poller, *self._farewells])

    async def settled(self, workers: Sequence[Worker]) -> None:
        """Wait until they have been asked, whether or not they answer."""
        for held, patience in (self._refreshes, None), (self._reports, _PATIENCE_SECONDS):
            if tasks := [held[worker] for worker in workers if worker in held]:
                await asyncio.wait(tasks, timeout=patience)

    def become(self, specs: Sequence[WorkerSpec]) -> None:
        """Workers that are not among these get no further request, and finish what they have."""
        before = {worker.spec: worker for worker in self.workers}
        for spec in before.keys() - set(specs):
            self._dismiss(before[spec])
        self.workers = [before.get(spec) or self._new_worker(spec) for spec in specs]
        self._list_offers()
        for worker in self.workers:
            if worker not in self._refreshes:
                self._refreshes[worker] = asyncio.create_task(self._refresh(worker))

    def _dismiss(self, worker: Worker) -> None:
        tasks = [
            task for held in (self._refreshes, self._reports) if (task := held.pop(worker, None))
        ]
        for task in tasks:
            task.cancel()
        for tell in self.on_leave:
            tell(worker)
        worker.leave()

        async def farewell() -> None:
            await asyncio.wait(tasks)
            await worker.session.close()

        self._farewells.add(last := asyncio.create_task(farewell()))
        last.add_done_callback(self._farewells.discard)

    def models(self, permits: Permits) -> list[dict[str, Any]]:
        entries: dict[str, dict[str, Any]] = {}
        for worker in self.workers:
            for model, entry in worker.models.items() if worker.up else ():
                if self._available(model.id, permits):
                    entries.setdefault(model.id, entry)
        return list(entries.values())

    async def resolve(self, name: str | None, permits: Permits) -> list[Offer]:
        """Raises HttpError unless some worker can serve `name` now, and the caller may use it."""
        if offers := self._available(name, permits):
            return offers
        await self._ask_again()  # an adapter may have been loaded, or a worker come up, just now
        if offers := self._available(name, permits):
            return offers
        names = ", ".join(entry["id"] for entry in self.models(permits)) or "none"
        known = any(permits(name or "", offer) for offer in self._offers.get(name or "", ()))
        if known or not any(worker.up for worker in self.workers):
            raise unavailable()
        if not name:
            raise HttpError(400, f"model is required; choose one of: {names}", "model_required")
        message = f"the model `{name[:200]}` does not exist; choose one of: {names}"
        raise HttpError(404, message, "model_not_found")

    def current(self, offer: Offer) -> Offer:
        """With the workers that have come since."""
        offers = self._offers.get(offer.name, ())
        return next(
            (o for o in offers if (o.base, o.adapter) == (offer.base, offer.adapter)), offer
        )

    async def _ask_again(self) -> None:
        """Requests share these polls, so that no number of them can flood the workers."""
        arrived = time.monotonic()
        await asyncio.sleep(self._asked + _SPACING_SECONDS - arrived)
        if self._asked < arrived:
            self._asked = time.monotonic()
            self._refresh_all()
        if self._refreshes:
            await asyncio.wait(self._refreshes.values(), timeout=_PATIENCE_SECONDS)

    def _available(self, name: str | None, permits: Permits) -> list[Offer]:
        if not name:  # as with vLLM itself, it may be left out where there is no choice
            bases = {worker.base.id for worker in self.workers if worker.base}
            name = bases.pop() if len(bases) == 1 else ""
        offers = self._offers.get(name)
        if offers is None:  # SGLang's way to name an adapter
            base, _, adapter = name.partition(":")
            offers = [o for o in self._offers.get(adapter, ()) if o.adapter and o.base.id == base]
        return [offer for offer in offers if offer.up() and permits(name, offer)]

    async def _poll(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            self._refresh_all()

    def _refresh_all(self) -> None:
        for worker in self.workers:
            if self._refreshes[worker].done():
                self._refreshes[worker] = asyncio.create_task(self._refresh(worker))

    async def _refresh(self, worker: Worker) -> None:
        models = set(worker.models)
        joined = await worker.refresh(
            lambda: any(w.up and w.base == worker.base and w is not worker for w in self.workers)
        )
        if joined:
            self._watcher.worker_joined(worker)
        if joined or set(worker.models) != models:
            self._list_offers()
        if joined or worker.shares_events:
            self._find_shared_events()
        # On its own, since a slow answer there must not hold up the next poll.
        if worker.up and (worker not in self._reports or self._reports[worker].done()):
            self._reports[worker] = asyncio.create_task(self._watcher.read_load(worker))

    def _find_shared_events(self) -> None:
        """Containers on one host may all report `tcp://*:5557`, though one has that port."""
        named = Counter(address for w in self.workers if w.up for address in w.addresses())
        for worker in self.workers:
            shared = any(named[address] > 1 for address in worker.addresses())
            if shared and not worker.shares_events:
                _log.warning(
                    "worker %s has the same event endpoint as another, so it gets no "
                    "predictions; name its own: --worker %s,events=tcp://HOST:PORT",
                    worker.url,
                    worker.url,
                )
            worker.shares_events = shared

    def _list_offers(self) -> None:
        offers: dict[str, dict[tuple[ServedModel, Adapter | None], Offer]] = {}
        for worker in self.workers:
            for model in worker.models:
                assert worker.base is not None
                adapter = (
                    None if model.parent is None else Adapter(model.id, None, model.lora_int_id)
                )
                # Further names for the same weights share the cache of the first.
                base = worker.base if adapter or model.root == worker.base.root else model
                offer = offers.setdefault(model.id, {}).setdefault(
                    (base, adapter), Offer(model.id, base, adapter)
                )
                offer.workers.append(worker)
        self._offers = {name: list(by_base.values()) for name, by_base in offers.items()}


def unavailable(what: str = "no worker that serves this model is up") -> HttpError:
    return HttpError(
        503, f"{what}; the gateway's log says why", "no_worker", [("retry-after", "2")]
    )
