"""The worker's own checks, which real vLLM lacks, and its side of both protocols."""

import asyncio

import msgspec
import pytest

from kvatlas.engines.vllm_transfers import ConnectorConfig
from kvatlas.worker.memory import CacheSizes
from tests.support.models import FOLDER
from tests.support.net import until
from tests.support.transfers import PEER, nixl

PROMPT = [97 + number * number % 26 for number in range(100)]
FIRST_LEG = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
USAGE = "vllm:kv_cache_usage_perc"


@pytest.fixture
def start_with(start):
    def start_with(config, **settings):
        return start(transfers=msgspec.convert(config, ConnectorConfig), **settings)

    return start_with


async def first_leg(prefiller, prompt=PROMPT, **fields):
    answer = await prefiller.complete(prompt, **FIRST_LEG, **fields)
    return {"kv_transfer_params": answer["kv_transfer_params"]}


@pytest.mark.parametrize(
    ("second_leg", "cause"),
    [
        ({"prompt": PROMPT}, "another model, adapter or salt"),
        ({"prompt": [98, *PROMPT[1:]], "cache_salt": "s"}, "other tokens"),
        ({"prompt": PROMPT[:50], "cache_salt": "s"}, "other tokens"),
        ({"prompt": [*PROMPT, 97], "cache_salt": "s"}, "a shorter prompt"),
    ],
)
async def test_a_decoder_loads_only_blocks_for_its_own_request(start_with, second_leg, cause):
    prefiller, decoder = [await start_with(nixl(role)) for role in ("producer", "consumer")]
    params = await first_leg(prefiller, cache_salt="s")
    refusal = await decoder.post("/v1/completions", 500, **second_leg, **params)
    assert cause in refusal["error"]["message"]
    assert (await decoder.complete(**second_leg))["cached_tokens"] == 0
    assert await prefiller.metric(USAGE) == 0


async def test_a_decoder_refuses_the_blocks_of_another_block_size(start_with):
    prefiller = await start_with(nixl("producer"), sizes=CacheSizes(block_size=32))
    decoder = await start_with(nixl("consumer"))
    refusal = await decoder.post(
        "/v1/completions", 500, prompt=PROMPT, **await first_leg(prefiller)
    )
    assert "another model or block size" in refusal["error"]["message"]


async def test_a_handoff_is_pinned_until_its_lease_ends_and_cannot_be_read_after(start_with):
    prefiller = await start_with(nixl("producer", lease=0.3))
    decoder = await start_with(nixl("consumer"))
    params = await first_leg(prefiller)
    assert await prefiller.post("/reset_prefix_cache") == {"success": False}
    await until(lambda: prefiller.metric("vllm:nixl_num_kv_expired_reqs_total"))
    assert await prefiller.metric(USAGE) == 0
    await decoder.post("/v1/completions", 500, prompt=PROMPT, **params)


async def test_a_request_waits_for_pinned_pages_and_a_rejected_second_leg_frees_them(start_with):
    prefiller = await start_with(nixl("producer"), sizes=CacheSizes(pages=8))
    decoder = await start_with(nixl("consumer"))
    params = await first_leg(prefiller)
    waiting = asyncio.create_task(prefiller.complete(PROMPT[::-1], max_tokens=1))
    await until(lambda: prefiller.metric("vllm:num_requests_waiting"))
    await decoder.post("/v1/completions", 404, model="no-such-model", prompt="a", **params)
    assert (await waiting)["finish_reason"] == "length"


async def test_a_decoder_without_the_prefillers_hit_reports_what_it_has_loaded(start_with):
    prefiller, decoder = [await start_with(nixl(role)) for role in ("producer", "consumer")]
    params = await first_leg(prefiller)
    del params["kv_transfer_params"]["remote_prefill_cached_tokens"]
    assert (await decoder.complete(PROMPT, **params))["cached_tokens"] == 99


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_transfer_params": {"do_remote_prefill": True}},
        {**FIRST_LEG, "n": 2},
        {**FIRST_LEG, "prompt": ["a", "b"]},
    ],
)
async def test_what_would_harm_vllm_is_refused(start_with, fields):
    worker = await start_with(nixl("both"))
    await worker.post("/v1/completions", 400, **{"prompt": "a", **fields})
    assert await worker.metric(USAGE) == 0


async def test_a_worker_without_a_connector_ignores_the_parameters(worker):
    assert "kv_transfer_params" not in await worker.complete(PROMPT, **FIRST_LEG)
    await worker.post("/kv_transfer/pull", 404, model="tiny", salt=None, tokens=PROMPT)


async def test_a_pull_gives_only_the_blocks_of_its_own_adapter_and_salt(
    start_with, adaptable_model
):
    settings = {"model": adaptable_model, "loras": {"a": str(FOLDER / "llama-lora")}}
    source, puller = [await start_with(PEER, **settings) for _ in range(2)]
    port = int(source.url.rpartition(":")[2])
    place = {"kv_request_id": "1", "remote_host": "127.0.0.1", "remote_port": port}
    pull = {"kv_transfer_params": {"remote_kv_source": place}}
    owner = {"model": "a", "cache_salt": "s"}
    computed = await source.complete(PROMPT, **owner)
    for stranger in {"model": "a"}, {"cache_salt": "s"}:
        assert (await puller.complete(PROMPT, **stranger, **pull))["cached_tokens"] == 0
    pulled = await puller.complete(PROMPT, **owner, **pull)
    assert (pulled["cached_tokens"], pulled["text"]) == (96, computed["text"])
