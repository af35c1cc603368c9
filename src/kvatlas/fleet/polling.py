"""Running the polls of all workers: the regular ones, and the early ones that requests ask for.

Any client can cause an early poll, for example by naming an unknown model. So a worker has only a
small credit of early polls, which its regular polls slowly restore. Without credit, a request waits
for the next regular poll instead.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable

from kvatlas.fleet.rate_limit import RateLimit
from kvatlas.fleet.schedule import TURNS_PER_ROUND, PollSchedule
from kvatlas.fleet.worker import Worker

POLL_WAIT_SECONDS = 2.5
"""A request waits at most this long for a poll, which is a little longer than a round."""

_MOST_EARLY_POLLS = 4
_KEPT_FOR_ONE_WORKER = 2
"""Polls of the whole fleet leave this much credit, for a worker that has refused a request."""
_CREDIT_PER_REGULAR_POLL = 1 / 16
_STARTS_AT_ONCE = 16
_SECONDS_BETWEEN_STARTS = 0.001

_Step = Callable[[Worker], Coroutine[object, object, None]]


class Polling:
    """Polls each worker in a task of its own, so that a slow worker does not hold up the others."""

    def __init__(self, poll: _Step, scrape: _Step) -> None:
        """`scrape` follows a poll that was answered. The next poll does not wait for it."""
        self._poll = poll
        self._scrape = scrape
        self._pollers: dict[Worker, _WorkerPoller] = {}
        self._schedule = PollSchedule(Worker.needs_attention)
        # A thousand polls that started together would keep the event loop from serving requests.
        self._starts = RateLimit(_STARTS_AT_ONCE, _SECONDS_BETWEEN_STARTS)
        self._fleet_poll: asyncio.Task[None] | None = None
        self._has_fleet_poll_begun = True

    def add(self, worker: Worker) -> None:
        self._pollers[worker] = _WorkerPoller(worker, self._poll, self._scrape, self._starts)
        self._schedule.add(worker)

    def remove(self, worker: Worker) -> list[asyncio.Task[None]]:
        """Stop polling a worker, and return its cancelled tasks."""
        self._schedule.remove(worker)
        return self._pollers.pop(worker).close()

    async def run(self, round_seconds: float) -> None:
        """Start the regular polls, until this is cancelled."""
        try:
            while True:
                await asyncio.sleep(round_seconds / TURNS_PER_ROUND)
                for worker in self._schedule.next_turn():
                    self._pollers[worker].poll_regularly()
        finally:
            if self._fleet_poll is not None:
                self._fleet_poll.cancel()

    async def wait_until_polled(self, workers: Iterable[Worker]) -> None:
        """Wait for the polls that are under way, and then briefly for their scrapes."""
        pollers = [self._pollers[worker] for worker in workers if worker in self._pollers]
        if pollers:
            await asyncio.wait([poller.poll_task for poller in pollers])
        if scrapes := [poller.scrape_task for poller in pollers if poller.scrape_task]:
            await asyncio.wait(scrapes, timeout=POLL_WAIT_SECONDS)

    async def poll_one(self, worker: Worker) -> None:
        """Wait briefly for a poll of a worker that begins after this call."""
        if worker in self._pollers:
            self._schedule.prefer(worker)
            poll = self._pollers[worker].poll_early(kept_credit=0)
            await asyncio.wait([poll], timeout=POLL_WAIT_SECONDS)

    def scrape(self, worker: Worker) -> None:
        self._pollers[worker].scrape()

    async def poll_all(self) -> None:
        """Wait briefly for polls of all workers that begin after this call. Callers share them."""
        if self._fleet_poll is None or self._has_fleet_poll_begun:
            self._has_fleet_poll_begun = False
            self._fleet_poll = asyncio.create_task(self._poll_fleet_after(self._fleet_poll))
        await asyncio.wait([self._fleet_poll], timeout=POLL_WAIT_SECONDS)

    async def _poll_fleet_after(self, previous: asyncio.Task[None] | None) -> None:
        if previous is not None:
            await previous
        self._has_fleet_poll_begun = True
        polls = [poller.poll_early(_KEPT_FOR_ONE_WORKER) for poller in self._pollers.values()]
        if polls:
            await asyncio.wait(polls, timeout=POLL_WAIT_SECONDS)


class _WorkerPoller:
    """Runs one worker's polls one after the other, and starts the first at once."""

    def __init__(self, worker: Worker, poll: _Step, scrape: _Step, starts: RateLimit) -> None:
        self._worker = worker
        self._poll = poll
        self._scrape = scrape
        self._starts = starts
        self._credit: float = _MOST_EARLY_POLLS
        self._is_poll_due = True
        self._next_poll_done: asyncio.Future[None] | None = None
        self.poll_task = asyncio.create_task(self._run_due_polls())
        self.scrape_task: asyncio.Task[None] | None = None

    def poll_regularly(self) -> None:
        self._credit = min(self._credit + _CREDIT_PER_REGULAR_POLL, _MOST_EARLY_POLLS)
        if self.poll_task.done():
            self._make_poll_due()

    def poll_early(self, kept_credit: int) -> asyncio.Future[None]:
        """Have a poll begin if the credit allows it. The future ends with the next new poll."""
        if not self._is_poll_due and self._credit >= kept_credit + 1:
            self._credit -= 1
            self._make_poll_due()
        if self._next_poll_done is None:
            self._next_poll_done = asyncio.get_running_loop().create_future()
        return self._next_poll_done

    def scrape(self) -> None:
        is_scraping = self.scrape_task is not None and not self.scrape_task.done()
        if self._worker.answers_polls and not is_scraping:
            self.scrape_task = asyncio.create_task(self._scrape(self._worker))

    def close(self) -> list[asyncio.Task[None]]:
        if self._next_poll_done is not None:
            self._next_poll_done.set_result(None)
        tasks = [task for task in (self.poll_task, self.scrape_task) if task is not None]
        for task in tasks:
            task.cancel()
        return tasks

    def _make_poll_due(self) -> None:
        self._is_poll_due = True
        if self.poll_task.done():
            self.poll_task = asyncio.create_task(self._run_due_polls())

    async def _run_due_polls(self) -> None:
        while self._is_poll_due:
            await asyncio.sleep(self._starts.take_turn())
            self._is_poll_due = False
            done = self._next_poll_done
            self._next_poll_done = None
            try:
                await self._poll(self._worker)
            finally:
                if done is not None:
                    done.set_result(None)
            self.scrape()
