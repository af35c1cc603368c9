"""Charts as inline SVG, which needs no script and prints."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

Format = Callable[[float], str]

_WIDTH, _HEIGHT = 480, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 416, 12, 216


def bars(values: Mapping[str, float], show: Format, limit: float | None = None) -> str:
    """One for each policy. A dashed line marks the `limit`."""
    scale = (_RIGHT - _LEFT) / (max(*values.values(), limit or 0) or 1)
    parts, height = [], 28 * len(values) + 24
    for row, (name, value) in enumerate(values.items()):
        y, width = 28 * row + 4, value * scale
        parts += [
            _text(_LEFT - 8, y + 14, name, "end"),
            f'<rect class="{escape(name)}" x="{_LEFT}" y="{y}" width="{width:.1f}" height="20"/>',
            _text(_WIDTH - 4, y + 14, show(value), "end"),
        ]
    if limit is not None:
        x = _LEFT + limit * scale
        parts.append(f'<path class="limit" d="M{x:.1f} 0V{height - 20}"/>')
        parts.append(_text(x, height - 6, f"ceiling {show(limit)}"))
    return _svg(parts, height)


def lines(
    series: Mapping[str, Sequence[float]],
    places: Sequence[float],
    labels: Mapping[float, str],
    x_title: str,
    show: Format,
    *,
    logarithmic: bool,
) -> str:
    """Each series has a value at each of `places`, which run from 0 to 1."""
    values = [value for one in series.values() for value in one]
    ticks = _decades(min(values), max(values)) if logarithmic else _steps(max(values))
    warp = math.log if logarithmic else float
    low, high = warp(ticks[0]), warp(ticks[-1])

    def x(place: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * place, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (warp(value) - low) / (high - low), 1)

    parts = [_text(x(0.5), _HEIGHT - 6, x_title)]
    parts += [_text(x(place), _BOTTOM + 18, label) for place, label in labels.items()]
    for tick in ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 8, y(tick) + 4, show(tick), "end"))
    for name, one in reversed([*series.items()]):  # the first is drawn on top
        points = " ".join(f"{x(p)},{y(v)}" for p, v in zip(places, one, strict=True))
        title = f"<title>{escape(name)}</title>"
        parts.append(f'<polyline class="{escape(name)}" points="{points}">{title}</polyline>')
    return _svg(parts, _HEIGHT)


def _decades(low: float, high: float) -> list[float]:
    """Round values that span both, closer together if they are near."""
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    rounds = [n * 10.0**p for p in powers for n in ((1, 2, 5) if high < 100 * low else (1,))]
    first, last = max(r for r in rounds if r < low), min(r for r in rounds if r > high)
    return [one for one in rounds if first <= one <= last]


def _steps(high: float) -> list[float]:
    """From 0, in at most five round steps."""
    step = min(one for one in _decades(high or 1, high or 1) if one >= high) / 5
    return [n * step for n in range(max(math.ceil(high / step), 1) + 1)]


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(parts: Sequence[str], height: int) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img">{"".join(parts)}</svg>'
