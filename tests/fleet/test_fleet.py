import asyncio
import socket

import pytest
from aiohttp import web

from kvatlas.fleet import subscriptions
from kvatlas.fleet.models import ModelCatalog
from tests.support.net import until

PROMPT = list(range(70))


async def test_each_model_and_adapter_goes_only_where_it_is_served(cluster):
    plain = await cluster.engine()
    tuned = await cluster.engine(adapters=["sql"])
    other = await cluster.engine(names=["x"])
    gateway = await cluster.gateway(plain, tuned, other)
    for model, workers in {"m": {plain, tuned}, "sql": {tuned}, "x": {other}}.items():
        replies = [await gateway.ask(model=model, prompt=[n] * 40) for n in range(4)]
        assert {reply.worker for reply in replies} == {worker.url for worker in workers}
        assert {reply.predicted for reply in replies} == {0}
    async with gateway.session.get(f"{gateway.url}/v1/models") as response:
        assert [model["id"] for model in (await response.json())["data"]] == ["m", "sql", "x"]
    assert (await gateway.ask(model=None, prompt="a")).body["error"]["code"] == "model_required"


async def test_further_names_of_a_model_share_its_cache(cluster):
    old = await cluster.engine(names=["v1", "m"])
    new = await cluster.engine(names=["v2", "m"])
    gateway = await cluster.gateway(old, new)
    await gateway.ask(model="v2", prompt=PROMPT)
    reply = await gateway.ask(model="m", prompt=PROMPT)
    assert (reply.worker, reply.predicted, reply.cached) == (new.url, 64, 64)


async def test_a_request_without_a_model_gets_the_workers_first_model(cluster):
    engine = await cluster.engine(names=["m", "n"])
    engine.paths["n"] = "other weights"
    gateway = await cluster.gateway(engine)
    assert (await gateway.ask(model=None, prompt=PROMPT)).status == 200


async def test_an_adapter_is_usable_as_soon_as_it_is_loaded(cluster):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine, poll_seconds=60)
    assert (await gateway.ask(model="fresh", prompt="a")).status == 404
    engine.adapters.append("fresh")
    assert (await gateway.ask(model="fresh", prompt="a")).status == 200


async def test_requests_for_unknown_models_share_their_polls(cluster):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine, poll_seconds=0.5)
    replies = await asyncio.gather(*(gateway.ask(model=str(n), prompt="a") for n in range(50)))
    assert {reply.status for reply in replies} == {404}
    assert engine.polls < 10


async def test_a_worker_without_events_is_routed_approximately_with_a_warning(cluster, caplog):
    engines = [await cluster.engine(events=None) for _ in range(2)]
    gateway = await cluster.gateway(*engines)
    replies = [await gateway.ask(prompt=PROMPT, cache_salt=salt) for salt in "abba"]
    assert [(r.worker, r.predicted) for r in replies] == [(engines[n].url, 0) for n in (0, 1, 1, 0)]
    assert [reply.cached > 0 for reply in replies] == [False, False, True, True]
    assert caplog.text.count("--kv-events-config") == 2


async def test_the_endpoint_can_be_named_for_a_worker_that_does_not_say(cluster):
    engine = await cluster.engine()
    engine.has_sources = False
    gateway = await cluster.gateway(f"{engine.url}/v1/,events={engine.publisher.address}")
    await engine.publisher.subscribed()
    await gateway.ask(prompt=PROMPT)
    assert (await gateway.ask(prompt=PROMPT)).predicted == 64


async def test_ranks_are_targets_of_their_own(cluster):
    ranks = [await cluster.engine(), await cluster.engine()]
    front = cluster.stopped_engine(events=None)
    endpoints = {n: {"endpoint": rank.publisher.address} for n, rank in enumerate(ranks)}
    front.sources = lambda: web.json_response(endpoints)

    def answer(request, body):
        steered.append(request.headers.get("x-data-parallel-rank"))
        return ranks[int(steered[-1] or 0)]._generate(request, body)

    front.answer = answer
    steered = []
    gateway = await cluster.gateway(await front.start())
    for rank in ranks:
        await rank.publisher.subscribed()
    replies = [await gateway.ask(prompt=PROMPT, cache_salt=salt) for salt in "abba"]
    assert [(reply.predicted, reply.cached) for reply in replies] == [(0, 0)] * 2 + [(64, 64)] * 2
    assert steered == ["0", "1", "1", "0"]

    # The engine chooses the rank of an embedding, so only what every rank has is certain.
    assert (await gateway.ask("embeddings", input=PROMPT, cache_salt="a")).predicted == 0
    chosen = await gateway.ask(headers={"X-data-parallel-rank": "1"}, prompt=PROMPT, cache_salt="a")
    assert (await gateway.ask("embeddings", input=PROMPT, cache_salt="a")).predicted == 64
    assert (chosen.predicted, steered[4:]) == (0, [None, "1", None])


async def test_a_named_endpoint_stands_for_every_rank(cluster):
    engine = await cluster.engine()
    engine.ranks = 2
    gateway = await cluster.gateway(f"{engine.url},events=connect:{engine.publisher.address}")
    await engine.publisher.subscribed()
    assert [(await gateway.ask(prompt=PROMPT)).predicted for _ in range(2)] == [0, 64]
    first, second = (await gateway.workers())[0]["listeners"]
    assert (first["blocks"], second["blocks"]) == (4, 0)
    assert int(second["endpoint"].split(":")[2]) == int(first["endpoint"].split(":")[2]) + 1


async def test_workers_that_name_one_endpoint_are_promised_nothing(cluster, caplog):
    owner = await cluster.engine()
    other = await cluster.engine(events=None)
    other.sources = lambda: web.json_response({0: {"endpoint": owner.publisher.address}})
    gateway = await cluster.gateway(owner, other)
    assert [(await gateway.ask(prompt=PROMPT)).predicted for _ in range(3)] == [0, 0, 0]
    assert "same event endpoint" in caplog.text
    await other.stop()

    async def predicted():
        return (await gateway.ask(prompt=PROMPT)).predicted

    assert await until(predicted) == 64


async def test_a_worker_serves_while_its_events_cannot_be_found(cluster, caplog):
    engine = await cluster.engine()
    engine.sources = lambda: web.Response(status=500)
    gateway = await cluster.gateway(engine.url)
    assert (await gateway.ask(prompt=[1])).status == 200
    await until(lambda: engine.polls > 3)
    assert caplog.text.count("answered 500") == 1
    engine.sources = None
    await engine.publisher.subscribed()
    assert [(await gateway.ask(prompt=PROMPT)).predicted for _ in range(2)] == [0, 64]


async def test_an_endpoint_that_cannot_be_bound_is_tried_again(cluster):
    engine = await cluster.engine(events="connect")
    with socket.create_server(("127.0.0.1", int(engine.publisher.address.split(":")[2]))):
        gateway = await cluster.gateway(f"{engine.url},events=bind:{engine.publisher.address}")
        assert (await gateway.workers())[0]["listeners"] == []
    await engine.publisher.subscribed()
    assert [(await gateway.ask(prompt=PROMPT)).predicted for _ in range(2)] == [0, 64]


async def test_a_worker_may_start_after_the_gateway(cluster):
    engine = cluster.stopped_engine()
    gateway = await cluster.gateway(engine)
    refusal = await gateway.ask(prompt=PROMPT)
    assert (refusal.status, refusal.body["error"]["code"]) == (503, "no_worker")
    assert "Connection refused" in (await gateway.workers())[0]["problem"]
    await engine.start()
    await gateway.every_worker(lambda worker: worker["up"])
    assert (await gateway.ask(prompt=PROMPT)).status == 200


async def test_a_request_for_a_dead_worker_goes_to_another(cluster):
    first = await cluster.engine()
    second = await cluster.engine()
    gateway = await cluster.gateway(first, second, poll_seconds=60)
    await first.stop()
    assert (await gateway.ask(prompt=PROMPT)).worker == second.url
    assert await gateway.metric("worker_failures_total", worker=first.url) == 1
    await second.stop()
    assert (await gateway.ask(prompt=PROMPT)).status == 502


async def test_a_restarted_worker_is_followed_to_its_new_endpoint(cluster):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine)
    await gateway.ask(prompt=PROMPT)
    await engine.stop()
    await engine.start()
    await engine.publisher.subscribed()
    await gateway.every_worker(lambda worker: worker["up"])
    replies = [await gateway.ask(prompt=PROMPT) for _ in range(2)]
    assert [(reply.predicted, reply.cached) for reply in replies] == [(0, 0), (64, 64)]


@pytest.mark.parametrize(
    ("name", "model"),
    [("opus-4[1m]", "long"), ("opus-41", None), ("a?x", "odd"), ("abx", None), ("b[", "open")],
)
def test_only_a_star_is_a_wildcard_in_an_alias(name, model):
    catalog = ModelCatalog({"opus-*[1m]": "long", "a?*": "odd", "*[": "open"})
    assert catalog.aliased_model(name) == model


async def test_the_advice_for_a_polled_source_that_fails_names_no_zmq_endpoint(
    cluster, caplog, monkeypatch
):
    monkeypatch.setattr(subscriptions, "_HANDSHAKE_SECONDS", 0.01)
    engine = await cluster.engine(events=None)
    await cluster.gateway(f"{engine.url},events={engine.url}")
    assert "check that URL, and start the engine with event_buffer_max_size" in caplog.text
    assert "tcp://" not in caplog.text
