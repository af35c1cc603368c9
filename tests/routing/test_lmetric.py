from collections import Counter

import pytest

from kvatlas import Prompt
from kvatlas.routing.policy import Candidate
from kvatlas.routing.router import Router
from tests.support.wire import PLAIN, scope

PREFIX = list(range(2000))


def send(router, workers, tokens, cached=(), owner=PLAIN):
    prompt, cached = Prompt(tokens, owner), dict(cached)
    return router.route(
        [Candidate(w, len(tokens), cached.get(w, 0), prompt) for w in workers], 0
    ).booking


def occupy(router, worker, requests, queued):
    for n in range(requests):
        router.route([Candidate(worker, 0 if n else queued, 0, None)], 0)


@pytest.mark.parametrize(
    ("requests", "queued", "winner"),
    [(0, 0, "warm"), (8, 0, "warm"), (10, 0, "cold"), (1, 700, "warm"), (1, 900, "cold")],
)
def test_the_lowest_product_wins(requests, queued, winner):
    """The cold worker costs 2000, and the warm one (queued + 200) x (requests + 1)."""
    router = Router("lmetric")
    occupy(router, "warm", requests, queued)
    assert send(router, ["cold", "warm"], PREFIX, {"warm": 1800}).worker == winner


def test_idle_workers_take_turns():
    router, chosen = Router("lmetric"), ""
    for _ in range(6):
        with send(router, "abc", PREFIX) as booking:
            chosen += booking.worker
    assert chosen == "abcabc"


@pytest.mark.parametrize(
    ("fleet", "burst", "shares"), [(2, 8, [4, 4]), (8, 9, [3] * 3), (32, 25, [5] * 5)]
)
def test_a_burst_with_a_new_prefix_neither_scatters_nor_piles_up(fleet, burst, shares):
    router, workers = Router("lmetric"), [str(n) for n in range(fleet)]
    chosen = Counter(send(router, workers, PREFIX + [n] * 20).worker for n in range(burst))
    assert list(chosen.values()) == shares


def test_a_burst_of_other_tenants_shares_nothing_and_spreads_evenly():
    router = Router("lmetric")
    chosen = {send(router, "abcdefgh", PREFIX, owner=scope(salt=str(n))).worker for n in range(8)}
    assert len(chosen) == 8


def test_a_prefix_in_flight_is_queued_once():
    router = Router("lmetric")
    send(router, "a", PREFIX)
    send(router, "a", [*PREFIX, 1, 2, 3])
    assert router.ledger.load("a").queued_tokens == 2003


def test_load_and_hints_end_with_the_request():
    router, prompt = Router("lmetric"), Prompt(PREFIX, PLAIN)
    load = router.ledger.load("a")
    with send(router, "a", PREFIX, {"a": 500}) as first:
        assert (load.requests, load.queued_tokens) == (1, 1500)
        first.prefilled(0)
        first.prefilled(0)
        with send(router, "a", PREFIX):
            assert (load.requests, load.queued_tokens) == (2, 1)
        assert router.ledger.hints(prompt).tokens(load) == 2000
    assert (load.requests, load.queued_tokens, router.ledger.hints(prompt).tokens(load)) == (
        0,
        0,
        0,
    )
