"""Measure queries from a list of tokens, without a server.

    in_process.py kvatlas|dynamo WORKLOAD

Run this script in the environment of the library that it measures. It prints the CPU seconds of all
queries. Each list is made just before its query, as a tokenizer would make it. Making the list is
not timed.
"""

import itertools
import json
import pickle
import sys
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

Query = Callable[[list[int]], Any]
Reader = Callable[[Any], dict[int, int]]
"""This function turns a query's answer into the matched blocks of each worker."""


def kvatlas(workload: dict[str, Any]) -> tuple[Query, Reader]:
    """Load the workload into a kvatlas index."""
    from kvatlas import Index, Prompt, Scope

    index = Index()
    size = workload["block_size"]
    sent = dict.fromkeys((worker for worker, _ in workload["messages"]), 0)
    for worker in sent:
        index.add_worker(str(worker), model="m", block_size=size)
    for worker, payload in workload["messages"]:
        index.feed(str(worker), [b"", sent[worker].to_bytes(8), payload])
        sent[worker] += 1
    return (
        lambda tokens: index.match(Prompt(tokens, Scope("m", None, None))),
        lambda found: {int(w): m.longest_matched // size for w, m in found.items() if m.ranks},
    )


def dynamo(workload: dict[str, Any]) -> tuple[Query, Reader]:
    """Load the workload into Dynamo's radix tree."""
    from dynamo._core import RadixTree, compute_block_hash_for_seq

    tree = RadixTree()
    size = workload["block_size"]
    numbers = itertools.count()

    def apply(worker: int, data: dict[str, Any]) -> None:
        event = {"event_id": next(numbers), "data": data, "dp_rank": 0}
        tree.apply_event(worker, json.dumps(event).encode())

    for (worker, removed, start, labels), prompt in zip(
        workload["steps"], workload["prompts"], strict=True
    ):
        if removed:
            apply(worker, {"removed": {"block_hashes": removed}})
        hashes = compute_block_hash_for_seq(array("I", prompt).tolist(), size)
        blocks = [{"block_hash": a, "tokens_hash": b} for a, b in zip(labels, hashes, strict=True)]
        if blocks[start:]:
            parent = labels[start - 1] if start else None
            apply(worker, {"stored": {"parent_hash": parent, "blocks": blocks[start:]}})
    return (
        lambda tokens: tree.find_matches(compute_block_hash_for_seq(tokens, size)).scores,
        lambda scores: {worker: blocks for (worker, _), blocks in scores.items()},
    )


def main(library: str, path: str) -> None:
    workload = pickle.loads(Path(path).read_bytes())
    query, read = {"kvatlas": kvatlas, "dynamo": dynamo}[library](workload)
    seconds = 0.0
    for number, (prompt, expected) in enumerate(
        zip(workload["prompts"], workload["expected"], strict=True)
    ):
        tokens = array("I", prompt).tolist()
        started = time.process_time()
        answer = query(tokens)
        seconds += time.process_time() - started
        if read(answer) != expected:
            sys.exit(f"request {number} matched {read(answer)}, not {expected}")
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
