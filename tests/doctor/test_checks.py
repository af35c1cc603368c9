import asyncio
import json
import re
import sys

import pytest
from aiohttp import web
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.doctor import checks as doctor
from kvatlas.fleet import subscriptions
from kvatlas.fleet.settings import FleetSettings, WorkerSpec
from kvatlas.relay import app as relay
from kvatlas.tokenization.settings import TokenizerSettings
from tests.support.engine import Engine
from tests.support.net import free_port
from tests.support.sglang import Sglang
from tests.support.tokenizer import write_tokenizer
from tests.support.trtllm import Trtllm

LINKS = [
    "reachable",
    "events",
    "block size",
    "tokenizer",
    "render",
    "messages",
    "responses",
    "replay",
    "prediction",
    "integrity",
]


class GeneratesOnly:
    """Refuses embeddings, as a real engine does when its model generates."""

    refused = ("/v1/embeddings",)

    async def _generate(self, request, body):
        if request.path in self.refused:
            raise web.HTTPBadRequest(text="{}")
        return await super()._generate(request, body)


class Vllm(GeneratesOnly, Engine):
    pass


class SglangGenerator(GeneratesOnly, Sglang):
    pass


class TrtllmGenerator(GeneratesOnly, Trtllm):
    pass


class SglangEmbedder(Sglang):
    async def _generate(self, request, body):
        if request.path != "/v1/embeddings":
            raise web.HTTPInternalServerError(text="{}")
        return await super()._generate(request, body)


class VllmWithOwnConversions(Vllm):
    """Converts Messages and Responses in a way that neither kvatlas nor /tokenize knows."""

    def _prompts(self, body):
        [tokens] = super()._prompts(body)
        is_converted = "system" in body or "instructions" in body
        return [tokens + [0] * 999] if is_converted else [tokens]


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(subscriptions, "_HANDSHAKE_SECONDS", 0.5)
    monkeypatch.setattr(doctor, "MAX_WAIT_SECONDS", 0.5)


async def examine(worker, tokenizer=None):
    """Return the findings for a `--worker` value, by link."""
    settings = TokenizerSettings({"": str(tokenizer)} if tokenizer else {})
    findings = doctor.examine(WorkerSpec.parse(worker), FleetSettings(), settings)
    return {finding.link: finding async for finding in findings}


def links_that_are(state, findings):
    return [link for link, finding in findings.items() if finding.state == state]


def nowhere():
    return f"tcp://127.0.0.1:{free_port()}"


async def silent(engine):
    engine.publisher.send = lambda _: None


async def garbled(engine):
    def send(_):
        engine.publisher.socket.poll(0)
        engine.publisher.socket.send_multipart([b"", bytes(8), b"?"])

    engine.publisher.send = send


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
    engine.opening = "<s><s>"
    engine.has_tokenize = False
    engine.renders = False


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
        (other_template, "render", "ok", "/v1/chat/completions/render"),
        (without_replay, "replay", "weak", "replay_endpoint"),
        (dead_replay, "replay", "broken", "gets nothing"),
        (never_hits, "prediction", "broken", "it reported 0"),
        (without_usage, "prediction", "weak", "--enable-prompt-tokens-details"),
    ],
    ids=lambda value: getattr(value, "__name__", "_"),
)
async def test_the_faulty_link_is_named_and_no_other(cluster, fault, link, state, says):
    engine = await cluster.engine(kind=Vllm)
    found = await examine(engine.url + (await fault(engine) or ""))
    assert found[link].state == state, found
    assert says in str(found[link])
    assert links_that_are("broken", found) in ([], [link])


@pytest.mark.parametrize(
    "settings",
    [{"model": "tiny"}, {"model": "tiny-hybrid"}, {"model": "tiny", "runner": "pooling"}],
    ids=str,
)
async def test_a_sound_worker_passes(cluster, settings):
    found = await examine(await cluster.own_worker(**settings))
    assert list(found) == LINKS
    skipped = links_that_are("skipped", found)
    assert set(skipped) - {"integrity"} <= {"render", "messages", "responses"}
    assert ("integrity" in skipped) == ("runner" in settings)
    assert links_that_are("ok", found) == [link for link in LINKS if link not in skipped]


@pytest.mark.parametrize("link", ["messages", "responses"])
async def test_agent_requests_that_would_not_be_predicted_are_noticed(cluster, link):
    engine = await cluster.engine(kind=VllmWithOwnConversions)
    assert (await examine(engine.url))[link].state == "ok"
    engine.renders = False
    found = await examine(engine.url)
    assert found["tokenizer"].state == "ok"
    assert found["render"].state == "weak"
    assert found[link].state == "broken"
    assert found[link].remedy == found["render"].remedy == "start it with --enable-scale-out"


async def test_a_route_that_the_engine_lacks_is_skipped(cluster):
    engine = await cluster.engine(kind=Vllm)
    engine.refused += ("/v1/messages",)
    assert links_that_are("skipped", await examine(engine.url)) == ["messages", "integrity"]


async def test_an_engine_without_render_routes_is_not_asked_for_them(cluster):
    engine = await cluster.engine(kind=SglangGenerator)
    found = await examine(engine.url)
    assert found["render"].state == "skipped"
    assert links_that_are("broken", found) == []
    assert engine.rendered == []


async def test_an_sglang_embedding_server_is_sent_only_embeddings(cluster):
    engine = await cluster.engine(kind=SglangEmbedder)
    found = await examine(engine.url)
    assert links_that_are("broken", found) == []
    assert found["prediction"].state == "ok"
    assert all("input" in json.loads(body) for body, _ in engine.received)


async def test_the_relay_advice_for_trtllm_leaves_one_poller(cluster, tokenizer_folder):
    engine = await cluster.engine(kind=TrtllmGenerator)
    found = await examine(engine.url, tokenizer_folder)
    assert links_that_are("broken", found) == []
    advice = re.search(r"--source (\S+)`.*--worker (\S+)", found["replay"].remedy)
    settings = relay.RelaySettings(source=advice[1], host="127.0.0.1", port=0, buffer_size=100)
    async with relay.running(settings) as relay_url:
        found = await examine(advice[2].replace("RELAY_URL", relay_url), tokenizer_folder)
    assert links_that_are("broken", found) == []
    assert found["prediction"].state == "ok"
    # The first run took the engine's earliest events, so this relay has a partial view.
    assert found["replay"].remedy == "start its relay together with the engine"


async def test_two_pollers_of_trtllm_are_noticed(cluster, tokenizer_folder):
    engine = await cluster.engine(kind=TrtllmGenerator)
    found = await examine(f"{engine.url},recover=http://127.0.0.1:{free_port()}", tokenizer_folder)
    assert found["replay"].state == "broken"
    assert "events=RELAY_URL" in found["replay"].remedy


async def test_deepseek_v4_gets_no_advice_that_cannot_be_followed(cluster, tmp_path):
    write_tokenizer(tmp_path, chat_template=None)
    (tmp_path / "config.json").write_text('{"architectures": ["DeepseekV4ForCausalLM"]}')
    engine = await cluster.engine(kind=Vllm, root=tmp_path)
    finding = (await examine(engine.url))["tokenizer"]
    assert finding.state == "ok"
    assert "chats by the worker" in finding.detail
    assert finding.remedy is None


@pytest.mark.parametrize("has_tokenizer_json", [False, True])
async def test_mistral_without_its_library_gets_the_install_command(
    cluster, tmp_path, monkeypatch, has_tokenizer_json
):
    monkeypatch.setitem(sys.modules, "mistral_common", None)
    if has_tokenizer_json:
        write_tokenizer(tmp_path, chat_template="another format")
    for name in "tekken.json", "consolidated.safetensors":
        (tmp_path / name).touch()
    engine = await cluster.engine(kind=Vllm, root=tmp_path)
    finding = (await examine(engine.url))["tokenizer"]
    assert finding.state == "weak"
    assert "pip install '.[models]'" in finding.remedy


async def test_an_engine_in_mistral_mode_gets_the_file_to_name(cluster, tmp_path):
    write_tokenizer(tmp_path, chat_template="another format")
    (tmp_path / "tekken.json").touch()
    engine = await cluster.engine(kind=Vllm, root=tmp_path)
    assert "only the model's tekken.json" in (await examine(engine.url))["tokenizer"].remedy


async def test_the_command_prints_the_remedy_and_fails(cluster):
    engine = await cluster.engine(kind=Vllm, events=None)
    for flags in [], ["--json"]:
        result = await asyncio.to_thread(
            CliRunner().invoke, app, ["doctor", "--worker", engine.url, *flags]
        )
        assert result.exit_code == 1
        assert "--kv-events-config" in result.stdout
    assert json.loads(result.stdout)[0]["broken"] == ["events"]
