import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvatlas import Prompt
from kvatlas.routing.ledger import Work
from kvatlas.routing.pace import effort
from kvatlas.routing.router import POLICIES, Router
from tests.support.routing import PREFIX, decide, occupy, send
from tests.support.wire import PLAIN


def test_a_prefix_in_flight_is_queued_once():
    router = Router()
    send(router, "a", PREFIX)
    send(router, "a", [*PREFIX, 1, 2, 3])
    load = router.ledger.load("a")
    assert (load.queued_tokens, load.active_tokens) == (2003, 2003)


@pytest.mark.parametrize(
    ("shared", "known"), [(15, 0), (2047, 2032), (2175, 2048), (2176, 2176), (9000, 8960)]
)
def test_a_hint_is_rounded_down_to_a_kept_key(shared, known):
    router = Router()
    send(router, "a", range(10_000))
    assert decide(router, "a", [*range(shared), *[0] * 999]).scores[0].known == known


def test_load_and_hints_end_with_the_request():
    router, prompt = Router(), Prompt(PREFIX, PLAIN)
    load = router.ledger.load("a")
    with send(router, "a", PREFIX, {"a": 500}) as first:
        assert (load.requests, load.queued_tokens) == (1, 1500)
        first.prefilled(0)
        first.prefilled(0)
        with send(router, "a", PREFIX):
            assert (load.requests, load.queued_tokens) == (2, 1)
        assert router.ledger.hints(prompt).tokens(load.holder) == 2000
    assert load.requests == load.queued_tokens == 0
    assert router.ledger.hints(prompt).tokens(load.holder) == 0


def test_the_pace_is_right_although_a_batch_gives_first_tokens_at_once():
    router = Router()
    for start in range(0, 100, 10):
        for booking in [occupy(router, "a", 100, start) for _ in range(4)]:
            booking.prefilled(start + 2)
    assert router.ledger.load("a").pace.per_second == pytest.approx(200, rel=0.1)


def test_neither_failures_nor_another_replicas_requests_teach_a_pace():
    router = Router()
    occupy(router, "a", 5000).close()
    router.ledger.adopt(Work("a", 5000, 5000, b""), 7).prefilled(7.001)
    assert router.ledger.load("a").pace.per_second == 0


def test_time_wears_down_the_oldest_prefill_only():
    router = Router()
    occupy(router, "a", 100).prefilled(1)
    first, _ = occupy(router, "a", 200, 10), occupy(router, "a", 50, 10)
    load = router.ledger.load("a")
    assert [load.backlog(now) for now in (9, 10, 11, 12, 1e6)] == [250, 250, 150, 50, 50]
    first.prefilled(12)
    assert load.backlog(12.25) == pytest.approx(25)


def test_effort_grows_with_the_position():
    assert effort(0, 100) == 100
    assert effort(32_768, 32_868) == 200


_REQUEST = st.tuples(
    st.integers(0, 2), st.sampled_from([0, 1, 40, 2100, 5000]), st.integers(0, 6000)
)


@pytest.mark.parametrize("policy", POLICIES)
@given(st.lists(st.tuples(_REQUEST, st.integers(0, 9), st.floats(0, 1e6)), max_size=8))
def test_costs_are_finite_and_the_books_balance_whatever_the_order(policy, script):
    router, bookings = Router(policy), []
    for (topic, length, cached), choice, now in script:
        booking, scores = decide(router, "abc", [topic] * length, {"b": cached}, now=now)
        assert all(isinstance(s.cost, float) and math.isfinite(s.cost) for s in scores)
        bookings += [booking, router.ledger.adopt(booking.work, now)]
        other = bookings[choice % len(bookings)]
        other.prefilled(now) if choice % 3 else other.close()
    for booking in bookings:
        booking.close()
    for load in map(router.ledger.load, "abc"):
        assert load.requests == load.queued_effort == load.active_tokens == load.backlog(0) == 0
    assert not router.ledger.forks
