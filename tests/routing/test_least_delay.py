from collections import Counter

import pytest

from tests.support.routing import PREFIX, RoutedFleet
from tests.support.wire import scope


@pytest.mark.parametrize("noisy", [False, True])
def test_idle_workers_take_turns(noisy):
    fleet = RoutedFleet("abc")
    chosen = ""
    for number in range(6):
        sent = fleet.send(PREFIX, now=100 * number)
        chosen += sent.worker
        if noisy:
            sent.first_token(100 * number + 2**number)
        sent.release()
    assert chosen == "abcabc"


@pytest.mark.parametrize(
    ("workers", "burst", "shares"), [(2, 8, [4, 4]), (8, 9, [3] * 3), (32, 25, [5] * 5)]
)
def test_a_burst_with_a_new_prefix_neither_scatters_nor_piles_up(workers, burst, shares):
    fleet = RoutedFleet([str(number) for number in range(workers)])
    chosen = Counter(fleet.send(PREFIX + [n] * 20).worker for n in range(burst))
    assert list(chosen.values()) == shares


def test_a_burst_of_other_tenants_shares_nothing_and_spreads_evenly():
    fleet = RoutedFleet("abcdefgh")
    assert len({fleet.send(PREFIX, scope=scope(salt=str(n))).worker for n in range(8)}) == 8


@pytest.mark.parametrize(
    ("queued", "elsewhere", "winner"),
    [(3000, None, "warm"), (4000, None, "cold"), (9000, 1, "warm"), (16_000, 1, "cold")],
)
def test_a_hit_is_worth_a_longer_wait_than_it_saves_and_more_when_all_are_busy(
    queued, elsewhere, winner
):
    fleet = RoutedFleet(["cold", "warm"])
    fleet.cache("warm", PREFIX[:1900])
    fleet.occupy("warm", queued)
    if elsewhere:
        fleet.occupy("cold", elsewhere)
    assert fleet.send(PREFIX).worker == winner


@pytest.mark.parametrize("second", [0.01, 1, 100])
def test_a_long_prefill_that_is_nearly_done_beats_a_short_one_just_begun_at_any_speed(second):
    fleet = RoutedFleet("ab")
    for worker in "ab":
        fleet.occupy(worker, 1000).first_token(second).release()
    fleet.occupy("b", 8000, now=second)
    fleet.occupy("a", 3000, now=9 * second)
    assert fleet.send(PREFIX, now=9 * second).worker == "b"


def test_a_prefill_avoids_the_worker_with_more_answers_to_stall():
    fleet = RoutedFleet("ab")
    fleet.decoding("a", 20)
    fleet.occupy("b", 200)
    assert fleet.send(PREFIX).worker == "b"


@pytest.mark.parametrize("own_tokens", [0, 100])
def test_a_popular_prefix_spreads_although_nobody_waits_for_prefill(own_tokens):
    fleet = RoutedFleet("abcdefgh")
    fleet.cache("a", PREFIX)
    for number in range(160):
        sent = fleet.send(PREFIX + [number] * own_tokens).first_token(0)
        if not sent.decision.predicted_tokens:
            fleet.cache(sent.worker, PREFIX)
    assert [fleet.load(worker).requests for worker in "abcdefgh"] == [20] * 8


def test_a_conversation_stays_where_others_decode():
    fleet = RoutedFleet("ab")
    fleet.cache("a", PREFIX[:1900])
    fleet.decoding("a", 30)
    assert fleet.send(PREFIX).worker == "a"


def test_a_worker_that_stops_answering_gets_next_to_nothing():
    fleet = RoutedFleet("ab")
    for worker in "ab":
        fleet.occupy(worker, 1000).first_token(1).release()
    for now in range(10, 500, 10):
        sent = fleet.send([now] * 1000, now=now)
        if sent.worker == "a":
            sent.first_token(now + 1).release()
    assert fleet.load("b").requests == 1


def test_a_long_conversation_whose_turns_overlap_stays_on_its_worker():
    fleet = RoutedFleet("abc", block_size=16)
    prompt = list(range(20_000))
    fleet.cache("a", prompt)
    workers = set()
    for added in [2600, 10, 10, 10] * 4:
        prompt += [added] * added
        workers.add(fleet.send(prompt).worker)
    assert workers == {"a"}
