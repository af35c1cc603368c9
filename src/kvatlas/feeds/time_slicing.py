"""Long jobs, such as loading a dump or reading a backlog, work in slices so that queries go on.

A job that awaits takes its turn with `wait_for_slice`. Callbacks, such as those that read the event
sockets, share the `WorkBudget` of their event loop.
"""

import asyncio
import time
import weakref
from collections import deque
from collections.abc import Callable

SLICE_SECONDS = 0.002

_SHORTEST_SHARE_SECONDS = 0.0005
_LONGEST_BUDGET_SECONDS = 0.1

_waiters: dict[asyncio.AbstractEventLoop, deque[asyncio.Future[None]]] = {}
_budgets: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, WorkBudget]" = (
    weakref.WeakKeyDictionary()
)

Work = Callable[[float], bool]
"""Works until a deadline on the monotonic clock, and tells whether it has finished."""


class WorkBudget:
    """Limits the time that all callbacks together take in one iteration of an event loop.

    The limit is one slice. If the loop's other work takes longer than that, the limit is as long as
    that work, since a flood of requests would otherwise leave the index ever further behind.
    """

    def __init__(self) -> None:
        self._waiting: dict[Work, None] = {}
        self._spent_seconds = 0.0
        self._is_next_iteration_scheduled = False

    @classmethod
    def of_running_loop(cls) -> "WorkBudget":
        return _budgets.setdefault(asyncio.get_running_loop(), cls())

    def run(self, work: Work) -> None:
        """Call `work` now if there is time left, and in later iterations until it has finished."""
        if self._is_next_iteration_scheduled:
            self._waiting.setdefault(work)
        elif not self._call(work, SLICE_SECONDS) or self._spent_seconds >= SLICE_SECONDS:
            self._schedule_next_iteration()

    def run_later(self, work: Work) -> None:
        """Do as `run` does, but never call `work` at once."""
        self._waiting.setdefault(work)
        self._schedule_next_iteration()

    def cancel(self, work: Work) -> None:
        self._waiting.pop(work, None)

    def _call(self, work: Work, seconds: float) -> bool:
        started_at = time.monotonic()
        is_finished = work(started_at + seconds)
        self._spent_seconds += time.monotonic() - started_at
        if not is_finished:
            self._waiting.setdefault(work)
        return is_finished

    def _schedule_next_iteration(self) -> None:
        if not self._is_next_iteration_scheduled:
            self._is_next_iteration_scheduled = True
            asyncio.get_running_loop().call_soon(self._run_waiting, time.monotonic())

    def _run_waiting(self, scheduled_at: float) -> None:
        """Give the waiting callbacks their turns, in order, until the budget is spent."""
        other_seconds = time.monotonic() - scheduled_at
        budget = min(max(other_seconds, SLICE_SECONDS), _LONGEST_BUDGET_SECONDS)
        share = max(budget / max(len(self._waiting), 1), _SHORTEST_SHARE_SECONDS)
        self._spent_seconds = 0.0
        try:
            while self._waiting and self._spent_seconds < budget:
                work = next(iter(self._waiting))
                del self._waiting[work]
                self._call(work, share)
        finally:
            self._is_next_iteration_scheduled = False
            if self._waiting or self._spent_seconds >= SLICE_SECONDS:
                self._schedule_next_iteration()


async def wait_for_slice() -> None:
    """Wait until the caller may do a slice of work.

    However many jobs are waiting, each iteration of the event loop runs only one of them.
    """
    loop = asyncio.get_running_loop()
    if loop not in _waiters:
        _waiters[loop] = deque()
        loop.call_soon(_wake_next, loop)
    waiter = loop.create_future()
    _waiters[loop].append(waiter)
    await waiter


def _wake_next(loop: asyncio.AbstractEventLoop) -> None:
    waiter = _waiters[loop].popleft()
    if not waiter.done():
        waiter.set_result(None)
    if _waiters[loop]:
        loop.call_soon(_wake_next, loop)
    else:
        del _waiters[loop]
