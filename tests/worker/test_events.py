"""Tests of the events that a worker publishes, as an index reads them."""

import asyncio
import random

import pytest
import zmq
import zmq.asyncio

from kvatlas import Adapter, Index, Media, Prompt, Scope
from kvatlas.cache import FullAttention, PrefixCache
from kvatlas.events.vllm_encoder import encode_batch
from kvatlas.feeds.publisher import EventsConfig
from kvatlas.web.server import StartupError
from tests.support.net import Publisher, until

END_OF_REPLAY = b"\xff" * 8


@pytest.fixture
def context():
    context = zmq.asyncio.Context()
    yield context
    context.destroy(0)


async def replay(context, endpoint, start):
    """Return the batches from `start` on. A malformed request goes first, and is ignored."""
    with context.socket(zmq.DEALER) as dealer:
        dealer.connect(endpoint)
        await dealer.send_multipart([b"nonsense"])
        await dealer.send_multipart([b"", start.to_bytes(8)])
        messages = []
        while True:
            frames = await asyncio.wait_for(dealer.recv_multipart(), 10)
            if frames[2] == END_OF_REPLAY:
                return messages
            messages.append(frames[1:])


async def test_a_replay_gives_an_index_the_whole_cache(worker, context):
    await worker.complete("a" * 40, cache_salt="x", max_tokens=1)
    await worker.complete("b" * 40, max_tokens=1)
    source = (await worker.get("/kv_event_sources"))["0"]
    assert source["endpoint"].startswith("tcp://127.0.0.1:")
    index = Index()
    index.add_worker("w", model="tiny", block_size=16)
    for frames in await replay(context, source["replay_endpoint"], 0):
        assert index.feed("w", frames) is None
    asked = [Prompt(b"a" * 40, Scope("tiny", None, salt)) for salt in ("x", None)]
    assert [index.match(prompt)["w"].cached_tokens for prompt in asked] == [32, 0]

    await worker.post("/reset_prefix_cache")
    [cleared] = await replay(context, source["replay_endpoint"], 2)
    index.feed("w", cleared)
    assert index.status("w").blocks == 0


async def test_a_worker_connects_to_a_given_address_and_limits_its_replay_buffer(start, context):
    subscriber = context.socket(zmq.SUB)
    subscriber.subscribe(b"kv")
    subscriber.bind("tcp://127.0.0.1:*")
    endpoint = subscriber.last_endpoint.decode()
    worker = await start(events=EventsConfig(endpoint=endpoint, topic="kv", buffer_steps=2))

    async def heard():
        await worker.post("/reset_prefix_cache")
        return await subscriber.poll(20)

    await until(heard)
    for _ in range(3):
        await worker.post("/reset_prefix_cache")
    source = (await worker.get("/kv_event_sources"))["0"]
    assert len(await replay(context, source["replay_endpoint"], 0)) == 2


async def test_events_can_be_switched_off_and_a_taken_port_is_named(start):
    worker = await start(events=EventsConfig(enable_kv_cache_events=False))
    assert (await worker.complete("a" * 40))["finish_reason"] == "length"
    assert await worker.get("/kv_event_sources") == {}
    with Publisher() as taken, pytest.raises(StartupError, match="Address already in use"):
        await start(events=EventsConfig(replay_endpoint=taken.address))


@pytest.mark.parametrize("unit", [2, 8])
def test_an_index_that_reads_the_wire_agrees_with_probe_under_eviction(unit):
    rng = random.Random(0)
    cache = PrefixCache([FullAttention(8, 24)], unit, events=True)
    index = Index()
    index.add_worker("w", model="m", block_size=8)
    scopes = [Scope("m", adapter, salt) for adapter in (None, Adapter("x")) for salt in (None, "x")]
    hits = 0
    for seq in range(600):
        tokens = [0] * rng.randint(12, 30) + rng.choices([0, 1], k=rng.randint(1, 12))
        media = rng.choice([[], [], [Media("cat", 3, 7)], [Media(b"12345678", 3, 7)]])
        prompt = Prompt(tokens, rng.choice(scopes), media)
        with cache.open(prompt) as lease:
            assert index.match(prompt)["w"].cached_tokens == lease.cached_tokens
            hits += lease.cached_tokens > 0
            while lease.unplanned:
                lease.commit(lease.plan(rng.randint(1, 20)))
        index.feed("w", [b"", seq.to_bytes(8), encode_batch(cache.take_events(), seq)])
    assert hits > 200
    assert index.status("w").view == "exact"
