"""Running admission's queue on the event loop."""

import asyncio
import itertools
import math
import time

from kvatlas.fleet.fleet import Fleet
from kvatlas.routing.admission.admission import Admission
from kvatlas.routing.admission.dispatcher import REPORT_INTERVAL_SECONDS, Dispatcher, Outcome
from kvatlas.routing.router import Router
from kvatlas.routing.types import Decision, RoutingRequest

_REFRESH_SECONDS = 0.5
"""Waiting requests work out their restrictions anew at most this often."""
_MOST_EARLY_SCRAPES = 8


class WaitingRequests:
    """Lets requests await their turn, and calls `dispatch` whenever that may have come."""

    def __init__(
        self, admission: Admission, queue: Dispatcher, router: Router, fleet: Fleet
    ) -> None:
        self._admission = admission
        self._queue = queue
        self._router = router
        self._fleet = fleet
        self._loop = asyncio.get_running_loop()
        self._outcomes: dict[int, Outcome] = {}
        """The outcomes that their requests have yet to pick up."""
        self._wakers: dict[int, asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._is_dispatch_due = False
        self._are_restrictions_stale = False
        self._next_refresh = 0.0
        self._next_scrapes = 0.0
        fleet.on_engine_queue.append(self._report)
        fleet.on_change.append(lambda worker: self.refresh_restrictions())
        fleet.on_events.append(self.wake)

    async def route(self, request: RoutingRequest) -> Outcome | None:
        """Wait for a request's outcome.

        Return None if the caller is to work out the request's restrictions anew, and call again.
        The request keeps its place in the meantime.
        """
        if request.id in self._outcomes:
            return self._take_outcome(request.id)
        outcome = self._admission.route(request, time.monotonic())
        if outcome is not None:
            return outcome
        waker = self._wakers[request.id] = self._loop.create_future()
        self.wake()
        try:
            await waker
        finally:
            del self._wakers[request.id]
        return self._take_outcome(request.id)

    def forget(self, request_id: int) -> None:
        """Drop the outcome of a request that admission has released."""
        self._outcomes.pop(request_id, None)
        self.wake()

    def wake(self) -> None:
        """Have the queue looked at, once for all the changes in this turn of the loop."""
        if self._queue.waiting and not self._is_dispatch_due:
            self._is_dispatch_due = True
            self._loop.call_soon(self._dispatch)

    def refresh_restrictions(self) -> None:
        """Note that waiting requests may now be allowed on other workers than before."""
        self._are_restrictions_stale = bool(self._queue.waiting)
        self.wake()

    def _take_outcome(self, request_id: int) -> Outcome | None:
        """Return a request's outcome, unless a target has changed since the router chose it."""
        outcome = self._outcomes.pop(request_id, None)
        if isinstance(outcome, Decision):
            source = outcome.target if outcome.transfer is None else outcome.transfer.source
            if any(self._router.targets.get(one.name) != one for one in (outcome.target, source)):
                self._router.release(request_id, time.monotonic())
                self._queue.end_attempt(request_id, None, time.monotonic())
                return None
        return outcome

    def _report(self, target: str, running: int, waiting: int) -> None:
        self._queue.report(target, running, waiting, time.monotonic())
        self.wake()

    def _dispatch(self) -> None:
        self._is_dispatch_due = False
        now = time.monotonic()
        for request_id, outcome in self._queue.dispatch(now):
            self._outcomes[request_id] = outcome
            self._resume(request_id)
        if self._are_restrictions_stale and now >= self._next_refresh:
            self._are_restrictions_stale = False
            self._next_refresh = now + _REFRESH_SECONDS
            for request_id in self._wakers:
                self._resume(request_id)
        if now >= self._next_scrapes:
            self._next_scrapes = now + REPORT_INTERVAL_SECONDS
            for name in itertools.islice(self._queue.targets_to_ask(), _MOST_EARLY_SCRAPES):
                if name in self._router.targets:
                    self._fleet.scrape_now(self._fleet.workers[self._router.targets[name].worker])
        if self._timer is not None:
            self._timer.cancel()
        due = self._queue.next_dispatch(now)
        if due < math.inf:
            self._timer = self._loop.call_later(due - now, self.wake)

    def _resume(self, request_id: int) -> None:
        waker = self._wakers.get(request_id)
        if waker is not None and not waker.done():
            waker.set_result(None)
