"""These tests put other engines than vLLM behind a gateway, and all of them at once."""

import json
import random

import pytest

from kvatlas.fleet.settings import WorkerSpec
from tests.support.models import FOLDER
from tests.support.net import Publisher, free_port
from tests.support.sglang import Sglang

PROMPT = list(range(70))


async def wait_for_blocks(gateway, url, count):
    """Wait until a worker's events show so many blocks. `ask` waits only for the stand-ins."""
    await gateway.every_worker(
        lambda worker: worker["url"] != url or worker["listeners"][0]["blocks"] >= count
    )


async def test_one_gateway_routes_salted_traffic_over_four_kinds_of_worker(cluster):
    workers = [await cluster.engine(), await cluster.engine(kind=Sglang)]
    workers += [await cluster.own_worker(), await cluster.own_worker(trtllm_events="v1_block_key")]
    gateway = await cluster.gateway(*workers)
    rng = random.Random(0)
    homes = {}
    for turn in range(5):
        prompt = PROMPT[: 20 + 12 * turn]
        for salt in rng.sample([None, "a", "b", "c"], 4):
            reply = await gateway.ask(prompt=prompt, cache_salt=salt, max_tokens=1)
            assert reply.predicted == reply.cached == (8 + 12 * turn) // 16 * 16
            assert homes.setdefault(salt, reply.worker) == reply.worker
            await wait_for_blocks(gateway, reply.worker, len(prompt) // 16)
    assert len(set(homes.values())) == 4
    assert await gateway.metric("predictions_total", outcome="exact") == 20


async def test_an_adapter_is_found_although_tensorrt_llms_events_omit_it(cluster, adaptable_model):
    options = {"model": adaptable_model, "loras": {"a": str(FOLDER / "llama-lora")}}
    gateway = await cluster.gateway(await cluster.own_worker(trtllm_events="v2_sha256", **options))
    results = []
    for model, salt in [("a", "s"), ("m", "s"), ("a", None), ("a", "s")]:
        reply = await gateway.ask(model=model, cache_salt=salt, prompt=PROMPT[:40], max_tokens=1)
        results.append((reply.predicted, reply.cached))
        await wait_for_blocks(gateway, reply.worker, 2)
    assert results == [(0, 0)] * 3 + [(32, 32)]


async def test_sglang_gets_an_adapter_under_the_name_that_it_understands(cluster):
    engines = [
        await cluster.engine(kind=Sglang, adapters=["a"]),
        await cluster.engine(adapters=["a"]),
    ]
    for engine, sent in zip(engines, ["m:a", "a"], strict=True):
        gateway = await cluster.gateway(engine)
        replies = [await gateway.ask(model=name, prompt=PROMPT) for name in ("a", "m:a")]
        assert [(reply.predicted, reply.cached) for reply in replies] == [(0, 0), (64, 64)]
        assert {json.loads(body)["model"] for body, _ in engine.received} == {sent}
        await engine.stop()
    assert (await gateway.ask(model="other:a", prompt=PROMPT)).status in (404, 503)


async def test_an_extra_key_is_never_predicted_and_never_passes_for_none(cluster):
    gateway = await cluster.gateway(await cluster.engine(kind=Sglang))
    keys = [{"extra_key": "x"}, {}, {"extra_key": "y"}, {}]
    replies = [await gateway.ask(prompt=PROMPT, **key) for key in keys]
    assert [(reply.predicted, reply.cached) for reply in replies] == [(0, 0)] * 3 + [(64, 64)]


async def test_load_from_others_counts(cluster):
    busy, idle = [await cluster.engine(kind=Sglang) for _ in range(2)]
    busy.queued = 5
    gateway = await cluster.gateway(busy, idle)
    assert {(await gateway.ask(prompt=[n] * 20)).worker for n in range(4)} == {idle.url}


async def test_workers_may_connect_to_one_socket(cluster):
    address = f"tcp://127.0.0.1:{free_port()}"
    engines = [await cluster.engine(events=None) for _ in range(2)]
    for number, engine in enumerate(engines):
        engine.publisher = Publisher(address, connect=True, topic=f"kv@pod-{number}@m")
    gateway = await cluster.gateway(
        *[f"{e.url},events={address},pod=pod-{n}" for n, e in enumerate(engines)]
    )
    for engine in engines:
        await engine.publisher.subscribed()
    first = [await gateway.ask(prompt=PROMPT, cache_salt=salt) for salt in "ab"]
    await gateway.every_worker(lambda worker: worker["listeners"][0]["blocks"] == 4)
    again = [await gateway.ask(prompt=PROMPT, cache_salt=salt) for salt in "ba"]
    assert [(r.worker, r.predicted) for r in again] == [(r.worker, 64) for r in reversed(first)]
    assert first[0].worker != first[1].worker


@pytest.mark.parametrize(
    ("options", "says"),
    [("engine=tgi", "one of vllm"), ("pod=a", "needs events="), ("events=http://", "a URL")],
)
def test_bad_options_are_named(options, says):
    with pytest.raises(ValueError, match=says):
        WorkerSpec.parse(f"http://127.0.0.1:1,{options}")
