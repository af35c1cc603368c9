"""The hit rule: the longest prefix from which every group can resume.

That a window or a state can resume at some length says nothing about shorter ones, so the minimum
of the groups' longest lengths is wrong. The hit is the greatest fixed point of letting each group
lower the candidate in turn. That is the greatest length in the intersection of their sets of
lengths, which is how it is found here, in one pass.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvatlas.cache.groups import RecurrentState
from kvatlas.cache.store import Cover, Store


def longest_hit(stores: Sequence[Store], covers: Sequence[Cover], length: int) -> int:
    """`covers` are those of a prefix of `length` tokens, a multiple of the match unit."""
    if not length:
        return 0
    unit = stores[0].unit
    agreed = _resumable(stores[0], covers[0], length // unit)
    for store, cover in zip(stores[1:], covers[1:], strict=True):
        agreed &= _resumable(store, cover, length // unit)
    return (agreed.tobytes().rfind(True) + 1) * unit


def _resumable(store: Store, cover: Cover, units: int) -> NDArray[np.bool_]:
    """For each unit, whether the group can resume after it."""
    unit = store.unit
    if store.block == unit:
        held = cover.ends > 0
    else:
        held = np.repeat(cover.ends, store.block // unit)[:units] > np.arange(units) * unit
    if isinstance(store.group, RecurrentState):
        return held
    if store.window is None:
        return np.logical_and.accumulate(held)
    missing = np.concatenate(([0], np.cumsum(~held)))
    after = np.arange(1, units + 1)
    first = np.maximum(after * unit + 1 - store.window, 0) // unit
    sinks = np.minimum(after, store.sink_blocks * store.block // unit)
    resumable: NDArray[np.bool_] = (missing[after] == missing[first]) & (missing[sinks] == 0)
    return resumable
