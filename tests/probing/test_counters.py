import pytest

from kvatlas.probing.counters import HitCounterReader


def reader_of(*pages):
    """Return a reader whose scrapes give these pages in turn."""
    remaining = iter(pages)

    async def scrape():
        return next(remaining)

    return HitCounterReader(scrape)


def page(queried, hit):
    return b"vllm:prefix_cache_queries_total %d\nvllm:prefix_cache_hits_total %d" % (queried, hit)


async def test_counters_are_summed_over_engines_and_tiers():
    metrics = b"""# HELP vllm:prefix_cache_hits_total 7
vllm:prefix_cache_queries_total{engine="0"} 1.5e+06
vllm:prefix_cache_queries_total{engine="1"} 10.0
vllm:prefix_cache_queries_created{engine="1"} 1.7e+09
vllm:prefix_cache_hits_total{model_name="a} 5"} 32.0\r
vllm:external_prefix_cache_hits_total 16
vllm:external_prefix_cache_queries_total 100
"""
    totals = await reader_of(metrics).totals()
    assert (totals.queried, totals.hit) == (1_500_010, 48)


async def test_a_page_without_counters_is_not_read_again():
    reader = reader_of(b"other 1", page(1, 1))
    assert await reader.totals() is None
    assert await reader.totals() is None


async def test_a_request_that_is_counted_late_is_waited_for():
    reader = reader_of(page(500, 50), page(500, 50), page(600, 114))
    rise = await reader.rise(await reader.totals(), 100)
    assert (rise.queried, rise.hit) == (100, 64)


@pytest.mark.parametrize("after", [page(601, 114), page(100, 64)], ids=["other traffic", "restart"])
async def test_a_change_that_is_not_the_requests_alone_is_discarded(after):
    reader = reader_of(page(500, 50), after)
    assert await reader.rise(await reader.totals(), 100) is None
