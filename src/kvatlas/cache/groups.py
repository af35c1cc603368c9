"""The kinds of layers that a model may have. Each group of layers has a pool of its own."""

import math
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from kvatlas.keys.dynamo import MAX_BLOCK_SIZE

MAX_PAGES = 1 << 26
MAX_TOKENS = (1 << 31) - 1
_UNIT_WITHOUT_BLOCKS = 16


def whole(name: str, value: Any, low: int, high: int | None = None) -> int:
    """Check an integer argument, which may also be NumPy's."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = operator.index(value)
    if number < low or (high is not None and number > high):
        allowed = f"{low} or more" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {allowed}, not {number}")
    return number


def _check(group: object, **ranges: tuple[int, int]) -> None:
    for name, (low, high) in ranges.items():
        object.__setattr__(group, name, whole(name, getattr(group, name), low, high))


@dataclass(frozen=True, slots=True)
class FullAttention:
    """Layers in which a token attends to all before it. A page holds `block_size` tokens."""

    block_size: int
    pages: int
    _: KW_ONLY
    host_pages: int = 0

    def __post_init__(self) -> None:
        _check(
            self, block_size=(1, MAX_BLOCK_SIZE), pages=(1, MAX_PAGES), host_pages=(0, MAX_PAGES)
        )


@dataclass(frozen=True, slots=True)
class SlidingWindow:
    """Layers in which a token attends to the last `window` tokens, itself included, and to the
    first `sinks`."""

    window: int
    block_size: int
    pages: int
    sinks: int = 0
    _: KW_ONLY
    host_pages: int = 0

    def __post_init__(self) -> None:
        _check(self, window=(2, MAX_TOKENS), sinks=(0, MAX_TOKENS))
        _check(
            self, block_size=(1, MAX_BLOCK_SIZE), pages=(1, MAX_PAGES), host_pages=(0, MAX_PAGES)
        )


@dataclass(frozen=True, slots=True)
class RecurrentState:
    """Layers, such as Mamba's, that sum up all tokens so far in a state. A slot holds one.

    With `saves_within_steps`, the engine can write out the state from the middle of a forward
    pass, so steps need not end where a state is to be saved.
    """

    slots: int
    _: KW_ONLY
    host_slots: int = 0
    saves_within_steps: bool = False

    def __post_init__(self) -> None:
        _check(self, slots=(1, MAX_PAGES), host_slots=(0, MAX_PAGES))
        if not isinstance(self.saves_within_steps, bool):
            raise TypeError("saves_within_steps must be True or False")


Group = FullAttention | SlidingWindow | RecurrentState


def choose_unit(groups: Sequence[Group], wanted: int | None) -> int:
    """Check a model's groups, and return the match unit."""
    if not groups:
        raise ValueError("a cache needs at least one layer group")
    for group in groups:
        if not isinstance(group, Group):
            raise TypeError(
                "a group must be FullAttention, SlidingWindow or RecurrentState, "
                f"not {type(group).__name__}"
            )
    sizes = [group.block_size for group in groups if not isinstance(group, RecurrentState)]
    if wanted is None:
        return math.gcd(*sizes) or _UNIT_WITHOUT_BLOCKS
    unit = whole("match_unit", wanted, 1, MAX_BLOCK_SIZE)
    for size in sizes:
        if size % unit:
            raise ValueError(f"match_unit {unit} does not divide the block size {size}")
    return unit
