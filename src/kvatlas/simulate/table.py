"""Formats a sweep as a table with notes, for the terminal and for the HTML report."""

from collections.abc import Iterable
from dataclasses import fields

from kvatlas.routing.admission.limits import Priority
from kvatlas.simulate.results import SimulationResult
from kvatlas.simulate.settings import EngineConfig, FleetConfig
from kvatlas.simulate.sweep import Sweep, SweepPoint
from kvatlas.terminal import format_table, printable

SETTING_TITLES = {
    "workers": "Workers",
    "cache_tokens": "Cache tokens",
    "host_tokens": "Host tokens",
    "layout": "Layout",
    "rate": "Requests/s",
    "tenants": "Tenants",
    "prefill_workers": "Prefill workers",
    "remote_prefill": "Remote prefill",
    "pull": "Pull",
    "link_rate": "Link tokens/s",
    "queue_seconds": "Queue seconds",
    "closed_loop": "Closed loop",
    "sessions": "Sessions",
    "high_share": "High share",
    "low_share": "Low share",
}
_TRANSFER_SETTINGS = ("prefill_workers", "remote_prefill", "pull", "link_rate")
_FLOW_SETTINGS = ("queue_seconds", "closed_loop", "sessions", "high_share", "low_share")
_FLOW_TITLES = ("Answers/s", "Session mean", "Session p90", "Longest wait", "429s")
CAVEATS = (
    "All figures are simulated. The times come from the costs below, whose defaults are invented.",
    "The policies named after other routers are our reimplementations of their rules.",
)
LEGEND = (
    "TTFT is the time to the first token. TPOT is the mean time per output token. "
    "Skew is the busiest worker's work divided by the mean. "
    "The ceiling is the hit rate of one cache that keeps every prompt. "
    "Utilization is the share of the time until the last request that a worker spends working."
)
_FIGURE_TITLES = (
    "Hit rate",
    "Ceiling",
    "TTFT mean",
    "p50",
    "p90",
    "p99",
    "TPOT",
    "Skew",
    "Utilization",
)


def format_duration(seconds: float | None) -> str:
    """Return a time with three significant digits, or more from 1,000 seconds on."""
    if seconds is None:
        return "-"
    if seconds < 0.9995:
        return f"{1000 * seconds:.3g} ms"
    if seconds < 999.5:
        return f"{seconds:.3g} s"
    return f"{seconds:,.0f} s"


def format_setting(fleet: FleetConfig, setting: str) -> str:
    value = getattr(fleet, setting)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if setting in ("rate", "sessions") or isinstance(value, float):
        return "as recorded" if value is None else f"{value:g}"
    if value is None:
        return "unlimited"
    return f"{value:,}" if isinstance(value, int) else str(value)


def describe_fleet(fleet: FleetConfig, settings: Iterable[str]) -> str:
    """Return a text such as "workers 8; tenants 1"."""
    return "; ".join(
        f"{SETTING_TITLES[setting].lower()} {format_setting(fleet, setting)}"
        for setting in settings
    )


def summary(sweep: Sweep) -> list[str]:
    """Return lines about what all runs have in common: the trace, fixed settings and costs."""
    arrivals = f"at {sweep.rate:.3g} a second" if sweep.rate else "all at once"
    requests = "1 request" if sweep.requests == 1 else f"{sweep.requests:,} requests {arrivals}"
    lines = [
        f"Trace: {printable(sweep.trace)}; {requests}; "
        f"{sweep.input_tokens:,} prompt tokens; ceiling {sweep.ceiling:.1%}."
    ]
    if sweep.trace_format is not None:
        lines.append(f"It was read in {sweep.trace_format}; --time-unit sets another unit.")
    fixed = [field.name for field in fields(FleetConfig) if field.name not in sweep.varied_settings]
    if not sweep.has_transfers:
        fixed = [setting for setting in fixed if setting not in _TRANSFER_SETTINGS]
    if not sweep.has_flow_control:
        fixed = [setting for setting in fixed if setting not in _FLOW_SETTINGS]
    if fixed:
        lines.append(f"Fleet: {describe_fleet(sweep.points[0].fleet, fixed)}.")
    engine = sweep.engine
    origin = "invented" if engine == EngineConfig() else "invented, unless a flag has set them"
    transfer_cost = ""
    if sweep.has_transfers:
        transfer_cost = f"transfer {format_duration(engine.transfer_seconds)} plus its tokens; "
    lines.append(
        f"Costs ({origin}): step {format_duration(engine.step_seconds)}; "
        f"prefill {engine.prefill_rate:,.0f} tokens/s, "
        f"halved at position {engine.attention_tokens:,.0f}; "
        f"decode reads {engine.read_rate:,.0f} tokens/s; "
        f"host {engine.host_rate:,.0f} tokens/s; "
        f"{transfer_cost}event lag {format_duration(engine.event_lag)}."
    )
    return lines


def warnings(sweep: Sweep) -> list[str]:
    """Return a line for each reason why this sweep's figures could mislead."""
    results = [result for point in sweep.points for result in point.policies.values()]
    lines = []
    refused = max(result.refused for result in results)
    if refused:
        lines.append(
            f"Requests that did not fit in a worker's cache are left out: up to {refused}."
        )
    if any(result.queue_refusals for result in results):
        lines.append(
            "A request that got 429 was sent again, and its TTFT counts from its first try."
        )
    if any((result.utilization or 0) > 1 for result in results):
        lines.append(
            "Above 100% utilization the queues only grow, and times depend on the trace's length."
        )
    return lines


def verdict(sweep: Sweep) -> str:
    """Sum a sweep up in one sentence, which names the run whose first tokens came soonest."""
    runs = [
        ("; ".join(filter(None, [policy, describe_fleet(point.fleet, sweep.varied_settings)])), one)
        for point in sweep.points
        for policy, one in point.policies.items()
    ]
    runs.sort(key=lambda run: run[1].ttft_mean)
    name, best = runs[0]
    figures = f"{format_duration(best.ttft_mean)}, at a hit rate of {best.hit_rate:.1%}"
    if len(runs) == 1:
        return f"In this simulation, the mean time to the first token was {figures}."
    worst_name, worst = runs[-1]
    return (
        f"In this simulation, the best mean time to the first token was {figures} ({name}), "
        f"and the worst was {format_duration(worst.ttft_mean)} ({worst_name})."
    )


def best_splits(sweep: Sweep) -> list[str]:
    """If the sweep varies the prefill workers, say which number did best on each other setting."""
    varied = sweep.varied_settings
    if "prefill_workers" not in varied:
        return []
    others = [setting for setting in varied if setting != "prefill_workers"]
    runs: dict[str, list[tuple[int, SimulationResult]]] = {}
    for point in sweep.points:
        for policy, result in point.policies.items():
            case = "; ".join(filter(None, [policy, describe_fleet(point.fleet, others)]))
            runs.setdefault(case, []).append((point.fleet.prefill_workers, result))
    lines = []
    for case, results in runs.items():
        soonest, _ = min(results, key=lambda run: run[1].ttft_mean)
        quickest, _ = min(results, key=lambda run: run[1].tpot_mean or 0)
        lines.append(
            f"Best number of prefill workers ({case}): {soonest} for TTFT, and {quickest} for TPOT."
        )
    return lines


def rows(sweep: Sweep) -> list[list[str]]:
    """Return a row of titles, and then a row for each policy on each fleet."""
    varied = sweep.varied_settings
    table = [["Policy", *(SETTING_TITLES[setting] for setting in varied), *_FIGURE_TITLES]]
    if sweep.has_transfers:
        table[0] += ["Handoffs", "Pulls"]
    if sweep.has_flow_control:
        table[0] += _FLOW_TITLES
    priorities = _priorities_of(sweep)
    table[0] += [f"p50 {priority}" for priority in priorities]
    for point in sweep.points:
        settings = [format_setting(point.fleet, setting) for setting in varied]
        for policy, result in point.policies.items():
            table.append([policy, *settings, *_figures(point, result)])
            if sweep.has_transfers:
                table[-1] += [f"{result.handoff_share:.0%}", f"{result.pull_share:.0%}"]
            if sweep.has_flow_control:
                table[-1] += _flow_figures(result)
            table[-1] += [format_duration(result.ttft_p50_by_priority.get(p)) for p in priorities]
    return table


def as_text(sweep: Sweep) -> str:
    table = format_table(rows(sweep))
    notes = [LEGEND, verdict(sweep), *best_splits(sweep), *warnings(sweep)]
    return "\n".join([*CAVEATS, *summary(sweep), "", table, "", *notes])


def _priorities_of(sweep: Sweep) -> list[str]:
    """Return the priorities that a sweep's requests had, or none if all had the same."""
    results = [result for point in sweep.points for result in point.policies.values()]
    seen = [one for one in Priority if any(one in run.ttft_p50_by_priority for run in results)]
    return [*seen] if len(seen) > 1 else []


def _flow_figures(result: SimulationResult) -> list[str]:
    return [
        f"{result.throughput:.3g}",
        format_duration(result.session_mean),
        format_duration(result.session_p90),
        format_duration(result.queue_wait_max),
        f"{result.queue_refusals:,}",
    ]


def _figures(point: SweepPoint, result: SimulationResult) -> list[str]:
    return [
        f"{result.hit_rate:.1%}",
        f"{point.ceiling:.1%}",
        format_duration(result.ttft_mean),
        format_duration(result.ttft_p50),
        format_duration(result.ttft_p90),
        format_duration(result.ttft_p99),
        format_duration(result.tpot_mean),
        f"{result.load_skew:.2f}",
        "-" if result.utilization is None else f"{result.utilization:.0%}",
    ]
