"""The event emitter turns changes to the cache into KV events.

Events describe match units rather than pages, so that a subscriber needs no block sizes. A page
counts as one copy of each unit that it holds. A saved state counts as one copy of the unit after
which it was saved. A unit's label identifies the whole prefix, and is the same in every group and
tier.

A subscriber can tell where every stored unit belongs, because it already has that unit or its
parent. The events of a full attention group guarantee this. For a model without full attention,
the tree's tokens are published as one more group.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvatlas.cache.groups import FullAttention, Group, SlidingWindow
from kvatlas.cache.tree import Branch, TreePosition
from kvatlas.events import model
from kvatlas.events.model import Event, Removed, Stored, Tier
from kvatlas.keys.own import labels_after, root_label


class _GroupDescription(NamedTuple):
    """These are the fields by which a `Stored` event describes its layer group."""

    kind: str
    window: int | None = None
    sinks: int = 0


def _describe(group: Group) -> _GroupDescription:
    if isinstance(group, SlidingWindow):
        sink_blocks = -(-group.sinks // group.block_size)
        return _GroupDescription(model.SLIDING_WINDOW, group.window, sink_blocks * group.block_size)
    if isinstance(group, FullAttention):
        return _GroupDescription(model.FULL_ATTENTION)
    return _GroupDescription(model.MAMBA)


class EventEmitter:
    """The emitter collects events in `events`. As the tree's observer, it also labels the units."""

    def __init__(self, groups: Sequence[Group], unit: int) -> None:
        self.events: list[Event] = []
        self._unit = unit
        self._descriptions = [_describe(group) for group in groups]
        self._token_group: int | None = None
        """This is the id of the extra group that has the tree's tokens, if the model needs one."""
        if not any(isinstance(group, FullAttention) for group in groups):
            self._token_group = len(groups)
            self._descriptions.append(_GroupDescription(model.TOKENS_ONLY))

    def after_extend(self, branch: Branch, start: int) -> None:
        """Label the units that the branch has gained from `start` on."""
        parent_label = self._label_before(branch, start)
        if parent_label is None:
            root = TreePosition(branch, 0).back_to(0).branch
            assert isinstance(root.key, bytes)
            parent_label = root_label(root.key)
        tokens = bytes(branch.tokens[4 * (start - branch.start) :])
        branch.labels += labels_after(parent_label, tokens, start, branch.media, self._unit)
        if self._token_group is not None:
            self.emit_stored(self._token_group, Tier.DEVICE, branch, start, branch.end)

    def before_truncate(self, branch: Branch, end: int) -> None:
        """Drop the labels of the units that the branch is about to lose from `end` on."""
        if self._token_group is not None:
            self.emit_removed(self._token_group, Tier.DEVICE, branch, end, branch.end)
        del branch.labels[8 * (end - branch.start) // self._unit :]

    def emit_stored(self, group_id: int, tier: Tier, branch: Branch, start: int, end: int) -> None:
        """Emit a `Stored` event for the positions from `start` up to `end`, if there are any."""
        if start >= end:
            return
        unit = self._unit
        description = self._descriptions[group_id]
        overlapping_media = [
            item for item in branch.media if item.offset < end and item.offset + item.length > start
        ]
        media_by_unit = []
        for item in overlapping_media:
            first_unit = max(item.offset - start, 0) // unit
            last_unit = (min(item.offset + item.length, end) - 1 - start) // unit
            media_by_unit += [(number, item.id) for number in range(first_unit, last_unit + 1)]
        tokens = b"".join(
            source.tokens[4 * first : 4 * stop]
            for source, first, stop in _split_by_branch(branch, start, end)
        )
        event = Stored(
            labels=self._labels(branch, start, end),
            parent=self._label_before(branch, start),
            tokens=tokens,
            block_size=unit,
            bigram=False,
            scope=branch.scope,
            media=media_by_unit,
            tier=tier,
            group=group_id,
            kind=description.kind,
            hidden=None,
            window=description.window,
            sinks=description.sinks,
            placed=(start, overlapping_media) if overlapping_media else None,
            groups=len(self._descriptions),
        )
        self.events.append(event)

    def emit_removed(self, group_id: int, tier: Tier, branch: Branch, start: int, end: int) -> None:
        """Emit a `Removed` event for the positions from `start` up to `end`, last unit first."""
        tail_first = np.frombuffer(self._labels(branch, start, end), np.uint64)[::-1]
        self.events.append(Removed(tail_first.tobytes(), tier, group_id))

    def _labels(self, branch: Branch, start: int, end: int) -> bytes:
        unit = self._unit
        return b"".join(
            source.labels[8 * first // unit : 8 * stop // unit]
            for source, first, stop in _split_by_branch(branch, start, end)
        )

    def _label_before(self, branch: Branch, position: int) -> int | None:
        """Return the label of the unit that ends at `position`, or None at position 0."""
        if not position:
            return None
        return int.from_bytes(self._labels(branch, position - self._unit, position), "little")


def _split_by_branch(branch: Branch, start: int, end: int) -> list[tuple[Branch, int, int]]:
    """Split a range of positions among the branches that have its tokens.

    This is needed because a block may begin on an earlier branch. Each part is a branch and a range
    that is counted from that branch's start.
    """
    path = TreePosition(branch, end).back_to(end).path(start)
    return [(source, max(start - source.start, 0), stop - source.start) for source, stop in path]
