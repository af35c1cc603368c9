"""Measure POST /query on large fleets beside Dynamo's indexer, and check every answer.

All workers hold one system prompt. Each query continues it with a conversation that only one worker
holds.
"""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from benchmarks.fleet import BLOCK_SIZE, Sequence, payload, sequence_of, stored
from benchmarks.scale.rows import Rows, Settings, ratio
from benchmarks.server import Server, WrongAnswerError, started
from benchmarks.trace import VOCABULARY

QUERIES = 200
QUERY_TOKENS = 13_000
SYSTEM_TOKENS = 2048
WINDOW_TOKENS = 1024
OFFLOADED_BLOCKS = 128
"""With a host tier, the last blocks of each conversation are no longer on the device."""

_BESIDE = "Dynamo's `POST /query` over ours"
_QUERY_BLOCKS = QUERY_TOKENS // BLOCK_SIZE
_SYSTEM_BLOCKS = SYSTEM_TOKENS // BLOCK_SIZE


@dataclass(frozen=True)
class Case:
    """A fleet, which knows its events and the right answer to each query."""

    workers: int
    window: bool = False
    host_tier: bool = False
    uneven: bool = False
    """Each worker holds another length of the system prompt, which is twice as long."""

    def sequences(self) -> list[Sequence]:
        rng = np.random.default_rng(0)
        tokens = rng.integers(VOCABULARY, size=(QUERIES, QUERY_TOKENS), dtype=np.uint32)
        shared = 2 * SYSTEM_TOKENS if self.uneven else SYSTEM_TOKENS
        tokens[:, :shared] = tokens[0, :shared]
        return [sequence_of(row) for row in tokens]

    def messages(self, sequences: list[Sequence]) -> list[tuple[int, bytes]]:
        messages = []
        for worker in range(self.workers):
            blocks = range(self._shared_blocks(worker))
            messages.append((worker, payload(self._stores(sequences[0], blocks, blocks))))
        for number, sequence in enumerate(sequences):
            worker = self._owner(number)
            blocks = range(self._shared_blocks(worker), _QUERY_BLOCKS)
            on_device = range(blocks.start, self._conversation_blocks_on_device)
            messages.append((worker, payload(self._stores(sequence, blocks, on_device))))
        return messages

    def check(self, answers: list[dict[str, Any]], *, states_cached_tokens: bool) -> None:
        """Raise WrongAnswerError unless these are the right answers to the queries."""

        def entry(device_blocks: int, blocks: int) -> dict[str, Any]:
            device = device_blocks * BLOCK_SIZE
            names = ["longest_matched", "cpu", "disk", *["cached_tokens"] * states_cached_tokens]
            return {"gpu": device, "dp": {"0": device}} | dict.fromkeys(names, blocks * BLOCK_SIZE)

        shared = map(self._shared_blocks, range(self.workers))
        usual = {str(worker): entry(blocks, blocks) for worker, blocks in enumerate(shared)}
        of_owner = entry(self._conversation_blocks_on_device, _QUERY_BLOCKS)
        for number, answer in enumerate(answers):
            instances = usual | {str(self._owner(number)): of_owner}
            scores = {name: instance["dp"] for name, instance in instances.items()}
            if (answer["scores"], answer["instances"]) != (scores, instances):
                raise WrongAnswerError(f"query {number} of {self} got {str(answer)[:500]}")

    def _owner(self, number: int) -> int:
        """Return the worker that holds a query's conversation, and so the whole system prompt."""
        return self.workers - 1 if self.uneven else number % self.workers

    @property
    def _conversation_blocks_on_device(self) -> int:
        return _QUERY_BLOCKS - OFFLOADED_BLOCKS if self.host_tier else _QUERY_BLOCKS

    def _shared_blocks(self, worker: int) -> int:
        if self.uneven:
            return 2 * _SYSTEM_BLOCKS * (worker + 1) // self.workers
        return _SYSTEM_BLOCKS

    def _stores(self, sequence: Sequence, blocks: range, on_device: range) -> list[dict[str, Any]]:
        events = [stored(sequence, on_device)]
        if self.window:
            kind = {"kv_cache_spec_kind": "sliding_window", "group_idx": 1}
            events.append(events[0] | kind | {"kv_cache_spec_sliding_window": WINDOW_TOKENS})
        if self.host_tier:
            events.append(stored(sequence, blocks) | {"medium": "CPU_PINNED"})
        return events


class _Indexer(NamedTuple):
    """A running indexer that has taken in the events of a case."""

    server: Server
    case: Case
    sequences: list[Sequence]
    is_kvatlas: bool

    def microseconds(self, *, reconnect: bool = False) -> float:
        """Send every query, check the answers, and return the CPU time of one query."""
        answers, seconds = self.server.query(self.sequences, reconnect=reconnect)
        self.case.check(answers, states_cached_tokens=self.is_kvatlas)
        return seconds / len(answers) * 1e6


@contextlib.contextmanager
def _both(case: Case, dynamo_python: str) -> Iterator[tuple[_Indexer, _Indexer]]:
    """Run kvatlas and Dynamo with a fleet of their own each."""
    sequences = case.sequences()
    messages = case.messages(sequences)
    with (
        started([sys.executable, "-m", "kvatlas", "index"], case.workers) as kvatlas,
        started([dynamo_python, "-m", "dynamo.indexer"], case.workers) as dynamo,
    ):
        for server in kvatlas, dynamo:
            server.ingest(messages)
            server.query(sequences[:20])  # This warms the server up.
        yield _Indexer(kvatlas, case, sequences, True), _Indexer(dynamo, case, sequences, False)


def _ratio(first: _Indexer, second: _Indexer, rounds: int, *, reconnect: bool = False) -> str:
    """Measure two indexers in turns, and return the first one's cost over the second one's."""
    pairs = [
        (first.microseconds(reconnect=reconnect), second.microseconds(reconnect=reconnect))
        for _ in range(rounds)
    ]
    return ratio(pairs, "µs")


def plain_fleets(settings: Settings) -> Rows:
    rounds = settings.rounds
    with _both(Case(8), settings.dynamo_python) as (small, small_dynamo):
        yield f"{_BESIDE}, at 8 workers", _ratio(small_dynamo, small, rounds)
        reconnecting = _ratio(small_dynamo, small, rounds, reconnect=True)
        yield f"{_BESIDE}, at 8 workers, on a new connection each time", reconnecting
        with _both(Case(1024), settings.dynamo_python) as (large, large_dynamo):
            yield f"{_BESIDE}, at 1,024 workers", _ratio(large_dynamo, large, rounds)
            yield "Our `POST /query` at 1,024 workers, over ours at 8", _ratio(large, small, rounds)


def other_fleets(settings: Settings) -> Rows:
    for wording, case in [
        ("a window group", Case(256, window=True)),
        ("a host tier", Case(256, host_tier=True)),
        ("a window group and 256 different lengths", Case(256, window=True, uneven=True)),
    ]:
        with _both(case, settings.dynamo_python) as (kvatlas, dynamo):
            figure = _ratio(dynamo, kvatlas, settings.rounds)
        yield f"{_BESIDE}, at 256 workers with {wording}", figure
