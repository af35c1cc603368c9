"""A worker that sleeps, stalls or drains is left out, and is taken back when it recovers."""

import asyncio

import aiohttp
import pytest
from aiohttp import web

from kvatlas.clients.engine import EngineClient
from kvatlas.fleet import progress
from tests.support.engine import Engine
from tests.support.net import until
from tests.support.sglang import Sglang


class Pausable(Engine):
    """An engine whose routes all answer, while its core may compute nothing."""

    awake = 1
    is_generating = False
    """If this is true, the counter of generated tokens rises at each scrape."""
    _generated = 0

    def _metric_lines(self):
        self._generated += self.is_generating
        return [
            *super()._metric_lines(),
            f'vllm:engine_sleep_state{{engine="0",sleep_state="awake"}} {self.awake}',
            'vllm:engine_sleep_state{engine="0",sleep_state="discard_all"} 0',
            f'vllm:generation_tokens_total{{engine="0"}} {self._generated}',
        ]

    def probes(self):
        return sum(b'"Hi"' in body for body, _ in self.received)


@pytest.fixture(autouse=True)
def _short_limits(monkeypatch):
    monkeypatch.setattr(progress, "PROBE_SECONDS", 0.4)
    monkeypatch.setattr(progress, "SHORTEST_WAIT_SECONDS", 0)


async def pair(cluster, kind=Pausable):
    engines = [await cluster.engine(kind=kind) for _ in range(2)]
    return await cluster.gateway(*engines), *engines


async def states_become(gateway, *states):
    async def holds():
        return [worker["up"] for worker in await gateway.workers()] == list(states)

    await until(holds)


async def give_up_on(gateway, engine, route="completions"):
    """Send a request that reaches `engine`, and leave before its first token."""
    received = len(engine.received)

    async def send(number):
        body = {"prompt": [number] * 20, "input": "a", "stream": True}
        async with gateway.post(route, json=body) as response:
            await response.read()

    requests = [asyncio.create_task(send(number)) for number in range(2)]
    await until(lambda: len(engine.received) > received)
    for request in requests:
        request.cancel()
    await asyncio.gather(*requests, return_exceptions=True)


async def test_a_sleeping_worker_hands_over_its_waiting_requests_and_comes_back(cluster):
    gateway, sleeper, other = await pair(cluster)
    sleeper.before_prefill = asyncio.Event()
    waiting = asyncio.gather(*(gateway.ask(prompt=[n] * 20) for n in range(2)))
    await until(lambda: sleeper.in_flight)
    sleeper.awake = 0
    assert {(reply.status, reply.worker) for reply in await waiting} == {(200, other.url)}
    assert "asleep" in (await gateway.workers())[0]["problem"]
    sleeper.awake = 1
    await states_become(gateway, True, True)


@pytest.mark.parametrize("route", ["completions", "responses"])
async def test_a_client_that_gives_up_gets_a_frozen_worker_probed_and_left_out(cluster, route):
    gateway, frozen, other = await pair(cluster)
    frozen.before_prefill = asyncio.Event()

    async def is_probed():
        await give_up_on(gateway, frozen, route)
        return frozen.probes()

    await until(is_probed)
    await states_become(gateway, False, True)
    assert {(await gateway.ask(prompt=[n] * 20)).worker for n in range(4)} == {other.url}
    frozen.before_prefill.set()
    await states_become(gateway, True, True)


async def test_a_patient_clients_request_moves_on_from_a_worker_that_stays_frozen(
    cluster, monkeypatch
):
    monkeypatch.setattr(progress, "SUSPICIOUS_SILENCE_SECONDS", 0.1)
    gateway, frozen, other = await pair(cluster)
    frozen.before_prefill = asyncio.Event()
    replies = await asyncio.gather(*(gateway.ask(prompt=[n] * 20) for n in range(2)))
    assert {(reply.status, reply.worker) for reply in replies} == {(200, other.url)}


async def test_clients_that_give_up_cannot_eject_a_worker_that_answers_the_probe(cluster):
    gateway, slow, _ = await pair(cluster)

    async def hold_all_but_probes(request, body):
        if body["prompt"] != "Hi":
            await asyncio.Event().wait()
        return web.json_response({})

    slow.answer = hold_all_but_probes

    async def is_probed_twice():
        await give_up_on(gateway, slow)
        assert (await gateway.workers())[0]["up"]
        return slow.probes() >= 2

    await until(is_probed_twice)


@pytest.mark.parametrize("reason", ["it generates for others", "it is the last"])
async def test_a_worker_stays_although_its_probes_go_unanswered(cluster, reason, caplog):
    gateway, slow, other = await pair(cluster)
    slow.before_prefill = asyncio.Event()
    if reason == "it is the last":
        await other.stop()
        await states_become(gateway, True, False)

    async def is_probed():
        await give_up_on(gateway, slow)
        return slow.probes()

    await until(is_probed)
    slow.is_generating = reason == "it generates for others"
    cancelled = slow.cancelled + slow.in_flight
    await until(lambda: slow.cancelled >= cancelled)  # The probe has timed out.
    polls = slow.polls
    await until(lambda: slow.polls > polls + 2)
    assert f"{slow.url} is down" not in caplog.text


async def test_a_draining_sglang_gets_no_new_request_and_finishes_its_own(cluster):
    gateway, draining, other = await pair(cluster, Sglang)
    draining.before_finish = asyncio.Event()
    running = asyncio.gather(*(gateway.ask(prompt=[n] * 20) for n in range(2)))
    await until(lambda: draining.in_flight)
    assert not draining.requests_for("/health")
    draining.failing["/ready"] = 503
    await states_become(gateway, False, True)
    assert {(await gateway.ask(prompt=[n] * 9)).worker for n in range(4)} == {other.url}
    draining.before_finish.set()
    assert {reply.worker for reply in await running} == {draining.url, other.url}
    draining.failing.clear()
    await states_become(gateway, True, True)


async def test_an_embedding_server_is_never_probed_with_a_completion(cluster):
    engine = await cluster.engine(events=None)
    paths = []

    async def embed_only(request, _):
        paths.append(request.path)
        return web.json_response({})

    engine.answer = embed_only
    async with aiohttp.ClientSession() as session:
        await EngineClient(session, engine.url).run_model("m")
    assert paths == ["/v1/embeddings"]


async def test_a_server_that_refuses_embeddings_is_probed_with_a_completion(cluster):
    engine = await cluster.engine(events=None)
    paths = []

    async def generate_only(request, _):
        paths.append(request.path)
        return web.json_response({}, status=400 if request.path == "/v1/embeddings" else 200)

    engine.answer = generate_only
    async with aiohttp.ClientSession() as session:
        await EngineClient(session, engine.url).run_model("m")
    assert paths == ["/v1/embeddings", "/v1/completions"]
