"""These classes describe a model's layer groups. Each group gets its own pool of pages."""

import math
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from kvatlas.keys.dynamo import MAX_BLOCK_SIZE

MAX_PAGES = 1 << 26
MAX_TOKENS = (1 << 31) - 1
_UNIT_WITHOUT_BLOCKS = 16


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """Return the argument as an int, or raise if it is not an integer from `low` to `high`.

    NumPy integers are accepted, and booleans are not.
    """
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = operator.index(value)
    if number < low or (high is not None and number > high):
        allowed = f"{low} or more" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {allowed}, not {number}")
    return number


def _check_fields(group: object, **ranges: tuple[int, int]) -> None:
    """Check each named field of a frozen group against its range, and store it as an int."""
    for name, (low, high) in ranges.items():
        object.__setattr__(group, name, check_integer(name, getattr(group, name), low, high))


@dataclass(frozen=True, slots=True)
class FullAttention:
    """In these layers a token attends to all earlier tokens. A page holds `block_size` tokens."""

    block_size: int
    pages: int
    _: KW_ONLY
    host_pages: int = 0

    def __post_init__(self) -> None:
        _check_fields(
            self, block_size=(1, MAX_BLOCK_SIZE), pages=(1, MAX_PAGES), host_pages=(0, MAX_PAGES)
        )


@dataclass(frozen=True, slots=True)
class SlidingWindow:
    """In these layers a token attends to the last `window` tokens and the first `sinks` tokens.

    The window includes the token itself.
    """

    window: int
    block_size: int
    pages: int
    sinks: int = 0
    _: KW_ONLY
    host_pages: int = 0

    def __post_init__(self) -> None:
        _check_fields(self, window=(2, MAX_TOKENS), sinks=(0, MAX_TOKENS))
        _check_fields(
            self, block_size=(1, MAX_BLOCK_SIZE), pages=(1, MAX_PAGES), host_pages=(0, MAX_PAGES)
        )


@dataclass(frozen=True, slots=True)
class RecurrentState:
    """These layers, such as Mamba's, reduce all tokens so far to a state. A slot holds one state.

    With `saves_within_steps`, the engine can write out the state from the middle of a forward
    pass, so steps need not end where a state is to be saved.
    """

    slots: int
    _: KW_ONLY
    host_slots: int = 0
    saves_within_steps: bool = False

    def __post_init__(self) -> None:
        _check_fields(self, slots=(1, MAX_PAGES), host_slots=(0, MAX_PAGES))
        if not isinstance(self.saves_within_steps, bool):
            raise TypeError("saves_within_steps must be True or False")


Group = FullAttention | SlidingWindow | RecurrentState


def choose_match_unit(groups: Sequence[Group], requested: int | None) -> int:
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
    if requested is None:
        return math.gcd(*sizes) if sizes else _UNIT_WITHOUT_BLOCKS
    unit = check_integer("match_unit", requested, 1, MAX_BLOCK_SIZE)
    for size in sizes:
        if size % unit:
            raise ValueError(f"match_unit {unit} does not divide the block size {size}")
    return unit
