"""Records vLLM's own cache manager under layouts that no small model has. It needs no model.

    VLLM_PYTHON tests/live/record_layouts.py FOLDER [REQUESTS [SEED]]

The files have the format of those in tests/data/vllm, where the default run is kept.
"""

import base64
import gzip
import json
import math
import random
import sys
from pathlib import Path

import msgspec
import torch
from vllm import SamplingParams
from vllm.distributed.kv_events import KVEventBatch
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request

HEADS = {"num_kv_heads": 1, "head_size": 1, "dtype": torch.half}


def full(size):
    return specs.FullAttentionSpec(block_size=size, **HEADS)


def window(size, tokens):
    return specs.SlidingWindowSpec(block_size=size, sliding_window=tokens, **HEADS)


def mamba(size):
    return specs.MambaSpec(size, shapes=((1,),), dtypes=(torch.half,), mamba_cache_mode="align")


# Groups, and what is not the default.
LAYOUTS = {
    "three_kinds": ([full(8), mamba(8), window(8, 17)], {}),
    "three_kinds_dense": ([window(8, 12), mamba(8), full(8)], {"retention": None}),
    "partial_cbor": ([mamba(16), mamba(16), full(16)], {"unit": 4, "hash": "sha256_cbor"}),
    "partial_full_first": ([full(16), mamba(16)], {"unit": 4}),
    "partial_with_window": ([full(16), mamba(16), window(4, 9)], {"unit": 4}),
    "coarse_state": ([full(8), mamba(32)], {}),
    "coarse_window": ([window(16, 20), full(8)], {}),
    "fine_window": ([window(4, 10), full(16)], {}),
    "two_full": ([full(16), full(8)], {}),
    "only_state": ([mamba(8)], {}),
    "only_window": ([window(8, 20)], {}),
    "lookahead": ([full(8)], {"lookahead": 1}),
    "lookahead_window": ([window(8, 17), full(8)], {"lookahead": 1}),
}


def prompts(rng, count):
    """Most repeat, extend or leave an earlier one."""
    seen = []
    for _ in range(count):
        tokens, salt, images = [], rng.choice([None, None, "a"]), []
        if seen and rng.random() < 0.85:
            tokens, earlier_salt, images = rng.choice(seen[-8:])
            tokens = tokens[: rng.randint(0, 3 * len(tokens))][:110]
            salt = earlier_salt if rng.random() < 0.9 else salt
            if images and sum(images[0][1:]) > len(tokens):
                tokens, images = tokens[: images[0][1]], []
            images = [(rng.choice([name] * 9 + ["z"]), *place) for name, *place in images]
        if rng.random() < 0.1 and not images:
            images = [(rng.choice("xy"), len(tokens), length := rng.randint(2, 20))]
            tokens = tokens + [7] * length
        if len(tokens) < 2 or rng.random() < 0.6:
            tokens = tokens + [rng.randint(8, 99) for _ in range(rng.randint(2, 40))]
        seen.append((tokens, salt, images))
        yield seen[-1]


def record(groups, options, rng, count):
    sizes, lookahead = [group.block_size for group in groups], options.get("lookahead", 0)
    unit, step = options.get("unit", math.gcd(*sizes)), math.lcm(*sizes)
    named = [specs.KVCacheGroupSpec([str(n)], group) for n, group in enumerate(groups)]
    config = specs.KVCacheConfig(sum(400 // size for size in sizes), [], named)
    config.prefix_cache_retention_interval = options.get("retention", 0)
    manager = KVCacheManager(
        config, 256, step, unit, enable_kv_cache_events=True, num_hash_lookahead_tokens=lookahead
    )
    init_none_hash(function := get_hash_fn_by_name(options.get("hash", "sha256")))
    hasher, batches = get_request_block_hasher(unit, function, lookahead), 0
    states = [group.block_size for group in groups if isinstance(group, specs.MambaSpec)]
    first_full = next((g for g in groups if isinstance(g, specs.FullAttentionSpec)), groups[0])
    yield {"kind": "meta", "block_size": first_full.block_size}
    for number, (tokens, salt, images) in enumerate(prompts(rng, count)):
        media = [
            MultiModalFeatureSpec(None, "image", name, PlaceholderRange(*at))
            for name, *at in images
        ]
        request = Request(
            str(number), tokens, SamplingParams(max_tokens=1), None,
            mm_features=media, cache_salt=salt, block_hasher=hasher,
        )  # fmt: skip
        manager.new_step_starts()
        blocks, hit, request.shared_prefix_boundary = manager.get_computed_blocks(request)
        yield {
            "kind": "request",
            "body": {"cache_salt": salt},
            "prompt_token_ids": tokens,
            "media": images,
            "cached_tokens": hit,
        }
        # As the scheduler does, end a step wherever a state may be saved.
        stops = (
            [*range(0, len(tokens), states[0]), (len(tokens) - 1) // unit * unit] if states else []
        )
        done = hit
        for end in sorted({stop for stop in stops if stop > hit} | {len(tokens)}):
            found = (hit, blocks) if done == hit else ()
            assert manager.allocate_slots(request, end - done, *found) is not None
            request.num_computed_tokens = done = end
            manager.block_pool.free_blocks(manager.take_kv_cache_block_copies()[1])
            if events := manager.take_events():
                payload = msgspec.msgpack.encode(KVEventBatch(float(batches), events, 0))
                frames = [b"", batches.to_bytes(8), payload]
                yield {"kind": "frames", "frames": [base64.b64encode(f).decode() for f in frames]}
                batches += 1
            manager.new_step_starts()
        manager.free(request)


def main(folder, requests=60, seed=0):
    for name, (groups, options) in LAYOUTS.items():
        lines = record(groups, options, random.Random(f"{name} {seed}"), int(requests))
        text = "".join(json.dumps(line) + "\n" for line in lines)
        Path(folder, f"layout_{name}.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
