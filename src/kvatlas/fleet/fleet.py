"""Polling the workers, and keeping the router's targets and loads up to date."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from kvatlas.fleet.models import ModelCatalog
from kvatlas.fleet.settings import FleetSettings, WorkerSpec
from kvatlas.fleet.traffic import Carrier, Traffic
from kvatlas.fleet.worker import Worker
from kvatlas.index import Index
from kvatlas.routing.router import Router
from kvatlas.routing.types import Target

_log = logging.getLogger(__name__)
_EXTRA_POLL_SPACING_SECONDS = 0.1
_POLL_WAIT_SECONDS = 2.0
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
        self.carriers: list[Carrier] = []
        """The fronts that carry the clients' requests to the workers."""
        self._settings = settings
        self._index = index
        self._router = router
        self._targets: dict[Worker, list[Target]] = {}
        self._polls: dict[Worker, asyncio.Task[None]] = {}
        self._scrapes: dict[Worker, asyncio.Task[None]] = {}
        self._cordoned: set[str] = set()
        self._closings: set[asyncio.Task[None]] = set()
        self._poll_starts: dict[Worker, float] = {}

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Poll every worker regularly. A slow worker does not hold up the others."""
        poller = asyncio.create_task(self._poll_forever())
        try:
            yield
        finally:
            poller.cancel()
            self.set_workers([])
            await asyncio.wait([poller, *self._closings])

    def set_workers(self, specs: Sequence[WorkerSpec]) -> None:
        """Replace the workers. One that leaves gets no new request, and finishes those it has."""
        before = {worker.spec: worker for worker in self.workers.values()}
        # A worker stays cordoned when only its options change.
        self._cordoned = {one.base_url for one in self.workers.values() if one.is_cordoned}
        leaving = [before[spec] for spec in before.keys() - set(specs)]
        for worker in leaving:
            self._close(worker)
        self.workers = {spec.url: before.get(spec) or self._add(spec) for spec in specs}
        self._publish_targets()
        for worker in leaving:
            for callback in self.on_leave:
                callback(worker)

    async def wait_until_polled(self, workers: Sequence[Worker]) -> None:
        """Wait until these workers have been asked, whether or not they have answered."""
        for tasks, timeout in (self._polls, None), (self._scrapes, _POLL_WAIT_SECONDS):
            running = [tasks[worker] for worker in workers if worker in tasks]
            if running:
                await asyncio.wait(running, timeout=timeout)

    async def poll_now(self, workers: Sequence[Worker]) -> None:
        """Wait briefly for a poll of these workers that begins after this call.

        Callers share these polls, and they are spaced out, so that callers cannot flood a worker.
        """
        called_at = time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_WAIT_SECONDS):
                await asyncio.gather(*(self._poll_after(one, called_at) for one in workers))

    async def _poll_after(self, worker: Worker, earliest: float) -> None:
        while worker in self._polls:
            poll = self._polls[worker]
            started_at = self._poll_starts[worker]
            await asyncio.wait([poll])
            if started_at >= earliest:
                return
            await asyncio.sleep(started_at + _EXTRA_POLL_SPACING_SECONDS - time.monotonic())
            if self._polls.get(worker) is poll:
                self._start_poll(worker)

    def has_worker_up(self) -> bool:
        return any(worker.is_up for worker in self.workers.values())

    def load_of(self, worker: Worker) -> WorkerLoad:
        loads = [self._router.ledger.load(name) for name in worker.target_names()]
        reported_at = loads[0].reported_at
        return WorkerLoad(
            sum(load.requests for load in loads),
            sum(load.external_requests for load in loads),
            sum(load.queued_tokens for load in loads),
            None if reported_at is None else round(time.monotonic() - reported_at, 3),
        )

    def _add(self, spec: WorkerSpec) -> Worker:
        worker = Worker(
            spec,
            self._settings,
            self._index,
            on_change=self._changed,
            on_events=self._on_events,
            prefill_seconds=self._prefill_seconds,
        )
        worker.is_cordoned = spec.base_url in self._cordoned
        worker.connections = Traffic(spec.url, self.carriers)
        self._announce(worker)
        self._start_poll(worker)
        return worker

    def _close(self, worker: Worker) -> None:
        tasks = [self._polls.pop(worker)]
        del self._poll_starts[worker]
        if worker in self._scrapes:
            tasks.append(self._scrapes.pop(worker))
        for task in tasks:
            task.cancel()
        worker.leave()
        self._announce(worker)
        self.models.update(worker)
        self._targets.pop(worker, None)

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
        pools = self.models.update(worker)
        # Without a rank header the engine chooses the rank, so no rank's hit can be promised.
        can_steer = worker.rank_header.offset is not None
        has_events = bool(worker.subscriptions.ranks) and can_steer and not worker.shares_events
        self._targets[worker] = [
            Target(
                name,
                worker.url,
                pools,
                rank,
                worker.epoch,
                has_events,
                worker.info.block_size,
                worker.is_cordoned,
            )
            for name, rank in worker.target_names().items()
        ]
        self._publish_targets()

    def _publish_targets(self) -> None:
        by_worker = (self._targets.get(worker, ()) for worker in self.workers.values())
        self._router.set_targets([target for targets in by_worker for target in targets])

    def _on_events(self, target: str) -> None:
        self._router.events_arrived(target, time.monotonic())

    async def _poll_forever(self) -> None:
        while True:
            await asyncio.sleep(self._settings.poll_seconds)
            for worker, poll in self._polls.items():
                if poll.done():
                    self._start_poll(worker)

    def _start_poll(self, worker: Worker) -> None:
        self._poll_starts[worker] = time.monotonic()
        self._polls[worker] = asyncio.create_task(self._poll(worker))

    async def _poll(self, worker: Worker) -> None:
        joined = await worker.refresh(lambda: self._has_backup(worker))
        if joined:
            for callback in self.on_join:
                callback(worker)
        if joined or worker.shares_events:
            self._find_shared_events()
        # The scrape is a task of its own, so that slow metrics do not hold up the next poll.
        is_scraping = worker in self._scrapes and not self._scrapes[worker].done()
        if worker.answers_polls and not is_scraping:
            self._scrapes[worker] = asyncio.create_task(self._scrape(worker))

    async def _scrape(self, worker: Worker) -> None:
        report = await worker.scrape_load()
        if report is None:
            return  # The last report stands.
        by_rank = report.requests_by_rank
        for name, rank in worker.target_names().items():
            requests = by_rank.total() if rank is None else by_rank[rank]
            self._router.report_load(name, requests, time.monotonic())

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

    def _find_shared_events(self) -> None:
        """Find workers that name the same event endpoint, of which at most one can be right.

        Containers on one host may all report `tcp://*:5557`, although only one has that port.
        """
        up = (worker for worker in self.workers.values() if worker.is_up)
        users = Counter(one.address for worker in up for one in worker.subscriptions)
        for worker in self.workers.values():
            shares_events = any(users[one.address] > 1 for one in worker.subscriptions)
            if shares_events == worker.shares_events:
                continue
            if shares_events:
                _log.warning(
                    "worker %s has the same event endpoint as another, so it gets no "
                    "predictions; name its own: --worker %s,events=tcp://HOST:PORT",
                    worker.url,
                    worker.url,
                )
            worker.shares_events = shares_events
            self._changed(worker)
