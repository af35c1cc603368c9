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
    name: str
    python: str
    arguments: list[str]

    @property
    def command(self) -> list[str]:
        return [self.python, *self.arguments]


@dataclass(frozen=True)
class Measure:
    key: str
    title: str
    unit: str
    target: float
    """How many times better than Dynamo we mean to be."""
    run: Callable[[Side], float]
    higher_is_better: bool = False


class Benchmark:
    def __init__(self, sequences: list[Sequence], scratch: Path) -> None:
        self._sequences, self._scratch = sequences, scratch
        self.churned = Fleet(sequences, CAPACITY)
        # Nothing is evicted here, so each query matches in full.
        self._unbounded = Fleet(sequences, None)

    def measures(self) -> Iterator[Measure]:
        for key, title, framing, target in [
            ("bulk", "ZMQ ingest, bulk, an event per removal", Framing.VLLM, 3),
            ("bulk", "ZMQ ingest, bulk, removals grouped", Framing.GROUPED, 3),
            ("single", "ZMQ ingest, one block per message", Framing.SINGLE, 1),
        ]:
            run = partial(self._ingest, framing)
            yield Measure(key, title, "k blocks/CPU s", target, run, higher_is_better=True)
        for key, title, target, query in [
            ("call", "In-process query from a list", 5, self._in_process),
            ("post", "POST /query", 3, self._post),
        ]:
            for case, fleet in ("", self.churned), (", all matching in full", self._unbounded):
                yield Measure(key, title + case, "CPU us", target, partial(query, fleet))
        yield Measure("memory", "Resident memory per block", "bytes", 1, self._memory)

    def _ingest(self, framing: Framing, side: Side) -> float:
        with started(side.command) as server:
            seconds = server.ingest(_messages(self.churned, framing))
            server.query_all(self._sequences, self.churned)
        return (self.churned.stored + self.churned.removed) / seconds / 1e3

    def _post(self, fleet: Fleet, side: Side) -> float:
        with started(side.command) as server:
            server.ingest(_messages(fleet, Framing.GROUPED))
            return server.query_all(self._sequences, fleet) / len(self._sequences) * 1e6

    def _memory(self, side: Side) -> float:
        with started(side.command) as server:
            before = server.resident_bytes()
            server.ingest(_messages(self._unbounded, Framing.GROUPED), pace=WORKERS)
            grown = server.resident_bytes() - before
            server.query_all(self._sequences, self._unbounded)
        return grown / self._unbounded.stored

    def _in_process(self, fleet: Fleet, side: Side) -> float:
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


def _row(measure: Measure, ours: Side, theirs: Side, rounds: int) -> str:
    results: dict[str, list[float]] = {ours.name: [], theirs.name: []}
    for _ in range(rounds):
        for side in (ours, theirs):
            try:
                results[side.name].append(measure.run(side))
            except (WrongAnswerError, OSError) as error:
                sys.exit(f"{side.name}, {measure.title}: {error}")
    pairs = zip(results[ours.name], results[theirs.name], strict=True)
    ratios = [a / b if measure.higher_is_better else b / a for a, b in pairs]
    ratio = statistics.median(ratios)
    figures = " | ".join(f"{statistics.median(values):,.0f}" for values in results.values())
    verdict = "met" if ratio >= measure.target else "MISSED"
    return (
        f"| {measure.title} | {measure.unit} | {figures} | {ratio:.2f}x "
        f"({min(ratios):.2f}-{max(ratios):.2f}) | {measure.target}x, {verdict} |"
    )


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--dynamo-python", required=True, help="a Python that has Dynamo installed")
    add("--dynamo-threads", type=int, default=4, help="its --threads (default: 4, as its own)")
    add("--trace", type=Path, help="a Mooncake trace (default: generated requests)")
    add("--requests", type=int, default=2000, help="how many to take (default: 2000)")
    add("--rounds", type=int, default=5, help="of each measure, alternating (default: 5)")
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
        requests = (
            trace.read_trace(args.trace, args.requests)
            if args.trace
            else trace.generate(args.requests)
        )
    except (OSError, ValueError, EOFError) as error:
        sys.exit(f"cannot read {args.trace}: {error}")
    ours = Side("kvatlas", sys.executable, ["-m", "kvatlas", "index"])
    threads = ["--threads", str(args.dynamo_threads)]
    theirs = Side("dynamo", args.dynamo_python, ["-m", "dynamo.indexer", *threads])
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark([expand(request) for request in requests], Path(scratch))
        print(
            f"{len(requests):,} {'traced' if args.trace else 'generated'} requests of "
            f"{statistics.mean(r.length for r in requests):,.0f} tokens on average; {WORKERS} "
            f"simulated workers of {CAPACITY:,} blocks of {BLOCK_SIZE} tokens store "
            f"{benchmark.churned.stored:,} blocks and remove {benchmark.churned.removed:,}.\n"
        )
        print("| Measure | Unit | kvatlas | Dynamo | Times better (range) | Target |")
        print("|---|---|---|---|---|---|", flush=True)
        for measure in benchmark.measures():
            if not args.only or measure.key in args.only:
                print(_row(measure, ours, theirs, args.rounds), flush=True)
    print("\nEvery answer was right.")


if __name__ == "__main__":
    main()
