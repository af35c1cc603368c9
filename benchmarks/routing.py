"""Simulate every routing policy on every workload, at two fleet sizes and three loads.

The costs are invented, and the policies named after other routers are our reimplementations.
"""

import argparse
import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean

from kvatlas.routing.policies import DEFAULT_POLICY, POLICIES
from kvatlas.simulate.requests import TraceError, TraceRequest, mean_rate
from kvatlas.simulate.results import SimulationResult
from kvatlas.simulate.run import simulate
from kvatlas.simulate.settings import EngineConfig, FleetConfig
from kvatlas.simulate.trace import read_trace
from kvatlas.simulate.workloads import WORKLOADS, generate

SIZES = (8, 32)
LOADS = (0.5, 0.7, 0.9)
FIGURES = {
    "Mean TTFT": "ttft_mean",
    "p90": "ttft_p90",
    "p99": "ttft_p99",
    "Time per output token": "tpot_mean",
    "Hit rate": "hit_rate",
}
Cell = dict[str, SimulationResult]
"""A cell has each policy's result for one workload, fleet size and load."""


def capacity(requests: list[TraceRequest], workers: int, cache_tokens: int, policy: str) -> float:
    """Return the request rate at which the policy's work would fill all the workers' time.

    The work is measured at 70% of that rate.
    """
    rate = float(workers)
    for _ in range(3):  # The hit rate depends a little on the load, so the estimate is refined.
        fleet = FleetConfig(workers, cache_tokens, rate=0.7 * rate)
        before = rate
        rate = 0.7 * rate / simulate(requests, fleet, EngineConfig(), policy).utilization
        if math.isclose(before, rate, rel_tol=0.1):
            break
    return rate


def row(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*titles: str) -> None:
    print()
    row(titles)
    print("|---" * len(titles) + "|")


def run_cells(name: str, requests: list[TraceRequest], args: argparse.Namespace) -> Iterator[Cell]:
    """Simulate one workload's cells, and print a row for each."""
    for workers in SIZES:
        full = capacity(requests, workers, args.cache_tokens, args.capacity_of)
        for load in LOADS:
            fleet = FleetConfig(workers, args.cache_tokens, rate=load * full)
            cell = {
                policy: simulate(requests, fleet, EngineConfig(), policy)
                for policy in args.policies
            }
            means = [outcome.ttft_mean for outcome in cell.values()]
            default, *others = means
            shown = [f"{mean:.3f}" if mean < 10 else f"{mean:.1f}" for mean in means]
            best = means.index(min(means))
            shown[best] = f"**{shown[best]}**"
            setting = name, workers, f"{load:.0%}", f"{fleet.rate:.1f}"
            row([*setting, *shown, f"{default / min(others):.2f}"])
            yield cell


def ratio(cells: list[Cell], other: str, figure: str) -> str:
    """Return the geometric mean of the default policy's figure divided by another policy's."""
    pairs = [(getattr(c[DEFAULT_POLICY], figure), getattr(c[other], figure)) for c in cells]
    ratios = [default / peer for default, peer in pairs if default and peer]
    return f"{geometric_mean(ratios):.3f}" if ratios else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--trace",
        type=Path,
        action="append",
        default=[],
        help="a Mooncake trace; repeat for several",
    )
    parser.add_argument("--requests", type=int, help="requests to take from each workload")
    parser.add_argument("--cache-tokens", type=int, default=FleetConfig.cache_tokens)
    parser.add_argument("--capacity-of", choices=POLICIES, default="least-load")
    parser.add_argument("--against", choices=POLICIES, nargs="+", default=[*POLICIES])
    args = parser.parse_args()
    args.policies = [*dict.fromkeys([DEFAULT_POLICY, *args.against])]
    others = args.policies[1:]
    if not others or (args.requests is not None and args.requests < 2):
        parser.error("a comparison needs another policy, and two requests or more")
    workloads = {}
    for path in args.trace:
        try:
            workloads[path.stem] = read_trace(path, args.requests).requests
            if mean_rate(workloads[path.stem]) is None:
                raise TraceError("its requests all have one timestamp")
        except TraceError as error:
            sys.exit(f"{path}: {error}")
    workloads |= {name: generate(name, args.requests) for name in WORKLOADS}

    print("The costs are invented, and other routers' rules are our reimplementations.")
    print("Simulated mean time to the first token, in seconds:")
    header("Workload", "Workers", "Load", "Requests/s", *args.policies, "kvatlas / best other")
    results = {name: [*run_cells(name, requests, args)] for name, requests in workloads.items()}
    cells = [cell for some in results.values() for cell in some]
    print("\nkvatlas divided by each other policy, as the geometric mean of all cells:")
    header("Against", *FIGURES)
    for other in others:
        row([other, *(ratio(cells, other, figure) for figure in FIGURES.values())])
    print("\nThe same for each workload: mean TTFT / p90 / time per output token")
    header("Against", *results)
    for other in others:
        figures = "ttft_mean", "ttft_p90", "tpot_mean"
        row([other, *(" / ".join(ratio(c, other, f) for f in figures) for c in results.values())])


if __name__ == "__main__":
    main()
