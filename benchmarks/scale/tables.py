"""Measure the index's pauses, and its memory and ingest beside Dynamo's. Check every answer."""

import contextlib
import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from benchmarks import trace
from benchmarks.fleet import BLOCK_SIZE, Framing, expand, payload, removed, sequence_of, stored
from benchmarks.indexers import Benchmark, sides
from benchmarks.scale.rows import Rows, Settings, ratio
from benchmarks.server import WrongAnswerError
from kvatlas import Index, Prompt, Scope

BLOCKS = 20_000_000
SYSTEM_BLOCKS = 128
CONVERSATION_BLOCKS = 1000
REQUESTS = 2000

_T = TypeVar("_T")


class LargeIndex:
    """This drives an `Index` in this process, and keeps the CPU time of each of its calls.

    Every worker holds one system prompt, and conversations that continue it. The conversations go
    to the workers in turn. They differ only in their first token, so their events are easy to make.
    """

    def __init__(self, workers: int) -> None:
        self.seconds: list[float] = []
        self._index = Index()
        self._workers = workers
        self._sent = dict.fromkeys(range(workers), 0)
        """This counts the messages of each worker that is in the index."""
        self._has_system_prompt: set[int] = set()
        self._held: set[int] = set()

        blocks = SYSTEM_BLOCKS + CONVERSATION_BLOCKS
        rng = np.random.default_rng(0)
        self._tokens = rng.integers(trace.VOCABULARY, size=blocks * BLOCK_SIZE, dtype=np.uint32)
        self._sequence = sequence_of(self._tokens)
        self._store = stored(self._sequence, range(SYSTEM_BLOCKS, blocks))
        self._labels = np.array(self._store["block_hashes"], np.uint64)
        for worker in range(workers):
            self._index.add_worker(str(worker), model="m", block_size=BLOCK_SIZE)

    def run(self) -> None:
        """Fill the index, clear one worker and remove another, and then evict everything else."""
        conversations = range(BLOCKS // CONVERSATION_BLOCKS)
        for number in conversations:
            self._add(number)
        self._clear(0)
        self._remove_worker(1)
        # The cleared worker takes new blocks while its old ones are still being freed.
        for number in conversations[:: self._workers][:20]:
            self._add(number)
        for number in conversations:
            self._check(number)
        for number in np.random.default_rng(0).permutation(sorted(self._held)).tolist():
            self._evict(number)
            self._check(number)
        while self._timed(self._index.tidy):
            pass
        left = sum(self._index.status(str(worker)).blocks for worker in self._sent)
        if left != SYSTEM_BLOCKS * len(self._sent):
            raise WrongAnswerError(f"{left:,} blocks are left, and not only the system prompts")

    def _add(self, number: int) -> None:
        worker = number % self._workers
        if worker not in self._has_system_prompt:
            self._feed(worker, stored(self._sequence, range(SYSTEM_BLOCKS)))
            self._has_system_prompt.add(worker)
        self._store["token_ids"][0] = number
        self._feed(worker, self._store | {"block_hashes": self._labels_of(number)})
        self._held.add(number)

    def _evict(self, number: int) -> None:
        self._feed(number % self._workers, removed(self._labels_of(number)[::-1]))
        self._held.remove(number)

    def _clear(self, worker: int) -> None:
        self._feed(worker, {"type": "AllBlocksCleared"})
        self._expect_nothing_of(worker)

    def _remove_worker(self, worker: int) -> None:
        self._timed(self._index.remove_worker, str(worker))
        del self._sent[worker]
        self._expect_nothing_of(worker)

    def _expect_nothing_of(self, worker: int) -> None:
        self._has_system_prompt.remove(worker)
        self._held = {number for number in self._held if number % self._workers != worker}

    def _check(self, number: int) -> None:
        self._tokens[SYSTEM_BLOCKS * BLOCK_SIZE] = number
        matches = self._timed(self._index.match, Prompt(self._tokens, Scope("m", None, None)))
        got = {int(w): match.longest_matched // BLOCK_SIZE for w, match in matches.items()}
        expected = {w: SYSTEM_BLOCKS * (w in self._has_system_prompt) for w in self._sent}
        if number in self._held:
            expected[number % self._workers] += CONVERSATION_BLOCKS
        if got != expected:
            raise WrongAnswerError(f"conversation {number} matched {got}, not {expected}")

    def _labels_of(self, number: int) -> list[int]:
        labels: list[int] = (self._labels + np.uint64(number)).tolist()
        return labels

    def _feed(self, worker: int, event: dict[str, Any]) -> None:
        frames = [b"", self._sent[worker].to_bytes(8), payload([event])]
        self._sent[worker] += 1
        self._timed(self._index.feed, str(worker), frames)

    def _timed(self, call: Callable[..., _T], *arguments: object) -> _T:
        started = time.thread_time()
        result = call(*arguments)
        self.seconds.append(time.thread_time() - started)
        return result


def pauses(settings: Settings) -> Rows:
    for workers in 64, 8:
        index = LargeIndex(workers)
        gc.collect()  # Earlier measurements must not leave a collection due.
        index.run()
        longest, usual = 1e3 * np.quantile(index.seconds, [1, 0.999])
        yield (
            f"The longest call of an `Index` of {workers} workers, up to {BLOCKS // 10**6} M "
            "blocks and back, with a clear and a removal",
            f"{longest:.1f} ms; 99.9% of {len(index.seconds):,} calls take {usual:.1f} ms or less",
        )


def ingest(settings: Settings) -> Rows:
    kvatlas, dynamo = sides(settings.dynamo_python)
    with _benchmark() as benchmark:
        run = partial(benchmark.ingest, Framing.GROUPED)
        pairs = [(run(kvatlas), run(dynamo)) for _ in range(settings.rounds)]
    yield "Bulk ingest with grouped removals, over Dynamo's", ratio(pairs, "k blocks/CPU s")


def memory(settings: Settings) -> Rows:
    """Measure the memory of a block. Two rounds are enough, since memory hardly varies."""
    kvatlas, dynamo = sides(settings.dynamo_python)
    with _benchmark() as benchmark:
        rounds = range(min(settings.rounds, 2))
        pairs = [(benchmark.memory(kvatlas), benchmark.memory(dynamo)) for _ in rounds]
    yield "Resident bytes for a block, over Dynamo's", ratio(pairs, "bytes")


@contextlib.contextmanager
def _benchmark() -> Iterator[Benchmark]:
    with tempfile.TemporaryDirectory() as scratch:
        yield Benchmark([expand(request) for request in trace.generate(REQUESTS)], Path(scratch))
