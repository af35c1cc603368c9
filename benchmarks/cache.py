"""Compare the CPU time of kvatlas.cache with that of vLLM's KVCacheManager.

Each cache runs in its own process, and serves the same lists of tokens one prompt after another.
"""

import argparse
import gc
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import trace

BLOCK_SIZE = 16
PAGES = 200_000
BUDGET = 8192

Serve = Callable[[list[int]], int]
"""This function takes a prompt through the cache from admission to release, and returns its hit."""


def _kvatlas() -> Serve:
    from kvatlas import Prompt, Scope
    from kvatlas.cache import FullAttention, PrefixCache

    cache = PrefixCache([FullAttention(BLOCK_SIZE, PAGES)])

    def serve(tokens: list[int]) -> int:
        with cache.open(Prompt(tokens, Scope("m", None, None))) as lease:
            while lease.computed < len(tokens):
                lease.commit(lease.plan(BUDGET))
        return lease.cached_tokens

    return serve


def _vllm() -> Serve:
    import torch
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
    from vllm.v1.request import Request

    spec = FullAttentionSpec(block_size=BLOCK_SIZE, num_kv_heads=1, head_size=1, dtype=torch.half)
    # vLLM reserves one page as its null block.
    config = KVCacheConfig(PAGES + 1, [], [KVCacheGroupSpec(["layer"], spec)])
    manager = KVCacheManager(config, PAGES * BLOCK_SIZE, BLOCK_SIZE, BLOCK_SIZE)
    init_none_hash(sha256)
    hasher = get_request_block_hasher(BLOCK_SIZE, sha256)
    sampling = SamplingParams(max_tokens=1)

    def serve(tokens: list[int]) -> int:
        request = Request("r", tokens, sampling, None, block_hasher=hasher)
        blocks, hit, _ = manager.get_computed_blocks(request)
        count = min(BUDGET, len(tokens) - hit)
        manager.allocate_slots(request, count, hit, blocks).get_block_ids()
        request.num_computed_tokens = hit + count
        while count := min(BUDGET, len(tokens) - request.num_computed_tokens):
            manager.allocate_slots(request, count).get_block_ids()
            request.num_computed_tokens += count
        manager.free(request)
        return hit

    return serve


SIDES = {"kvatlas": _kvatlas, "vllm": _vllm}


def _measure(side: str, requests: list[trace.Request]) -> dict[str, float]:
    """Serve the requests from one cache, and return its CPU seconds and its hit tokens."""
    serve = SIDES[side]()
    seconds = 0.0
    hits = 0
    gc.freeze()  # vLLM does the same once it has started.
    for request in requests:
        tokens = request.tokens().tolist()
        began = time.thread_time()
        hits += serve(tokens)
        seconds += time.thread_time() - began
    return {"seconds": seconds, "hits": hits}


def measure_from_stdin(side: str) -> None:
    """Read requests as JSON from standard input, and print one cache's figures for them."""
    requests = [trace.Request(*fields) for fields in json.load(sys.stdin)]
    print(json.dumps(_measure(side, requests)))


def _measure_in_subprocess(
    python: str, side: str, requests: list[trace.Request]
) -> dict[str, float]:
    """Measure one cache in a new process of the given Python interpreter.

    The process gets the requests on standard input. It cannot read the trace itself, because
    vLLM's environment does not have kvatlas installed.
    """
    command = [python, "-c", f"from benchmarks import cache; cache.measure_from_stdin({side!r})"]
    try:
        result = subprocess.run(
            command, input=json.dumps(requests), capture_output=True, text=True, check=False
        )
    except OSError as error:
        sys.exit(f"cannot run {python}: {error.strerror}")
    if result.returncode:
        sys.exit(f"{side} failed: {result.stderr.strip()}")
    return json.loads(result.stdout.splitlines()[-1])


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cache", description=__doc__)
    add = parser.add_argument
    add("--vllm-python", required=True, help="a Python that has vLLM 0.33 installed")
    add("--trace", type=Path, help="a Mooncake trace (default: generated requests)")
    add("--requests", type=int, help="requests to serve (default: the whole trace, or 2000)")
    add("--rounds", type=int, default=3, help="measurements of each cache (default: 3)")
    args = parser.parse_args()
    if args.rounds < 1 or (args.requests is not None and args.requests < 1):
        parser.error("--requests and --rounds must be 1 or more")
    return args


def main() -> None:
    args = _parse_arguments()
    try:
        if args.trace:
            requests = trace.read_trace(args.trace, args.requests)
        else:
            requests = trace.generate(args.requests or 2000)
    except (OSError, ValueError, EOFError) as error:
        sys.exit(f"cannot read {args.trace}: {error}")

    blocks = sum(request.length for request in requests) / BLOCK_SIZE
    print(f"{len(requests):,} requests with {blocks:,.0f} blocks\n")
    print("| Round | kvatlas, CPU us per block | vLLM | Times better |\n|---|---|---|---|")
    ratios = []
    for number in range(1, args.rounds + 1):
        kvatlas = _measure_in_subprocess(sys.executable, "kvatlas", requests)
        vllm = _measure_in_subprocess(args.vllm_python, "vllm", requests)
        ratios.append(vllm["seconds"] / kvatlas["seconds"])
        costs = " | ".join(f"{side['seconds'] / blocks * 1e6:.2f}" for side in (kvatlas, vllm))
        print(f"| {number} | {costs} | {ratios[-1]:.1f}x |", flush=True)
    print(f"\nMedian {statistics.median(ratios):.1f}x.")
    print(f"Tokens hit: kvatlas {kvatlas['hits']:,}, vLLM {vllm['hits']:,}.")


if __name__ == "__main__":
    main()
