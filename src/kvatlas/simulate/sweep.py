"""Runs a sweep, which simulates one trace under every policy on every fleet."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cache, partial
from typing import Any

from kvatlas.simulate.requests import TraceError, TraceRequest, mean_rate
from kvatlas.simulate.results import PERCENTILES, SimulationResult
from kvatlas.simulate.reuse import assign_sessions, assign_tenants, ceiling
from kvatlas.simulate.run import simulate
from kvatlas.simulate.settings import EngineConfig, FleetConfig


@dataclass(frozen=True)
class SweepPoint:
    """The results of all policies on one fleet."""

    fleet: FleetConfig
    ceiling: float
    """The highest possible hit rate, with this fleet's tenants kept apart."""
    policies: dict[str, SimulationResult]


@dataclass(frozen=True)
class Sweep:
    """The results of a sweep. The field names are those of the JSON output."""

    trace: str
    requests: int
    input_tokens: int
    rate: float | None
    """The trace's own requests per second, or None if all requests arrive at once."""
    ceiling: float
    """The highest possible hit rate, with a single tenant."""
    engine: EngineConfig
    points: list[SweepPoint]
    trace_format: str | None = None
    """The format of the trace's file, and the unit in which its times were read."""

    @property
    def varied_settings(self) -> list[str]:
        """The names of the FleetConfig fields in which the sweep's fleets differ."""
        return [
            field.name
            for field in fields(FleetConfig)
            if len({getattr(point.fleet, field.name) for point in self.points}) > 1
        ]

    @property
    def has_transfers(self) -> bool:
        return any(point.fleet.has_transfers for point in self.points)

    @property
    def has_flow_control(self) -> bool:
        return any(point.fleet.has_flow_control for point in self.points)

    def as_json(self) -> dict[str, Any]:
        """Return the JSON output. The first point is repeated at the top, for a single fleet."""
        data = asdict(self)
        first_point = data["points"][0]
        return {
            "simulated": True,
            "fleet": first_point["fleet"],
            "policies": first_point["policies"],
            **data,
            "percentiles": PERCENTILES,
        }


def run_sweep(
    trace: str,
    requests: list[TraceRequest],
    fleets: Sequence[FleetConfig],
    engine: EngineConfig,
    policies: Sequence[str],
    on_request: Callable[[str], None] = lambda _: None,
) -> Sweep:
    """Simulate the requests of the trace named `trace`, or raise TraceError if they do not suit.

    `on_request` is called with the policy's name whenever a request of any run has ended.
    """
    rate = mean_rate(requests)
    if rate is None and any(fleet.rate for fleet in fleets):
        raise TraceError("all requests have one timestamp, so --rate has nothing to stretch")

    sessions = assign_sessions(requests)

    @cache
    def ceiling_with(tenants: int, block_size: int) -> float:
        return ceiling(requests, assign_tenants(sessions, tenants), block_size)

    points = []
    for fleet in fleets:
        block_size = engine.for_layout(fleet.layout, requests[0].segment_tokens).block_size
        fleet_ceiling = ceiling_with(fleet.tenants, block_size)
        results = {
            policy: simulate(requests, fleet, engine, policy, partial(on_request, policy))
            for policy in policies
        }
        points.append(SweepPoint(fleet, fleet_ceiling, results))
    return Sweep(
        trace=trace,
        requests=len(requests),
        input_tokens=sum(request.input_length for request in requests),
        rate=rate,
        ceiling=ceiling_with(1, engine.block_size),
        engine=engine,
        points=points,
    )
