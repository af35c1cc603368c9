"""All event sockets share one budget of time in each iteration of the event loop."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from kvatlas.feeds import time_slicing
from kvatlas.feeds.time_slicing import SLICE_SECONDS, WorkBudget


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time_slicing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def backlog(clock, calls, name, slices):
    """Return work that uses all the time that it is given, so many times."""

    def work(deadline):
        clock.now = deadline
        calls[name] += 1
        return calls[name] == slices

    return work


async def test_many_backlogs_together_take_one_slice_in_each_iteration_and_all_finish(clock):
    calls = Counter()
    for name in range(64):
        WorkBudget.of_running_loop().run(backlog(clock, calls, name, 3))
    assert clock.now == SLICE_SECONDS
    while calls.total() < 3 * 64:
        before = clock.now
        await asyncio.sleep(0)
        assert clock.now - before < 1.5 * SLICE_SECONDS
        assert max(calls.values()) - min(calls[name] for name in range(64)) <= 2
    assert set(calls.values()) == {3}


async def test_a_backlog_gets_as_much_time_as_the_loops_other_work(clock):
    WorkBudget.of_running_loop().run(backlog(clock, Counter(), "only", 2))
    clock.now += 0.05
    before = clock.now
    await asyncio.sleep(0)
    assert clock.now - before == pytest.approx(0.05)


async def test_cancelled_work_is_not_called_and_failed_work_stops_no_other(clock):
    calls = Counter()
    failures = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: failures.append(context))
    budget = WorkBudget.of_running_loop()
    cancelled = backlog(clock, calls, "cancelled", 1)
    for work in cancelled, lambda deadline: 1 / 0, backlog(clock, calls, "last", 1):
        budget.run_later(work)
    budget.cancel(cancelled)
    for _ in range(3):
        await asyncio.sleep(0)
    assert (calls, len(failures)) == ({"last": 1}, 1)
