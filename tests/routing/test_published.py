import pytest

from kvatlas.routing.router import Router
from tests.support.routing import PREFIX, decide, decoding, occupy, send


def test_round_robin_heeds_neither_cache_nor_load():
    router = Router("round-robin")
    decoding(router, "c", 5)
    assert [send(router, "abc", PREFIX, {"b": 1900}).worker for _ in range(6)] == [*"abcabc"]


def test_least_load_counts_others_requests_too_and_ignores_the_cache():
    router = Router("least-load")
    router.ledger.reported("a", 3)
    assert [send(router, "ab", PREFIX, {"a": 1900}).worker for _ in range(4)] == [*"bbba"]


@pytest.mark.parametrize(
    ("requests", "queued", "winner"),
    [(7, 0, "warm"), (9, 0, "cold"), (0, 700, "warm"), (0, 900, "cold")],
)
def test_lmetric_takes_the_lowest_product(requests, queued, winner):
    router = Router("lmetric")
    decoding(router, "warm", requests)
    occupy(router, "warm", queued)
    booking, scores = decide(router, ["cold", "warm"], PREFIX, {"warm": 1800})
    assert [score.cost for score in scores] == [2000, (queued + 200) * (requests + 2)]
    assert booking.worker == winner


@pytest.mark.parametrize("policy", ["lmetric", "llm-d", "trtllm"])
def test_a_burst_with_a_new_prefix_scatters(policy):
    router = Router(policy)
    assert len({send(router, "abcd", [*PREFIX, n]).worker for n in range(4)}) == 4


def test_dynamo_gives_the_costs_that_its_own_router_gave():
    """In blocks, for a prompt of ten."""
    router = Router("dynamo")

    def cost(cached_blocks):
        booking, [score] = decide(router, "a", range(160), {"a": 16 * cached_blocks})
        booking.close()
        return score.cost / 16

    assert [cost(0), cost(4), cost(6)] == [20, 16, 14]
    unrelated = send(router, "a", [7] * 80)
    assert cost(6) == 24
    unrelated.prefilled(0)
    assert cost(6) == 19


@pytest.mark.parametrize(
    ("cached", "queued", "winner"),
    [(1600, 1700, "warm"), (1599, 1700, "cold"), (1599, 1500, "warm"), (1600, 1900, "cold")],
)
def test_llm_d_sticks_to_four_fifths_of_a_prompt_for_18_seconds(cached, queued, winner):
    router = Router("llm-d")
    occupy(router, "warm", 100).prefilled(1)
    occupy(router, "warm", queued)
    assert send(router, ["cold", "warm"], PREFIX, {"warm": cached}).worker == winner


@pytest.mark.parametrize(("requests", "winner"), [(7, "warm"), (9, "cold")])
def test_trtllm_trades_a_block_for_four_requests(requests, winner):
    router = Router("trtllm")
    decoding(router, "warm", requests)
    assert send(router, ["cold", "warm"], PREFIX, {"warm": 64}).worker == winner
