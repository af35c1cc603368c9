"""Simulate agents in a closed loop, without a queue and with one. The costs are invented."""

import argparse
import functools
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks.routing import header, row
from kvatlas.routing.policies import DEFAULT_POLICY
from kvatlas.simulate.requests import TraceError, TraceRequest
from kvatlas.simulate.results import SimulationResult
from kvatlas.simulate.reuse import assign_sessions
from kvatlas.simulate.run import simulate
from kvatlas.simulate.settings import EngineConfig, FleetConfig
from kvatlas.simulate.trace import read_trace

_WORKERS = 8
_PRESSURES = (0.25, 2, 4)
"""Each is the size of all sessions' longest prompts together, divided by the fleet's cache."""
_QUEUE_SECONDS = (0, 60, 120, 300, 900)


@functools.cache
def _requests(path: Path) -> list[TraceRequest]:
    return read_trace(path).requests


def _run(path: Path, fleet: FleetConfig) -> SimulationResult:
    return simulate(_requests(path), fleet, EngineConfig(block_size=128), DEFAULT_POLICY)


def _session_tokens(requests: list[TraceRequest]) -> int:
    longest: dict[int, int] = {}
    for request, session in zip(requests, assign_sessions(requests), strict=True):
        longest[session] = max(longest.get(session, 0), request.input_length)
    return sum(longest.values())


def compare(pool: ProcessPoolExecutor, path: Path) -> None:
    tokens = _session_tokens(_requests(path))
    print(f"\n{path.name}, whose sessions need {tokens:,} tokens:")
    header(
        "Need over cache",
        "Queue seconds",
        "Throughput over no queue",
        "Hit rate",
        "Mean TTFT, s",
        "Mean session, s",
        "Longest wait, s",
        "429s",
    )
    for pressure in _PRESSURES:
        fleet = FleetConfig(_WORKERS, int(tokens / pressure / _WORKERS), closed_loop=True)
        limits = _QUEUE_SECONDS if pressure > 1 else _QUEUE_SECONDS[:2]
        fleets = [replace(fleet, queue_seconds=seconds) for seconds in limits]
        results = list(pool.map(functools.partial(_run, path), fleets))
        for seconds, result in zip(limits, results, strict=True):
            row(
                [
                    pressure,
                    seconds,
                    f"{result.throughput / results[0].throughput:.2f}",
                    f"{result.hit_rate:.1%}",
                    f"{result.ttft_mean:.3g}",
                    f"{result.session_mean:,.0f}",
                    f"{result.queue_wait_max:.3g}",
                    result.queue_refusals,
                ]
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, action="append", required=True)
    with ProcessPoolExecutor() as pool:
        for path in parser.parse_args().trace:
            try:
                compare(pool, path)
            except TraceError as error:
                sys.exit(f"{path}: {error}")


if __name__ == "__main__":
    main()
