import json
import re
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.routing.router import POLICIES

LONE = '{"timestamp": 0, "input_length": 100, "output_length": 1, "hash_ids": [1]}'


def invoke(*args):
    return CliRunner().invoke(app, ["simulate", *map(str, args)])


def test_json_has_each_policys_figures_and_progress_stays_out_of_it():
    result = invoke("chat", "--requests", 30, "--workers", 2, "--cache-tokens", 50000, "--json")
    data = json.loads(result.stdout)
    assert data["simulated"] is True
    assert [*data["policies"]] == [*POLICIES]
    for figures in data["policies"].values():
        assert 0 < figures["hit_rate"] <= data["ceiling"]
        assert 0 < figures["ttft_p50"] <= figures["ttft_p90"] <= figures["ttft_p99"]
        assert 0 < figures["ttft_mean"] < figures["ttft_p99"]
    assert "Run 7 of 7" in result.stderr


def test_a_sweep_runs_every_combination_and_shows_what_isolation_costs():
    options = ["--requests=40", "--policy=LMetric", "--tenants=1,50", "--cache-tokens=0.1M,inf"]
    points = json.loads(invoke("chat", *options, "--json").stdout)["points"]
    settings = [(point["fleet"]["cache_tokens"], point["fleet"]["tenants"]) for point in points]
    assert settings == [(100_000, 1), (100_000, 50), (None, 1), (None, 50)]
    shared, apart = (point["policies"]["lmetric"]["hit_rate"] for point in points[:2])
    assert apart <= points[1]["ceiling"] < shared
    text = invoke("chat", *options).stdout
    assert "simulated" in text
    assert re.search(rf"lmetric +100,000 +50 +{apart:.1%}", text)


def test_the_report_stands_alone_and_keeps_a_name_as_text(tmp_path):
    (trace := tmp_path / "<script>a&b.jsonl").write_text(LONE)
    assert invoke(trace, "--workers", "1,2", "--html", tmp_path / "out.html").exit_code == 0
    page = (tmp_path / "out.html").read_text("utf-8")
    assert "&lt;script&gt;a&amp;b.jsonl" in page
    assert not re.search("<script|src=|href=|url[(]", page)
    charts = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page)]
    assert len(charts) == 2 + 2 * 4
    assert [line.findtext("title") for line in charts[1].iter("polyline")] == [*POLICIES][::-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--workers 0", "from 1 to 1,024"),
        ("--workers 2.5", "whole number"),
        ("--cache-tokens 1,000,000", "write a million as"),
        ("--cache-tokens 64", "no request fits"),
        ("--cache-tokens 200 --layout mamba", "a block has 512"),
        ("--layout dense", "full, window, mamba"),
        ("--policy random", "one of kvatlas"),
        ("--rate nan", "requests a second"),
        ("--rate 5", "one timestamp"),
        ("--prefill-rate nan", "must be from"),
        ("--html missing/out.html", "no folder"),
        ("--workers 1,2,3,4,5,6 --tenants 1,2,3,4,5,6 --host-tokens 0,1k,2k,3k,4k,5k", "limit"),
    ],
)
def test_bad_options_are_refused_with_the_cause(tmp_path, options, message):
    (trace := tmp_path / "trace").write_text(LONE)
    result = invoke(trace, *options.split())
    assert result.exit_code in (1, 2)
    assert message in result.stderr


def test_a_missing_trace_is_named():
    result = invoke("chats")
    assert result.exit_code == 1
    assert "chats: No such file" in result.stderr
