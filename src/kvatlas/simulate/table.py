"""Formats a sweep as a table with notes, for the terminal and for the HTML report."""

from collections.abc import Iterable
from dataclasses import fields

from kvatlas.simulate.run import SimulationResult
from kvatlas.simulate.settings import FleetConfig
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
}
_TRANSFER_SETTINGS = ("prefill_workers", "remote_prefill", "pull", "link_rate")
CAVEATS = (
    "All figures are simulated. The times come from the costs below, whose defaults are invented.",
    "The policies named after other routers are our reimplementations of their rules.",
)
LEGEND = (
    "TTFT is the time to the first token. TPOT is the mean time per output token. "
    "Skew is the busiest worker's work divided by the mean."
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
    if setting == "rate":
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
    lines = [
        f"Trace: {printable(sweep.trace)}; {sweep.requests:,} requests {arrivals}; "
        f"{sweep.input_tokens:,} prompt tokens; ceiling {sweep.ceiling:.1%}."
    ]
    fixed = [field.name for field in fields(FleetConfig) if field.name not in sweep.varied_settings]
    if not sweep.has_transfers:
        fixed = [setting for setting in fixed if setting not in _TRANSFER_SETTINGS]
    if fixed:
        lines.append(f"Fleet: {describe_fleet(sweep.points[0].fleet, fixed)}.")
    engine = sweep.engine
    transfer_cost = ""
    if sweep.has_transfers:
        transfer_cost = f"transfer {format_duration(engine.transfer_seconds)} plus its tokens; "
    lines.append(
        f"Costs: step {format_duration(engine.step_seconds)}; "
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
    if any((result.utilization or 0) > 1 for result in results):
        lines.append(
            "Above 100% utilization the queues only grow, and times depend on the trace's length."
        )
    return lines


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
    for point in sweep.points:
        settings = [format_setting(point.fleet, setting) for setting in varied]
        for policy, result in point.policies.items():
            table.append([policy, *settings, *_figures(point, result)])
            if sweep.has_transfers:
                table[-1] += [f"{result.handoff_share:.0%}", f"{result.pull_share:.0%}"]
    return table


def as_text(sweep: Sweep) -> str:
    table = format_table(rows(sweep))
    return "\n".join(
        [*CAVEATS, *summary(sweep), "", table, "", LEGEND, *best_splits(sweep), *warnings(sweep)]
    )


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
