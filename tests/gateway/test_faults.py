import asyncio
import io
import json
import time
from collections import Counter

import aiohttp
import pytest
from aiohttp import web

from kvatlas.clients import engine as client
from tests.support.engine import sse
from tests.support.net import until
from tests.support.tenants import tenant_file

PROMPT = list(range(70))


def answering(engine, status, when=lambda body: True, **headers):
    async def answer(request, body):
        if when(body):
            return web.json_response({"error": "its own words"}, status=status, headers=headers)
        return await engine._generate(request, body)

    engine.answer = answer


async def open_stream(request):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    return response


async def wait_for_polls(engine, count):
    wanted = engine.polls + count
    await until(lambda: engine.polls >= wanted)


async def pair(cluster, **settings):
    first = await cluster.engine()
    second = await cluster.engine()
    return await cluster.gateway(first, second, **settings), first, second


async def test_a_thousand_requests_that_fail_cost_others_nothing(cluster):
    gateway, *engines = await pair(cluster)
    for engine in engines:
        answering(engine, 500, lambda body: "poison" in body)
    home = (await gateway.ask(prompt=PROMPT)).worker

    async def poison():
        statuses = []
        for _ in range(100):
            async with gateway.post(json={"prompt": [9] * 20, "poison": 1}) as response:
                statuses.append((response.status, (await response.json())["error"]))
        return statuses

    bad = asyncio.gather(*(poison() for _ in range(10)))
    good = []
    while not bad.done():
        good.append(await gateway.ask(prompt=PROMPT))
        assert all(worker["up"] for worker in await gateway.workers())
    assert Counter(one for each in await bad for one in each) == {(500, "its own words"): 1000}
    assert sum(b"poison" in body for engine in engines for body, _ in engine.received) == 1000
    assert {reply.status for reply in good} == {200}
    assert sum(reply.cached == 64 for reply in good) >= len(good) - 1
    assert home in {reply.worker for reply in good}


async def test_a_worker_that_fails_everything_is_ejected_and_returns(cluster):
    gateway, broken, sound = await pair(cluster)
    answering(broken, 500)
    for number in range(12):
        await gateway.ask(prompt=[number] * 20)
    await gateway.every_worker(lambda worker: worker["up"] == (worker["url"] == sound.url))
    assert "smallest request" in (await gateway.workers())[0]["problem"]
    # The last worker stays up, so that clients see the engine's own errors.
    answering(sound, 500)
    for _ in range(8):
        assert (await gateway.ask(prompt=PROMPT)).body == {"error": "its own words"}
        await wait_for_polls(sound, 1)
    broken.answer = sound.answer = None
    await gateway.every_worker(lambda worker: worker["up"])


@pytest.mark.parametrize("stream", [False, True])
async def test_an_error_from_a_dying_worker_is_not_the_requests(cluster, stream):
    gateway, dying, sound = await pair(cluster, poll_seconds=60)

    async def die(request, _):
        dying.health = 503
        if not stream:
            return web.Response(status=500)
        response = await open_stream(request)
        await response.write(sse({"error": {"code": 500}}))
        return response

    dying.answer = die
    async with gateway.post(json={"prompt": "a", "stream": stream}) as response:
        assert response.headers["x-kvatlas-worker"] == sound.url
        assert b"choices" in await response.read()
    assert (await gateway.last_record())["failed_attempts"] == [
        {"worker": dying.url, "outcome": "/health answered 503"}
    ]
    assert [worker["up"] for worker in await gateway.workers()] == [False, True]


async def test_readiness_follows_the_workers_health(cluster):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine)
    for status in 503, 200:
        engine.health = status
        await gateway.every_worker(lambda worker: worker["up"] == (engine.health == 200))
        async with gateway.session.get(f"{gateway.url}/ready") as response:
            assert response.status == status


@pytest.mark.parametrize("status", [429, 503])
async def test_a_busy_worker_is_passed_over_and_stays(cluster, status):
    gateway, first, second = await pair(cluster)

    def is_refused(body):
        """A worker that makes no progress and also answers the probe with 503 is left out."""
        return status == 429 or "Hi" not in body.values()

    answering(first, status, is_refused)
    assert {(await gateway.ask(prompt=[n] * 20)).worker for n in range(12)} == {second.url}
    answering(second, status, is_refused)
    async with gateway.post(json={"prompt": "a"}) as response:
        assert (response.status, response.headers["retry-after"]) == (status, "1")
    for engine in first, second:
        await wait_for_polls(engine, 2)
    assert all(worker["up"] for worker in await gateway.workers())


async def test_a_stream_that_has_only_begun_moves_to_another_worker(cluster):
    gateway, first, second = await pair(cluster)

    async def half_an_event(request, _):
        response = await open_stream(request)
        await response.write(b'data: {"cho')
        request.transport.close()
        return response

    first.answer = half_an_event
    async with gateway.post(json={"prompt": "a", "stream": True}) as response:
        assert response.headers["x-kvatlas-worker"] == second.url
        first_event = await response.content.readline()
        assert json.loads(first_event.removeprefix(b"data:"))["choices"][0]["text"]


async def test_a_request_that_kills_workers_gets_only_two(cluster):
    engines = [await cluster.engine() for _ in range(4)]

    async def crash(request, _):
        request.transport.abort()
        return web.Response()

    for engine in engines:
        engine.answer = crash
    assert (await (await cluster.gateway(*engines)).ask(prompt="a")).status == 502
    assert [len(engine.received) for engine in engines] == [1, 1, 0, 0]


async def test_any_number_of_unreachable_workers_is_passed_over(cluster):
    *dead, alive = engines = [await cluster.engine() for _ in range(6)]
    gateway = await cluster.gateway(*engines, poll_seconds=60)
    for engine in dead:
        await engine.stop()
    assert (await gateway.ask(prompt="a")).worker == alive.url


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setattr(client, "_CALL_SECONDS", 0.3)


@pytest.mark.usefixtures("_impatient")
async def test_a_hung_engine_behind_a_live_front_is_ejected(cluster):
    gateway, hung, sound = await pair(cluster, worker_timeout=0.1)
    hung.before_prefill = asyncio.Event()
    assert (await gateway.ask(prompt="a")).status == 504
    await gateway.every_worker(lambda worker: worker["up"] == (worker["url"] == sound.url))
    hung.before_prefill.set()
    await gateway.every_worker(lambda worker: worker["up"])


@pytest.mark.usefixtures("_impatient")
async def test_a_hung_worker_gives_up_its_requests_and_a_busy_one_does_not(cluster):
    gateway, first, second = await pair(cluster)

    async def trickle(request, _):
        response = await open_stream(request)
        first.frozen = asyncio.Event()
        for _ in range(75):
            await response.write(sse({}))
            await asyncio.sleep(0.02)
        return response

    first.answer = trickle
    async with gateway.post(json={"prompt": PROMPT, "stream": True}) as response:
        assert await response.read() == sse({}) * 75
    await gateway.ask(prompt=[1])
    assert (await gateway.ask(prompt=[2])).worker == second.url
    assert "no answer" in (await gateway.last_record())["failed_attempts"][0]["outcome"]
    first.frozen.set()
    await gateway.every_worker(lambda worker: worker["up"])


async def test_a_silent_answer_times_out_and_is_not_tried_again(cluster):
    gateway, *engines = await pair(cluster, worker_timeout=0.2, poll_seconds=60)
    for engine in engines:
        engine.before_finish = asyncio.Event()
    reply = await gateway.ask(prompt="a")
    assert (reply.status, reply.body["error"]["code"]) == (504, "worker_timeout")
    async with gateway.post(json={"prompt": "b", "stream": True}) as response:
        assert b"worker_timeout" in (await response.read()).split(b"\n\n")[1]
    await until(lambda: sum(engine.cancelled for engine in engines) == 2)
    assert sum(len(engine.received) for engine in engines) == 2


@pytest.mark.parametrize("reads", [True, False])
async def test_a_slow_reader_holds_back_its_worker_and_a_stalled_one_is_dropped(cluster, reads):
    engine = await cluster.engine()
    event = sse({"text": "x" * 65_000})
    write_times = []
    gateway = await cluster.gateway(engine, worker_timeout=0.3, client_timeout=60 if reads else 0.3)

    def is_held_back():
        """Tell whether the worker has been unable to write for longer than its own timeout."""
        return time.monotonic() - write_times[-1] > 0.5

    async def flood(request, _):
        response = await open_stream(request)
        for _ in range(1000):
            await response.write(event)
            write_times.append(time.monotonic())
        return response

    engine.answer = flood
    async with gateway.post(json={"prompt": "a", "stream": True}) as response:
        await until(is_held_back)
        assert len(write_times) < 600
        if reads:
            assert await response.read() == event * 1000
        else:
            await until(lambda: engine.cancelled)
    await gateway.every_worker(lambda worker: not worker["requests_in_flight"])


async def test_a_client_that_stops_sending_is_dropped(cluster):
    gateway = await cluster.gateway(await cluster.engine(), client_timeout=0.1)
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.url.rpartition(":")[2])
    writer.write(b"POST /v1/completions HTTP/1.1\r\ncontent-length: 9\r\n\r\n{")
    assert await asyncio.wait_for(reader.read(), 5) == b""
    writer.close()


@pytest.mark.parametrize("limit", ["max_in_flight", "max_worker_requests"])
async def test_overload_is_refused_at_once_and_fairly(cluster, tmp_path, limit):
    engine = await cluster.engine()
    (tenants, keys) = tenant_file(tmp_path, "greedy", "modest")
    gateway = await cluster.gateway(engine, tenants=tenants, **{limit: 10})
    await gateway.ask(headers=keys["modest"], prompt="a")  # This request waits for the canary.
    engine.before_finish = asyncio.Event()
    held = []

    async def send(name):
        async with gateway.post(json={"prompt": [1]}, headers=keys[name]) as response:
            return name, response.status, response.headers.get("retry-after")

    for name in ["greedy"] * 30 + ["modest"] * 2:
        before = engine.in_flight
        held.append(asyncio.create_task(send(name)))
        await until(lambda: held[-1].done() or engine.in_flight > before)  # noqa: B023
    engine.before_finish.set()
    assert Counter(await asyncio.gather(*held)) == {
        ("greedy", 200, None): 8,
        ("greedy", 429, "1"): 22,
        ("modest", 200, None): 2,
    }
    assert (await send("greedy"))[1] == 200


async def test_without_tenants_all_of_the_limit_can_be_used(cluster):
    gateway, *engines = await pair(cluster, max_worker_requests=3)
    engines[0].before_finish = engines[1].before_finish = finish = asyncio.Event()
    replies = [asyncio.create_task(gateway.ask(prompt=PROMPT)) for _ in range(9)]
    await until(lambda: sum(reply.done() for reply in replies) == 3)
    await until(lambda: [engine.in_flight for engine in engines] == [3, 3])
    finish.set()
    assert Counter(reply.status for reply in await asyncio.gather(*replies)) == {200: 6, 429: 3}


async def refuses_connections(gateway):
    try:
        async with gateway.session.get(f"{gateway.url}/health"):
            return False
    except aiohttp.ClientConnectionError:
        return True


@pytest.mark.parametrize("in_time", [True, False])
async def test_stopping_drains(cluster, tmp_path, in_time):
    engine = await cluster.engine()
    log = tmp_path / "log"
    engine.before_finish = asyncio.Event()
    gateway = await cluster.gateway(engine, drain_seconds=10 if in_time else 0.2, request_log=log)
    whole = asyncio.create_task(gateway.ask(prompt="a"))
    async with gateway.post(json={"prompt": "a", "stream": True}) as response:
        await response.content.readuntil(b"\n\n")
        await until(lambda: engine.in_flight == 2)
        stopping = asyncio.create_task(gateway.stop())
        await until(lambda: refuses_connections(gateway))
        if in_time:
            assert (await gateway.workers())[0]["requests_in_flight"] == 2
            engine.before_finish.set()
        assert (b"[DONE]" if in_time else b"shutting_down") in await response.read()
    assert (await whole).status == (200 if in_time else 503)
    await stopping
    records = [*map(json.loads, log.read_text().splitlines())]
    assert [record["error"] for record in records] == [None if in_time else "shutting_down"] * 2


@pytest.mark.parametrize(
    ("value", "says"),
    [
        (b"[" * 127 + b"]" * 127, None),
        (b"[" * 128 + b"]" * 128, "128 levels"),
        (b"[%b]" % b",".join([b"{}"] * 500_000), "500,000 strings"),
        (b"[%b0]" % (b"0," * 8_000_000), "8,000,000 values"),
        (b"0" + b',"a":0' * 1023, "1,024 fields"),
        (b"[%b0]" % (b"123456," * 2_000_000), None),
    ],
    ids=range(6),
)
async def test_a_bodys_shape_has_limits(cluster, value, says):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine, max_body_bytes=64 << 20)
    async with gateway.post(data=io.BytesIO(b'{"prompt":"a","x":%b}' % value)) as response:
        answer = json.loads(await response.read())
    assert (response.status, len(engine.received)) == ((400, 0) if says else (200, 1))
    assert not says or says in answer["error"]["message"]


@pytest.mark.parametrize("after_token", [False, True])
async def test_an_engines_error_event_is_no_success(cluster, after_token):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine)
    events = [sse({"text": 'data: {"error"'})] if after_token else []
    events += [sse({"error": {"code": 400}}), b"data: [DONE]\n\n"]

    event_received = asyncio.Event()

    async def fail(request, _):
        response = await open_stream(request)
        for event in events:
            await response.write(event)
            await event_received.wait()
        return response

    engine.answer = fail
    async with gateway.post(json={"prompt": "a", "stream": True}) as response:
        first_event = await response.content.readuntil(b"\n\n")
        event_received.set()
        assert first_event + await response.content.read() == b"".join(events)
    record = await gateway.last_record()
    assert (record["error"], record["cause"]) == ("worker_error", None)
    assert (record["first_token_seconds"] is not None) == after_token


async def test_a_retry_finds_a_worker_that_has_come_meanwhile(cluster):
    old = await cluster.engine()
    new = await cluster.engine()
    gateway = await cluster.gateway(old)
    old.before_prefill = asyncio.Event()
    reply = asyncio.create_task(gateway.ask(prompt="a"))
    await until(lambda: old.in_flight)
    async with gateway.session.post(f"{gateway.admin}/workers", json={"url": new.url}):
        await old.stop()
    assert (await reply).worker == new.url


async def test_a_tenants_load_on_one_model_leaves_it_another(cluster, tmp_path):
    full = await cluster.engine()
    idle = await cluster.engine(names=["b"])
    others = [await cluster.engine() for _ in range(5)]
    tenants, keys = tenant_file(tmp_path, "a", "b")
    gateway = await cluster.gateway(full, idle, *others, tenants=tenants, max_worker_requests=1)
    await gateway.ask(headers=keys["a"], prompt="a")
    finish = asyncio.Event()
    for engine in full, *others:
        engine.before_finish = finish
    held = asyncio.gather(*(gateway.ask(headers=keys["a"], prompt=[n]) for n in range(4)))
    await until(lambda: sum(engine.in_flight for engine in (full, *others)) == 4)
    assert (await gateway.ask(headers=keys["a"], model="b", prompt="a")).status == 200
    finish.set()
    await held


async def test_absurd_usage_breaks_no_metric(cluster):
    engine = await cluster.engine()
    engine._details = lambda _: {"cached_tokens": 10**400}
    gateway = await cluster.gateway(engine)
    await gateway.ask(prompt="a")
    assert await gateway.metric("misses_total", cause="not_reported") == 1
