"""These tests cover Responses, Messages, long embeddings, and what else changes a prediction."""

import pytest

from kvatlas.api.usage import read_usage
from tests.support.net import until
from tests.support.wire import removed, stored

TEXT = "the quick brown fox " * 5


@pytest.mark.parametrize(
    "fields", [{}, {"request_id": "mine"}], ids=["the gateway's id", "the client's"]
)
async def test_a_follow_up_finds_its_response_from_any_replica(cluster, fields):
    engines = [await cluster.engine() for _ in range(3)]
    one = await cluster.gateway(*engines)
    other = await cluster.gateway(*[f"{engine.url}/v1" for engine in reversed(engines)])
    await one.ask(prompt="keeps the first worker from being the choice")
    first = await one.ask("responses", input=TEXT, **fields)
    identity = first.body["id"]
    assert identity == fields.get("request_id", identity)
    for _ in range(3):
        reply = await other.ask("responses", input="go on", previous_response_id=identity)
        assert (reply.status, reply.worker) == (200, f"{first.worker}/v1")
    for method, path in [("GET", identity), ("POST", f"{identity}/cancel"), ("DELETE", identity)]:
        async with other.session.request(method, f"{other.url}/v1/responses/{path}") as response:
            assert await response.json() == {"id": identity}
    assert not any(identity in engine.responses for engine in engines)


async def test_a_response_that_is_unknown_or_out_of_reach_says_so(cluster):
    engines = [await cluster.engine() for _ in range(2)]
    gateway = await cluster.gateway(*engines)
    for identity in ("resp_0", "../../metrics"):
        reply = await gateway.ask("responses", input="a", previous_response_id=identity)
        assert reply.status == 404
    async with gateway.session.get(f"{gateway.url}/v1/responses/resp_0") as response:
        assert (await response.json())["error"]["code"] == "response_not_found"
    first = await gateway.ask("responses", input="a")
    await next(engine for engine in engines if engine.url == first.worker).stop()

    async def refused():
        reply = await gateway.ask("responses", input="b", previous_response_id=first.body["id"])
        return reply.status == 503 and "holds this response" in reply.body["error"]["message"]

    await until(refused)


@pytest.mark.parametrize("route", ["responses", "messages"])
async def test_text_is_predicted_without_a_render_route(cluster, route):
    engine = await cluster.engine()
    engine.renders = False
    gateway = await cluster.gateway(engine)
    body = {"input": TEXT, "messages": [{"role": "user", "content": TEXT}]}
    replies = [await gateway.ask(route, **body) for _ in range(2)]
    assert [(reply.predicted, reply.cached) for reply in replies] == [(0, 0), (112, 112)]
    assert await gateway.metric("predictions_total", outcome="exact") == 2


@pytest.mark.parametrize(
    "chunk",
    [
        b'{"response":{"usage":{"input_tokens":70,"input_tokens_details":{"cached_tokens":64}}}}',
        b'{"message":{"usage":{"input_tokens":6,"cache_read_input_tokens":64}}}',
        b'{"usage":{"input_tokens":2,"cache_read_input_tokens":64,"cache_creation_input_tokens":4}}',
    ],
)
def test_usage_is_read_from_each_apis_stream(chunk):
    assert read_usage(chunk)[:2] == (70, 64)


async def test_a_long_embedding_is_predicted_piece_by_piece(cluster):
    engine = await cluster.engine()
    engine.max_model_len = 64
    gateway = await cluster.gateway(engine)
    tokens = list(range(170))
    await gateway.every_worker(lambda worker: worker["up"])
    replies = [await gateway.ask("embeddings", input=tokens, cache_salt=salt) for salt in "aba"]
    assert [reply.predicted for reply in replies] == [0, 0, 48 + 48 + 32]
    assert (await gateway.ask("embeddings", input=tokens[64:128], cache_salt="b")).predicted == 48


@pytest.mark.parametrize("polled", [True, False], ids=["seen by asking", "seen in the events"])
async def test_a_reloaded_adapter_is_not_promised_its_old_blocks(cluster, polled):
    engine = await cluster.engine(adapters=["a"])
    gateway = await cluster.gateway(engine, poll_seconds=0.05 if polled else 0.5)
    await gateway.ask(model="a", prompt=TEXT * 2)
    await until(gateway.caught_up)
    engine.paths["a"] = "new"
    polls = engine.polls
    if not polled:
        await gateway.ask(model="a", prompt=TEXT[:40])
    await until(lambda: engine.polls > polls + 1)
    reply = await gateway.ask(model="a", prompt=TEXT * 2)
    assert reply.predicted == reply.cached == (0 if polled else 32)


@pytest.mark.parametrize(("medium", "winner"), [("CPU", 0), ("STORAGE", 1)])
async def test_a_slower_tier_earns_less(cluster, medium, winner):
    engines = [await cluster.engine() for _ in range(2)]
    prompt = list(range(161))
    gateway = await cluster.gateway(*engines)
    labels = list(range(1, 11))
    engines[0].publisher.send(
        stored(labels, prompt[:160], block_size=16),
        stored(labels, [], block_size=0, medium=medium),
        removed(*labels),
    )
    engines[1].publisher.send(stored(labels[:5], prompt[:80], block_size=16))
    reply = await gateway.ask(prompt=prompt)
    assert (reply.worker, reply.predicted) == (engines[winner].url, [160, 80][winner])


async def test_a_follow_up_with_half_a_surrogate_pair_still_finds_its_response(cluster):
    gateway = await cluster.gateway(*[await cluster.engine() for _ in range(2)])
    first = await gateway.ask("responses", input="a")
    reply = await gateway.ask("responses", input="\ud83d", previous_response_id=first.body["id"])
    assert (reply.status, reply.worker) == (200, first.worker)
