"""The settings of the scale benchmark, and the formatting of its table's rows."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

Row = tuple[str, str]
"""A row has the wording of a measure, and its figure."""
Rows = Iterator[Row]


@dataclass(frozen=True)
class Settings:
    smg: Path
    dynamo_python: str
    rounds: int


def ratio(pairs: Iterable[tuple[float, float]], unit: str) -> str:
    """Describe the first figure of each round over its second, by the median and the range."""
    firsts, seconds = zip(*pairs, strict=True)
    ratios = [first / second for first, second in zip(firsts, seconds, strict=True)]
    return (
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f}); "
        f"{statistics.median(firsts):,.0f} over {statistics.median(seconds):,.0f} {unit}"
    )
