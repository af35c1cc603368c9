"""The gateway's own lag slows new requests down, and never counts against a worker."""

import asyncio
import io
import itertools
import json
import time
import tracemalloc
from types import SimpleNamespace

import pytest
from aiohttp import web

from kvatlas.clients import upstream
from kvatlas.gateway import pacing, request_context, response_reader
from kvatlas.gateway.pacing import Pacer
from kvatlas.web.http import HttpError
from kvatlas.web.loop_lag import LoopLag
from tests.support.engine import sse


def block_the_loop(seconds):
    time.sleep(seconds)


async def test_a_blocked_loop_shows_as_lag_at_once():
    lag = LoopLag()
    with lag.measuring():
        block_the_loop(0.3)
        assert lag.seconds >= 0.2
        assert lag.lost_seconds >= 0.2


async def test_a_burst_starts_in_order_over_many_turns_of_the_loop():
    pacer = Pacer(SimpleNamespace(seconds=1))
    started = []

    async def request(number):
        await pacer.wait_for_turn()
        started.append(number)

    requests = [asyncio.create_task(request(number)) for number in range(100)]
    counts = [0]
    while len(started) < 99:
        await asyncio.sleep(0)
        requests[50].cancel()
        counts.append(len(started))
    assert started == [number for number in range(100) if number != 50]
    assert max(after - before for before, after in itertools.pairwise(counts)) <= 16


async def test_new_requests_wait_only_behind_lag_or_other_requests():
    lag = SimpleNamespace(seconds=0)
    pacer = Pacer(lag)
    assert not pacer.must_wait
    waiting = asyncio.create_task(pacer.wait_for_turn())
    await asyncio.sleep(0)
    assert pacer.must_wait
    await waiting
    assert not pacer.must_wait
    lag.seconds = 1
    assert pacer.must_wait


async def test_a_request_that_has_waited_too_long_gets_429(monkeypatch):
    monkeypatch.setattr(pacing, "MAX_WAIT_SECONDS", -1)
    with pytest.raises(HttpError) as refusal:
        await Pacer(SimpleNamespace(seconds=1)).wait_for_turn()
    assert refusal.value.status == 429


@pytest.mark.parametrize(("is_lagging", "status", "failures"), [(True, 429, 0), (False, 502, 1)])
async def test_a_connect_timeout_counts_against_a_worker_only_without_lag(
    cluster, monkeypatch, is_lagging, status, failures
):
    gateway = await cluster.gateway(await cluster.engine(), poll_seconds=60)
    monkeypatch.setattr(request_context, "CONNECT_SECONDS", 0)
    monkeypatch.setattr(request_context, "_EXCUSING_LAG_SECONDS", 0.2 if is_lagging else 60)

    async def time_out(_):
        block_the_loop(0.4 if is_lagging else 0)
        raise upstream.UpstreamError(upstream.UpstreamFault.CONNECT_FAILED, "it timed out")

    monkeypatch.setattr(upstream.ConnectionPool, "_connect", time_out)
    assert (await gateway.ask(prompt="a")).status == status
    assert await gateway.metric("worker_failures_total") == failures
    assert await gateway.metric("worker_up") == 1 - failures


def streaming(first, then):
    """Return an answer for a stand-in that sends `first`, and `then` again and again."""

    async def answer(request, _):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(first)
        while True:
            await response.write(then)
            await asyncio.sleep(0.01)

    return answer


@pytest.mark.parametrize("first", [b"", sse({"choices": [{"text": "a"}]})], ids=["first", "later"])
async def test_an_event_that_never_ends_fails_its_request(cluster, monkeypatch, first):
    monkeypatch.setattr(response_reader, "MAX_EVENT_BYTES", 1 << 20)
    engine = await cluster.engine()
    engine.answer = streaming(first, b"x" * 200_000)
    gateway = await cluster.gateway(engine)
    async with gateway.post(json={"prompt": "a", "stream": True}) as response:
        assert response.status == (200 if first else 502)
        assert b"an event in its stream has over 1 MiB" in await response.read()
    await gateway.every_worker(lambda worker: worker["up"] and not worker["requests_in_flight"])


async def test_a_first_event_that_drips_in_times_out(cluster):
    engine = await cluster.engine()
    engine.answer = streaming(b"data: ", b" ")
    gateway = await cluster.gateway(engine, worker_timeout=0.3)
    reply = await gateway.ask(prompt="a", stream=True)
    assert (reply.status, reply.body["error"]["code"]) == (504, "worker_timeout")


async def test_a_stream_keeps_only_its_tokens_once_it_cannot_be_retried(cluster):
    engine = await cluster.engine()
    engine.max_model_len = 1 << 20
    engine.answer = streaming(sse({"choices": [{"text": "a"}]}), b": alive\n\n")
    gateway = await cluster.gateway(engine)
    tokens = 100_000
    body = json.dumps({"prompt": [123_456] * tokens, "stream": True}).encode()
    tracemalloc.start()
    try:
        async with gateway.post(data=io.BytesIO(body)) as response:
            await response.content.readuntil(b"alive")
            snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    own = snapshot.filter_traces([tracemalloc.Filter(True, "*/kvatlas/*")])
    assert 4 * tokens <= sum(trace.size for trace in own.traces) < 6 * tokens
