"""The engines' hit is the longest prefix from which every layer group can resume.

A sliding window or a Mamba state that can resume at some length may be unable to resume at a
shorter length. So each group lowers the candidate length in turn, until no group lowers it.
"""

import math
from collections.abc import Mapping

from kvatlas.events.model import FULL_ATTENTION, MAMBA, Layers
from kvatlas.index.cache_layout import DEFAULT_LAYERS, CacheLayout

GroupMasks = Mapping[int, bytes | bytearray]
"""Each layer group has a mask, with one byte for every `grid` tokens of a prompt.

A byte is 1 if the group holds a block or a state that ends with those tokens.
"""


def longest_hit(
    layout: CacheLayout, masks: GroupMasks, grid: int, limit: int, chunk_blocks: int = 1
) -> int:
    """Return the hit in tokens, which is at most `limit`.

    If `chunk_blocks` is above 1, the hit is a multiple of that many blocks.
    """
    chunk_tokens = chunk_blocks * layout.block_spec.block_size if chunk_blocks > 1 else 1
    step = math.lcm(layout.hit_step, grid, chunk_tokens)
    length = limit
    other_groups = []
    for number, mask in masks.items():
        layers = layout.groups.get(number, DEFAULT_LAYERS)
        if layers.kind == FULL_ATTENTION:
            # Full attention can resume anywhere before its longest hit, so it is checked once.
            length = min(length, _resumable_length(layout, layers, mask, grid, limit))
        else:
            other_groups.append((layers, mask))
    length = length // step * step
    previous = 0
    while length and length != previous:
        previous = length
        for layers, mask in other_groups:
            length = _resumable_length(layout, layers, mask, grid, length) // step * step
    return length


def _resumable_length(
    layout: CacheLayout, layers: Layers, mask: bytes | bytearray, grid: int, length: int
) -> int:
    """Return the greatest length, up to `length`, from which one layer group can resume."""
    if layers.kind == MAMBA:
        return (mask.rfind(1, 0, length // grid) + 1) * grid
    size = layout.block_size_of(layers)
    stride, remainder = divmod(size, grid)
    if remainder:
        return 0
    blocks = mask[stride - 1 : length // grid : stride]
    leading = blocks.find(0) if 0 in blocks else len(blocks)
    if layers.kind == FULL_ATTENTION:
        # A partial block may continue the leading whole blocks.
        start = leading * stride
        partial_end = mask.rfind(1, start, min(start + stride - 1, length // grid)) + 1
        return max(start, partial_end) * grid
    if not layers.window or leading * size < layers.sinks:
        return leading * size
    # A sliding window needs consecutive blocks that cover its last `window - 1` tokens.
    needed = -(-(layers.window - 1) // size)
    start = blocks.rfind(b"\1" * needed) if needed <= len(blocks) else -1
    return (leading if start < 0 else start + needed) * size
