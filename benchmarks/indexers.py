"""The measurements that are taken of both indexers, kvatlas and Dynamo, on one workload."""

import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from benchmarks.fleet import BLOCK_SIZE, CAPACITY, WORKERS, Fleet, Framing, Sequence
from benchmarks.server import WrongAnswerError, started


@dataclass(frozen=True)
class Side:
    """One of the two indexers, with the command that starts it."""

    name: str
    python: str
    arguments: list[str]

    @property
    def command(self) -> list[str]:
        return [self.python, *self.arguments]


def sides(dynamo_python: str, dynamo_threads: int = 4) -> tuple[Side, Side]:
    """Return kvatlas and Dynamo."""
    dynamo = ["-m", "dynamo.indexer", "--threads", str(dynamo_threads)]
    return (
        Side("kvatlas", sys.executable, ["-m", "kvatlas", "index"]),
        Side("dynamo", dynamo_python, dynamo),
    )


@dataclass(frozen=True)
class Measure:
    """One row of the table."""

    key: str
    """The name by which `--only` selects the row."""
    title: str
    unit: str
    run: Callable[[Side], float]
    higher_is_better: bool = False


class Benchmark:
    """The workload, and the measurements that are taken of each indexer on it."""

    def __init__(self, sequences: list[Sequence], scratch: Path) -> None:
        self._sequences = sequences
        self._scratch = scratch
        self.churned = Fleet(sequences, CAPACITY)
        # Nothing is evicted here, so each query matches in full.
        self._unbounded = Fleet(sequences, None)

    def measures(self) -> Iterator[Measure]:
        for key, title, framing in [
            ("bulk", "ZMQ ingest, bulk, an event per removal", Framing.VLLM),
            ("bulk", "ZMQ ingest, bulk, removals grouped", Framing.GROUPED),
            ("single", "ZMQ ingest, one block per message", Framing.SINGLE),
        ]:
            run = partial(self.ingest, framing)
            yield Measure(key, title, "k blocks/CPU s", run, higher_is_better=True)
        for key, title, query in [
            ("call", "In-process query from a list", self._in_process),
            ("post", "POST /query", self._post),
        ]:
            for case, fleet in ("", self.churned), (", all matching in full", self._unbounded):
                yield Measure(key, title + case, "CPU us", partial(query, fleet))
        yield Measure("memory", "Resident memory per block", "bytes", self.memory)

    def ingest(self, framing: Framing, side: Side) -> float:
        """Return the thousands of blocks that the indexer takes in per CPU second."""
        with started(side.command) as server:
            seconds = server.ingest(_messages(self.churned, framing))
            server.query_all(self._sequences, self.churned)
        return (self.churned.stored + self.churned.removed) / seconds / 1e3

    def _post(self, fleet: Fleet, side: Side) -> float:
        """Return the CPU microseconds of a query over HTTP."""
        with started(side.command) as server:
            server.ingest(_messages(fleet, Framing.GROUPED))
            return server.query_all(self._sequences, fleet) / len(self._sequences) * 1e6

    def memory(self, side: Side) -> float:
        """Return the resident bytes that each stored block adds."""
        with started(side.command) as server:
            before = server.resident_bytes()
            server.ingest(_messages(self._unbounded, Framing.GROUPED), pace=WORKERS)
            grown = server.resident_bytes() - before
            server.query_all(self._sequences, self._unbounded)
        return grown / self._unbounded.stored

    def _in_process(self, fleet: Fleet, side: Side) -> float:
        """Return the CPU microseconds of a query through the indexer's Python API."""
        path = self._scratch / f"{id(fleet)}.pickle"
        if not path.exists():
            workload = {
                "block_size": BLOCK_SIZE,
                "messages": _messages(fleet, Framing.GROUPED),
                "steps": [(s.worker, s.removed, s.start, s.sequence.labels) for s in fleet.steps],
                "prompts": [sequence.tokens.tobytes() for sequence in self._sequences],
                "expected": [fleet.matched(sequence) for sequence in self._sequences],
            }
            path.write_bytes(pickle.dumps(workload))
        command = [side.python, "-P", Path(__file__).with_name("in_process.py"), side.name, path]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise WrongAnswerError(result.stderr.strip())
        return float(result.stdout.split()[-1]) / len(self._sequences) * 1e6


_messages = lru_cache(maxsize=1)(Fleet.messages)
