"""These tests send token counts, loosely typed fields and odd bodies, with and without tenants."""

import json

import pytest
from aiohttp import web

from tests.support.engine import Engine
from tests.support.net import until
from tests.support.recorded import COUNT_TOKENS, GENERATING_ROUTES
from tests.support.routes import CHAT, TEXT, example
from tests.support.sglang import Sglang
from tests.support.tenants import tenant_file

TEAPOT = 418
"""A status that only the stand-in gives, so an answer with it has come from there."""


@pytest.fixture(params=["without tenants", "with tenants"])
def connect(request, cluster, tmp_path):
    """Return a function that starts a gateway, whose session sends a tenant's key if need be."""

    async def start(engine):
        if request.param == "without tenants":
            return await cluster.gateway(engine)
        tenants, keys = tenant_file(tmp_path, "alice")
        gateway = await cluster.gateway(engine, tenants=tenants)
        gateway.session.headers.update(keys["alice"])
        return gateway

    return start


@pytest.mark.parametrize(("kind", "sent"), [(Engine, "a"), (Sglang, "m:a")])
@pytest.mark.parametrize("model", ["a", "m:a"])
async def test_a_token_count_takes_the_path_of_other_requests(cluster, connect, kind, sent, model):
    engine = await cluster.engine(kind=kind, adapters=["a"])
    gateway = await connect(engine)
    reply = await gateway.ask("messages/count_tokens", model=model, **CHAT)
    assert (reply.status, reply.worker) == (200, engine.url)
    assert reply.body["input_tokens"] > len(TEXT)
    assert [json.loads(body)["model"] for body, _ in engine.received] == [sent]

    record = await gateway.last_record()
    assert (record["route"], record["model"], record["status"]) == (COUNT_TOKENS, "a", 200)
    assert await gateway.metric("requests_total", worker=engine.url) == 1
    assert await gateway.metric("prompt_tokens_total") == 0


async def test_a_token_count_moves_on_from_a_busy_worker(cluster):
    busy = await cluster.engine()
    free = await cluster.engine()
    busy.failing[COUNT_TOKENS] = 503
    gateway = await cluster.gateway(busy, free)
    replies = [await gateway.ask("messages/count_tokens", **CHAT) for _ in range(2)]
    assert {(reply.status, reply.worker) for reply in replies} == {(200, free.url)}
    assert busy.requests_for(COUNT_TOKENS) > 0


async def test_a_token_count_queues_no_prefill(cluster):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine)

    async def report_the_load(request, body):
        return web.json_response((await gateway.workers())[0])

    engine.answer = report_the_load
    load = (await gateway.ask("messages/count_tokens", **CHAT)).body
    assert (load["requests_in_flight"], load["queued_tokens"]) == (1, 0)


@pytest.mark.parametrize("policy", ["round-robin", "kvatlas"])
async def test_token_counts_do_not_disturb_round_robin(cluster, policy):
    engines = [await cluster.engine() for _ in range(2)]
    gateway = await cluster.gateway(*engines, policy=policy)
    workers = set()
    for number in range(4):
        await gateway.ask("messages/count_tokens", **CHAT)
        workers.add((await gateway.ask(prompt=[number] * 20)).worker)
    assert workers == {engine.url for engine in engines}


@pytest.mark.parametrize("kind", [Engine, Sglang])
async def test_loosely_typed_fields_leave_the_prediction_exact(cluster, connect, kind):
    gateway = await connect(await cluster.engine(kind=kind))
    for route, fields in [
        ("completions", {"echo": 0}),
        ("completions", {"echo": "false", "logprobs": 1.0}),
        ("completions", {"logprobs": 1.0}),
        ("completions", {"stream": 0, "add_special_tokens": 1}),
        ("chat/completions", {"echo": 0, "logprobs": 1.0, "top_logprobs": 1.0}),
        ("chat/completions", {"add_generation_prompt": "yes", "stream": "false"}),
        ("responses", {"stream": 0.0}),
        ("messages", {"stream": "0"}),
    ]:
        body = example(f"/v1/{route}")
        await gateway.ask(route, **body)
        reply = await gateway.ask(route, **body, **fields)
        assert reply.predicted == reply.cached >= 96, (route, fields)


@pytest.mark.parametrize("path", GENERATING_ROUTES)
@pytest.mark.parametrize(
    "extra", [{}, {"user": "\ud83d", "truncation_side": 7}], ids=["plain", "read leniently"]
)
async def test_a_loosely_typed_stream_is_asked_for_its_usage(cluster, connect, path, extra):
    gateway = await connect(await cluster.engine())
    for number, stream in enumerate([1, 1.0, "true", "yes"]):
        body = {"model": "m", **example(path), "stream": stream, **extra}
        async with gateway.session.post(gateway.url + path, json=body) as response:
            assert response.content_type == "text/event-stream"
            assert b'"choices":[]' not in await response.read()
        await gateway.every_worker(lambda worker: worker["requests_in_flight"] == 0)
        record = await gateway.last_record()
        assert record["cached_tokens"] == (record["prompt_tokens"] // 16 * 16 if number else 0)
        await until(gateway.caught_up)


def odd_bodies():
    """Yield JSON objects from which the gateway cannot work out a prompt."""
    nested = []
    for _ in range(100):
        nested = [nested]
    image = {"type": "image_url", "image_url": {"url": "data:"}, "x": nested}
    for value in None, 7, -1.5, True, "", "\ud83d", [], [None], [[]], {}, [{}], nested:
        yield {"prompt": value, "input": value, "messages": value}
        yield {"input": [{"role": value}], "messages": [{"role": value, "content": "a"}]}
        turns = [{"role": "user", "content": value}]
        yield {"input": turns, "messages": turns}
        turns = [{"role": "user", "content": [image, value]}]
        yield {"input": turns, "messages": turns}
        for field in "tools", "tool_choice", "system", "reasoning", "echo", "chat_template_kwargs":
            yield {"prompt": "a", "input": "a", **CHAT, field: value}


@pytest.mark.parametrize("path", [*GENERATING_ROUTES, COUNT_TOKENS, "/v1/embeddings"])
async def test_odd_bodies_are_left_to_the_engine(cluster, path):
    engine = await cluster.engine()
    engine.renders = False
    engine.has_tokenize = False
    gateway = await cluster.gateway(engine)

    async def refuse(request, body):
        return web.Response(status=TEAPOT)

    engine.answer = refuse
    for body in odd_bodies():
        async with gateway.session.post(gateway.url + path, json=body) as response:
            assert response.status == TEAPOT, body
        assert json.loads(engine.received[-1][0]).items() >= body.items()


@pytest.mark.parametrize(
    "body",
    [b'{"model":"\xff"}', b'{"input":%b}' % (b"[" * 950 + b"]" * 950), b"[]", b'{"model":7}'],
    ids=["not UTF-8", "nested too deeply", "not an object", "no model name"],
)
async def test_a_body_that_cannot_be_routed_is_refused(cluster, connect, body):
    engine = await cluster.engine()
    gateway = await connect(engine)
    for path in GENERATING_ROUTES:
        async with gateway.session.post(gateway.url + path, data=body) as response:
            assert response.status == 400
    assert engine.received == []
