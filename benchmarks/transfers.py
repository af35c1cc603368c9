"""Simulate each rule for handoffs and for pulls, at two fleet sizes, three loads and two links.

The costs are invented, and the rules named after other routers are our reimplementations.
"""

import argparse
import math
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import NamedTuple

from benchmarks.routing import LOADS, SIZES, header, row
from kvatlas.routing.policies import DEFAULT_POLICY
from kvatlas.routing.transfers.rules import PULL_RULES, REMOTE_PREFILL_RULES
from kvatlas.simulate.requests import TraceError, TraceRequest, mean_rate
from kvatlas.simulate.results import SimulationResult
from kvatlas.simulate.run import simulate
from kvatlas.simulate.settings import EngineConfig, FleetConfig
from kvatlas.simulate.trace import read_trace
from kvatlas.simulate.workloads import WORKLOADS, generate

LINKS = {"slow": 20_000, "fast": 200_000}
"""The tokens a second. At 250 kB for a token, these are 40 and 400 Gbit/s."""
PREFILLER_SHARE = 5 / 8
ENGINE = EngineConfig(block_size=128)
"""A trace tells prompts apart only in steps of 512 tokens, and larger blocks simulate faster."""
UNSPLIT = "unsplit"
"""This is no rule. It stands for the same number of workers without roles or transfers."""


class Workload(NamedTuple):
    source: str
    requests: int | None

    @property
    def name(self) -> str:
        return Path(self.source).name.partition(".")[0]


class Cell(NamedTuple):
    workload: Workload
    load: float
    link: str
    fleet: FleetConfig


@cache
def requests_of(workload: Workload) -> list[TraceRequest]:
    if workload.source in WORKLOADS:
        return generate(workload.source, workload.requests)
    return read_trace(Path(workload.source), workload.requests).requests


def with_rule(fleet: FleetConfig, rule: str) -> FleetConfig:
    if rule == UNSPLIT:
        return replace(fleet, prefill_workers=0)
    return replace(fleet, **{"remote_prefill" if fleet.prefill_workers else "pull": rule})


def run(workload: Workload, fleet: FleetConfig) -> SimulationResult:
    return simulate(requests_of(workload), fleet, ENGINE, DEFAULT_POLICY)


def capacity(workload: Workload, fleet: FleetConfig) -> float:
    """Return the request rate at which the prefills would fill the time of those who do them.

    Those are the prefillers under `always`, or else all workers without pulls. The work is measured
    at half of that rate, on a fast link.
    """
    fleet = with_rule(fleet, "always" if fleet.prefill_workers else "never")
    count = len(requests_of(workload))
    rate = fleet.workers / 50
    for _ in range(4):  # The hit rate depends on the load, so the estimate is refined.
        work = run(workload, replace(fleet, rate=rate / 2)).work_seconds
        before = rate
        rate = count / fmean(work[: fleet.prefill_workers or None])
        if math.isclose(before, rate, rel_tol=0.1):
            break
    return rate


def cells_of(pool: ProcessPoolExecutor, workloads: list[Workload], split: bool) -> list[Cell]:
    fleets = [
        (workload, FleetConfig(size, prefill_workers=round(size * PREFILLER_SHARE) if split else 0))
        for workload in workloads
        for size in SIZES
    ]
    rates = pool.map(capacity, *zip(*fleets, strict=True))
    return [
        Cell(workload, load, link, replace(fleet, rate=load * full_rate, link_rate=link_rate))
        for (workload, fleet), full_rate in zip(fleets, rates, strict=True)
        for load in LOADS
        for link, link_rate in LINKS.items()
    ]


def compare(pool: ProcessPoolExecutor, cells: list[Cell], rules: list[str]) -> None:
    """Print a row for each cell, and then the first rule's figures divided by each other rule's."""
    auto, *others = rules
    rivals = [rule for rule in others if rule != UNSPLIT]
    runs = {(cell.workload, with_rule(cell.fleet, rule)) for cell in cells for rule in rules}
    pending = {one: pool.submit(run, *one) for one in sorted(runs, key=str)}
    header("Workload", "Workers", "Load", "Link", *rules, "auto / best rule")
    results = []
    for cell in cells:
        result = {
            rule: pending[cell.workload, with_rule(cell.fleet, rule)].result() for rule in rules
        }
        results.append(result)
        ratio = result[auto].ttft_mean / min(result[rule].ttft_mean for rule in rivals)
        means = [f"{result[rule].ttft_mean:.3g}" for rule in rules]
        setting = cell.workload.name, cell.fleet.workers, f"{cell.load:.0%}", cell.link
        row([*setting, *means, f"{ratio:.2f}"])

    figures = {"Mean TTFT": "ttft_mean", "p90": "ttft_p90", "Time per output token": "tpot_mean"}
    print("\nauto divided by each other column, as the geometric mean of all cells:")
    header("Against", *figures)
    for other in others:
        ratios = [
            geometric_mean(getattr(one[auto], name) / getattr(one[other], name) for one in results)
            for name in figures.values()
        ]
        row([other, *(f"{ratio:.3f}" for ratio in ratios)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--trace", action="append", help="a Mooncake trace; repeat for several (default: built in)"
    )
    parser.add_argument("--requests", type=int, help="requests to take from each workload")
    parser.add_argument("--only", choices=["handoffs", "pulls"])
    args = parser.parse_args()
    workloads = [Workload(source, args.requests) for source in args.trace or WORKLOADS]
    for workload in workloads:
        try:
            if mean_rate(requests_of(workload)) is None:
                raise TraceError("its requests all have one timestamp")
        except TraceError as error:
            sys.exit(f"{workload.source}: {error}")

    print("The costs are invented, and other routers' rules are our reimplementations.")
    with ProcessPoolExecutor() as pool:
        if args.only != "pulls":
            print("\nHandoffs: the simulated mean time to the first token, in seconds.")
            compare(pool, cells_of(pool, workloads, True), [*REMOTE_PREFILL_RULES, UNSPLIT])
        if args.only != "handoffs":
            print("\nPulls: the simulated mean time to the first token, in seconds.")
            compare(pool, cells_of(pool, workloads, False), [*PULL_RULES])


if __name__ == "__main__":
    main()
