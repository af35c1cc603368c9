from collections import Counter

import pytest

from kvatlas import Prompt
from kvatlas.routing.ledger import Ledger
from kvatlas.routing.lmetric import Candidate, route
from tests.support.wire import PLAIN, scope

PREFIX = list(range(2000))


def send(ledger, workers, tokens, cached=(), owner=PLAIN):
    prompt, cached = Prompt(tokens, owner), dict(cached)
    return route(ledger, [Candidate(w, len(tokens), cached.get(w, 0), prompt) for w in workers])


def occupy(ledger, worker, requests, queued):
    for n in range(requests):
        ledger.book(worker, 0 if n else queued, ledger.hints(None))


@pytest.mark.parametrize(
    ("requests", "queued", "winner"),
    [(0, 0, "warm"), (8, 0, "warm"), (10, 0, "cold"), (1, 700, "warm"), (1, 900, "cold")],
)
def test_the_lowest_product_wins(requests, queued, winner):
    """The cold worker costs 2000, and the warm one (queued + 200) x (requests + 1)."""
    ledger = Ledger()
    occupy(ledger, "warm", requests, queued)
    assert send(ledger, ["cold", "warm"], PREFIX, {"warm": 1800}).worker == winner


def test_idle_workers_take_turns():
    ledger, chosen = Ledger(), ""
    for _ in range(6):
        with send(ledger, "abc", PREFIX) as booking:
            chosen += booking.worker
    assert chosen == "abcabc"


@pytest.mark.parametrize(
    ("fleet", "burst", "shares"), [(2, 8, [4, 4]), (8, 9, [3] * 3), (32, 25, [5] * 5)]
)
def test_a_burst_with_a_new_prefix_neither_scatters_nor_piles_up(fleet, burst, shares):
    ledger, workers = Ledger(), [str(n) for n in range(fleet)]
    chosen = Counter(send(ledger, workers, PREFIX + [n] * 20).worker for n in range(burst))
    assert list(chosen.values()) == shares


def test_a_burst_of_other_tenants_shares_nothing_and_spreads_evenly():
    ledger = Ledger()
    chosen = {send(ledger, "abcdefgh", PREFIX, owner=scope(salt=str(n))).worker for n in range(8)}
    assert len(chosen) == 8


def test_a_prefix_in_flight_is_queued_once():
    ledger = Ledger()
    send(ledger, "a", PREFIX)
    send(ledger, "a", [*PREFIX, 1, 2, 3])
    assert ledger.load("a").queued_tokens == 2003


def test_load_and_hints_end_with_the_request():
    ledger, prompt = Ledger(), Prompt(PREFIX, PLAIN)
    load = ledger.load("a")
    with send(ledger, "a", PREFIX, {"a": 500}) as first:
        assert (load.requests, load.queued_tokens) == (1, 1500)
        first.prefilled()
        first.prefilled()
        with send(ledger, "a", PREFIX):
            assert (load.requests, load.queued_tokens) == (2, 1)
        assert ledger.hints(prompt).tokens(load) == 2000
    assert (load.requests, load.queued_tokens, ledger.hints(prompt).tokens(load)) == (0, 0, 0)
