"""The workers of a gateway, whose state keeps the router's targets and loads up to date."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from kvatlas.fleet.models import ModelCatalog
from kvatlas.fleet.polling import Polling
from kvatlas.fleet.settings import FleetSettings, WorkerSpec
from kvatlas.fleet.shared_events import SharedEvents
from kvatlas.fleet.traffic import Carrier, Traffic
from kvatlas.fleet.worker import Worker
from kvatlas.index import Index
from kvatlas.routing.router import Router
from kvatlas.routing.types import Target

_PREFILL_MARGIN = 4
"""A prefill may take this many times as long as the worker's measured rate suggests."""
_SLOWEST_PREFILL_RATE = 100.0
"""This rate, in tokens per second, stands in for a measured one that is lower or missing."""


class WorkerLoad(NamedTuple):
    """The load of all of a worker's ranks together."""

    requests: int
    external_requests: int
    queued_tokens: int
    report_age_seconds: float | None
    """How long ago the worker's metrics last gave its load, or None if they never have."""


class Fleet:
    """The gateway's workers. `membership` says which there are."""

    def __init__(self, settings: FleetSettings, index: Index, router: Router) -> None:
        self.workers: dict[str, Worker] = {}
        """The workers by their URL."""
        self.models = ModelCatalog(settings.model_aliases)
        self.on_join: list[Callable[[Worker], None]] = []
        """Called when a worker has come up, which it may do many times."""
        self.on_leave: list[Callable[[Worker], None]] = []
        self.on_change: list[Callable[[Worker], None]] = []
        """Called when a worker has been added, has left, or has changed its state or models."""
        self.on_engine_queue: list[Callable[[str, int, int], None]] = []
        """Called with a target's name, and the requests that it reports as running and waiting."""
        self.on_events: list[Callable[[], None]] = []
        """Called when the router has taken in a worker's events."""
        self.carriers: list[Carrier] = []
        """The fronts that carry the clients' requests to the workers."""
        self._settings = settings
        self._index = index
        self._router = router
        self._polling = Polling(self._poll, self._scrape)
        self._shared_events = SharedEvents()
        self._closings: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Poll the workers regularly. `schedule` says how often."""
        poller = asyncio.create_task(self._polling.run(self._settings.poll_seconds))
        try:
            yield
        finally:
            poller.cancel()
            self.set_workers([])
            await asyncio.wait([poller, *self._closings])

    def set_workers(self, specs: Sequence[WorkerSpec]) -> None:
        """Replace the workers. One that leaves gets no new request, and finishes those it has."""
        wanted = {spec.url: spec for spec in specs}
        staying = {url: one for url, one in self.workers.items() if wanted.get(url) == one.spec}
        leaving = [worker for url, worker in self.workers.items() if url not in staying]
        for worker in leaving:
            self._close(worker)
        self._router.remove_workers(worker.url for worker in leaving)
        # A worker stays cordoned when only its options change.
        cordoned = {
            (worker.base_url, worker.spec.instance) for worker in leaving if worker.is_cordoned
        }
        self.workers = {
            url: staying.get(url)
            or self._add(spec, is_cordoned=(spec.base_url, spec.instance) in cordoned)
            for url, spec in wanted.items()
        }
        for worker in leaving:
            for callback in self.on_leave:
                callback(worker)

    async def wait_until_polled(self, workers: Sequence[Worker]) -> None:
        """Wait until these workers have been asked, whether or not they have answered."""
        await self._polling.wait_until_polled(workers)

    async def poll_now(self, workers: Sequence[Worker]) -> None:
        """Wait briefly for a poll of these workers that begins after this call.

        Several workers stand for the whole fleet. However often this is called, it adds few polls.
        """
        if len(workers) == 1:
            await self._polling.poll_one(workers[0])
        else:
            await self._polling.poll_all()

    def scrape_now(self, worker: Worker) -> None:
        """Start to read a worker's load, unless that is under way."""
        self._polling.scrape(worker)

    def has_worker_up(self) -> bool:
        return any(worker.is_up for worker in self.workers.values())

    def load_of(self, worker: Worker) -> WorkerLoad:
        first, *others = map(self._router.ledger.load, worker.target_names())
        requests = first.requests
        external_requests = first.external_requests
        queued_tokens = first.queued_tokens
        for load in others:
            requests += load.requests
            external_requests += load.external_requests
            queued_tokens += load.queued_tokens
        age = None if first.reported_at is None else round(time.monotonic() - first.reported_at, 3)
        return WorkerLoad(requests, external_requests, queued_tokens, age)

    def _add(self, spec: WorkerSpec, *, is_cordoned: bool) -> Worker:
        worker = Worker(
            spec,
            self._settings,
            self._index,
            on_change=self._changed,
            on_events=self._on_events,
            prefill_seconds=self._prefill_seconds,
        )
        worker.is_cordoned = is_cordoned
        worker.traffic = Traffic(spec.url, self.carriers)
        self._announce(worker)
        self._router.set_worker_targets(worker.url, [])
        self._polling.add(worker)
        return worker

    def _close(self, worker: Worker) -> None:
        tasks = self._polling.remove(worker)
        worker.leave()
        self._changed(worker)

        async def close_session() -> None:
            await asyncio.wait(tasks)
            await worker.session.close()

        closing = asyncio.create_task(close_session())
        self._closings.add(closing)
        closing.add_done_callback(self._closings.discard)

    def _announce(self, worker: Worker) -> None:
        for callback in self.on_change:
            callback(worker)

    def _changed(self, worker: Worker) -> None:
        self._announce(worker)
        for affected in dict.fromkeys([worker, *self._shared_events.update(worker)]):
            pools = self.models.update(affected)
            if not affected.has_left:
                self._publish_targets(affected, pools)

    def _publish_targets(self, worker: Worker, pools: frozenset[str]) -> None:
        # Without a rank header the engine chooses the rank, so no rank's hit can be promised.
        can_steer = worker.rank_header.offset is not None
        has_events = bool(worker.subscriptions.ranks) and can_steer and not worker.shares_events
        abilities = worker.abilities
        targets = [
            Target(
                name,
                worker.url,
                pools,
                rank,
                worker.epoch,
                has_events,
                worker.info.block_size,
                worker.is_cordoned,
                abilities,
                worker.info.cache_tokens,
            )
            for name, rank in worker.target_names().items()
        ]
        self._router.set_worker_targets(worker.url, targets)

    def _on_events(self, target: str) -> None:
        self._router.events_arrived(target, time.monotonic())
        for callback in self.on_events:
            callback()

    async def _poll(self, worker: Worker) -> None:
        if await worker.refresh(lambda: self._has_backup(worker)):
            for callback in self.on_join:
                callback(worker)

    async def _scrape(self, worker: Worker) -> None:
        report = await worker.scrape_load()
        if report is None:
            return  # The last report stands.
        by_rank = report.requests_by_rank
        for name, rank in worker.target_names().items():
            requests = by_rank.total() if rank is None else by_rank[rank]
            self._router.report_load(name, requests, time.monotonic())
            if report.waiting_by_rank is not None:
                waiting_by_rank = report.waiting_by_rank
                waiting = waiting_by_rank.total() if rank is None else waiting_by_rank[rank]
                for callback in self.on_engine_queue:
                    callback(name, requests - waiting, waiting)

    def _prefill_seconds(self, worker: Worker) -> float:
        """Return a generous estimate of how long the prefills that are booked on a worker take."""
        loads = (self._router.ledger.load(name) for name in worker.target_names())
        return max(
            load.queued_cost / max(load.rate.per_second / _PREFILL_MARGIN, _SLOWEST_PREFILL_RATE)
            for load in loads
        )

    def _has_backup(self, worker: Worker) -> bool:
        others = (other for other in self.workers.values() if other is not worker)
        serving = (other for other in others if other.is_up and not other.is_cordoned)
        return any(other.base_model == worker.base_model for other in serving)
