import asyncio
import random
from collections import Counter

import pytest

from tests.support.net import until
from tests.support.routes import CACHE_ROUTES, example


@pytest.mark.parametrize("path", CACHE_ROUTES)
async def test_on_every_route_the_owner_hits_and_strangers_miss(cluster, path):
    gateway = await cluster.gateway(*[await cluster.engine(adapters=["a"]) for _ in range(3)])
    owners = [{}, {"cache_salt": "a"}, {"model": "a"}, {"model": "a", "cache_salt": "a"}]
    route = path.removeprefix("/v1/")
    body = example(path)
    first = [await gateway.ask(route, **body, **owner) for owner in owners]
    again = [await gateway.ask(route, **body, **owner) for owner in owners]
    assert [(reply.predicted, reply.cached) for reply in first] == [(0, 0)] * 4
    assert all(reply.predicted == reply.cached >= 96 for reply in again)
    assert [reply.worker for reply in again] == [reply.worker for reply in first]


@pytest.mark.parametrize("events", ["bind", "wildcard", "connect"])
async def test_conversations_stay_warm_and_are_predicted_exactly(cluster, events):
    gateway = await cluster.gateway(*[await cluster.engine(events=events) for _ in range(2)])
    rng = random.Random(0)
    homes = {}
    conversations = {salt: [] for salt in (None, "a", "b", "c")}
    for _ in range(30):
        salt = rng.choice(list(conversations))
        conversations[salt].append({"role": "user", "content": "word " * rng.randint(3, 20)})
        reply = await gateway.ask("chat/completions", messages=conversations[salt], cache_salt=salt)
        assert reply.predicted == reply.cached
        assert homes.setdefault(salt, reply.worker) == reply.worker
    assert len(set(homes.values())) == 2
    assert await gateway.metric("predictions_total", outcome="exact") == 30


@pytest.mark.parametrize(
    ("body", "predicted"),
    [
        ({"prompt": list(range(64))}, 48),
        ({"prompt": [list(range(70)), list(range(40))]}, 32),
        ({"prompt": list(range(70)), "prompt_logprobs": 0}, 0),
    ],
)
async def test_the_engines_special_cases_are_predicted(cluster, body, predicted):
    gateway = await cluster.gateway(await cluster.engine())
    await gateway.ask(prompt=list(range(70)))
    reply = await gateway.ask(**body)
    assert reply.predicted == reply.cached == predicted


@pytest.mark.parametrize(
    ("limit", "side", "predicted"),
    [(99, None, 64), (40, "right", 32), (40, "left", 0), (40, None, 0)],
)
async def test_truncation_is_followed_where_the_request_says_how(cluster, limit, side, predicted):
    gateway = await cluster.gateway(await cluster.engine())
    prompt = list(range(70))
    await gateway.ask(prompt=prompt)
    reply = await gateway.ask(prompt=prompt, truncate_prompt_tokens=limit, truncation_side=side)
    assert reply.predicted == predicted


async def test_a_burst_is_reserved_as_it_is_routed_and_prefixes_in_flight_promise_nothing(cluster):
    engines = [await cluster.engine() for _ in range(5)]
    release = asyncio.Event()
    for engine in engines:
        engine.before_prefill = release
    gateway = await cluster.gateway(*engines)
    burst = asyncio.gather(*(gateway.ask(prompt=[*range(2000), n]) for n in range(9)))
    await until(lambda: sum(engine.in_flight for engine in engines) == 9)
    release.set()
    replies = await burst
    assert list(Counter(reply.worker for reply in replies).values()) == [3, 3, 3]
    assert {reply.predicted for reply in replies} == {0}
    await gateway.every_worker(lambda w: w["requests_in_flight"] == w["queued_tokens"] == 0)


@pytest.mark.parametrize(("stream", "events"), [(True, None), (False, "bind")])
async def test_the_first_token_or_the_events_end_a_prefill(cluster, stream, events):
    engine = await cluster.engine(events=events)
    engine.before_prefill = asyncio.Event()
    engine.before_finish = asyncio.Event()
    gateway = await cluster.gateway(engine)

    async def request():
        async with gateway.post(json={"prompt": list(range(100)), "stream": stream}) as response:
            await response.read()

    task = asyncio.create_task(request())
    await gateway.every_worker(lambda w: w["queued_tokens"] == 100)
    engine.before_prefill.set()
    await gateway.every_worker(lambda w: (w["queued_tokens"], w["requests_in_flight"]) == (0, 1))
    engine.before_finish.set()
    await task


async def test_a_prefill_that_no_event_shows_does_not_hide_those_after_it(cluster):
    engine = await cluster.engine()
    engine._prefill(list(range(100)), {})  # The gateway is not listening yet.
    engine.before_finish = asyncio.Event()
    gateway = await cluster.gateway(engine)
    tasks = []
    for prompt in list(range(200)), [7] * 5000:
        tasks.append(asyncio.ensure_future(gateway.post(json={"prompt": prompt})))
        await until(lambda: engine.in_flight == len(tasks))
    await gateway.every_worker(lambda worker: worker["queued_tokens"] == 200)
    engine.before_finish.set()
    for response in await asyncio.gather(*tasks):
        response.close()
