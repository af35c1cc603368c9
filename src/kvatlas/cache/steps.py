"""These values describe the work that the cache asks an engine to do."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvatlas.events.model import Tier

Pages = NDArray[np.intp]

NO_PAGE = -1
"""In a sliding window's block table, this marks a block that no step will read again."""

EMPTY: Pages = np.empty(0, np.intp)


def no_pages(count: int) -> Pages:
    """Return a new array of `count` entries that are all NO_PAGE."""
    pages = np.empty(count, np.intp)
    pages.fill(NO_PAGE)
    return pages


class Copy(Struct, frozen=True, eq=False):
    """Copy each of a group's pages, or slots, in `sources` to its counterpart in `targets`.

    Each tier numbers its pages from 0.
    """

    group: int
    source_tier: Tier
    sources: Pages
    target_tier: Tier
    targets: Pages


class Save(Struct, frozen=True):
    """Also write a group's state, as it is after `position` tokens, to `slot`."""

    group: int
    position: int
    slot: int


class Step(Struct, frozen=True, eq=False):
    """A step is one forward pass of one sequence, over the tokens from `start` up to `end`."""

    start: int
    end: int
    load: bool
    """If true, the engine fills the pages and the state from outside instead of computing them."""
    pages: tuple[Pages, ...]
    """Each group has a read-only array: its whole block table, or a recurrent group's one slot."""
    changed: tuple[int, ...]
    """For each group, this many leading entries of `pages` are as in the lease's previous step."""
    copies: tuple[Copy, ...]
    """The engine runs these copies before the forward pass, in any order."""
    saves: tuple[Save, ...]
    """The engine writes these states during the forward pass, or after it if they are at `end`."""
