"""Renders a sweep as one HTML page that loads nothing else."""

import math
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2

from kvatlas.simulate import charts, table
from kvatlas.simulate.results import PERCENTILES
from kvatlas.simulate.settings import FleetConfig
from kvatlas.simulate.sweep import Sweep, SweepPoint

_MAX_AXIS_LABELS = 5
_LABELLED_PERCENTILES = (1, 50, 90, 99, 99.9)


class _ChartSection(NamedTuple):
    title: str
    charts: dict[str, str]
    """The SVG of each chart, by its caption."""


def as_html(sweep: Sweep) -> str:
    source = files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    varied = sweep.varied_settings
    return template.render(
        trace=sweep.trace,
        verdict=table.verdict(sweep),
        caveats=table.CAVEATS,
        summary=table.summary(sweep),
        rows=table.rows(sweep),
        legend=table.LEGEND,
        warnings=[*table.best_splits(sweep), *table.warnings(sweep)],
        policies=list(sweep.points[0].policies),
        trends=[section for setting in varied for section in _trend_sections(sweep, setting)],
        points=[_point_section(point, sweep) for point in sweep.points],
    )


def _point_section(point: SweepPoint, sweep: Sweep) -> _ChartSection:
    """Return the charts that compare the policies on one fleet, on the scale of all fleets."""
    results = [result for other in sweep.points for result in other.policies.values()]
    times = [seconds for result in results for seconds in result.ttft_percentiles]

    def by_policy(figure: str) -> dict[str, Any]:
        return {policy: getattr(result, figure) for policy, result in point.policies.items()}

    def bars(figure: str, format_value: charts.FormatValue) -> str:
        largest = max(getattr(result, figure) for result in results)
        return charts.bar_chart(by_policy(figure), format_value, largest)

    percentiles = charts.line_chart(
        by_policy("ttft_percentiles"),
        [_percentile_position(percentile) for percentile in PERCENTILES],
        x_labels={_percentile_position(value): f"p{value}" for value in _LABELLED_PERCENTILES},
        x_title="Percentile",
        format_value=table.format_duration,
        logarithmic=True,
        extent=(min(times), max(times)),
    )
    hit_rates = charts.bar_chart(by_policy("hit_rate"), _format_percent, 1.0, point.ceiling)
    return _ChartSection(
        table.describe_fleet(point.fleet, sweep.varied_settings).capitalize() or "Policies",
        {
            "Hit rate": hit_rates,
            "Mean time to the first token": bars("ttft_mean", table.format_duration),
            "Time to the first token": percentiles,
            "Load skew": bars("load_skew", "{:.2f}".format),
        },
    )


def _percentile_position(percentile: float) -> float:
    """Place a percentile on an axis that gives p90 to p99 as much room as p0 to p90."""
    return math.log(1 - percentile / 100) / math.log(1 - PERCENTILES[-1] / 100)


def _trend_sections(sweep: Sweep, setting: str) -> Iterator[_ChartSection]:
    """Yield the charts along one setting, for each combination of the other settings."""
    # Fleets that differ only in this setting become equal once it has its default value.
    default = {setting: getattr(FleetConfig, setting)}
    groups: dict[FleetConfig, list[SweepPoint]] = {}
    for point in sweep.points:
        groups.setdefault(replace(point.fleet, **default), []).append(point)

    other_settings = [other for other in sweep.varied_settings if other != setting]
    for fleet, points in groups.items():
        title = f"By {table.SETTING_TITLES[setting].lower()}"
        if other_settings:
            title += f", with {table.describe_fleet(fleet, other_settings)}"
        yield _ChartSection(
            title,
            {
                "Hit rate": _trend_chart(points, setting, "hit_rate"),
                "Mean time to the first token": _trend_chart(points, setting, "ttft_mean"),
            },
        )


def _trend_chart(points: list[SweepPoint], setting: str, figure: str) -> str:
    values = [getattr(point.fleet, setting) for point in points]
    if not any(isinstance(value, str) for value in values):  # None stands for unlimited.
        points = sorted(points, key=lambda point: _or_infinity(getattr(point.fleet, setting)))
    positions = [number / (len(points) - 1) for number in range(len(points))]
    labels = [
        (position, table.format_setting(point.fleet, setting))
        for position, point in zip(positions, points, strict=True)
    ]
    label_stride = math.ceil(len(labels) / _MAX_AXIS_LABELS)
    series = {
        policy: [getattr(point.policies[policy], figure) for point in points]
        for policy in points[0].policies
    }
    is_hit_rate = figure == "hit_rate"
    if is_hit_rate:
        series["ceiling"] = [point.ceiling for point in points]
    return charts.line_chart(
        series,
        positions,
        x_labels=dict(labels[::label_stride]),
        x_title=table.SETTING_TITLES[setting],
        format_value=_format_percent if is_hit_rate else table.format_duration,
        logarithmic=not is_hit_rate,
    )


def _or_infinity(value: float | None) -> float:
    return math.inf if value is None else value


def _format_percent(share: float) -> str:
    return f"{share:.1%}"
