import asyncio
import io
import json
import re

import openai
import pytest
from aiohttp import web

from tests.support.engine import sse
from tests.support.net import until

ODD_BODY = (
    b'{ "z":1.50, "prompt":"caf\\u00e9 \xc3\xa9",\r\n "model":"m", "new":{"b":[],"a":1e2}%s }\n'
)


@pytest.fixture
async def engine(cluster):
    return await cluster.engine()


@pytest.fixture
async def gateway(cluster, engine):
    return await cluster.gateway(engine)


@pytest.mark.parametrize(
    "body",
    [
        ODD_BODY % b"",
        b"\xef\xbb\xbf" + ODD_BODY % b"",
        ODD_BODY % b',"stream":true,"stream_options":{"include_usage":false}',
        ODD_BODY % b',"stream":true,"stream_options":null',
        ODD_BODY % (b',"large":"%s"' % (b"x" * (2 << 20))),
    ],
    ids=range(5),
)
async def test_a_body_keeps_its_bytes(gateway, engine, body):
    async with gateway.post(data=io.BytesIO(body)) as response:
        assert response.status == 200
    assert engine.received[0][0] == body


async def test_a_stream_is_asked_for_its_usage_and_the_client_does_not_see_it(gateway, engine):
    body = ODD_BODY % b',"stream":true'
    async with gateway.session.post(f"{engine.url}/v1/completions", data=body) as direct:
        expected = await direct.read()
    async with gateway.post(data=body) as response:
        # When it is asked for usage, vLLM moves this field into the chunk that is withheld.
        assert await response.read() == re.sub(rb',"system_fingerprint":"[^"]*"', b"", expected)
    added = b',"stream_options":{"include_usage":true}'
    assert engine.received[1][0] == body[:-2] + added + b"}\n"
    assert await gateway.metric("prompt_tokens_total") == 7


async def test_the_openai_client_gets_the_usage_that_it_asks_for(gateway):
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="key") as client:
        stream = await client.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": "hi"}],
            stream=True,
            stream_options={"include_usage": True},
        )
        chunks = [chunk async for chunk in stream]
        assert chunks[0].choices[0].delta.role == "assistant"
        assert chunks[-1].usage.prompt_tokens == 21
        with pytest.raises(openai.NotFoundError, match="`nope` does not exist; choose one of: m"):
            await client.embeddings.create(model="nope", input="hi")


async def test_a_usage_chunk_is_withheld_however_it_is_cut(gateway, engine):
    text = sse({"choices": [{"text": "a"}], "usage": None}).replace(b"\n", b"\r\n")
    usage = sse({"choices": [], "usage": {"prompt_tokens": 2}}).replace(b"\n", b"\r\n")

    async def dribble(request, _):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for byte in text + usage + b"data: [DONE]":
            await response.write(bytes([byte]))
            await asyncio.sleep(0.001)
        return response

    engine.answer = dribble
    async with gateway.post(json={"prompt": "a", "stream": True}) as response:
        assert await response.read() == text + b"data: [DONE]"


@pytest.mark.parametrize("claimed", ["application/x-www-form-urlencoded", "multipart/form-data"])
async def test_a_json_body_reaches_the_worker_as_json(gateway, engine, claimed):
    async with gateway.post(data=b'{"prompt":"a"}', headers={"content-type": claimed}) as response:
        assert response.status == 200
    assert engine.received[0][1]["content-type"] == "application/json"


async def test_headers_pass_both_ways(gateway, engine):
    async def answer(*_):
        return web.json_response({}, headers={"x-engine": "1", "x-kvatlas-worker": "forged"})

    engine.answer = answer
    sent = {
        "authorization": "Bearer k",
        "x-request-id": "mine",
        "connection": "x-hop",
        "x-hop": "1",
    }
    async with gateway.post(json={"prompt": "a"}, headers=sent) as response:
        assert (response.headers["x-engine"], response.headers["x-request-id"]) == ("1", "mine")
        assert response.headers.getall("x-kvatlas-worker") == [engine.url]
    got = engine.received[0][1]
    assert [got.get(name) for name in ("authorization", "x-request-id", "x-hop")] == [
        "Bearer k", "mine", None,
    ]  # fmt: skip
    assert "accept-encoding" not in got


@pytest.mark.parametrize(
    ("stream", "stage"), [(False, "prefill"), (True, "prefill"), (True, "finish")]
)
async def test_a_client_that_leaves_cancels_its_request(gateway, engine, stream, stage):
    setattr(engine, f"before_{stage}", asyncio.Event())

    has_begun = asyncio.Event()

    async def request():
        async with gateway.post(json={"prompt": "a", "stream": stream}) as response:
            has_begun.set()
            await response.read()

    task = asyncio.create_task(request())
    await until(lambda: engine.in_flight)
    if stage == "finish":
        await has_begun.wait()
    task.cancel()
    await until(lambda: engine.cancelled == 1)
    await gateway.every_worker(lambda w: w["requests_in_flight"] == w["queued_tokens"] == 0)


async def test_a_stream_that_breaks_ends_with_an_error_event(cluster):
    engine = await cluster.engine()
    spare = await cluster.engine()
    engine.before_finish = asyncio.Event()
    gateway = await cluster.gateway(engine, spare)
    async with gateway.post(json={"prompt": "a", "stream": True}) as response:
        assert b"choices" in await response.content.readuntil(b"\n\n")
        await engine.stop()
        last = json.loads((await response.read()).removeprefix(b"data: "))
    assert last["error"]["code"] == "worker_failed"
    assert spare.received == []


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "says"),
    [
        ("POST", "/v1/completions", b"{nope", 400, "not valid JSON"),
        ("POST", "/v1/embeddings", b'{"model":"<b>\\n"}', 404, "`<b>\n` does not exist"),
        ("POST", "/v1/chat/completions", bytes(5 << 20), 413, "limit of 4194304 bytes"),
        ("GET", "/v1/completions", b"", 405, "takes POST"),
        ("GET", "/metrics", b"", 404, "no such route"),
        ("GET", "/workers", b"", 404, "no such route"),
    ],
    ids=range(6),
)
async def test_errors_have_openais_shape(gateway, engine, method, path, body, status, says):
    async with gateway.session.request(
        method, gateway.url + path, data=io.BytesIO(body)
    ) as response:
        error = (await response.json())["error"]
    assert (response.status, set(error)) == (status, {"message", "type", "param", "code"})
    assert says in error["message"]
    assert response.headers["x-request-id"]
    assert engine.received == []
