"""A hit is the longest prefix from which every layer group can resume.

A window or recurrent group that can resume at one length may be unable to resume at a shorter one.
So the hit is not the minimum of the groups' longest lengths. It is the greatest fixed point of
letting each group lower the candidate in turn. That equals the greatest length in the intersection
of the groups' sets of lengths, which this module finds in one pass.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvatlas.cache.group_cache import GroupCache
from kvatlas.cache.groups import RecurrentState
from kvatlas.cache.lookup import PrefixPages


def longest_hit(groups: Sequence[GroupCache], found: Sequence[PrefixPages], length: int) -> int:
    """Return the hit, in tokens, within a prefix whose `length` is a multiple of the match unit.

    `found` has each group's pages for that prefix.
    """
    if not length:
        return 0
    unit = groups[0].unit
    unit_count = length // unit
    resumable = _resumable(groups[0], found[0], unit_count)
    for group, pages in zip(groups[1:], found[1:], strict=True):
        resumable &= _resumable(group, pages, unit_count)
    # The search gives -1 if no length is resumable, which makes the hit 0.
    last_unit = resumable.tobytes().rfind(True)
    return (last_unit + 1) * unit


def _resumable(group: GroupCache, found: PrefixPages, unit_count: int) -> NDArray[np.bool_]:
    """Return, for each match unit of the prefix, whether the group can resume after that unit."""
    unit = group.unit
    if group.block_size == unit:
        cached = found.ends > 0
    else:
        page_ends = np.repeat(found.ends, group.block_size // unit)[:unit_count]
        cached = page_ends > np.arange(unit_count) * unit
    if isinstance(group.spec, RecurrentState):
        return cached
    if group.window is None:
        return np.logical_and.accumulate(cached)
    # A sliding window needs every unit in the window, and every unit in the sink blocks.
    missing_before = np.concatenate(([0], np.cumsum(~cached)))
    lengths = np.arange(1, unit_count + 1)
    window_starts = np.maximum(lengths * unit + 1 - group.window, 0) // unit
    sink_ends = np.minimum(lengths, group.sink_blocks * group.block_size // unit)
    has_window: NDArray[np.bool_] = missing_before[lengths] == missing_before[window_starts]
    has_sinks: NDArray[np.bool_] = missing_before[sink_ends] == 0
    return has_window & has_sinks
