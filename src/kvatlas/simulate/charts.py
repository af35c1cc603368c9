"""Draws charts as inline SVG, which needs no script and can be printed.

Each series has its name as its CSS class, and the page's style sheet gives it a colour.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

FormatValue = Callable[[float], str]

_WIDTH = 480
_HEIGHT = 260
_BAR_ROW_HEIGHT = 28
# These are the edges of the plot area.
_LEFT = 84
_RIGHT = 416
_TOP = 12
_BOTTOM = 216


def bar_chart(
    values: Mapping[str, float],
    format_value: FormatValue,
    largest: float,
    ceiling: float | None = None,
) -> str:
    """Draw a horizontal bar for each named value, and a dashed line at the `ceiling`.

    A bar of the value `largest` has the whole width.
    """
    scale = (_RIGHT - _LEFT) / (largest or 1)
    height = _BAR_ROW_HEIGHT * len(values) + 24
    parts = []
    for row, (name, value) in enumerate(values.items()):
        y = _BAR_ROW_HEIGHT * row + 4
        width = value * scale
        parts += [
            _text(_LEFT - 8, y + 14, name, "end"),
            f'<rect class="{escape(name)}" x="{_LEFT}" y="{y}" width="{width:.1f}" height="20"/>',
            _text(_WIDTH - 4, y + 14, format_value(value), "end"),
        ]
    if ceiling is not None:
        x = _LEFT + ceiling * scale
        parts.append(f'<path class="limit" d="M{x:.1f} 0V{height - 20}"/>')
        parts.append(_text(x, height - 6, f"ceiling {format_value(ceiling)}"))
    return _svg(parts, height)


def line_chart(
    series: Mapping[str, Sequence[float]],
    positions: Sequence[float],
    *,
    x_labels: Mapping[float, str],
    x_title: str,
    format_value: FormatValue,
    logarithmic: bool,
    extent: Sequence[float] = (),
) -> str:
    """Draw a line for each series, which has one value for each of the `positions`.

    Positions, including the keys of `x_labels`, run from 0 at the left edge to 1 at the right. The
    vertical axis covers the values in `extent` too.
    """
    all_values = [*extent, *(value for values in series.values() for value in values)]
    if logarithmic:
        ticks = _logarithmic_ticks(min(all_values), max(all_values))
    else:
        ticks = _linear_ticks(max(all_values))
    transform = math.log if logarithmic else float
    low = transform(ticks[0])
    high = transform(ticks[-1])

    def x(position: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * position, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (transform(value) - low) / (high - low), 1)

    parts = [_text(x(0.5), _HEIGHT - 6, x_title)]
    parts += [_text(x(position), _BOTTOM + 18, label) for position, label in x_labels.items()]
    for tick in ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 8, y(tick) + 4, format_value(tick), "end"))
    # The first series is drawn last, so that it lies on top.
    for name, values in reversed(list(series.items())):
        pairs = zip(positions, values, strict=True)
        points = " ".join(f"{x(position)},{y(value)}" for position, value in pairs)
        title = f"<title>{escape(name)}</title>"
        parts.append(f'<polyline class="{escape(name)}" points="{points}">{title}</polyline>')
    return _svg(parts, _HEIGHT)


def _logarithmic_ticks(low: float, high: float) -> list[float]:
    """Return powers of ten from below `low` to above `high`. A short range also gets 2s and 5s."""
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    factors = (1, 2, 5) if high < 100 * low else (1,)
    ticks = [factor * 10.0**power for power in powers for factor in factors]
    first = max(tick for tick in ticks if tick < low)
    last = min(tick for tick in ticks if tick > high)
    return [tick for tick in ticks if first <= tick <= last]


def _linear_ticks(high: float) -> list[float]:
    """Return round values that go from 0 to at least `high`, in at most five equal steps."""
    round_values = _logarithmic_ticks(high or 1, high or 1)
    step = min(value for value in round_values if value >= high) / 5
    step_count = max(math.ceil(high / step), 1)
    return [number * step for number in range(step_count + 1)]


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(parts: Sequence[str], height: int) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img">{"".join(parts)}</svg>'
