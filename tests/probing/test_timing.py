import itertools
import math

import pytest

from kvatlas.engines import ENGINES
from kvatlas.engines.prometheus import read_hit_totals
from kvatlas.probing.timing import p_faster


def test_the_chance_is_the_share_of_orders_that_look_as_fast():
    splits = [
        (some, [n for n in range(10) if n not in some])
        for some in itertools.combinations(range(10), 5)
    ]
    chances = [p_faster(*split) for split in splits]
    for chance in set(chances):
        assert sum(one <= chance for one in chances) / len(chances) == pytest.approx(chance)
    assert min(chances) == 1 / math.comb(10, 5)


def test_equal_times_are_not_faster():
    assert p_faster([1.0] * 20, [1.0] * 20) == 1


def test_counters_are_summed_over_engines_and_tiers():
    metrics = b"""# HELP vllm:prefix_cache_hits_total 7
vllm:prefix_cache_queries_total{engine="0"} 1.5e+06
vllm:prefix_cache_queries_total{engine="1"} 10.0
vllm:prefix_cache_queries_created{engine="1"} 1.7e+09
vllm:prefix_cache_hits_total{model_name="a} 5"} 32.0\r
vllm:external_prefix_cache_hits_total 16
vllm:external_prefix_cache_queries_total 100
"""
    names = [engine.metrics for engine in ENGINES.values()]
    assert read_hit_totals(metrics, names)[:2] == (1_500_010, 48)
    assert read_hit_totals(b"other 1", names) is None
