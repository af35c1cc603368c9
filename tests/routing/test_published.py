import pytest

from tests.support.routing import PREFIX, RoutedFleet


def cold_and_warm(policy, cached_tokens):
    fleet = RoutedFleet(["cold", "warm"], policy)
    fleet.cache("warm", PREFIX[:cached_tokens])
    return fleet


def test_round_robin_heeds_neither_cache_nor_load():
    fleet = RoutedFleet("abc", "round-robin")
    fleet.cache("b", PREFIX[:1900])
    fleet.decoding("c", 5)
    assert [fleet.send(PREFIX).worker for _ in range(6)] == [*"abcabc"]


def test_least_load_counts_others_requests_too_and_ignores_the_cache():
    fleet = RoutedFleet("ab", "least-load")
    fleet.cache("a", PREFIX[:1900])
    fleet.router.report_load("a", 3, 0)
    assert [fleet.send(PREFIX).worker for _ in range(4)] == [*"bbba"]


@pytest.mark.parametrize(
    ("requests", "queued", "winner"),
    [(7, 0, "warm"), (9, 0, "cold"), (0, 700, "warm"), (0, 900, "cold")],
)
def test_lmetric_takes_the_lowest_product(requests, queued, winner):
    fleet = cold_and_warm("lmetric", 1800)
    fleet.decoding("warm", requests)
    fleet.occupy("warm", queued)
    sent = fleet.send(PREFIX)
    assert sent.costs == [2000, (queued + 200) * (requests + 2)]
    assert sent.worker == winner


@pytest.mark.parametrize("policy", ["lmetric", "llm-d", "trtllm"])
def test_a_burst_with_a_new_prefix_scatters(policy):
    fleet = RoutedFleet("abcd", policy)
    assert len({fleet.send([*PREFIX, n]).worker for n in range(4)}) == 4


def test_dynamo_gives_the_costs_that_its_own_router_gave():
    """The costs are in blocks, for a prompt of ten blocks."""
    fleet = RoutedFleet("a", "dynamo", block_size=16)

    def cost(cached_blocks):
        fleet.clear("a")
        if cached_blocks:
            fleet.cache("a", range(16 * cached_blocks))
        sent = fleet.send(range(160))
        sent.release()
        return sent.costs[0] / 16

    assert [cost(0), cost(4), cost(6)] == [20, 16, 14]
    unrelated = fleet.send([7] * 80)
    assert cost(6) == 24
    unrelated.first_token(0)
    assert cost(6) == 19


@pytest.mark.parametrize(
    ("cached", "queued", "winner"),
    [(1600, 1700, "warm"), (1599, 1700, "cold"), (1599, 1500, "warm"), (1600, 1900, "cold")],
)
def test_llm_d_sticks_to_four_fifths_of_a_prompt_for_18_seconds(cached, queued, winner):
    fleet = cold_and_warm("llm-d", cached)
    fleet.occupy("warm", 100).first_token(1)
    fleet.occupy("warm", queued)
    assert fleet.send(PREFIX).worker == winner


@pytest.mark.parametrize(("requests", "winner"), [(7, "warm"), (9, "cold")])
def test_trtllm_trades_a_block_for_four_requests(requests, winner):
    fleet = cold_and_warm("trtllm", 64)
    fleet.decoding("warm", requests)
    assert fleet.send(PREFIX).worker == winner
