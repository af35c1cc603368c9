"""Every policy on every fleet, and the results as values."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cache, partial
from typing import Any

from kvatlas.simulate.reuse import assign_tenants, ceiling
from kvatlas.simulate.run import PERCENTILES, SimulationResult, simulate
from kvatlas.simulate.settings import EngineConfig, FleetConfig
from kvatlas.simulate.trace import TraceError, TraceRequest, mean_rate


@dataclass(frozen=True)
class Point:
    fleet: FleetConfig
    ceiling: float
    """With its tenants kept apart."""
    policies: dict[str, SimulationResult]


@dataclass(frozen=True)
class Sweep:
    trace: str
    requests: int
    input_tokens: int
    rate: float | None
    """The trace's own."""
    ceiling: float
    engine: EngineConfig
    points: list[Point]

    @property
    def varied(self) -> list[str]:
        """The fields in which its fleets differ."""
        names = (field.name for field in fields(FleetConfig))
        return [n for n in names if len({getattr(point.fleet, n) for point in self.points}) > 1]

    def as_json(self) -> dict[str, Any]:
        """The first point is also at the top level, which is all that a single run needs."""
        data = asdict(self)
        first = {name: data["points"][0][name] for name in ("fleet", "policies")}
        return {"simulated": True, **first, **data, "percentiles": PERCENTILES}


def sweep(
    trace: str,
    requests: list[TraceRequest],
    fleets: Sequence[FleetConfig],
    engine: EngineConfig,
    policies: Sequence[str],
    on_request: Callable[[str], None] = lambda _: None,
) -> Sweep:
    """`on_request` is told the policy, for each request of each run."""
    if (rate := mean_rate(requests)) is None and any(fleet.rate for fleet in fleets):
        raise TraceError("its requests all have one timestamp, so --rate has nothing to stretch")

    @cache
    def ceiling_with(tenants: int, block_size: int) -> float:
        return ceiling(requests, assign_tenants(requests, tenants), block_size)

    points = [
        Point(
            fleet,
            ceiling_with(fleet.tenants, engine.fitted(fleet.layout).block_size),
            {p: simulate(requests, fleet, engine, p, partial(on_request, p)) for p in policies},
        )
        for fleet in fleets
    ]
    tokens = sum(request.input_length for request in requests)
    return Sweep(
        trace, len(requests), tokens, rate, ceiling_with(1, engine.block_size), engine, points
    )
