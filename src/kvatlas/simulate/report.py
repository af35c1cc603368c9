"""A sweep as one HTML page that loads nothing else."""

import math
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2

from kvatlas.simulate import charts, table
from kvatlas.simulate.run import PERCENTILES
from kvatlas.simulate.settings import FleetConfig
from kvatlas.simulate.sweep import Point, Sweep

_MOST_LABELS = 5


class _Section(NamedTuple):
    title: str
    charts: dict[str, str]
    """SVG, by its caption."""


def as_html(sweep: Sweep) -> str:
    source = files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(
        trace=sweep.trace,
        summary=table.summary(sweep),
        rows=table.rows(sweep),
        legend=table.LEGEND,
        warnings=table.warnings(sweep),
        policies=[*sweep.points[0].policies],
        trends=[section for name in sweep.varied for section in _trends(sweep, name)],
        points=[_point(point, sweep.varied) for point in sweep.points],
    )


def _percent(share: float) -> str:
    return f"{share:.1%}"


def _point(point: Point, varied: list[str]) -> _Section:
    def each(figure: str) -> dict[str, Any]:
        return {name: getattr(outcome, figure) for name, outcome in point.policies.items()}

    def place(percentile: float) -> float:
        """The tail gets as much room as the rest."""
        return math.log(1 - percentile / 100) / math.log(1 - PERCENTILES[-1] / 100)

    tail = charts.lines(
        each("ttft_percentiles"),
        [*map(place, PERCENTILES)],
        {place(p): f"p{p}" for p in (1, 50, 90, 99, 99.9)},
        "Percentile",
        table.duration,
        logarithmic=True,
    )
    return _Section(
        table.describe(point.fleet, varied).capitalize() or "Policies",
        {
            "Hit rate": charts.bars(each("hit_rate"), _percent, point.ceiling),
            "Mean time to the first token": charts.bars(each("ttft_mean"), table.duration),
            "Time to the first token": tail,
            "Load skew": charts.bars(each("load_skew"), "{:.2f}".format),
        },
    )


def _trends(sweep: Sweep, name: str) -> Iterator[_Section]:
    """Along one setting, for each combination of the others."""
    groups: dict[FleetConfig, list[Point]] = {}
    for point in sweep.points:
        groups.setdefault(replace(point.fleet, **{name: getattr(FleetConfig, name)}), []).append(
            point
        )
    for fleet, points in groups.items():
        others = table.describe(fleet, (other for other in sweep.varied if other != name))
        title = f"By {table.TITLES[name].lower()}" + (others and f", with {others}")
        yield _Section(
            title,
            {
                "Hit rate": _trend(points, name, "hit_rate"),
                "Mean time to the first token": _trend(points, name, "ttft_mean"),
            },
        )


def _trend(points: list[Point], name: str, figure: str) -> str:
    places = [number / (len(points) - 1) for number in range(len(points))]
    labels = [(at, table.setting(p.fleet, name)) for at, p in zip(places, points, strict=True)]
    series = {
        policy: [getattr(point.policies[policy], figure) for point in points]
        for policy in points[0].policies
    }
    if is_share := figure == "hit_rate":
        series["ceiling"] = [point.ceiling for point in points]
    return charts.lines(
        series,
        places,
        dict(labels[:: math.ceil(len(labels) / _MOST_LABELS)]),
        table.TITLES[name],
        _percent if is_share else table.duration,
        logarithmic=not is_share,
    )
