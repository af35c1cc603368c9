"""These tests compare the hashes of llm-d and the engines with the results of their own code."""

import pytest

from kvatlas import Adapter, Media, Prompt, Scope
from kvatlas.events.model import Stored
from kvatlas.events.vllm import VllmDecoder
from kvatlas.keys import llmd, sglang, trtllm, vllm
from tests.support.captures import RecordedRequest, vllm_capture
from tests.support.wire import load_json


def vectors(peer, kind):
    found = [one for one in load_json(f"{peer}/hashes.json.gz")["vectors"] if one["kind"] == kind]
    cases = [(one["input"], one["expected"]) for one in found]
    return pytest.mark.parametrize(("given", "expected"), cases, ids=[one["name"] for one in found])


def test_every_kind_of_vector_has_a_test():
    files = (load_json(f"{peer}/hashes.json.gz") for peer in ("llmd", "sglang", "trtllm"))
    kinds = {one["kind"] for file in files for one in file["vectors"]}
    assert kinds == {
        "request_keys",
        "event_hashes",
        "storage_hashes",
        "v1_block",
        "v2_chain",
        "salt_id",
    }


@vectors("llmd", "request_keys")
def test_llm_d(given, expected):
    media = [Media(item["hash"], item["offset"], item["length"]) for item in given["mm_items"]]
    prompt = Prompt(given["tokens"], Scope(given["model"], None, None), media)
    options = {"seed": given["seed"], "algorithm": given["algo"], "parent": given["parent"]}
    assert llmd.block_keys(prompt, given["block_size"], **options) == expected


def test_llm_d_takes_an_adapter_for_a_model_and_a_salt_for_an_extra():
    scoped = Prompt(range(8), Scope("m", Adapter("sql"), "s"))
    plain = Prompt(range(8), Scope("sql", None, None), [Media("s", 0, 1)])
    assert llmd.block_keys(scoped, 4) == llmd.block_keys(plain, 4)


def sglang_arguments(given):
    adapter = Adapter("sql-lora", given["lora_id"]) if given.get("lora_id") else None
    return Prompt(given["tokens"], Scope("m", adapter, given["cache_salt"])), given["page_size"]


@vectors("sglang", "event_hashes")
def test_sglangs_events(given, expected):
    options = {"bigram": given["bigram"], "extra_key": given["extra_key"]}
    assert (
        sglang.event_hashes(*sglang_arguments(given), **options, event_format=given["format"])
        == expected
    )


@vectors("sglang", "storage_hashes")
def test_sglangs_storage(given, expected):
    options = {"bigram": given["bigram"], "extra_key": given["extra_key"]}
    assert sglang.storage_hashes(*sglang_arguments(given), **options) == expected


def scope_with_ids(adapter, salt):
    return Scope(
        "m",
        None if adapter is None else Adapter("a", engine_id=adapter),
        None if salt is None else "s",
    )


@vectors("trtllm", "v1_block")
def test_tensorrt_llm_v1(given, expected):
    ids = (given["lora_task_id"], given["cache_salt_id"])
    extra_ids = given["token_extra_ids"]
    keys = [(bytes.fromhex(key["hash"]), key["start_offset"]) for key in given["mm_keys"]]
    assert trtllm.v1_block(given["tokens"], given["parent_hash"], *ids, extra_ids, keys) == expected
    if not given["parent_hash"]:
        prompt = Prompt(
            given["tokens"], scope_with_ids(*ids), [Media(key, 1, 1) for key, _ in keys]
        )
        assert trtllm.v1_hashes(prompt, 32, salt=ids[1] or 0, extra_ids=extra_ids) == [expected]


@vectors("trtllm", "v2_chain")
def test_tensorrt_llm_v2(given, expected):
    ids = (given["lora_id"], given["salt_id"])
    layout = given["layout"]
    media = [Media(one, at, 5) for at, one in enumerate(given["tokens"]) if isinstance(one, str)]
    tokens = [0 if isinstance(one, str) else one for one in given["tokens"]]
    prompt = Prompt(tokens, scope_with_ids(*ids), media)
    keys = trtllm.v2_hashes(prompt, given["tokens_per_block"], layout=layout, salt=ids[1] or 0)
    assert expected == {
        "root": trtllm.v2_root(*ids, layout).hex(),
        "v2_sha256": [key.hex() for key in keys],
        "v2_sha256_64": [int.from_bytes(key[:8]) for key in keys],
    }


@vectors("trtllm", "salt_id")
def test_tensorrt_llms_salt_ids(given, expected):
    assert trtllm.salt_id(given["cache_salt"], given["scheme"]) == expected


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        ("cache_salt", "sha256"),
        ("image", "sha256"),
        ("lora", "sha256"),
        ("bytes_hashes_dp_rank2", "sha256_cbor"),
    ],
)
def test_vllm(name, algorithm):
    """Every hash that kvatlas computes for a recorded prompt is among those that vLLM stored."""
    size, steps = vllm_capture(name)
    compared = 0
    batches = (
        VllmDecoder("m").decode(step) for step in steps if not isinstance(step, RecordedRequest)
    )
    stores = (event for batch in batches for event in batch.events if isinstance(event, Stored))
    held = {label for store in stores for label in memoryview(store.labels).cast("Q")}
    for prompt in (step.prompt for step in steps if isinstance(step, RecordedRequest)):
        if prompt.scope.adapter is None:
            hashes = vllm.block_hashes(prompt, size, algorithm=algorithm)
            compared += len(hashes)
            assert held >= set(hashes)
    assert compared > 3


@pytest.mark.parametrize(
    "hashes", [vllm.block_hashes, sglang.event_hashes, trtllm.v1_hashes, trtllm.v2_hashes]
)
def test_an_adapter_without_what_the_engine_hashes_is_refused(hashes):
    with pytest.raises(ValueError, match="hashes an adapter's"):
        hashes(Prompt(range(8), Scope("m", Adapter("a"), None)), 4)
