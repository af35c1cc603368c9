"""The engines' hit rule: the longest prefix from which every layer group can resume.

That a window or a state can resume at some length says nothing about shorter ones. So each group
lowers the candidate in turn, until none does.
"""

import math
from collections.abc import Mapping

from kvatlas.events.model import FULL_ATTENTION, MAMBA, Layers
from kvatlas.index.layout import PLAIN, Layout

Masks = Mapping[int, bytes | bytearray]
"""For each group, a byte for each step of a grid: 1 if it holds an entry that ends there."""


def longest_hit(layout: Layout, masks: Masks, grid: int, limit: int, chunk: int = 1) -> int:
    """In tokens, up to `limit`. With a `chunk` above 1, it is a multiple of so many blocks."""
    step = math.lcm(layout.step, grid, chunk * layout.geometry.block_size if chunk > 1 else 1)
    groups = [(layout.groups.get(number, PLAIN), held) for number, held in masks.items()]
    # Full attention can resume anywhere before its longest hit, so it is asked once.
    full = (_lower(layout, *one, grid, limit) for one in groups if one[0].kind == FULL_ATTENTION)
    length, before = min(full, default=limit) // step * step, 0
    while length and length != before:
        before = length
        for layers, held in groups:
            if layers.kind != FULL_ATTENTION:
                length = _lower(layout, layers, held, grid, length) // step * step
    return length


def _lower(layout: Layout, layers: Layers, held: bytes | bytearray, grid: int, length: int) -> int:
    """The greatest length, up to `length`, from which one group can resume."""
    if layers.kind == MAMBA:
        return (held.rfind(1, 0, length // grid) + 1) * grid
    size = layout.size_of(layers)
    stride, misfit = divmod(size, grid)
    if misfit:
        return 0
    blocks = held[stride - 1 : length // grid : stride]
    leading = blocks.find(0) if 0 in blocks else len(blocks)
    if layers.kind == FULL_ATTENTION:
        start = leading * stride
        partial = held.rfind(1, start, min(start + stride - 1, length // grid)) + 1
        return max(start, partial) * grid
    if not layers.window or leading * size < layers.sinks:
        return leading * size
    needed = -(-(layers.window - 1) // size)
    start = blocks.rfind(b"\1" * needed) if needed <= len(blocks) else -1
    return (leading if start < 0 else start + needed) * size
