import asyncio
import json

import pytest
from aiohttp import web
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.doctor import checks as doctor
from kvatlas.fleet import subscriptions
from kvatlas.fleet.settings import FleetSettings, WorkerSpec
from kvatlas.tokenization.settings import TokenizerSettings
from tests.support.net import free_port


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(subscriptions, "_HANDSHAKE_SECONDS", 0.5)
    monkeypatch.setattr(doctor, "MAX_WAIT_SECONDS", 0.5)


async def examine(text):
    return {
        one.link: one
        async for one in doctor.examine(
            WorkerSpec.parse(text), FleetSettings(), TokenizerSettings()
        )
    }


def nowhere():
    return f"tcp://127.0.0.1:{free_port()}"


async def silent(engine):
    engine.publisher.send = lambda _: None


async def garbled(engine):
    socket = engine.publisher.socket
    engine.publisher.send = lambda _: (socket.poll(0), socket.send_multipart([b"", bytes(8), b"?"]))


async def without_events(engine):
    engine.sources = lambda: web.json_response({})


async def unpublished_port(engine):
    return f",events=connect:{nowhere()}"


async def stopped(engine):
    await engine.stop()


async def keyed(engine):
    engine.key = "k"


async def other_block_size(engine):
    engine.stated_block_size = 32


async def other_template(engine):
    engine.opening = "<s><s>"


async def hidden_template(engine):
    engine.opening, engine.has_tokenize = "<s><s>", False


async def without_replay(engine):
    pass


async def dead_replay(engine):
    return f",replay={nowhere()}"


async def never_hits(engine):
    engine.caches = False


async def without_usage(engine):
    engine._details = lambda _: None


@pytest.mark.parametrize(
    ("fault", "link", "state", "says"),
    [
        (stopped, "reachable", "broken", "Connection refused"),
        (keyed, "reachable", "broken", "--worker-key"),
        (without_events, "events", "broken", "--kv-events-config"),
        (unpublished_port, "events", "broken", "nothing publishes"),
        (silent, "events", "broken", "--enable-prefix-caching"),
        (garbled, "events", "broken", "malformed"),
        (other_block_size, "block size", "weak", "states 32 tokens, but its events have 16"),
        (other_template, "tokenizer", "weak", "--chat-template"),
        (hidden_template, "tokenizer", "broken", "--chat-template"),
        (without_replay, "replay", "weak", "replay_endpoint"),
        (dead_replay, "replay", "broken", "gets nothing"),
        (never_hits, "prediction", "broken", "it reported 0"),
        (without_usage, "prediction", "weak", "--enable-prompt-tokens-details"),
    ],
    ids=lambda value: getattr(value, "__name__", "_"),
)
async def test_the_faulty_link_is_named_and_no_other(cluster, fault, link, state, says):
    engine = await cluster.engine()
    found = await examine(engine.url + (await fault(engine) or ""))
    assert (found[link].state, says in str(found[link])) == (state, True), str([*found.values()])
    assert {one.link for one in found.values() if one.state == "broken"} <= {link}


@pytest.mark.parametrize(
    "settings",
    [{"model": "tiny"}, {"model": "tiny-hybrid"}, {"model": "tiny", "runner": "pooling"}],
    ids=str,
)
async def test_a_sound_worker_passes(cluster, settings):
    found = await examine(await cluster.own_worker(**settings))
    assert [(one.link, one.state) for one in found.values()] == [
        (link, "ok")
        for link in ("reachable", "events", "block size", "tokenizer", "replay", "prediction")
    ], found


async def test_the_command_prints_the_remedy_and_fails(cluster):
    engine = await cluster.engine(events=None)
    for flags in [], ["--json"]:
        result = await asyncio.to_thread(
            CliRunner().invoke, app, ["doctor", "--worker", engine.url, *flags]
        )
        assert (result.exit_code, "--kv-events-config" in result.stdout) == (1, True)
    assert json.loads(result.stdout)[0]["broken"] == ["events"]
