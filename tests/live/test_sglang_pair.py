"""A real SGLang prefiller and decoder give the answers of a single server.

SGLang's transfer engine listens on every interface, so run the servers and these tests in a network
namespace that has only loopback. docs/development.md has the commands.
"""

import asyncio
import json
import secrets

import pytest
from aiohttp import web

from kvatlas.routing.transfers.rules import TransferRules
from tests.live.servers import given_server, kvatlas
from tests.support.net import until
from tests.support.tenants import tenant_file
from tests.support.transfers import (
    CHAT,
    COMPLETIONS,
    TransferFleet,
    leave_during,
    new_text,
    post,
    request_for,
)


class SglangPair(TransferFleet):
    single: str

    async def cold_text(self, body, path=COMPLETIONS):
        cold = {**body, "cache_salt": secrets.token_hex(8), "stream": False, "stream_options": None}
        return (await post(self.session, self.single + path, cold)).text

    async def sender_usage(self):
        """Return the requests that either server still has, in any of its queues."""
        total = 0
        for tap in self.sender, self.receiver:
            async with self.session.get(f"{tap.upstream}/v1/loads") as response:
                for load in (await response.json())["loads"]:
                    queues = load.get("disaggregation") or {}
                    total += load["num_running_reqs"] + load["num_waiting_reqs"]
                    total += sum(count for name, count in queues.items() if name.endswith("_reqs"))
        return total


@pytest.fixture
def start(request, cluster):
    urls = given_server(request, "--sglang-pair").split(",")
    single = given_server(request, "--sglang")

    async def start(**settings):
        pair = await SglangPair.start(cluster, *urls, transfer_rules=TransferRules(), **settings)
        pair.single = single
        return pair

    return start


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, "/v1/responses", "/v1/messages"])
async def test_answers_and_predictions(start, path, stream):
    pair = await start()
    body = request_for(path, new_text(20), cache_salt=secrets.token_hex(8), stream=stream)
    if stream and path in (COMPLETIONS, CHAT):
        body["stream_options"] = {"include_usage": True}
    cold = await pair.right_answer(body, path)
    assert (cold.prefiller, cold.worker) == (pair.sender.url, pair.receiver.url)
    assert cold.predicted == cold.cached == 0
    await pair.indexed()
    warm = await pair.right_answer(body, path)
    assert warm.predicted == warm.cached > 0


async def test_the_native_route_and_a_batch(start):
    pair = await start()
    sampling = {"max_new_tokens": 8, "temperature": 0}
    for text in new_text(20), [new_text(20), new_text(30)]:
        body = {"text": text, "sampling_params": sampling}
        texts = []
        for url in pair.gateway.url, pair.single:
            [answer] = (await post(pair.session, f"{url}/generate", body)).events
            texts.append([one["text"] for one in (answer if isinstance(text, list) else [answer])])
        assert texts[0] == texts[1]
    await pair.right_answer(request_for(COMPLETIONS, [new_text(20), new_text(30)]))


@pytest.mark.parametrize("fields", [{"n": 2}, {"echo": True, "logprobs": 1}])
async def test_what_the_pair_cannot_do_is_refused(start, fields):
    pair = await start()
    answer = await pair.ask(request_for(COMPLETIONS, "a", **fields))
    assert (answer.status, answer.error["code"]) == (400, "not_supported")


async def test_a_request_that_the_engine_refuses_gets_the_engines_error(start):
    pair = await start()
    answer = await pair.ask(request_for(COMPLETIONS, "a", max_tokens=10**6))
    assert answer.status == 400
    assert "context length" in json.dumps(answer.events)
    await pair.sender_is_freed()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("failing", ["sender", "receiver"])
async def test_one_leg_fails_and_the_other_is_released(start, failing, stream):
    pair = await start()

    async def fail_once_the_other_waits(body):
        await until(pair.sender_usage)
        raise web.HTTPInternalServerError

    getattr(pair, failing).on_request = fail_once_the_other_waits
    async with asyncio.timeout(5):
        answer = await pair.ask(request_for(COMPLETIONS, new_text(20), stream=stream))
    assert (answer.status, answer.error["code"]) == (502, "transfer_failed")
    await pair.sender_is_freed()
    getattr(pair, failing).on_request = None
    await pair.right_answer(request_for(COMPLETIONS, new_text(20)))


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_leaves_while_the_prefiller_waits_for_the_decoder(start, stream):
    pair = await start()
    pair.receiver.on_request = lambda body: pair.receiver.resume.wait()
    body = request_for(COMPLETIONS, new_text(20), stream=stream)
    await leave_during(pair, body, until(pair.sender_usage))
    await pair.sender_is_freed()


async def test_tenants_are_kept_apart(start, tmp_path):
    tenants, keys = tenant_file(tmp_path, "owner", "stranger")
    pair = await start(tenants=tenants)
    body = request_for(CHAT, new_text(20))
    hits = []
    for name in "owner", "stranger", "owner":
        hits.append((await pair.right_answer(body, CHAT, keys[name])).cached > 0)
    assert hits == [False, False, True]


def test_the_doctor_passes_the_pair(request):
    workers = [f"--worker={url}" for url in given_server(request, "--sglang-pair").split(",")]
    result = kvatlas("doctor", *workers)
    assert result.returncode == 0, result.stdout
    assert "ok      answer" in result.stdout
