"""These tests cover a lease's steps, drafts, suspension and misuse."""

import numpy as np
import pytest

from kvatlas import Prompt
from kvatlas.cache import FullAttention, LeaseError, PrefixCache, RecurrentState
from tests.support.device import Device, serve
from tests.support.wire import scope


def prompt(length, first=0):
    return Prompt(range(first, first + length), scope())


def prefill(lease):
    while lease.unplanned:
        lease.commit(lease.plan(8192))
    return lease


@pytest.fixture
def cache():
    cache = PrefixCache([FullAttention(16, 8), RecurrentState(8)], 4, events=True)
    yield cache
    cache.check()


def test_others_see_a_step_only_once_it_is_committed(cache):
    lease = cache.open(prompt(42))
    first = lease.plan(100)
    second = lease.plan(100)
    assert (first.end, second.start, lease.computed, cache.probe(prompt(42))) == (40, 40, 0, 0)
    lease.commit(first)
    assert (lease.computed, cache.probe(prompt(42))) == (40, 40)


def test_a_lease_closed_in_flight_leaves_nothing(cache):
    with cache.open(prompt(42)) as lease:
        lease.plan(100)
    assert [usage.free for usage in cache.usage()] == [8, 8]
    assert cache.take_events() == []


def test_a_dummy_request_leaves_no_trace(cache):
    with cache.open(prompt(42)) as lease:
        lease.stop_committing()
        assert lease.plan(100).end == 42
    with cache.open(prompt(42)) as lease:
        lease.stop_committing()
        prefill(lease)
    assert [usage.free for usage in cache.usage()] == [8, 8]
    assert cache.take_events() == []
    assert not cache._state.tree.roots


def test_equal_prompts_in_flight_end_up_sharing_their_pages():
    cache = PrefixCache([FullAttention(16, 8)])
    leases = [cache.open(prompt(50)), cache.open(prompt(50))]
    for lease, step in [(lease, lease.plan(100)) for lease in leases]:
        lease.commit(step)
    assert cache.usage()[0].in_use == 5


def test_saturation_and_a_lack_of_pages_return_none_and_change_nothing():
    cache = PrefixCache([RecurrentState(2), FullAttention(16, 4)])
    first = prefill(cache.open(prompt(40)))
    second = cache.open(prompt(40, 100))
    before = cache.usage()
    assert cache.open(prompt(5)) is None
    assert second.plan(100) is None
    assert second.plan_load(32) is None
    assert cache.usage() == before
    first.suspend()
    assert prefill(second).computed == 40
    third = cache.open(prompt(5))
    assert not first.resume()
    third.close()
    assert first.resume()


def test_max_leases_counts_only_running_leases():
    cache = PrefixCache([FullAttention(16, 4)], max_leases=1)
    lease = cache.open(prompt(5))
    assert cache.open(prompt(5)) is None
    lease.suspend()
    assert cache.open(prompt(5))


def test_a_suspended_lease_comes_back_from_the_host_at_the_same_token():
    cache = PrefixCache([FullAttention(16, 3, host_pages=8), RecurrentState(1, host_slots=2)], 4)
    lease = prefill(cache.open(prompt(43)))
    lease.suspend()
    assert not any(usage.in_use for usage in cache.usage())
    serve(Device(cache), prompt(48, 100))
    assert lease.resume()
    assert lease.computed == 43


def test_a_suspended_lease_recomputes_what_was_evicted():
    cache = PrefixCache([FullAttention(16, 4)])
    lease = prefill(cache.open(prompt(43)))
    lease.suspend()
    serve(Device(cache), prompt(40, 100))
    assert lease.resume()
    assert (lease.computed, lease.unplanned) == (16, 27)


def test_rejected_drafts_are_rolled_back_and_never_published(cache):
    lease = prefill(cache.open(prompt(14)))
    lease.append(14)
    lease.draft([15, 16, 99, 99, 99])
    step = lease.plan(100)
    assert [save.position for save in step.saves] == [15, 16, 17, 18, 19, 20]
    lease.commit(step)
    assert cache.probe(prompt(30)) == 12
    lease.append([15, 16, 17])
    assert (lease.computed, lease.unplanned) == (17, 1)
    [copy] = lease.plan(100).copies
    assert copy.sources.tolist() == [step.saves[2].slot]
    assert cache.probe(prompt(30)) == 16
    assert cache.probe(Prompt([*range(17), 99, 99, 99, 99], scope())) == 16


def test_a_step_covers_only_as_many_drafts_as_there_are_slots():
    lease = PrefixCache([RecurrentState(3)]).open(prompt(5))
    lease.draft([1, 2, 3, 4])
    assert lease.plan(100).end == 7


def test_a_decode_step_can_be_planned_before_its_token_is_known(cache):
    lease = prefill(cache.open(prompt(15)))
    lease.expect()
    lease.commit(lease.plan(1))
    assert cache.probe(prompt(30)) == 12
    lease.append(np.int64(15))
    assert cache.probe(prompt(30)) == 16


def test_a_commit_is_refused_until_the_offloads_are_taken():
    cache = PrefixCache([FullAttention(16, 2, host_pages=2)])
    prefill(cache.open(prompt(32))).close()
    lease = cache.open(prompt(32, 100))
    step = lease.plan(100)
    with pytest.raises(LeaseError, match="take_offloads"):
        lease.commit(step)
    assert len(cache.take_offloads()[0].sources) == 2
    lease.commit(step)


def test_steps_are_committed_once_in_order_by_their_own_lease(cache):
    lease = cache.open(prompt(30))
    other = cache.open(prompt(30))
    first = lease.plan(10)
    second = lease.plan(10)
    with pytest.raises(LeaseError, match="in the order"):
        lease.commit(second)
    with pytest.raises(LeaseError, match="another lease's"):
        other.commit(first)
    with pytest.raises(TypeError, match="not NoneType"):
        lease.commit(None)
    lease.commit(first)
    with pytest.raises(LeaseError, match="committed already"):
        lease.commit(first)
    lease.commit(second)
    assert lease.computed == 20


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda lease: lease.append([1, -1]), "token"),
        (lambda lease: lease.append(1 << 32), "token"),
        (lambda lease: lease.draft([1, 1 << 32]), "token"),
        (lambda lease: lease.plan(0), "budget must be 1 or more"),
        (lambda lease: lease.plan_load(31), "within the lease's 30 tokens"),
        (lambda lease: lease.plan_load(0), "must end after"),
    ],
)
def test_bad_input_changes_nothing(cache, misuse, message):
    lease = cache.open(prompt(30))
    with pytest.raises(ValueError, match=message):
        misuse(lease)
    assert prefill(lease).computed == 30
    with pytest.raises(LeaseError, match="every token is planned"):
        lease.plan(1)


def test_a_closed_or_suspended_lease_refuses_work(cache):
    lease = cache.open(prompt(30))
    step = lease.plan(10)
    work = [
        lambda: lease.plan(1),
        lambda: lease.plan_load(20),
        lambda: lease.commit(step),
        lambda: lease.draft([1]),
        lease.expect,
        lease.rollback,
    ]
    lease.suspend()
    for call in work:
        with pytest.raises(LeaseError, match="suspended"):
            call()
    lease.close()
    lease.close()
    for call in [
        *work,
        lambda: lease.append(1),
        lease.suspend,
        lease.resume,
        lease.stop_committing,
    ]:
        with pytest.raises(LeaseError, match="closed"):
            call()


def test_an_engine_cannot_write_to_a_leases_table(cache):
    for pages in cache.open(prompt(30)).plan(10).pages:
        with pytest.raises(ValueError, match="read-only"):
            pages[0] = 3
