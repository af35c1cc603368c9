"""A simulated fleet turns requests into vLLM's events, and knows each query's right answer."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import msgspec
import numpy as np
import xxhash

from benchmarks.trace import SEGMENT_TOKENS, Request

WORKERS = 8
BLOCK_SIZE = 16
CAPACITY = 65_536


@dataclass(frozen=True)
class Sequence:
    """A prompt's tokens, with the engine's label for each whole block."""

    tokens: np.ndarray
    labels: list[int]


@dataclass(frozen=True)
class Step:
    """A worker evicts some blocks, and stores those of a sequence from `start` on."""

    worker: int
    removed: list[int]
    sequence: Sequence
    start: int


class Framing(Enum):
    """The ways in which a step's blocks can be divided among events and messages."""

    VLLM = auto()
    """Each step is one message, with an event for each removed block, as in vLLM."""
    GROUPED = auto()
    """Each step is one message, with all its removals in one event."""
    SINGLE = auto()
    """Each block has a message of its own."""


def sequence_of(tokens: np.ndarray) -> Sequence:
    """Label the blocks with a hash chain, as an engine would."""
    raw = tokens.tobytes()
    width = 4 * BLOCK_SIZE
    labels = []
    label = 0
    for start in range(0, len(raw) - width + 1, width):
        label = xxhash.xxh64_intdigest(raw[start : start + width], label)
        labels.append(label)
    return Sequence(tokens, labels)


def expand(request: Request) -> Sequence:
    return sequence_of(request.tokens())


class Fleet:
    """Workers with LRU caches. A request goes to its longest match, or else to the next worker."""

    def __init__(self, sequences: list[Sequence], capacity: int | None) -> None:
        self._caches: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(WORKERS)]
        self.steps = [self._serve(turn, s, capacity) for turn, s in enumerate(sequences)]
        self.stored = sum(len(step.sequence.labels) - step.start for step in self.steps)
        self.removed = sum(len(step.removed) for step in self.steps)

    def matched(self, sequence: Sequence) -> dict[int, int]:
        """Return how many of the sequence's leading blocks each worker has, if it has any."""
        labels = sequence.labels
        found = {}
        for worker, held in enumerate(self._caches):
            run = next((i for i, label in enumerate(labels) if label not in held), len(labels))
            if run:
                found[worker] = run
        return found

    def _serve(self, turn: int, sequence: Sequence, capacity: int | None) -> Step:
        matched = self.matched(sequence)
        warm = [w for w, run in matched.items() if run * BLOCK_SIZE > SEGMENT_TOKENS]
        worker = max(warm, key=matched.__getitem__, default=turn % WORKERS)
        held = self._caches[worker]
        for label in reversed(sequence.labels):  # Tails are evicted first.
            held[label] = None
            held.move_to_end(label)
        excess = 0 if capacity is None else len(held) - max(capacity, len(sequence.labels))
        removed = [held.popitem(last=False)[0] for _ in range(excess)]
        return Step(worker, removed, sequence, matched.get(worker, 0))

    def messages(self, framing: Framing) -> list[tuple[int, bytes]]:
        """Return each payload with the worker that sends it, in the order of sending."""
        return [
            (step.worker, payload(events))
            for step in self.steps
            for events in _batches(step, framing)
            if events
        ]


def _batches(step: Step, framing: Framing) -> Iterator[list[dict[str, Any]]]:
    blocks = range(step.start, len(step.sequence.labels))
    if framing is Framing.SINGLE:
        yield from ([removed([label])] for label in step.removed)
        yield from ([stored(step.sequence, range(i, i + 1))] for i in blocks)
        return
    groups = [[label] for label in step.removed] if framing is Framing.VLLM else [step.removed]
    stores = [stored(step.sequence, blocks)] if blocks else []
    yield [removed(labels) for labels in groups if labels] + stores


def payload(events: list[dict[str, Any]]) -> bytes:
    return msgspec.msgpack.encode([1.8e9, events, 0])


def stored(sequence: Sequence, blocks: range) -> dict[str, Any]:
    """Return the event that stores these blocks, with the fields that vLLM 0.33 sends."""
    return {
        "type": "BlockStored",
        "block_hashes": sequence.labels[blocks.start : blocks.stop],
        "parent_block_hash": sequence.labels[blocks.start - 1] if blocks.start else None,
        "token_ids": sequence.tokens[blocks.start * BLOCK_SIZE : blocks.stop * BLOCK_SIZE].tolist(),
        "block_size": BLOCK_SIZE,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "extra_keys": [None] * len(blocks),
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }


def removed(labels: list[int]) -> dict[str, Any]:
    return {"type": "BlockRemoved", "block_hashes": labels, "medium": "GPU", "group_idx": 0}
