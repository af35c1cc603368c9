"""The integrity check inside the gateway, and in the doctor."""

import asyncio
import contextlib
import json

import pytest
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.gateway import integrity
from kvatlas.gateway.settings import IntegrityMode
from kvatlas.worker.memory import KvTensors
from tests.support import corruptions
from tests.support.net import free_port, until
from tests.support.transfers import ALWAYS, PEER, nixl
from tests.support.workers import HYBRID, own_worker

PROMPT = list(range(200))


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(integrity, "_SWEEP_SECONDS", 0.05)


@pytest.fixture
def spoil_next_worker(monkeypatch):
    """Return a function after which the next worker to start saves no recurrent states."""
    start = KvTensors.__init__
    pending = []

    def started(self, *arguments):
        start(self, *arguments)
        if pending:
            self.save_states = pending.pop()

    monkeypatch.setattr(KvTensors, "__init__", started)
    return lambda: pending.append(lambda step: None)


async def verdicts(gateway, *counts):
    """Wait until each worker has so many verdicts, and return them."""

    async def all_in():
        found = [worker["integrity"] for worker in await gateway.workers()]
        if tuple(map(len, found)) == counts:
            return [{one["entry"]: one["verdict"] for one in checks} for checks in found]
        return None

    return await until(all_in, 60)


@pytest.mark.parametrize("mode", [IntegrityMode.REPORT, IntegrityMode.EXCLUDE])
async def test_a_corrupt_worker_is_reported_or_left_out(cluster, spoil_next_worker, mode):
    spoil_next_worker()
    bad, good = [await cluster.own_worker(**HYBRID) for _ in range(2)]
    gateway = await cluster.gateway(bad, good, integrity_check=mode)
    assert await verdicts(gateway, 1, 1) == [{"alone": "corrupt"}, {"alone": "sound"}]
    assert await gateway.metric("integrity_checks", worker=bad, verdict="corrupt") == 1
    used = {(await gateway.ask(prompt=[n] * 99, max_tokens=1)).worker for n in range(6)}
    assert used == ({good} if mode is IntegrityMode.EXCLUDE else {bad, good})


async def test_an_excluded_worker_is_checked_again_after_its_restart(cluster, spoil_next_worker):
    port = free_port()
    spoil_next_worker()
    async with contextlib.AsyncExitStack() as first_life:
        url = await own_worker(first_life, **HYBRID, port=port)
        gateway = await cluster.gateway(url, integrity_check=IntegrityMode.EXCLUDE)
        await gateway.every_worker(lambda one: "change its answers" in str(one["problem"]))
        assert (await gateway.ask(prompt=PROMPT)).status == 503
    await cluster.own_worker(**HYBRID, port=port)
    await gateway.every_worker(lambda one: one["up"] and "sound" in str(one["integrity"]))
    assert (await gateway.ask(prompt=PROMPT, max_tokens=1)).status == 200


async def test_pulls_are_checked_in_both_directions(cluster):
    one, other = [await cluster.own_worker(transfers=PEER) for _ in range(2)]
    gateway = await cluster.gateway(one, other, integrity_check=IntegrityMode.EXCLUDE)
    of_one, _ = await verdicts(gateway, 3, 3)
    assert of_one == dict.fromkeys(["alone", f"pull to {other}", f"pull from {other}"], "sound")


@pytest.mark.parametrize("is_faulty", [False, True])
async def test_a_corrupt_handoff_ends_only_the_transfers(cluster, monkeypatch, is_faulty):
    corruptions.update_only_changed_table_entries(monkeypatch)
    if is_faulty:
        corruptions.skip_bookkeeping_on_an_external_resume(monkeypatch)
    roles = "producer", "consumer"
    prefiller, decoder = [await cluster.own_worker(**HYBRID, transfers=nixl(one)) for one in roles]
    gateway = await cluster.gateway(
        prefiller, decoder, transfer_rules=ALWAYS, integrity_check=IntegrityMode.EXCLUDE
    )
    _, of_decoder = await verdicts(gateway, 2, 2)
    verdict = "corrupt" if is_faulty else "sound"
    assert of_decoder == {"alone": "sound", f"handoff from {prefiller}": verdict}
    assert (await gateway.ask(prompt=PROMPT, max_tokens=2)).worker == decoder
    assert (await gateway.last_record())["prefill_worker"] == (None if is_faulty else prefiller)


async def test_an_inconclusive_worker_stays_and_is_tried_again(cluster, monkeypatch, caplog):
    monkeypatch.setattr(integrity, "RETRY_SECONDS", (0.0,))
    engine = await cluster.engine()  # The stand-in gives no logprobs.
    gateway = await cluster.gateway(engine, integrity_check=IntegrityMode.EXCLUDE)
    await until(lambda: caplog.text.count("integrity alone: inconclusive") == 2)
    assert (await gateway.ask(prompt=PROMPT)).status == 200


@pytest.mark.parametrize("is_faulty", [False, True])
async def test_the_doctor_runs_a_short_form(cluster, spoil_next_worker, is_faulty):
    if is_faulty:
        spoil_next_worker()
    arguments = ["doctor", "--json", f"--worker={await cluster.own_worker(**HYBRID)}"]
    result = await asyncio.to_thread(CliRunner().invoke, app, arguments)
    link = json.loads(result.stdout)[0]["links"][-1]
    assert (link["link"], link["state"]) == ("integrity", "broken" if is_faulty else "ok")
