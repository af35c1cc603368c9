"""Measure kvatlas beside Dynamo's indexer, check every answer, and print the ratios."""

import argparse
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from benchmarks import trace
from benchmarks.fleet import BLOCK_SIZE, CAPACITY, WORKERS, Fleet, Framing, Sequence, expand
from benchmarks.isolation import isolate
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
            run = partial(self._ingest, framing)
            yield Measure(key, title, "k blocks/CPU s", run, higher_is_better=True)
        for key, title, query in [
            ("call", "In-process query from a list", self._in_process),
            ("post", "POST /query", self._post),
        ]:
            for case, fleet in ("", self.churned), (", all matching in full", self._unbounded):
                yield Measure(key, title + case, "CPU us", partial(query, fleet))
        yield Measure("memory", "Resident memory per block", "bytes", self._memory)

    def _ingest(self, framing: Framing, side: Side) -> float:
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

    def _memory(self, side: Side) -> float:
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


def _row(measure: Measure, kvatlas: Side, dynamo: Side, rounds: int) -> str:
    """Measure both indexers in turns, and return the table's row."""
    results: dict[str, list[float]] = {kvatlas.name: [], dynamo.name: []}
    for _ in range(rounds):
        for side in (kvatlas, dynamo):
            try:
                results[side.name].append(measure.run(side))
            except (WrongAnswerError, OSError) as error:
                sys.exit(f"{side.name}, {measure.title}: {error}")
    pairs = zip(results[kvatlas.name], results[dynamo.name], strict=True)
    ratios = [a / b if measure.higher_is_better else b / a for a, b in pairs]
    ratio = statistics.median(ratios)
    figures = " | ".join(f"{statistics.median(values):,.0f}" for values in results.values())
    return (
        f"| {measure.title} | {measure.unit} | {figures} | {ratio:.2f}x "
        f"({min(ratios):.2f}-{max(ratios):.2f}) |"
    )


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--dynamo-python", required=True, help="a Python that has Dynamo installed")
    add("--dynamo-threads", type=int, default=4, help="Dynamo's threads (default: 4, as in Dynamo)")
    add("--trace", type=Path, help="a Mooncake trace (default: generated requests)")
    add("--requests", type=int, default=2000, help="requests to take (default: 2000)")
    add("--rounds", type=int, default=5, help="rounds of each measure (default: 5)")
    add("--only", nargs="+", choices=["bulk", "single", "call", "post", "memory"])
    add("--no-isolation", action="store_true", help="let Dynamo listen on every interface")
    args = parser.parse_args()
    if args.requests < 1 or args.rounds < 1:
        parser.error("--requests and --rounds must be 1 or more")
    return args


def main() -> None:
    args = _arguments()
    if not args.no_isolation:
        isolate()
    try:
        if args.trace:
            requests = trace.read_trace(args.trace, args.requests)
        else:
            requests = trace.generate(args.requests)
    except (OSError, ValueError, EOFError) as error:
        sys.exit(f"cannot read {args.trace}: {error}")
    kvatlas = Side("kvatlas", sys.executable, ["-m", "kvatlas", "index"])
    threads = ["--threads", str(args.dynamo_threads)]
    dynamo = Side("dynamo", args.dynamo_python, ["-m", "dynamo.indexer", *threads])
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark([expand(request) for request in requests], Path(scratch))
        print(
            f"{len(requests):,} {'traced' if args.trace else 'generated'} requests of "
            f"{statistics.mean(r.length for r in requests):,.0f} tokens on average; {WORKERS} "
            f"simulated workers of {CAPACITY:,} blocks of {BLOCK_SIZE} tokens store "
            f"{benchmark.churned.stored:,} blocks and remove {benchmark.churned.removed:,}.\n"
        )
        print("| Measure | Unit | kvatlas | Dynamo | Times better (range) |")
        print("|---|---|---|---|---|", flush=True)
        for measure in benchmark.measures():
            if not args.only or measure.key in args.only:
                print(_row(measure, kvatlas, dynamo, args.rounds), flush=True)
    print("\nEvery answer was right.")


if __name__ == "__main__":
    main()
