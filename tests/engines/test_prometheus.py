import pytest

from kvatlas.engines import ENGINES
from kvatlas.engines.prometheus import MetricSample, read_hit_totals, read_load, read_samples

VLLM = ENGINES["vllm"].metrics
SGLANG = ENGINES["sglang"].metrics


def test_only_samples_with_exactly_the_wanted_name_are_read():
    text = b'a 1\n# HELP a a 9\nab 2\nba 3\na{x="} 4",y="\\""} 5e0 1700000000\r\n'
    assert read_samples(text, ("a",)) == [
        MetricSample("a", {}, 1),
        MetricSample("a", {"x": "} 4", "y": '"'}, 5),
    ]


@pytest.mark.parametrize(
    "line", [b"a NaN", b"a +Inf", b"a -1", b"a x", b"a ", b'a{x="1} 1', b'a{x="\xff"} 1', b"a{"]
)
def test_a_bad_sample_does_not_hide_the_next(line):
    assert read_samples(line + b"\na 2\n", ("a",)) == [MetricSample("a", {}, 2)]


def test_load_is_summed_by_rank():
    text = b"""vllm:num_requests_running{engine="0"} 2.0
vllm:num_requests_waiting{engine="0"} 3.0
vllm:num_requests_waiting_by_reason{engine="0"} 3.0
vllm:num_requests_running{engine="1"} 1.0
vllm:num_requests_waiting{engine="1"} 1e20
"""
    assert read_load(text, VLLM).requests_by_rank == {0: 5, 1: 1}
    assert read_load(text, SGLANG).requests_by_rank == {}


def test_a_gauge_that_tensor_parallel_parts_repeat_counts_once():
    text = b"""sglang:num_running_reqs{dp_rank="1",tp_rank="0"} 4.0
sglang:num_running_reqs{dp_rank="1",tp_rank="1"} 4.0
sglang:num_queue_reqs{dp_rank="1",tp_rank="0"} NaN
"""
    assert read_load(text, SGLANG).requests_by_rank == {1: 4}


def test_the_start_time_is_read_if_it_is_there():
    assert read_load(b"process_start_time_seconds 1.5e+09\n", VLLM).start_time == 1.5e9
    assert read_load(b"", VLLM).start_time is None


def test_hits_are_summed_over_ranks_and_tiers():
    text = b"""vllm:prefix_cache_queries_total{engine="0"} 100
vllm:prefix_cache_queries_total{engine="1"} 50
vllm:prefix_cache_hits_total{engine="0"} 32
vllm:external_prefix_cache_hits_total{engine="0"} 16
"""
    assert read_hit_totals(text, [SGLANG, VLLM]) == (150, 48, False)
    assert read_hit_totals(text, [SGLANG]) is None


def test_counters_of_blocks_are_marked_as_inexact():
    text = b"trtllm_kv_cache_reused_blocks_total 1\n"
    assert read_hit_totals(text, [ENGINES["trtllm"].metrics]).in_blocks
