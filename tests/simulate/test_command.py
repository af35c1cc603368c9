import io
import json
import re
import sys
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.routing.policies import POLICIES
from kvatlas.simulate.progress import SweepProgress

ONE_REQUEST = '{"timestamp": 0, "input_length": 100, "output_length": 1, "hash_ids": [1]}'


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
    shared, isolated = (point["policies"]["lmetric"]["hit_rate"] for point in points[:2])
    assert isolated <= points[1]["ceiling"] < shared
    text = invoke("chat", *options).stdout
    assert "simulated" in text
    assert re.search(rf"lmetric +100,000 +50 +{isolated:.1%}", text)


def test_the_report_stands_alone_and_keeps_a_name_as_text(tmp_path):
    trace = tmp_path / "<script>a&b.jsonl"
    trace.write_text(ONE_REQUEST)
    assert invoke(trace, "--workers", "1,2", "--html", tmp_path / "out.html").exit_code == 0
    page = (tmp_path / "out.html").read_text("utf-8")
    assert "&lt;script&gt;a&amp;b.jsonl" in page
    assert not re.search("<script|src=|href=|url[(]", page)
    charts = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page)]
    assert len(charts) == 2 + 2 * 4
    assert [line.findtext("title") for line in charts[1].iter("polyline")] == [*POLICIES][::-1]


def test_the_table_and_the_report_say_what_is_invented_and_reimplemented(tmp_path):
    report = tmp_path / "out.html"
    result = invoke("chat", "--requests=5", "--html", report)
    for text in (result.stdout, report.read_text("utf-8")):
        assert "invented" in text
        assert "our reimplementations" in text


def test_a_narrow_terminal_gets_the_whole_table_and_a_name_stays_text(tmp_path, monkeypatch):
    trace = tmp_path / "[red]a\x1b[2J.jsonl"
    trace.write_text(ONE_REQUEST)
    wide = invoke(trace)
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    narrow = invoke(trace)
    assert narrow.stdout == wide.stdout
    assert re.search(r"(?m)^Policy +Hit rate .* Utilization$", narrow.stdout)
    assert r"[red]a\x1b[2J.jsonl" in narrow.stdout
    assert narrow.stderr.startswith("Run 1 of 7, kvatlas: 0%\n")


@pytest.mark.parametrize(("terminal", "is_redrawn"), [("xterm", True), ("dumb", False)])
def test_progress_is_redrawn_only_on_a_terminal_that_can_do_so(monkeypatch, terminal, is_redrawn):
    stderr = io.StringIO()
    stderr.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setenv("TERM", terminal)
    with SweepProgress(runs=2, requests_per_run=1) as progress:
        progress.advance("kvatlas")
        progress.advance("lmetric")
    assert "Run 2 of 2, lmetric: 0%" in stderr.getvalue()
    assert ("\x1b" in stderr.getvalue()) is is_redrawn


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
    trace = tmp_path / "trace"
    trace.write_text(ONE_REQUEST)
    result = invoke(trace, *options.split())
    assert result.exit_code in (1, 2)
    assert message in result.stderr


def test_a_missing_trace_is_named():
    result = invoke("chats")
    assert result.exit_code == 1
    assert "chats: No such file" in result.stderr


def test_a_reports_fleets_share_one_scale_and_a_sorted_axis_under_a_summary(tmp_path):
    options = ["--requests=150", "--rate=60", "--policy=kvatlas", "--workers=2,1,4", "--json"]
    result = invoke("chat", *options, "--html", tmp_path / "out.html")
    means = [one["policies"]["kvatlas"]["ttft_mean"] for one in json.loads(result.stdout)["points"]]
    page = (tmp_path / "out.html").read_text("utf-8")
    charts = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page)]
    assert [text.text for text in charts[0].iter("text")][:4] == ["Workers", "1", "2", "4"]
    widths = [float(chart.find("rect").get("width")) for chart in charts[3::4]]
    expected = [max(widths) * mean / max(means) for mean in means]
    assert widths == pytest.approx(expected, abs=0.1)
    assert re.search("best mean time to the first token was .*workers 4.*worst .*workers 1", page)
    assert all(text in page for text in ("The ceiling is", "Utilization is", "Costs (invented)"))
