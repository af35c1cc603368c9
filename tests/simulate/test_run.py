from dataclasses import replace

import pytest

from kvatlas.simulate.requests import TraceRequest
from kvatlas.simulate.reuse import assign_sessions, assign_tenants, ceiling
from kvatlas.simulate.run import simulate
from kvatlas.simulate.settings import EngineConfig, FleetConfig, ModelLayout
from kvatlas.simulate.workloads import WORKLOADS, generate

ONE_WORKER = FleetConfig(workers=1)
SIMPLE_COSTS = EngineConfig(
    step_seconds=0.1, prefill_rate=1000, attention_tokens=1e15, read_rate=1e15
)


def request(at, *segments, output=1, session=None):
    return TraceRequest(at, 512 * len(segments), output, [*segments], session)


def run(requests, fleet=ONE_WORKER, engine=SIMPLE_COSTS, policy="kvatlas"):
    return simulate(requests, fleet, engine, policy)


def test_a_lone_request_takes_what_the_cost_model_says():
    engine = replace(SIMPLE_COSTS, attention_tokens=512, read_rate=10_290, batch_tokens=600)
    result = run([request(0, 1, 2, output=11)], engine=engine)
    assert result.ttft_mean == pytest.approx(2 * 0.1 + 2 * 1.024)
    assert result.tpot_mean == pytest.approx(0.1 + 0.001 + 0.1)


def test_a_prefill_joins_the_next_step_and_stalls_the_answer_in_progress():
    """The first request's steps end at 0.612, 0.713, 0.814, and so on."""
    result = run([request(0, 1, output=11), request(0.75, 2)])
    assert result.ttft_mean == pytest.approx((0.612 + (0.814 - 0.75 + 0.101 + 0.512)) / 2)
    assert result.tpot_mean == pytest.approx(0.101 + 0.512 / 10)


@pytest.mark.parametrize(
    ("fleet", "engine"),
    [
        (replace(ONE_WORKER, cache_tokens=1000), SIMPLE_COSTS),
        (ONE_WORKER, replace(SIMPLE_COSTS, batch_requests=1)),
    ],
)
def test_a_request_waits_for_the_pages_or_the_batch_slot_of_a_decoding_request(fleet, engine):
    result = run([request(0, 1, output=11), request(0.75, 2)], fleet, engine)
    assert result.ttft_mean == pytest.approx((0.612 + (0.612 + 1.01 - 0.75 + 0.612)) / 2)


def test_an_answer_without_pages_waits_for_them():
    requests = [request(0, 1, output=201), request(0, 2, output=201)]
    roomy, tight = (run(requests, replace(ONE_WORKER, cache_tokens=size)) for size in (2000, 1300))
    assert roomy.tpot_mean == pytest.approx(0.102)
    assert tight.refused == 0
    assert tight.tpot_mean > 0.15


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("tenants", [1, 5])
def test_one_unlimited_cache_reaches_the_ceiling(name, tenants):
    requests = generate(name, 100)
    result = run(
        requests, FleetConfig(workers=1, cache_tokens=None, tenants=tenants), EngineConfig()
    )
    assert (
        result.hit_rate
        == ceiling(requests, assign_tenants(assign_sessions(requests), tenants), 16)
        > 0.05
    )


def test_the_ceiling_counts_whole_blocks_of_prefixes_without_the_last_token():
    requests = [
        request(0, 1, 2),
        request(1, 3, 2),
        request(2, 1, 2),
        TraceRequest(3, 600, 1, [1, 2]),
    ]
    assert ceiling(requests, [0] * 4, 16) == (1008 + 592) / 3672
    assert ceiling(requests, [0, 0, 1, 0], 16) == 592 / 3672


def test_a_conversation_keeps_its_tenant_but_a_system_prompt_has_many():
    openings = [request(n, 0, 100 + n) for n in range(20)]
    replies = [request(20 + n, 0, 100 + n, 200 + n) for n in range(20)]
    tenants = assign_tenants(assign_sessions(openings + replies), 1000)
    assert tenants[:20] == tenants[20:]
    assert len(set(tenants)) > 15
    named = assign_tenants(assign_sessions([request(n, n, session=n % 2) for n in range(4)]), 1000)
    assert named[0] == named[2] != named[1] == named[3]


def test_the_host_gives_back_what_the_device_lost_and_takes_time():
    requests = [request(0, 1, 2), request(10, 3, 4), request(20, 1, 2, 5)]
    small = replace(ONE_WORKER, cache_tokens=1536)
    assert run(requests, small).hit_rate == 512 / 3584
    fast, slow = (
        run(requests, replace(small, host_tokens=4096), replace(SIMPLE_COSTS, host_rate=rate))
        for rate in (1e15, 512)
    )
    assert (slow.hit_rate, slow.host_hit_rate) == (1024 / 3584, 512 / 3584)
    assert slow.ttft_mean - fast.ttft_mean == pytest.approx(1 / 3)


def test_a_mamba_model_cannot_resume_at_a_branch_until_a_second_request_has_shown_it():
    requests = [request(10 * n, 0, n, n) for n in (1, 2, 3)]
    hits = [
        run(requests, replace(ONE_WORKER, layout=layout)).hit_rate * 9 for layout in ModelLayout
    ]
    assert hits == pytest.approx([2, 2, 1])


@pytest.mark.parametrize("layout", ModelLayout)
def test_every_layout_resumes_a_conversation_from_the_host(layout):
    turns = [(0, 2300, [1, 2, 3, 4, 5]), (10, 4000, range(10, 18)), (20, 2800, [1, 2, 3, 4, 6, 7])]
    requests = [TraceRequest(at, length, 1, [*segments]) for at, length, segments in turns]
    engine = replace(SIMPLE_COSTS, window=600, tokens_per_state=1024)
    fleet = FleetConfig(workers=1, cache_tokens=4096, host_tokens=8192, layout=layout)
    assert run(requests, fleet, engine).hit_rate == 2048 / 9100


@pytest.mark.parametrize(("lag", "hits"), [(1, 512), (100, 0)])
def test_the_router_knows_only_what_events_have_told_it(lag, hits):
    requests = [request(0, 1), request(10, 1, 2)]
    assert (
        run(requests, FleetConfig(workers=2), replace(SIMPLE_COSTS, event_lag=lag)).hit_rate
        == hits / 1536
    )


@pytest.mark.parametrize("layout", ModelLayout)
def test_an_overloaded_fleet_with_little_memory_serves_all_that_fit(layout):
    requests = generate("chat", 150)
    fleet = FleetConfig(workers=2, cache_tokens=6144, host_tokens=9000, layout=layout, rate=1000)
    result = run(
        requests, fleet, EngineConfig(batch_tokens=1024, window=256, tokens_per_state=2000)
    )
    too_long = sum(turn.input_length + turn.output_length > 6145 for turn in requests)
    assert result.refused == too_long > 0
    assert result.utilization > 1


def test_runs_repeat_exactly_and_the_default_policy_beats_one_that_ignores_caches():
    requests = generate("agent", 200)
    fleet = FleetConfig(workers=4, rate=5)
    default, repeated, least_load = (
        run(requests, fleet, EngineConfig(), policy)
        for policy in ("kvatlas", "kvatlas", "least-load")
    )
    assert default == repeated
    assert default.ttft_mean < 0.8 * least_load.ttft_mean
