"""A worker that sleeps, stalls or drains is left out, and is taken back when it recovers."""

import asyncio
import itertools
import json

import aiohttp
import pytest
from aiohttp import web

from kvatlas.clients import engine as engine_client
from kvatlas.clients.engine import EngineClient
from kvatlas.fleet import progress
from kvatlas.fleet.health import ERRORS_BEFORE_TEST
from kvatlas.gateway.response_reader import ResponseReader
from tests.support.engine import Engine
from tests.support.net import until
from tests.support.routes import example
from tests.support.sglang import Sglang

SALTS = map(str, itertools.count())


class Pausable(Engine):
    """An engine whose routes all answer, while its core may compute nothing."""

    awake = 1
    is_generating = False
    """If this is true, the counter of generated tokens rises at each scrape."""
    is_prefilling = False
    """If this is true, the KV usage grows at each scrape."""
    _generated = 0
    _usage = 0

    def _metric_lines(self):
        self._generated += self.is_generating
        self._usage += self.is_prefilling / 1000
        return [
            *super()._metric_lines(),
            f'vllm:engine_sleep_state{{engine="0",sleep_state="awake"}} {self.awake}',
            'vllm:engine_sleep_state{engine="0",sleep_state="discard_all"} 0',
            f'vllm:generation_tokens_total{{engine="0"}} {self._generated}',
            f'vllm:kv_cache_usage_perc{{engine="0"}} {self._usage}',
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

    async def send():
        body = {"prompt": [1] * 20, "input": "a", "cache_salt": next(SALTS), "stream": True}
        async with gateway.post(route, json=body) as response:
            await response.read()

    def has_arrived():
        if not requests or requests[-1].done():  # Another engine has served the last one.
            requests.append(asyncio.create_task(send()))
        return len(engine.received) > received

    requests = []
    await until(has_arrived)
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


@pytest.fixture
def _quick_probes(monkeypatch):
    monkeypatch.setattr(progress, "SUSPICIOUS_SILENCE_SECONDS", 0.05)
    monkeypatch.setattr(progress, "PROBE_SECONDS", 0.05)


async def held_prefill(gateway, engine, tokens):
    """Start a request that the first engine holds in its prefill, until eight probes have come."""
    engine.before_prefill = asyncio.Event()
    request = asyncio.create_task(gateway.ask(prompt=[1] * tokens))
    await until(lambda: sum(b'"Hi"' in body for body, _ in engine.received) >= 8)
    return request


async def assert_is_served_there(request, engine):
    engine.before_prefill.set()
    reply = await request
    assert (reply.status, reply.worker) == (200, engine.url)


@pytest.mark.usefixtures("_quick_probes")
async def test_a_long_prefill_excuses_unanswered_probes(cluster, caplog):
    gateway, busy, _ = await pair(cluster)
    await assert_is_served_there(await held_prefill(gateway, busy, 20_000), busy)
    assert "is down" not in caplog.text


@pytest.mark.usefixtures("_quick_probes")
async def test_a_long_prefill_excuses_the_test_after_error_answers(cluster, caplog, monkeypatch):
    gateway, busy, other = await pair(cluster)
    request = await held_prefill(gateway, busy, 20_000)
    monkeypatch.setattr(engine_client, "_CALL_SECONDS", 0.3)
    await gateway.session.post(f"{gateway.admin}/workers/cordon", json={"url": other.url})
    busy.failing["/v1/completions"] = 500
    for _ in range(ERRORS_BEFORE_TEST):
        async with gateway.post(json={"prompt": [2]}) as response:
            assert response.status == 500
    order = {"url": other.url, "cordoned": False}
    await gateway.session.post(f"{gateway.admin}/workers/cordon", json=order)
    polls = busy.polls
    await until(lambda: busy.polls > polls + 5)
    await assert_is_served_there(request, busy)
    assert "is down" not in caplog.text


@pytest.mark.usefixtures("_quick_probes")
@pytest.mark.parametrize("cause", ["a client gives up", "the excuse runs out"])
async def test_a_worker_that_is_left_out_during_a_long_prefill_finishes_it(
    cluster, monkeypatch, cause
):
    gateway, busy, _ = await pair(cluster)
    request = await held_prefill(gateway, busy, 20_000)
    if cause == "a client gives up":
        # The shared prefix draws this request to the busy worker.
        impatient = asyncio.create_task(gateway.ask(prompt=[1] * 20_000))
        await until(lambda: sum(len(body) > 20_000 for body, _ in busy.received) == 2)
        impatient.cancel()
    else:
        monkeypatch.setattr(progress, "LONGEST_EXCUSE_SECONDS", 0)
    await states_become(gateway, False, True)
    probes = busy.probes()
    await until(lambda: busy.probes() > probes + 1)
    await assert_is_served_there(request, busy)


@pytest.mark.usefixtures("_quick_probes")
async def test_a_worker_without_signs_of_progress_keeps_its_requests_and_its_prompts(cluster):
    silent, other = [await cluster.engine(events=None) for _ in range(2)]
    gateway = await cluster.gateway(silent, other)
    earlier = [await gateway.ask(prompt=[n] * 70) for n in (2, 3)]
    assert [reply.worker for reply in earlier] == [silent.url, other.url]
    request = await held_prefill(gateway, silent, 5)
    await states_become(gateway, False, True)
    await assert_is_served_there(request, silent)
    await states_become(gateway, True, True)
    assert (await gateway.ask(prompt=[2] * 70)).worker == silent.url


async def test_clients_that_give_up_cannot_eject_a_worker_that_answers_the_probe(cluster):
    gateway, slow, _ = await pair(cluster)

    async def hold_all_but_probes(request, body):
        if body["input"] != "Hi":
            await asyncio.Event().wait()
        return web.json_response({})

    slow.answer = hold_all_but_probes

    async def is_probed_twice():
        await give_up_on(gateway, slow)
        assert (await gateway.workers())[0]["up"]
        return slow.probes() >= 2

    await until(is_probed_twice)


@pytest.mark.parametrize("reason", ["it generates for others", "it prefills", "it is the last"])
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
    slow.is_prefilling = reason == "it prefills"
    cancelled = slow.cancelled + slow.in_flight
    await until(lambda: slow.cancelled >= cancelled)  # The probe has timed out.
    polls = slow.polls
    await until(lambda: slow.polls > polls + 2)
    assert f"{slow.url} is down" not in caplog.text


async def refuse_as_paused(request, body):
    """Answer as vLLM 0.33.0 does after `POST /pause`."""
    if request.path == "/v1/embeddings":
        raise web.HTTPNotFound
    error = {"error": {"message": "Generation is paused.", "param": None, "code": 503}}
    if not body.get("stream"):
        return web.json_response(error, status=503)
    if request.path == "/v1/responses":
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"event: response.created\ndata: {}\n\n")
        request.transport.close()
        return response
    text = f"data: {json.dumps(error)}\n\ndata: [DONE]\n\n"
    if request.path == "/v1/messages":
        text = 'event: error\ndata: {"type":"error","error":{"type":"overloaded_error"}}\n\n'
    return web.Response(text=text, content_type="text/event-stream")


async def stream_from(gateway, route):
    """Stream the answer to a new prompt, and return the worker's URL and the events."""
    body = {"model": "m", **example(f"/v1/{route}"), "cache_salt": next(SALTS), "stream": True}
    async with gateway.post(route, json=body) as response:
        assert response.status == 200
        return response.headers["x-kvatlas-worker"], await response.text()


@pytest.mark.parametrize("route", ["completions", "chat/completions", "messages"])
async def test_a_stream_that_opens_with_a_busy_error_is_tried_elsewhere(cluster, route):
    gateway, paused, other = await pair(cluster)
    paused.answer = refuse_as_paused
    while not paused.received:
        worker, events = await stream_from(gateway, route)
        assert (worker, "error" in events) == (other.url, False)


async def test_the_last_workers_busy_error_reaches_the_client_whole(cluster):
    paused = await cluster.engine()
    paused.answer = refuse_as_paused
    _, events = await stream_from(await cluster.gateway(paused), "completions")
    assert events.endswith('"code": 503}}\n\ndata: [DONE]\n\n')


@pytest.mark.parametrize("route", ["completions", "responses"])
async def test_a_paused_worker_that_refuses_all_work_is_left_out_and_comes_back(cluster, route):
    gateway, paused, _ = await pair(cluster)
    paused.answer = refuse_as_paused

    async def is_left_out():
        await stream_from(gateway, route)
        return not (await gateway.workers())[0]["up"]

    await until(is_left_out)
    assert "503" in (await gateway.workers())[0]["problem"]
    paused.answer = None
    await states_become(gateway, True, True)


async def test_an_overloaded_worker_that_refuses_work_but_makes_progress_stays(cluster, caplog):
    gateway, overloaded, _ = await pair(cluster)
    overloaded.answer = refuse_as_paused
    overloaded.is_generating = True
    polls = overloaded.polls

    async def has_been_polled_often():
        await stream_from(gateway, "completions")
        return overloaded.polls > polls + 10

    await until(has_been_polled_often)
    assert overloaded.received
    assert f"{overloaded.url} is down" not in caplog.text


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


def test_what_follows_an_error_event_is_no_sign_of_progress():
    watch = progress.ProgressWatch(None, lambda: None)
    headers = [("content-type", "text/event-stream")]
    reader = ResponseReader(
        200, headers, [], None, withhold_usage=False, on_first_token=None, progress=watch
    )
    reader.on_chunk(b'data: {"error": {"code": 503}}\n\n')
    reader.on_chunk(b"data: [DONE]\n\n")
    assert (reader.opens_as_busy, watch.outputs) == (True, 0)
