import json

import pytest
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.routing.policies import DEFAULT_POLICY
from kvatlas.simulate.requests import TraceRequest
from kvatlas.simulate.run import simulate
from kvatlas.simulate.settings import EngineConfig, FleetConfig, ModelLayout
from kvatlas.simulate.workloads import generate

ENGINE = EngineConfig()


def run(requests, **fleet):
    return simulate(requests, FleetConfig(**fleet), ENGINE, DEFAULT_POLICY)


def test_a_handoff_takes_its_prefill_its_transfer_and_two_steps_of_the_decoder():
    requests = [TraceRequest(0, 1024, 2, [0, 1])]
    alone = run(requests, workers=1)
    split = run(requests, workers=2, prefill_workers=1, remote_prefill="always", link_rate=1024)
    added = (
        1 + ENGINE.transfer_seconds + 2 * ENGINE.step_seconds + ENGINE.prefill_seconds(1023, 1024)
    )
    assert split.ttft_mean == pytest.approx(alone.ttft_mean + added)
    assert (split.handoff_share, split.moved_tokens, split.hit_rate) == (1, 1024, 0)


def test_a_transfer_moves_only_what_the_decoder_lacks_and_transfers_queue_on_a_link():
    turns = [TraceRequest(0, 1024, 1, [0, 1]), TraceRequest(50, 1536, 1, [0, 1, 2])]
    fleet = {"workers": 2, "prefill_workers": 1, "remote_prefill": "always", "link_rate": 100}
    assert run(turns, **fleet).moved_tokens == 1536
    burst = [TraceRequest(0, 500, 1, [number]) for number in range(3)]
    assert run(burst, **fleet).ttft_mean == pytest.approx(10, abs=0.3)


def test_pinned_pages_hold_up_a_prefiller_until_its_decoder_has_read_them():
    pair = [TraceRequest(0, 500, 1, [0]), TraceRequest(1, 500, 1, [1])]
    fleet = {"workers": 2, "prefill_workers": 1, "remote_prefill": "always", "link_rate": 100}
    roomy, cramped = (run(pair, **fleet, cache_tokens=size) for size in (10_000, 600))
    second_prefill = ENGINE.step_seconds + ENGINE.prefill_seconds(0, 500)
    assert cramped.ttft_mean - roomy.ttft_mean == pytest.approx(second_prefill / 2, abs=0.01)


@pytest.mark.parametrize("layout", ModelLayout)
def test_a_pull_counts_as_a_hit(layout):
    turns = [TraceRequest(0, 1025, 1, [0, 1, 2]), TraceRequest(50, 1536, 1, [0, 1, 3])]
    result = run(turns, workers=2, pull="always", layout=layout)
    assert (result.pull_share, result.moved_tokens) == (0.5, 1024)
    assert result.hit_rate == pytest.approx(1024 / 2561)


def test_auto_learns_to_avoid_a_slow_link_and_uses_a_fast_one():
    requests = generate("documents", 200)
    fleet = {"workers": 4, "prefill_workers": 2, "rate": 1}
    slow, fast = (run(requests, **fleet, link_rate=rate) for rate in (1000, 10**6))
    assert slow.handoff_share < 0.1 < fast.handoff_share


def test_the_command_compares_splits_and_rules():
    arguments = "simulate chat --requests 60 --workers 3 --policy kvatlas --prefill-workers 0,1,2"
    arguments = [*arguments.split(), "--remote-prefill", "auto,Dynamo"]
    text = CliRunner().invoke(app, arguments).stdout
    assert text.count("Best number of prefill workers") == 2
    points = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["points"]
    shares = [point["policies"]["kvatlas"]["handoff_share"] for point in points]
    assert shares[:2] == [0, 0]
    assert shares[3] > 0


def test_a_fleet_needs_a_decoder():
    result = CliRunner().invoke(app, ["simulate", "chat", "--workers=2", "--prefill-workers=2"])
    assert result.exit_code == 2
    assert "--prefill-workers" in result.stderr
