"""A sweep in words and figures, for the terminal and for the HTML report."""

import itertools
from collections.abc import Iterable
from dataclasses import fields

from kvatlas.simulate.run import SimulationResult
from kvatlas.simulate.settings import FleetConfig
from kvatlas.simulate.sweep import Point, Sweep

TITLES = {
    "workers": "Workers",
    "cache_tokens": "Cache tokens",
    "host_tokens": "Host tokens",
    "layout": "Layout",
    "rate": "Requests/s",
    "tenants": "Tenants",
}
_FIGURES = [
    *("Hit rate", "Ceiling", "TTFT mean", "p50", "p90", "p99"),
    *("TPOT", "Skew", "Utilization"),
]
LEGEND = (
    "TTFT: time to the first token. TPOT: mean time per output token. "
    "Skew: the busiest worker's work over the mean."
)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 0.9995:
        return f"{1000 * seconds:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:,.0f} s"


def setting(fleet: FleetConfig, name: str) -> str:
    value = getattr(fleet, name)
    if value is None:
        return "as recorded" if name == "rate" else "unlimited"
    return f"{value:,}" if isinstance(value, int) else f"{value:g}" if name == "rate" else value


def describe(fleet: FleetConfig, names: Iterable[str]) -> str:
    return "; ".join(f"{TITLES[name].lower()} {setting(fleet, name)}" for name in names)


def summary(sweep: Sweep) -> list[str]:
    engine, fixed = (
        sweep.engine,
        [f.name for f in fields(FleetConfig) if f.name not in sweep.varied],
    )
    pace = f"at {sweep.rate:.3g} a second" if sweep.rate else "all at once"
    return [
        f"Trace: {sweep.trace}; {sweep.requests:,} requests {pace}; {sweep.input_tokens:,} prompt "
        f"tokens; ceiling {sweep.ceiling:.1%}.",
        *([f"Fleet: {describe(sweep.points[0].fleet, fixed)}."] if fixed else []),
        f"Costs: step {duration(engine.step_seconds)}; prefill {engine.prefill_rate:,.0f} tokens/s"
        f", halved at position {engine.attention_tokens:,.0f}; decode reads "
        f"{engine.read_rate:,.0f} tokens/s; host {engine.host_rate:,.0f} tokens/s; "
        f"event lag {duration(engine.event_lag)}.",
    ]


def warnings(sweep: Sweep) -> list[str]:
    outcomes = [outcome for point in sweep.points for outcome in point.policies.values()]
    found = []
    if refused := max(outcome.refused for outcome in outcomes):
        found.append(
            f"Requests that did not fit in a worker's cache are left out: up to {refused}."
        )
    if any((outcome.utilization or 0) > 1 for outcome in outcomes):
        found.append(
            "Above 100% utilization the queues only grow, and times depend on the trace's length."
        )
    return found


def rows(sweep: Sweep) -> list[list[str]]:
    """The first has the titles."""
    varied = sweep.varied
    return [
        ["Policy", *(TITLES[name] for name in varied), *_FIGURES],
        *(
            [policy, *(setting(point.fleet, name) for name in varied), *_figures(point, outcome)]
            for point in sweep.points
            for policy, outcome in point.policies.items()
        ),
    ]


def as_text(sweep: Sweep) -> str:
    table = rows(sweep)
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = [
        "  ".join(
            [name.ljust(first), *itertools.starmap(str.rjust, zip(cells, widths, strict=True))]
        )
        for name, *cells in table
    ]
    heading = "All figures are simulated."
    return "\n".join([heading, *summary(sweep), "", *lines, "", LEGEND, *warnings(sweep)])


def _figures(point: Point, outcome: SimulationResult) -> list[str]:
    times = outcome.ttft_mean, outcome.ttft_p50, outcome.ttft_p90, outcome.ttft_p99
    return [
        f"{outcome.hit_rate:.1%}",
        f"{point.ceiling:.1%}",
        *map(duration, (*times, outcome.tpot_mean)),
        f"{outcome.load_skew:.2f}",
        "-" if outcome.utilization is None else f"{outcome.utilization:.0%}",
    ]
