"""The gateway in front of warm workers, and of workers that lose their cache."""

import asyncio
import contextlib

import pytest

from kvatlas.feeds.publisher import EventsConfig
from kvatlas.relay import app as relay
from kvatlas.worker.app import running
from kvatlas.worker.loader import load_model
from kvatlas.worker.settings import WorkerSettings
from tests.support.net import until
from tests.support.wire import CLEARED, removed

PROMPT = list(range(1, 71))


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


async def own_worker(stack, **events):
    settings = WorkerSettings(model="tiny", names=["m"], events=EventsConfig(**events))
    return await stack.enter_async_context(running(load_model(settings)))


async def warm(gateway):
    for salt in "abcdef":
        assert (await gateway.ask(prompt=PROMPT, cache_salt=salt, max_tokens=1)).cached == 0


async def assert_predicts_the_warm_prompts(gateway):
    for salt, cached in [*((salt, 64) for salt in "abcdef"), ("stranger", 0)]:
        reply = await gateway.ask(prompt=PROMPT, cache_salt=salt, max_tokens=1)
        assert reply.predicted == reply.cached == cached


@pytest.mark.parametrize("steps", [10_000, 1], ids=["by replay or dump", "by dump"])
async def test_a_new_gateway_knows_its_own_workers_at_once(stack, cluster, steps):
    urls = [await own_worker(stack, buffer_steps=steps) for _ in range(2)]
    await warm(await cluster.gateway(*urls))
    await assert_predicts_the_warm_prompts(await cluster.gateway(*urls))


async def test_a_relay_finds_its_engine_by_url(stack, cluster):
    url = await own_worker(stack)
    first = await cluster.gateway(url)
    await warm(first)
    settings = relay.RelaySettings(source=url, host="127.0.0.1", port=0, buffer_size=1)
    relayed = await stack.enter_async_context(relay.running(settings))

    async def caught_up():
        async with first.session.get(f"{relayed}/status") as response:
            return (await response.json()).get("view") == "exact"

    await until(caught_up)
    [[listener]] = [worker["listeners"] for worker in await first.workers()]
    await assert_predicts_the_warm_prompts(
        await cluster.gateway(f"{url},events={listener['endpoint']},recover={relayed}")
    )


async def test_a_replica_starts_warm_from_its_peer(cluster):
    engines = [await cluster.engine() for _ in range(2)]
    first = await cluster.gateway(*engines)
    await warm(first)
    await until(first.caught_up)
    await assert_predicts_the_warm_prompts(await cluster.gateway(*engines, peers=[first.admin]))


async def test_with_nothing_to_recover_from_a_conversation_still_stays_on_its_worker(cluster):
    engines = [await cluster.engine() for _ in range(3)]
    for engine in engines:
        engine._prefill(PROMPT, {})  # a system prompt from before the gateway's time
    gateway = await cluster.gateway(*engines)
    for engine in engines:
        engine.publisher.send()
    chats = [[*PROMPT, *[n] * 60] for n in range(5)]
    for chat in chats:
        await gateway.ask(prompt=chat)
    for chat in chats:
        reply = await gateway.ask(prompt=[*chat, 7, 7])
        assert (reply.predicted, reply.cached) == (0, 128)


async def test_a_reported_miss_takes_the_promised_blocks_out_at_once(cluster):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine)
    await gateway.ask(prompt=PROMPT)
    engine._prefill = lambda *_: 16
    assert [(await gateway.ask(prompt=PROMPT)).predicted for _ in range(2)] == [64, 16]
    assert await gateway.metric("index_corrected_blocks_total") == 3


@pytest.mark.parametrize("announced", [True, False])
async def test_after_a_reset_the_recomputed_prompt_is_believed_and_counted_once(cluster, announced):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine)
    await gateway.ask(prompt=PROMPT)
    prefill = engine._prefill

    def late(*arguments):
        engine._prefill = prefill
        engine._cache.clear()
        if announced:
            engine.publisher.send(CLEARED)
        return prefill(*arguments)

    engine._prefill = late
    engine.before_finish = asyncio.Event()
    asking = asyncio.create_task(gateway.ask(prompt=PROMPT))
    await until(lambda: engine.publisher.seq > 1)
    await until(gateway.caught_up)
    engine.before_finish.set()
    assert ((await asking).predicted, (await asking).cached) == (64, 0)
    assert (await gateway.ask(prompt=PROMPT)).predicted == 64
    engine.publisher.send(removed(*engine._cache))
    assert (await gateway.ask(prompt=PROMPT)).predicted == 0
