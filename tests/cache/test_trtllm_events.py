"""These tests cover the cache's events after their conversion to TensorRT-LLM's format."""

import itertools
import json
import random

import pytest

from kvatlas import Adapter, Index, Media, Prompt, Scope
from kvatlas.cache import FullAttention, PrefixCache, RecurrentState, SlidingWindow, TrtllmEvents
from kvatlas.events.trtllm_encoder import ALGORITHMS
from tests.support.trtllm import hashes
from tests.support.wire import load_json

VECTORS = {vector["name"]: vector for vector in load_json("trtllm/hashes.json.gz")["vectors"]}
ADAPTERS = [None, Adapter("a", engine_id=0), Adapter("a", engine_id=1)]
SCOPES = [Scope("m", *pair) for pair in itertools.product(ADAPTERS, [None, "x", "y"])]


def serve(cache, prompt):
    lease = cache.open(prompt)
    while lease.computed < len(prompt):
        step = lease.plan(budget=40)
        cache.take_offloads()
        lease.commit(step)
    lease.close()


def published(prompt, size, events):
    """Return the block hashes that a new cache publishes for the prompt."""
    cache = PrefixCache([FullAttention(size, 64)], events=True)
    serve(cache, prompt)
    converted = events.convert(cache.take_events())
    return [block["block_hash"] for event in converted for block in event["data"]["blocks"]]


@pytest.mark.parametrize("name", ["plain", "lora", "lora 0", "salt 0", "lora and salt"])
def test_v1_hashes_equal_the_vectors(name):
    blocks = [VECTORS[f"{name}, block {n}"] for n in range(3)]
    blocks = [block for block in blocks if len(block["input"]["tokens"]) == 32]
    adapter, salt = (blocks[0]["input"][key] for key in ("lora_task_id", "cache_salt_id"))
    scope = Scope(
        "m", None if adapter is None else Adapter("a", None, adapter), None if salt is None else "s"
    )
    prompt = Prompt([token for block in blocks for token in block["input"]["tokens"]], scope)
    assert len(blocks) >= 2
    assert published(prompt, 32, TrtllmEvents(salt_id=lambda _: salt)) == [
        b["expected"] for b in blocks
    ]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_no_two_scopes_share_a_hash(algorithm):
    prompts = [Prompt(range(12), scope, [Media("cat", 6, 4)]) for scope in SCOPES]
    found = [published(prompt, 4, TrtllmEvents(algorithm)) for prompt in prompts]
    assert found == [hashes(prompt, algorithm) for prompt in prompts]
    unnumbered = Prompt(range(12), Scope("m", Adapter("a"), None), prompts[0].media)
    found.append(published(unnumbered, 4, TrtllmEvents(algorithm)))
    assert len({block_hash for chain in found for block_hash in chain}) == 3 * 10


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    "groups",
    [
        [FullAttention(4, 24, host_pages=12)],
        [FullAttention(8, 16), RecurrentState(6)],
        [SlidingWindow(9, 4, 20), FullAttention(4, 30)],
    ],
    ids=["tiers", "state", "window"],
)
def test_an_index_that_follows_the_events_agrees_with_the_cache(algorithm, groups):
    cache = PrefixCache(groups, 4, events=True)
    events = TrtllmEvents(algorithm)
    index = Index()
    index.add_worker("w", model="m", block_size=4, engine="trtllm")
    rng = random.Random(0)
    seen = [Prompt([1], SCOPES[0])]
    hits = 0
    for turn in range(150):
        earlier = rng.choice(seen[-5:])
        shared = min(rng.randint(0, 50), 30)
        tokens = earlier.tokens.tolist()[:shared] + rng.choices(range(9), k=rng.randint(1, 12))
        prompt = Prompt(tokens, earlier.scope if rng.random() < 0.8 else rng.choice(SCOPES))
        seen.append(prompt)
        assert index.match(prompt)["w"].cached_tokens == cache.probe(prompt)
        if cache.probe(prompt):
            hits += 1
        serve(cache, prompt)
        if turn % 70 == 0:
            assert cache.clear()
        index.feed("w", [json.dumps(events.convert(cache.take_events())).encode()])
    assert hits > 30
    assert index.status("w").view == "exact"
