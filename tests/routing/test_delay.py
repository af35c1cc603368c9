from collections import Counter

import pytest

from kvatlas.routing.router import Router
from tests.support.routing import PREFIX, decoding, occupy, send
from tests.support.wire import scope


@pytest.mark.parametrize("noisy", [False, True])
def test_idle_workers_take_turns(noisy):
    router, chosen = Router(), ""
    for number in range(6):
        with send(router, "abc", PREFIX, now=100 * number) as booking:
            chosen += booking.worker
            if noisy:
                booking.prefilled(100 * number + 2**number)
    assert chosen == "abcabc"


@pytest.mark.parametrize(
    ("fleet", "burst", "shares"), [(2, 8, [4, 4]), (8, 9, [3] * 3), (32, 25, [5] * 5)]
)
def test_a_burst_with_a_new_prefix_neither_scatters_nor_piles_up(fleet, burst, shares):
    router, workers = Router(), [str(n) for n in range(fleet)]
    chosen = Counter(send(router, workers, PREFIX + [n] * 20).worker for n in range(burst))
    assert list(chosen.values()) == shares


def test_a_burst_of_other_tenants_shares_nothing_and_spreads_evenly():
    router = Router()
    chosen = {send(router, "abcdefgh", PREFIX, owner=scope(salt=str(n))).worker for n in range(8)}
    assert len(chosen) == 8


@pytest.mark.parametrize(
    ("queued", "elsewhere", "winner"),
    [(3000, None, "warm"), (4000, None, "cold"), (9000, 1, "warm"), (16_000, 1, "cold")],
)
def test_a_hit_is_worth_a_longer_wait_than_it_saves_and_more_when_all_are_busy(
    queued, elsewhere, winner
):
    router = Router()
    occupy(router, "warm", queued)
    if elsewhere:
        occupy(router, "cold", elsewhere)
    assert send(router, ["cold", "warm"], PREFIX, {"warm": 1900}).worker == winner


@pytest.mark.parametrize("second", [0.01, 1, 100])
def test_a_long_prefill_that_is_nearly_done_beats_a_short_one_just_begun_at_any_speed(second):
    router = Router()
    for worker in "ab":
        with occupy(router, worker, 1000) as booking:
            booking.prefilled(second)
    occupy(router, "b", 8000, now=second)
    occupy(router, "a", 3000, now=9 * second)
    assert send(router, "ab", PREFIX, now=9 * second).worker == "b"


def test_a_prefill_avoids_the_worker_with_more_answers_to_stall():
    router = Router()
    decoding(router, "a", 20)
    occupy(router, "b", 200)
    assert send(router, "ab", PREFIX).worker == "b"


@pytest.mark.parametrize("own", [0, 100])
def test_a_popular_prefix_spreads_although_nobody_waits_for_prefill(own):
    router, cached = Router(), {"a": 2000}
    for number in range(160):
        booking = send(router, "abcdefgh", PREFIX + [number] * own, cached)
        booking.prefilled(0)
        cached[booking.worker] = 2000
    assert [router.ledger.load(worker).requests for worker in "abcdefgh"] == [20] * 8


def test_a_conversation_stays_where_others_decode():
    router = Router()
    decoding(router, "a", 30)
    assert send(router, "ab", PREFIX, {"a": 1900}).worker == "a"


def test_a_worker_that_stops_answering_gets_next_to_nothing():
    router = Router()
    for worker in "ab":
        with occupy(router, worker, 1000) as booking:
            booking.prefilled(1)
    for now in range(10, 500, 10):
        if (booking := send(router, "ab", [now] * 1000, now=now)).worker == "a":
            booking.prefilled(now + 1)
            booking.close()
    assert router.ledger.load("b").requests == 1
