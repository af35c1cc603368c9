"""Predictions against what real vLLM reported."""

import base64
import gzip
import json

import pytest

from kvatlas import Index, Media, Prompt
from tests.support.wire import DATA, scope

# For each capture, the requests that no reader of events can predict.
EXACT = {
    "bytes_hashes_dp_rank2": [],
    "cache_salt": [],
    "chat_tools": [],
    "duplicates": [],
    "eviction": [],
    "image": [],
    "lora": [8],  # the adapter was reloaded under its old name
    "multi_turn": [],
    "replay": [],
    "report_modes": [2, 4, 6],  # prompt_logprobs, a cold n=2, and two prompts at once
    "reset_prefix_cache": [2],  # the clear event comes only with the next step
    "restart": [4],  # so does the first sign of a restart
    "routes_salt": [],
    "shared_prefix": [],
    "v0_23_array_encoding": [],
    "v0_32_basic": [],
}
UNDER_REPORTED = [
    "mamba2_checkpoint_partial",
    "mamba_align",
    "mamba_align_partial",
    "offload_cpu_default",
    "offload_cpu_self_describing",
    "sliding_window",
]
# The ids and places of the images in that capture, as vLLM's render route gives them.
RED = "c839c35b4fddec62968eeae0113a089888b6e1e6f1d96eea7d87b18806780616"
BLUE = "e6c6016c43db1b7dee20150d024d07d225e131d038b3eb59845c0fb4173f47c6"
IMAGES = [[(RED, 3)]] * 2 + [[(BLUE, 3)], [(RED, 3)], [(RED, 49), (BLUE, 116)]]
IMAGES += [[("client-id-1", 3)]] * 2


def replay(name):
    """Returns each request's predicted and reported tokens, and the index."""
    text = gzip.decompress((DATA / "vllm" / f"{name}.jsonl.gz").read_bytes())
    meta, *lines = map(json.loads, text.splitlines())
    index, results = Index(), []
    index.add_worker("w", model="m", block_size=meta["block_size"])
    for line in lines:
        if line["kind"] == "frames":
            index.feed("w", [base64.b64decode(frame) for frame in line["frames"]])
        elif line["kind"] == "request" and line["cached_tokens"] is not None:
            model, salt = line["body"].get("model", "m"), line["body"].get("cache_salt")
            owner = scope(adapter=None if model == "m" else model, salt=salt)
            media = [Media(*image, 64) for image in IMAGES[len(results)]] if name == "image" else []
            match = index.match(Prompt(line["prompt_token_ids"], owner, media))["w"]
            results.append((match.cached_tokens, line["cached_tokens"]))
    assert index.status("w").counts.malformed_messages == 0
    return results, index


@pytest.mark.parametrize("name", EXACT)
def test_plain_attention_is_predicted_exactly(name):
    results, _ = replay(name)
    assert len(results) >= 3
    assert [n for n, (ours, theirs) in enumerate(results) if ours != theirs] == EXACT[name]


@pytest.mark.parametrize("name", UNDER_REPORTED)
def test_hybrid_and_offloading_workers_are_under_reported_and_say_so(name):
    results, index = replay(name)
    assert all(ours <= theirs for ours, theirs in results)
    assert index.status("w").view == "partial"


def test_blocks_of_prompt_embeddings_match_no_token_prompt():
    results, index = replay("prompt_embeds")
    assert index.status("w").blocks == 3
    assert {ours for ours, _ in results} == {0}
