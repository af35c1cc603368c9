from dataclasses import replace

import pytest

from kvatlas.simulate.requests import TraceRequest
from kvatlas.simulate.run import simulate
from kvatlas.simulate.settings import EngineConfig, FleetConfig
from kvatlas.simulate.workloads import generate

CLOSED = FleetConfig(workers=1, closed_loop=True)
SLOW = EngineConfig(step_seconds=1, prefill_rate=1e15, attention_tokens=1e15, read_rate=1e15)


def request(at, *segments, output=10, **fields):
    return TraceRequest(at, 512 * len(segments), output, [*segments], **fields)


def run(requests, fleet, engine=SLOW):
    return simulate(requests, fleet, engine, "kvatlas")


def test_a_turn_waits_for_the_previous_answer_and_then_for_its_pause():
    turns = [request(0, 1), request(3, 1, 2), request(4, 1, 2, 3, pause=20)]
    closed = run(turns, CLOSED)
    assert closed.session_max == pytest.approx(10 + 3 + 10 + 20 + 10)
    assert (closed.throughput, closed.output_tokens_per_second) == pytest.approx((3 / 53, 30 / 53))
    assert run(turns, FleetConfig(workers=1)).session_max < 16


def test_a_number_of_sessions_starts_each_further_one_when_another_ends():
    sessions = [request(number / 100, number) for number in range(6)]
    assert run(sessions, replace(CLOSED, sessions=1)).throughput == pytest.approx(6 / 60)


def test_a_refused_request_is_sent_again_and_its_whole_wait_counts():
    requests = [request(0, number, output=100) for number in range(8)]
    fleet = FleetConfig(workers=1, queue_seconds=30)
    result = run(requests, fleet, replace(SLOW, batch_requests=1))
    assert result.queue_refusals > 0
    assert result.queue_wait_max == pytest.approx(30)
    assert result.ttft_mean >= 350


def test_the_queue_keeps_a_high_priority_quick_under_overload():
    requests = generate("chat", 300)
    fleet = FleetConfig(workers=1, rate=100, high_share=0.05, low_share=0.95)
    engine = EngineConfig(batch_requests=8, block_size=128)
    without, queued = (run(requests, replace(fleet, queue_seconds=s), engine) for s in (0, 1000))
    assert queued.ttft_p50_by_priority["high"] < without.ttft_p50_by_priority["high"] / 10
    assert queued.throughput > 0.95 * without.throughput


def test_agents_that_need_twice_the_cache_thrash_only_without_the_queue():
    requests = [
        request(2 * turn, *range(1000 * agent, 1000 * agent + 40 + turn), session=agent)
        for turn in range(12)
        for agent in range(16)
    ]
    fleet = replace(CLOSED, workers=2, cache_tokens=4 * 46 * 512)
    engine = EngineConfig(block_size=512)
    without, queued = (run(requests, replace(fleet, queue_seconds=s), engine) for s in (0, 600))
    assert queued.throughput > 1.4 * without.throughput
    assert queued.hit_rate > without.hit_rate + 0.4
    assert queued.queue_refusals == 0


@pytest.mark.parametrize("name", ["chat", "agent", "documents"])
def test_without_pressure_the_queue_changes_nothing(name):
    requests = generate(name, 200)
    engine = EngineConfig(block_size=128)
    without, queued = (run(requests, FleetConfig(queue_seconds=s), engine) for s in (0, 60))
    assert queued == without
