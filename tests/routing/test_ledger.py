import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvatlas.routing.ledger import REPORT_LIFETIME_SECONDS, Work
from kvatlas.routing.policies import POLICIES
from kvatlas.routing.prefill import prefill_cost
from tests.support.routing import PREFIX, RoutedFleet


def test_a_prefix_in_flight_is_queued_once():
    fleet = RoutedFleet("a")
    fleet.send(PREFIX)
    fleet.send([*PREFIX, 1, 2, 3])
    load = fleet.load("a")
    assert (load.queued_tokens, load.active_tokens) == (2003, 2003)


@pytest.mark.parametrize(
    ("shared", "credited"), [(15, 0), (2047, 2032), (2175, 2048), (2176, 2176), (9000, 8960)]
)
def test_a_prefix_in_flight_is_rounded_down_to_a_sampled_key_and_never_predicted(shared, credited):
    fleet = RoutedFleet("a")
    fleet.send(range(10_000))
    [score] = fleet.send([*range(shared), *[0] * 999]).decision.scores
    assert (score.likely_tokens, score.cached_tokens) == (credited, 0)


def test_load_and_prefixes_in_flight_end_with_the_request():
    fleet = RoutedFleet("a")
    fleet.cache("a", PREFIX[:500])
    load = fleet.load("a")
    first = fleet.send(PREFIX)
    assert (load.requests, load.queued_tokens) == (1, 1500)
    first.first_token(0).first_token(0)
    second = fleet.send(PREFIX)
    assert (load.requests, load.queued_tokens) == (2, 1)
    first.release()
    second.release()
    assert load.requests == load.queued_tokens == 0
    assert fleet.send(PREFIX).decision.scores[0].likely_tokens == 500


def test_the_prefill_rate_is_right_although_a_batch_gives_first_tokens_at_once():
    fleet = RoutedFleet("a")
    for start in range(0, 100, 10):
        for sent in [fleet.occupy("a", 100, start) for _ in range(4)]:
            sent.first_token(start + 2)
    assert fleet.load("a").rate.per_second == pytest.approx(200, rel=0.1)


def test_neither_failures_nor_another_replicas_requests_teach_a_rate():
    fleet = RoutedFleet("a")
    ledger = fleet.router.ledger
    fleet.occupy("a", 5000).release()
    ledger.end_prefill(ledger.reserve(Work("a", 5000, 5000, b""), 7, is_local=False), 7.001)
    assert fleet.load("a").rate.per_second == 0


def test_time_wears_down_the_oldest_prefill_only():
    fleet = RoutedFleet("a")
    fleet.occupy("a", 100).first_token(1)
    first = fleet.occupy("a", 200, 10)
    fleet.occupy("a", 50, 10)
    assert [fleet.backlog("a", now) for now in (9, 10, 11, 12, 1e6)] == [250, 250, 150, 50, 50]
    first.first_token(12)
    assert fleet.backlog("a", 12.25) == pytest.approx(25)


def test_the_cost_of_a_token_grows_with_its_position():
    assert prefill_cost(0, 100) == 100
    assert prefill_cost(32_768, 32_868) == 200


def test_a_report_that_may_count_finished_requests_adds_no_external_ones():
    fleet = RoutedFleet("a")
    for sent in [fleet.occupy("a", 10) for _ in range(3)]:
        sent.release()
    fleet.router.report_load("a", 5, 0)
    assert fleet.load("a").external_requests == 2
    fleet.router.report_load("a", 5, 2)
    assert fleet.load("a").external_requests == 5


def test_the_last_report_stands_for_a_minute_without_a_new_one():
    fleet = RoutedFleet("ab")
    fleet.router.report_load("a", 500, 0)

    def requests_on_a(now):
        sent = fleet.send(PREFIX, now=now)
        sent.release()
        return sent.decision.scores[0].requests

    assert requests_on_a(REPORT_LIFETIME_SECONDS - 1) == 500
    assert requests_on_a(REPORT_LIFETIME_SECONDS + 1) == 0


_REQUEST = st.tuples(st.integers(0, 2), st.sampled_from([0, 1, 40, 2100, 5000]))


@pytest.mark.parametrize("policy", POLICIES)
@given(st.lists(st.tuples(_REQUEST, st.integers(0, 9), st.floats(0, 1e6)), max_size=8))
def test_costs_are_finite_and_nothing_stays_reserved_whatever_the_order(policy, script):
    fleet = RoutedFleet("abc", policy, block_size=16)
    fleet.cache("b", [1] * 3000)
    ledger = fleet.router.ledger
    reservations = []
    ledger.on_change = lambda one: one in reservations or reservations.append(one)
    for (topic, length), choice, now in script:
        sent = fleet.send([topic] * length, now=now)
        assert all(isinstance(cost, float) and math.isfinite(cost) for cost in sent.costs)
        reservations.append(ledger.reserve(reservations[-1].work, now, is_local=False))
        other = reservations[choice % len(reservations)]
        if choice % 3:
            ledger.end_prefill(other, now)
        else:
            ledger.release(other)
    for reservation in reservations:
        ledger.release(reservation)
    for worker in "abc":
        load = fleet.load(worker)
        assert load.requests == load.queued_cost == load.active_tokens == 0
        assert fleet.backlog(worker, 0) == 0
    assert not ledger.in_flight._branch_points
