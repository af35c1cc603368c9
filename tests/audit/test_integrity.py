"""The integrity check, on our own worker with faults put in."""

import asyncio
import json
import signal
import sys

import aiohttp
import pytest
from typer.testing import CliRunner

from kvatlas.audit.checks import AuditCheck
from kvatlas.audit.run import AuditSettings, audit
from kvatlas.cli import app
from kvatlas.probing.answers import largest_gap, read_answer
from kvatlas.probing.integrity import check
from kvatlas.worker.memory import CacheSizes, KvTensors
from tests.support import corruptions
from tests.support.rewriter import rewriter
from tests.support.transfers import ALWAYS, nixl
from tests.support.workers import HYBRID


async def integrity_of(url, on_progress=lambda line: None, **settings):
    report = await audit(AuditSettings(url, checks=[AuditCheck.INTEGRITY], **settings), on_progress)
    return report, report.as_json()["integrity"][0]


def shapes(result, verdict):
    return {one["shape"] for one in result["shapes"] if one["verdict"] == verdict}


async def test_our_hybrid_worker_is_sound_in_every_shape_and_within_the_stated_budget(cluster):
    progress = []
    report, result = await integrity_of(await cluster.own_worker(**HYBRID), progress.append)
    assert (report.exit_code, report.as_json()["verdict"]) == (0, "sound")
    assert result["layout"]["match_unit"] == 8
    assert result["tolerance"]["is_float32"]
    assert [one["verdict"] for one in result["shapes"]] == ["sound"] * 4
    usual, _ = check.most_requests(evicts=False)
    assert f"up to {usual} requests" in progress[0]
    assert report.budget.requests <= usual


async def test_a_state_under_a_later_position_is_found_and_can_be_reproduced(cluster, monkeypatch):
    corruptions.publish_a_state_under_a_later_position(monkeypatch)
    url = await cluster.own_worker(**HYBRID)
    report, result = await integrity_of(url)
    assert (report.exit_code, result["verdict"]) == (1, "corrupt")
    assert report.budget.requests <= check.most_requests(evicts=False)[1]
    assert "curl -s" in report.as_text()

    finding = next(one for one in result["shapes"] if one["verdict"] == "corrupt")
    answers = []
    async with aiohttp.ClientSession(await cluster.own_worker(**HYBRID)) as session:
        for request in finding["requests"]:
            async with session.post(request["path"], json=request["body"]) as response:
                answers.append(read_answer(await response.read()).logprobs)
    assert largest_gap(*answers[-2:]) >= result["tolerance"]["fault"]


@pytest.mark.parametrize("is_faulty", [False, True])
async def test_lost_bookkeeping_after_an_external_resume_is_found(cluster, monkeypatch, is_faulty):
    corruptions.update_only_changed_table_entries(monkeypatch)
    if is_faulty:
        corruptions.skip_bookkeeping_on_an_external_resume(monkeypatch)
    roles = "producer", "consumer"
    workers = [await cluster.own_worker(**HYBRID, transfers=nixl(role)) for role in roles]
    gateway = await cluster.gateway(*workers, transfer_rules=ALWAYS)
    _, result = await integrity_of(gateway.url)
    assert result["verdict"] == ("corrupt" if is_faulty else "sound")
    assert ("prime, extend, resend" in shapes(result, "corrupt")) == is_faulty


@pytest.mark.parametrize("is_faulty", [False, True])
async def test_a_fault_of_the_host_tier_shows_only_with_eviction(cluster, monkeypatch, is_faulty):
    copy = KvTensors.copy

    def forget_the_way_back(self, copies):
        copy(self, [one for one in copies if one.source_tier <= one.target_tier])

    if is_faulty:
        monkeypatch.setattr(KvTensors, "copy", forget_the_way_back)
    monkeypatch.setattr(check, "_OFFLOAD_SECONDS", 0)
    sizes = CacheSizes(block_size=16, pages=64, host_bytes=16 << 20)
    report, result = await integrity_of(await cluster.own_worker(sizes=sizes), evict=1024)
    tier_shapes = {"prime, evict, resend", "prime, evict, extend, resend"}
    assert result["layout"] == {"block_size": 16, "match_unit": 16}
    assert shapes(result, "corrupt") == (tier_shapes if is_faulty else set())
    assert is_faulty or tier_shapes < shapes(result, "sound")
    assert ("Now send 1,024 tokens" in report.as_text()) == is_faulty


def without(*fields):
    return lambda path, body: {name: body[name] for name in body.keys() - fields}


def with_constant_logprobs(answer):
    logprobs = answer["choices"][0]["logprobs"]
    logprobs["top_logprobs"] = [{"a": -0.1234567, "b": -2.345678}] * len(logprobs["tokens"])


@pytest.mark.parametrize(
    ("settings", "edits", "reason"),
    [
        ({"prefix_caching": False}, {}, "no repeated prompt of up to 256 tokens shows a hit"),
        ({}, {"edit_request": without("cache_salt")}, "a request under a new cache_salt hit"),
        ({}, {"edit_request": without("logprobs")}, "has no logprobs"),
        ({}, {"edit_answer": with_constant_logprobs}, "a wrong cache would not show either"),
    ],
)
async def test_a_check_that_could_not_fail_is_inconclusive(cluster, settings, edits, reason):
    url = await cluster.enter(rewriter(await cluster.own_worker(**settings), **edits))
    report, result = await integrity_of(url, longest_prompt=256)
    assert (report.exit_code, result["verdict"]) == (3, "inconclusive")
    assert reason in result["reason"]


async def test_a_spent_budget_is_inconclusive(cluster):
    report, result = await integrity_of(await cluster.own_worker(), max_requests=45)
    assert (report.exit_code, report.budget.requests) == (3, 45)
    assert "budget" in result["reason"]


@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize("has_completions", [False, True])
async def test_a_server_with_only_openais_fields_or_only_chats_is_checked(
    cluster, monkeypatch, has_completions, is_faulty
):
    def strict(path, body):
        is_served = has_completions or "chat" in path
        return body if is_served and "return_token_ids" not in body else None

    if is_faulty:
        monkeypatch.setattr(KvTensors, "save_states", lambda self, step: None)
    url = await cluster.enter(rewriter(await cluster.own_worker(**HYBRID), strict))
    _, result = await integrity_of(url)
    assert result["verdict"] == ("corrupt" if is_faulty else "sound")
    assert result["layout"]["match_unit"] == 8


async def test_both_checks_give_one_report(cluster):
    url = await cluster.own_worker()
    arguments = ["audit", url, "--check", "isolation", "--check", "Integrity", "--json"]
    result = await asyncio.to_thread(CliRunner().invoke, app, arguments)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"]) == (0, "isolated")
    assert "isolated" in {cell["verdict"] for cell in report["cells"]}
    assert [one["verdict"] for one in report["integrity"]] == ["sound"]


async def test_ctrl_c_prints_the_cells_that_are_done(cluster):
    hold = asyncio.Event()

    async def first_row_only(path, body):
        if body.get("stream"):
            hold.set()
            await asyncio.Future()
        return body

    url = await cluster.enter(rewriter(await cluster.own_worker(), first_row_only))
    pipe = asyncio.subprocess.PIPE
    command = sys.executable, "-m", "kvatlas", "audit", url, "--json"
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
    await hold.wait()
    process.send_signal(signal.SIGINT)
    output, errors = await process.communicate()
    report = json.loads(output)
    assert (process.returncode, report["verdict"], report["complete"]) == (
        130,
        "inconclusive",
        False,
    )
    assert "isolated" in {cell["verdict"] for cell in report["cells"]}
    assert b"Traceback" not in errors
