import asyncio
import json

import pytest
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.doctor import pair_checks
from kvatlas.tokenization.template import ChatTemplate
from tests.support.net import free_port
from tests.support.tap import Tap
from tests.support.transfers import PEER, nixl


async def pairs_of(*workers):
    """Run the doctor, and return its exit code and the state of each pair's links."""
    arguments = ["doctor", "--json", *(f"--worker={worker}" for worker in workers)]
    result = await asyncio.to_thread(CliRunner().invoke, app, arguments)
    pairs = [one for one in json.loads(result.stdout) if "source" in one]
    return result.exit_code, [[link["state"] for link in one["links"]] for one in pairs]


@pytest.fixture(autouse=True)
def quick_counters(monkeypatch):
    monkeypatch.setattr(pair_checks, "_COUNTER_READINGS", 1)


async def test_a_sound_pair_passes(cluster):
    workers = [await cluster.own_worker(transfers=nixl(role)) for role in ("producer", "consumer")]
    assert await pairs_of(*workers) == (0, [["ok", "ok"]])


async def test_peers_are_tested_in_both_directions(cluster):
    one, other = [await cluster.own_worker(transfers=PEER) for _ in range(2)]
    unreachable = f"{other},peer=127.0.0.1:{free_port()}"
    assert await pairs_of(one, unreachable) == (1, [["ok", "ok"], ["broken", "skipped"]])


@pytest.mark.parametrize(
    ("fault", "states"),
    [("no connector", ["broken", "skipped"]), ("wrong blocks", ["ok", "broken"])],
)
async def test_a_decoder_that_answers_200_is_still_found_out(cluster, fault, states):
    prefiller = await cluster.own_worker(transfers=nixl("producer"))
    decoder = await cluster.own_worker(transfers=nixl("consumer"))
    taps = [await cluster.tap(Tap(url)) for url in (prefiller, decoder)]

    async def ignore_parameters(body):
        body.pop("kv_transfer_params", None)

    async def use_another_prompt(body):
        if "kv_transfer_params" in body and "prompt" in body:
            body["prompt"] = body["prompt"][::-1]

    if fault == "no connector":
        taps[1].on_request = ignore_parameters
    else:
        taps[0].on_request = taps[1].on_request = use_another_prompt
    assert await pairs_of(*(tap.url for tap in taps)) == (1, [states])


async def test_a_decoder_with_another_chat_template_is_found(cluster):
    template = ChatTemplate("{{ messages[0].content }}")
    prefiller = await cluster.own_worker(transfers=nixl("producer"))
    decoder = await cluster.own_worker(transfers=nixl("consumer"), chat_template=template)
    assert (await pairs_of(prefiller, decoder))[1] == [["ok", "broken"]]
