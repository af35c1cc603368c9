"""These tests follow SGLang, TensorRT-LLM and llm-d's shared socket with indexers and relays."""

import contextlib

import aiohttp
import pytest

from kvatlas import Prompt
from kvatlas.indexer.schema import Register
from kvatlas.keys import sglang
from kvatlas.relay import app as relay
from kvatlas.relay import backlog
from tests.support.net import free_port, until
from tests.support.wire import PLAIN, removed, stored, tokens
from tests.support.workers import own_worker

TOKENS = tokens(4)
CHAIN = stored([1, 2, 3, 4], TOKENS)


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


async def holders(indexer, model):
    """Return the names of the pods that hold the whole prompt."""
    status, answer = await indexer.post("/query", model_name=model, token_ids=TOKENS)
    found = answer["instances"].values() if status == 200 else ()
    return sorted(one["pod_name"] for one in found if one["longest_matched"] == 16)


async def wait_for_holders(indexer, **expected):
    async def holds():
        return {model: await holders(indexer, model) for model in expected} == expected

    await until(holds)


async def connect_pod(indexer, address, topic):
    publisher = indexer.publisher(address, connect=True, topic=topic)
    await publisher.subscribed()
    return publisher


@pytest.mark.parametrize("registered", [True, False], ids=["registered", "by topic"])
async def test_pods_share_one_socket_and_models_stay_apart(start_indexer, registered):
    address = f"tcp://127.0.0.1:{free_port()}"
    names = [("a:8000", "m"), ("b", "m"), ("c", "org/n@1")]
    indexer = await start_indexer(
        pods=None if registered else Register(0, f"bind:{address}", "", 16)
    )
    for number, (name, model) in enumerate(names if registered else ()):
        body = {
            "endpoint": f"bind:{address}",
            "block_size": 4,
            "model_name": model,
            "pod_name": name,
        }
        assert (await indexer.post("/register", instance_id=number, **body))[0] == 201
    a, b, c = [await connect_pod(indexer, address, f"kv@{name}@{model}") for name, model in names]
    for publisher in a, b, c:
        publisher.send(CHAIN)
    await wait_for_holders(indexer, **{"m": ["a:8000", "b"], "org/n@1": ["c"]})
    c.send(removed(4))
    await wait_for_holders(indexer, **{"m": ["a:8000", "b"], "org/n@1": []})

    a.close()
    await wait_for_holders(indexer, m=["b"])
    again = await connect_pod(indexer, address, "kv@a:8000@m")
    again.send(CHAIN)
    await wait_for_holders(indexer, m=["a:8000", "b"])


async def test_messages_with_an_unregistered_topic_are_ignored(indexer, caplog):
    address = f"tcp://127.0.0.1:{free_port()}"
    body = {"endpoint": f"bind:{address}", "block_size": 4, "model_name": "m", "pod_name": "a"}
    assert (await indexer.post("/register", instance_id=1, **body))[0] == 201
    status, answer = await indexer.post("/register", instance_id=2, **body)
    assert status == 400
    assert "already followed" in answer["error"]
    unregistered = [
        await connect_pod(indexer, address, topic) for topic in ("kv@b@m", "kv@a@other", "")
    ]
    for publisher in unregistered:
        publisher.send(CHAIN)
    await until(lambda: "no worker is registered for the topic" in caplog.text)
    (await connect_pod(indexer, address, "kv@a@m")).send(stored([1], TOKENS[:4]))
    await indexer.matches(TOKENS, 4)


async def test_two_engines_under_one_name_are_not_mixed(start_indexer):
    address = f"tcp://127.0.0.1:{free_port()}"
    indexer = await start_indexer(pods=Register(0, f"bind:{address}", "", 4))
    one, other = [await connect_pod(indexer, address, "kv@a@m") for _ in range(2)]
    one.send(CHAIN)
    await wait_for_holders(indexer, m=["a"])
    other.seq = 1
    other.send()
    await wait_for_holders(indexer, m=[])


async def test_only_a_model_with_sglang_workers_takes_wide_tokens(indexer):
    ids = [*TOKENS[:4], 1 << 61, *TOKENS[5:]]
    await indexer.register()
    assert (await indexer.post("/query", model_name="m", token_ids=ids))[0] == 422
    publisher = await indexer.register(2, engine="sglang")
    publisher.send(stored(sglang.event_hashes(Prompt(ids, PLAIN), 4), ids))
    await indexer.matches(ids, 16, 2)
    await indexer.matches([*TOKENS[:4], 1 << 60, *TOKENS[5:]], 4, 2)
    assert (await indexer.post("/query", model_name="m", token_ids=[-1]))[0] == 422


async def complete(url, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 1, **fields}
    async with (
        aiohttp.ClientSession() as session,
        session.post(f"{url}/v1/completions", json=body) as response,
    ):
        assert response.status == 200


async def register_trtllm(indexer, url, **fields):
    body = {"instance_id": 1, "model_name": "m", "block_size": 16, "engine": "trtllm", **fields}
    return await indexer.post("/register", endpoint=url, **body)


async def test_tensorrt_llms_queue_is_polled_by_one_listener(indexer, stack):
    url = await own_worker(stack, trtllm_events="v2_sha256")
    prompt = list(range(40))
    assert (await register_trtllm(indexer, url, engine="vllm"))[0] == 400
    assert (await register_trtllm(indexer, url))[0] == 201
    assert (await register_trtllm(indexer, f"{url}/kv_cache_events", dp_rank=1))[0] == 409
    await complete(url, prompt, cache_salt="a")
    await indexer.matches(prompt, 32, cache_salt="a")
    await indexer.matches(prompt, 0)
    await stack.aclose()
    await indexer.matches(prompt, 0, cache_salt="a")


async def test_several_indexers_follow_tensorrt_llm_through_a_relay(
    start_indexer, stack, monkeypatch
):
    url = await own_worker(stack, trtllm_events="v1_block_key")
    prompt = list(range(70))
    address = f"tcp://127.0.0.1:{free_port()}"
    settings = relay.RelaySettings(
        source=url, host="127.0.0.1", port=0, buffer_size=100, publish=address
    )
    relay_url = await stack.enter_async_context(relay.running(settings))
    early, late, subscribed = [await start_indexer() for _ in range(3)]
    await register_trtllm(early, relay_url)
    await register_trtllm(subscribed, address, recover_endpoint=relay_url)
    await complete(url, prompt[:40], cache_salt="a")
    await early.matches(prompt, 32, cache_salt="a")

    monkeypatch.setattr(backlog, "MAX_BYTES", 1)  # The late indexer then needs the journal.
    await complete(url, prompt, cache_salt="a")
    await early.matches(prompt, 64, cache_salt="a")
    await register_trtllm(late, relay_url, recover_endpoint=relay_url)
    for indexer in early, late, subscribed:
        await indexer.matches(prompt, 64, cache_salt="a")
        await indexer.matches(prompt, 0, cache_salt="b")
        assert await indexer.view() == "exact"


async def test_a_lone_engine_without_a_topic_is_still_followed_when_another_connects(indexer):
    address = f"tcp://127.0.0.1:{free_port()}"
    body = {"endpoint": f"bind:{address}", "block_size": 4, "model_name": "m", "pod_name": "a"}
    await indexer.post("/register", instance_id=1, **body)
    engine = await connect_pod(indexer, address, "")
    engine.send(CHAIN)
    await indexer.matches(TOKENS, 16)
    await connect_pod(indexer, address, "")
    engine.send(removed(4))
    await indexer.matches(TOKENS, 12)
