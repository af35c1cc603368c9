"""Requests through a real Envoy, with the gateway as its endpoint picker."""

import asyncio
import io
import json

import pytest
from aiohttp import web

from kvatlas.gateway.settings import PickerSettings
from kvatlas.tenants.file import TenantFile
from tests.support.engine import sse
from tests.support.net import until
from tests.support.proxy import drop_salt
from tests.support.tenants import add_tenant

PROMPT = list(range(100))
both_modes = pytest.mark.parametrize("bodies", [True, False], ids=["bodies", "no bodies"])


@pytest.fixture(autouse=True)
def _no_errors_are_logged(caplog):
    yield
    assert [
        one.getMessage() for one in caplog.get_records("call") if one.levelname == "ERROR"
    ] == []


def address(engine):
    return engine.url.removeprefix("http://")


async def is_idle(gateway):
    await gateway.every_worker(lambda worker: not worker["requests_in_flight"])


@both_modes
async def test_a_conversation_stays_warm_and_is_predicted_and_recorded(cluster, bodies):
    engines = [await cluster.engine() for _ in range(2)]
    gateway = await cluster.behind_envoy(*engines, response_bodies=bodies)
    first = await gateway.ask(prompt=PROMPT)
    await is_idle(gateway)
    second = await gateway.ask(prompt=[*PROMPT, 1], headers={"x-request-id": "mine"})
    assert (second.worker, second.predicted, second.cached) == (first.worker, 96, 96)
    [record] = await until(lambda: gateway.get("/requests", request_id="mine"))
    assert (record["status"], record["error"]) == (200, None)
    assert record["cached_tokens"] == (96 if bodies else None)


@both_modes
async def test_large_bodies_and_streams_arrive_as_they_were_sent(cluster, bodies):
    engine = await cluster.engine()
    events = [sse({"choices": [{"text": f"{n} " * (n % 50) ** 3}]}) for n in range(100)]
    sent = b"".join([*events, b"data: [DONE]\n\n"])

    async def answer(request, body):
        if not body["stream"]:
            return web.Response(body=sent)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for start in range(0, len(sent), 70_001):
            await response.write(sent[start : start + 70_001])
        return response

    engine.answer = answer
    gateway = await cluster.behind_envoy(engine, response_bodies=bodies)
    for stream in False, True:
        fields = {"prompt": "a", "user": "é" * 200_000, "stream": stream, "stream_options": {}}
        async with gateway.post(data=io.BytesIO(json.dumps(fields).encode())) as response:
            assert await response.read() == sent
        assert engine.received[-1][0] == json.dumps(fields).encode()


@both_modes
async def test_a_stream_is_passed_on_as_it_comes_and_reserved_until_its_client_leaves(
    cluster, bodies
):
    engine = await cluster.engine()
    engine.before_finish = asyncio.Event()
    gateway = await cluster.behind_envoy(engine, response_bodies=bodies)
    async with gateway.post(json={"prompt": PROMPT, "stream": True}) as response:
        assert b'"text"' in await response.content.readline()
        assert await gateway.metric("requests_in_flight") == 1
        assert await gateway.metric("queued_tokens") == 0
    await is_idle(gateway)
    await until(lambda: engine.cancelled)
    assert (await gateway.last_record())["status"] == (499 if bodies else 200)
    engine.before_finish.set()
    async with gateway.post(json={"prompt": PROMPT, "stream": True}) as response:
        text = await response.text()
    assert (text.endswith("[DONE]\n\n"), "prompt_tokens" in text) == (True, False)


@both_modes
async def test_a_tenants_request_has_its_salt_and_nothing_that_could_steer_it(
    cluster, tmp_path, bodies
):
    alice, bob = (add_tenant(tmp_path / "tenants", name) for name in ("alice", "bob"))
    engine = await cluster.engine()
    bystander = await cluster.engine()
    engine.key = "the-workers-key"
    gateway = await cluster.behind_envoy(
        engine,
        response_bodies=bodies,
        tenants=TenantFile(tmp_path / "tenants"),
        worker_key=engine.key,
        # The picker must hold even where Envoy does not remove the client's destination.
        edit=lambda config: config.http.pop("early_header_mutation_extensions"),
    )
    steering = ["x-gateway-destination-endpoint", "x-prefiller-host-port", "cookie"]
    headers = dict.fromkeys(steering, address(bystander))
    route = "completions?cache_salt=s"
    replies = [
        await gateway.ask(route, key | headers, prompt=PROMPT, cache_salt="s")
        for key in (alice, bob, alice)
    ]
    assert [reply.cached for reply in replies] == [0, 0, 96]
    *_, (path, received) = (one for one in engine.requests if one[0].startswith("/v1/c"))
    assert path == "/v1/completions"
    assert [received.get(name) for name in steering] == [address(engine), None, None]
    assert not bystander.requests


async def test_every_request_needs_a_key_and_a_known_route_even_without_a_body(cluster, tmp_path):
    alice = add_tenant(tmp_path / "tenants", "alice", "--requests-per-minute=1")
    engine = await cluster.engine()
    gateway = await cluster.behind_envoy(engine, tenants=TenantFile(tmp_path / "tenants"))

    async def status(method, path, headers=None):
        async with gateway.session.request(method, gateway.url + path, headers=headers) as response:
            return response.status

    assert await status("GET", "/v1/models") == await status("GET", "/v1/responses/x") == 401
    assert await status("GET", "/metrics", alice) == await status("POST", "/sleep", alice) == 404
    assert await status("GET", "/v1/models", alice) == await status("GET", "/ready") == 200
    assert await status("POST", "/v1/completions", alice) == 400
    stored = (await gateway.ask("responses", alice, input="hello")).body["id"]
    assert await status("GET", f"/v1/responses/{stored}", alice) == 200
    async with gateway.post(json={"prompt": "a"}, headers=alice) as response:
        assert (response.status, response.headers["x-ratelimit-limit-requests"]) == (429, "1")


async def test_a_body_that_comes_late_or_is_too_large_is_judged_whole(cluster):
    engine = await cluster.engine()
    gateway = await cluster.behind_envoy(engine, max_body_bytes=100_000)

    async def pieces():
        for piece in b'{"prompt":', b' "a"}':
            await gateway.workers()  # This takes several turns of Envoy's loop.
            yield piece

    async with gateway.post(data=pieces()) as response:
        assert (response.status, engine.received[-1][0]) == (200, b'{"prompt": "a"}')
    assert (await gateway.ask(prompt="a" * 100_000)).status == 413


async def test_browsers_get_their_headers_and_a_worker_cannot_forge_the_gateways(cluster):
    engine = await cluster.engine()

    async def answer(request, body):
        return web.json_response({}, headers={"x-kvatlas-rank": "7", "x-kvatlas-worker": "other"})

    engine.answer = answer
    gateway = await cluster.behind_envoy(engine)
    async with gateway.post(json={"prompt": "a"}, headers={"origin": "http://a.test"}) as response:
        assert response.headers.getall("x-kvatlas-worker") == [engine.url]
        assert "x-kvatlas-rank" not in response.headers
        assert response.headers["access-control-allow-origin"] == "*"


@both_modes
async def test_the_queue_holds_a_burst_and_nothing_stays_reserved_when_clients_leave(
    cluster, bodies
):
    engine = await cluster.engine()
    engine.before_finish = asyncio.Event()
    limits = {"queue_seconds": 60, "max_worker_requests": 4, "max_in_flight": 19}
    gateway = await cluster.behind_envoy(engine, response_bodies=bodies, **limits)

    async def ask():
        async with gateway.post(json={"prompt": "a"}) as response:
            return response.status

    tasks = [asyncio.create_task(ask()) for _ in range(30)]
    await until(lambda: sum(task.done() for task in tasks) == 11)
    assert {task.result() for task in tasks if task.done()} == {429}
    open_tasks = [task for task in tasks if not task.done()]
    for task in open_tasks[::2]:
        task.cancel()

    async def have_left():
        return await gateway.metric("queue_requests") == 9 - 4

    await until(have_left)
    engine.before_finish.set()
    assert await asyncio.gather(*open_tasks[1::2]) == [200] * 9
    await is_idle(gateway)


@pytest.mark.parametrize("form", ["list", "commas", "without ports", "nobody"])
async def test_a_subset_hint_limits_the_choice(cluster, form):
    engines = [await cluster.engine() for _ in range(3)]
    hint, expected = {
        "list": ([address(engines[2])], engines[2:]),
        "commas": (f"{address(engines[0])}, {address(engines[1])}", engines[:2]),
        "without ports": (["127.0.0.1"], engines),
        "nobody": (["127.0.0.9:1"], []),
    }[form]
    gateway = await cluster.behind_envoy(*engines, edit=lambda config: config.hint_subset(hint))
    replies = [await gateway.ask(prompt=[number]) for number in range(6)]
    assert {reply.worker for reply in replies} == ({one.url for one in expected} or {None})
    assert {reply.status for reply in replies} == {200 if expected else 503}


@both_modes
async def test_a_dead_worker_fails_one_request_and_is_ejected(cluster, bodies):
    engines = [await cluster.engine() for _ in range(2)]
    gateway = await cluster.behind_envoy(*engines, response_bodies=bodies, poll_seconds=60)
    await engines[0].stop()
    assert [(await gateway.ask(prompt=[n])).status for n in range(4)] == [502, 200, 200, 200]


async def test_envoy_goes_on_to_a_fallback_and_the_worker_that_served_is_booked(cluster):
    engines = [await cluster.engine() for _ in range(3)]
    gateway = await cluster.behind_envoy(
        *engines,
        picker=PickerSettings(fallbacks=1),
        poll_seconds=60,
        edit=lambda config: config.override_host([one.url for one in engines]),
    )
    await engines[0].stop()
    engines[1].before_finish = asyncio.Event()
    async with gateway.post(json={"prompt": PROMPT, "stream": True}) as response:
        assert response.headers["x-kvatlas-worker"] == engines[1].url
        assert [one["requests_in_flight"] for one in await gateway.workers()] == [0, 1, 0]


async def test_a_tenant_gets_no_answer_from_a_worker_that_envoy_chose_against_the_canaries(
    cluster, tmp_path
):
    alice = add_tenant(tmp_path / "tenants", "alice")
    sound = await cluster.engine()
    leaky = await cluster.proxy(await cluster.engine(events=None), fault=drop_salt())
    gateway = await cluster.behind_envoy(
        sound,
        leaky,
        tenants=TenantFile(tmp_path / "tenants"),
        edit=lambda config: config.override_host([leaky.url]),
    )
    reply = await gateway.ask(headers=alice, prompt=PROMPT)
    assert (reply.status, reply.body["error"]["code"]) == (502, "wrong_worker")
    await is_idle(gateway)


@pytest.mark.parametrize(
    "modes",
    [
        {"request_body_mode": "NONE"},
        {"request_body_mode": "BUFFERED_PARTIAL"},
        {"response_body_mode": "STREAMED"},
    ],
    ids=str,
)
async def test_a_filter_that_would_not_show_the_whole_body_is_refused(cluster, modes):
    engine = await cluster.engine()
    gateway = await cluster.behind_envoy(
        engine, response_bodies=False, edit=lambda c: c.ext_proc["processing_mode"].update(modes)
    )
    reply = await gateway.ask(prompt="a")
    assert (reply.status, reply.body["error"]["code"]) == (500, "picker_misconfigured")
    assert not engine.received
