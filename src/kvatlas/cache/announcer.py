"""Turning changes of the tree into events.

Events speak of match units, not of pages, so that a listener needs no block sizes: a page announces
one copy of each unit that it holds, and a state the unit after which it was saved. A unit's label
names the whole prefix, and is the same in every group and tier.

A listener can place every store, because it holds the units already, or their parent. Full
attention sees to that. A model without it publishes the tree's tokens as one more group.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvatlas.cache.groups import FullAttention, Group, SlidingWindow
from kvatlas.cache.tree import Branch, Place
from kvatlas.events import model
from kvatlas.events.model import Event, Removed, Stored, Tier
from kvatlas.keys.own import labels_after, root_label


class _Kind(NamedTuple):
    name: str
    window: int | None = None
    sinks: int = 0


def _kind(group: Group) -> _Kind:
    if isinstance(group, SlidingWindow):
        sinks = -(-group.sinks // group.block_size) * group.block_size
        return _Kind(model.SLIDING_WINDOW, group.window, sinks)
    return _Kind(model.FULL_ATTENTION if isinstance(group, FullAttention) else model.MAMBA)


class Announcer:
    def __init__(self, groups: Sequence[Group], unit: int) -> None:
        self.events: list[Event] = []
        self._unit = unit
        self._kinds = [*map(_kind, groups), _Kind(model.TOKENS_ONLY)]
        has_full = any(isinstance(group, FullAttention) for group in groups)
        self._token_group = None if has_full else len(groups)

    def grown(self, branch: Branch, start: int) -> None:
        before = self._label_before(branch, start)
        if before is None:
            root = Place(branch, 0).back_to(0).branch
            assert isinstance(root.key, bytes)
            before = root_label(root.key)
        tokens = bytes(branch.tokens[4 * (start - branch.start) :])
        branch.labels += labels_after(before, tokens, start, branch.media, self._unit)
        if self._token_group is not None:
            self.stored(self._token_group, Tier.DEVICE, branch, start, branch.end)

    def shrinking(self, branch: Branch, end: int) -> None:
        if self._token_group is not None:
            self.removed(self._token_group, Tier.DEVICE, branch, end, branch.end)
        del branch.labels[8 * (end - branch.start) // self._unit :]

    def stored(self, group: int, tier: Tier, branch: Branch, start: int, end: int) -> None:
        if start >= end:
            return
        unit, kind = self._unit, self._kinds[group]
        items = [m for m in branch.media if m.offset < end and m.offset + m.length > start]
        media = [
            (number, item.id)
            for item in items
            for number in range(
                max(item.offset - start, 0) // unit,
                (min(item.offset + item.length, end) - 1 - start) // unit + 1,
            )
        ]
        tokens = b"".join(
            on.tokens[4 * first : 4 * last] for on, first, last in _pieces(branch, start, end)
        )
        event = Stored(
            labels=self._labels(branch, start, end),
            parent=self._label_before(branch, start),
            tokens=tokens,
            block_size=unit,
            bigram=False,
            scope=branch.owner,
            media=media,
            tier=tier,
            group=group,
            kind=kind.name,
            hidden=None,
            window=kind.window,
            sinks=kind.sinks,
            placed=(start, items) if items else None,
            groups=len(self._kinds) - (self._token_group is None),
        )
        self.events.append(event)

    def removed(self, group: int, tier: Tier, branch: Branch, start: int, end: int) -> None:
        tail_first = np.frombuffer(self._labels(branch, start, end), np.uint64)[::-1]
        self.events.append(Removed(tail_first.tobytes(), tier, group))

    def _labels(self, branch: Branch, start: int, end: int) -> bytes:
        unit = self._unit
        return b"".join(
            on.labels[8 * first // unit : 8 * last // unit]
            for on, first, last in _pieces(branch, start, end)
        )

    def _label_before(self, branch: Branch, position: int) -> int | None:
        if not position:
            return None
        return int.from_bytes(self._labels(branch, position - self._unit, position), "little")


def _pieces(branch: Branch, start: int, end: int) -> list[tuple[Branch, int, int]]:
    """A block may begin on earlier branches. The result's positions count from their starts."""
    path = Place(branch, end).back_to(end).path(start)
    return [(on, max(start - on.start, 0), leaves - on.start) for on, leaves in path]
