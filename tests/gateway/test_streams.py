"""These tests replay both engines' recorded streams through a gateway, on each generating route."""

import asyncio
import time

import pytest
from aiohttp import web

from tests.support.engine import Engine
from tests.support.net import until
from tests.support.recorded import GENERATING_ROUTES
from tests.support.routes import CHAT, example
from tests.support.sglang import Sglang

on_both_engines = pytest.mark.parametrize("kind", [Engine, Sglang], ids=["vllm", "sglang"])
on_every_route = pytest.mark.parametrize("path", GENERATING_ROUTES)


def open_stream(gateway, path, **fields):
    body = {"model": "m", **example(path), "stream": True, **fields}
    return gateway.session.post(gateway.url + path, json=body)


async def read_stream(gateway, path, **fields):
    async with open_stream(gateway, path, **fields) as response:
        return await response.read()


async def only_record(gateway):
    [record] = await until(lambda: gateway.get("/requests"))
    return record


async def load_of(gateway):
    [worker] = await gateway.workers()
    return worker["requests_in_flight"], worker["queued_tokens"]


@on_both_engines
@on_every_route
async def test_only_a_token_ends_the_prefill(cluster, kind, path):
    engine = await cluster.engine(kind=kind)
    engine.before_prefill = asyncio.Event()
    engine.before_finish = asyncio.Event()
    gateway = await cluster.gateway(engine)
    engine.publisher.send = lambda _: None  # KV events would end the prefill too.
    received = bytearray()

    async def receive():
        async with open_stream(gateway, path) as response:
            async for chunk in response.content.iter_any():
                received.extend(chunk)

    client = asyncio.create_task(receive())
    await until(lambda: engine.in_flight)
    if path == "/v1/responses":
        await until(lambda: b"response.in_progress" in received)
    requests, queued_tokens = await load_of(gateway)
    assert requests == 1
    assert queued_tokens > 100

    prefill_ended_at = time.time()
    engine.before_prefill.set()
    await gateway.every_worker(lambda worker: worker["queued_tokens"] == 0)
    assert await load_of(gateway) == (1, 0)
    finished_at = time.time()
    engine.before_finish.set()
    await client
    record = await only_record(gateway)
    assert record["prompt_tokens"] == queued_tokens
    assert prefill_ended_at <= record["time"] + record["first_token_seconds"] <= finished_at


@pytest.mark.parametrize(
    "block",
    [
        pytest.param({"type": "text", "text": "Go on."}, id="converted locally"),
        pytest.param({"type": "a_future_block", "text": "Go on."}, id="rendered by the worker"),
    ],
)
async def test_events_end_the_prefill_while_a_tool_parser_holds_tokens_back(cluster, block):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine)
    tool_call_parsed = asyncio.Event()

    async def hold_tokens_back(request, body):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await engine._prefill_all(engine._prompts(body), body)
        await response.write(b'event: message_start\ndata: {"type":"message_start"}\n\n')
        await tool_call_parsed.wait()
        return response

    engine.answer = hold_tokens_back
    fields = {
        "messages": [*CHAT["messages"], {"role": "user", "content": [block]}],
        "tools": [{"name": "look_up", "input_schema": {"type": "object"}}],
    }
    async with open_stream(gateway, "/v1/messages", **fields):
        await until(gateway.caught_up)
        load = await load_of(gateway)
        tool_call_parsed.set()
    assert load == (1, 0)


@on_both_engines
@on_every_route
@pytest.mark.parametrize("ending", ["completed", "incomplete", "empty", "tool_call"])
async def test_a_client_that_leaves_at_the_final_event_was_served(cluster, kind, path, ending):
    engine = await cluster.engine(kind=kind)
    engine.ending = ending
    gateway = await cluster.gateway(engine)

    async def never_end_the_response(request, body):
        await engine._generate(request, body)
        await asyncio.Event().wait()

    engine.answer = never_end_the_response
    final_events = (b"[DONE]", b"message_stop", b"response.completed", b"response.incomplete")
    async with open_stream(gateway, path) as response:
        event = b""
        while not any(name in event for name in final_events):
            event = await response.content.readuntil(b"\n\n")
            assert event, "the stream has no final event"
    record = await only_record(gateway)
    assert (record["status"], record["error"]) == (200, None)
    assert (record["cached_tokens"], record["cause"]) == (0, "new_prompt")
    assert await load_of(gateway) == (0, 0)


@on_both_engines
@on_every_route
@pytest.mark.parametrize("ending", ["failed", "too_long"])
async def test_a_failed_stream_is_not_served_and_costs_the_worker_nothing(
    cluster, kind, path, ending
):
    engine = await cluster.engine(kind=kind)
    gateway = await cluster.gateway(engine)
    await gateway.ask(path.removeprefix("/v1/"), **example(path))
    await until(gateway.caught_up)
    tokens_served = await gateway.metric("prompt_tokens_total")

    engine.ending = ending
    assert b"error" in await read_stream(gateway, path)
    await gateway.every_worker(lambda worker: worker["requests_in_flight"] == 0)
    record = await gateway.last_record()
    assert record["status"] == 400 or record["error"] in ("worker_error", "worker_failed")
    # SGLang's failed streams have a false usage, which would read as a miss.
    assert (record["cached_tokens"], record["cause"]) == (None, None)
    assert await gateway.metric("prompt_tokens_total") == tokens_served

    engine.ending = "completed"
    reply = await gateway.ask(path.removeprefix("/v1/"), **example(path))
    assert reply.predicted == reply.cached >= 96


@pytest.mark.parametrize("omits_misses", [False, True])
@on_every_route
async def test_a_miss_on_sglang_is_recorded_whether_or_not_it_is_stated(
    cluster, path, omits_misses
):
    engine = await cluster.engine(kind=Sglang)
    engine.omits_misses = omits_misses
    gateway = await cluster.gateway(engine)
    await read_stream(gateway, path)
    assert (await only_record(gateway))["cached_tokens"] == 0
