"""Measure kvatlas beside Dynamo's indexer, check every answer, and print the ratios."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import trace
from benchmarks.fleet import BLOCK_SIZE, CAPACITY, WORKERS, expand
from benchmarks.indexers import Benchmark, Measure, Side, sides
from benchmarks.isolation import isolate
from benchmarks.server import WrongAnswerError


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
    kvatlas, dynamo = sides(args.dynamo_python, args.dynamo_threads)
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
