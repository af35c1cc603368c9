"""Comparing a request with an earlier one that may be of the same conversation.

Many conversations share their first parts, so a common prefix alone proves nothing. What shows one
conversation is that the earlier request's last parts come again, or that the prefix reaches beyond
the conversation's first request.
"""

from collections import Counter
from dataclasses import dataclass

from kvatlas.api.fingerprints import Conversation
from kvatlas.routing.divergence.kinds import DivergenceKind

_TELLING_BYTES = 32
"""A shorter message, such as "Go on.", is found in unrelated conversations too."""
_TELLING_PARTS = 3
_TURN = 2
"""A turn adds an answer and a question."""


@dataclass(slots=True)
class Comparison:
    old: Conversation
    new: Conversation
    opening: int
    """The number of parts that the first request of the old conversation had."""
    shared: int
    """The number of leading parts that are equal."""
    kept: dict[int, int]
    """For each later part of the old request that comes again, its position in the new one."""

    @classmethod
    def of(cls, old: Conversation, new: Conversation, opening: int) -> "Comparison":
        shared = 0
        for ours, theirs in zip(old.part_hashes, new.part_hashes, strict=False):
            if ours != theirs:
                break
            shared += 1
        # Each new part stands for one old part at most, since a message such as "Go on." repeats.
        new_hashes = new.part_hashes
        positions: dict[int, list[int]] = {}
        for position in reversed(range(shared, new.part_count)):
            positions.setdefault(new_hashes[position], []).append(position)
        kept = {
            position: positions[part].pop()
            for position, part in enumerate(old.part_hashes[shared:], shared)
            if positions.get(part)
        }
        return cls(old, new, opening, shared, kept)

    @property
    def overlap(self) -> int:
        return self.shared + len(self.kept)

    @property
    def part_name(self) -> str:
        """The first part that differs. A member that only one request has comes before the next."""
        old, new = self.old.part(self.shared), self.new.part(self.shared)
        return (old if old.member < new.member else new).name

    @property
    def is_divergence(self) -> bool:
        """Whether the requests are of one conversation, and the new one does not just extend it."""
        old_count, new_count = self.old.part_count, self.new.part_count
        if self.shared == min(old_count, new_count):
            return False
        if old_count - 1 in self.kept:
            return self._is_kept_end_telling()
        is_much_shorter = new_count + _TURN <= old_count
        if self.opening < old_count:  # The old request was itself a follow-up.
            has_one_session = self.new.is_named and self.new.session == self.old.session
            if self.shared > self.opening or (
                len(self.kept) >= _TURN and self._keeps_recent_parts()
            ):
                return True
            if is_much_shorter and self.shared >= (1 if has_one_session else self.opening):
                return True
        # Only the last message has changed, and the conversation has gone on after it.
        has_gone_on = new_count >= old_count + _TURN
        is_rest_kept = self.overlap == old_count - 1
        return has_gone_on and is_rest_kept and self._without_tools(self.overlap) >= _TELLING_PARTS

    @property
    def kind(self) -> DivergenceKind:
        old, new = self.old.part(self.shared), self.new.part(self.shared)
        if old.is_tools or new.is_tools:
            is_reordered = old.unordered_hash == new.unordered_hash
            return DivergenceKind.REORDERED_TOOLS if is_reordered else DivergenceKind.CHANGED_TOOLS
        if not (old.is_message and new.is_message):
            return DivergenceKind.CHANGED_START
        removed = self._removed_parts()
        if removed is None:
            is_shorter = self.new.part_count + _TURN <= self.old.part_count
            removed = _TURN if is_shorter and self.shared <= self.opening else 0
        if old.has_reasoning and not new.has_reasoning and removed <= 1:
            return DivergenceKind.DROPPED_REASONING
        if removed > 0:
            return DivergenceKind.COMPACTED_HISTORY
        is_first = self._without_tools(self.shared) == 0
        return DivergenceKind.CHANGED_START if is_first else DivergenceKind.EDITED_MESSAGE

    def _removed_parts(self) -> int | None:
        """Return how many more parts are gone than have come, before the first that is kept.

        A part that the old request repeats could be any of its copies, so it does not count.
        """
        hashes = self.old.part_hashes
        copies = Counter(hashes)
        shifts = (old - new for old, new in self.kept.items() if copies[hashes[old]] == 1)
        return next(shifts, None)

    def _is_kept_end_telling(self) -> bool:
        """Tell whether finding the old request's last part again is more than chance."""
        last = self.old.part_count - 1
        if self._without_tools(self.overlap) >= _TELLING_PARTS and len(self.kept) + 1 >= (
            min(self.old.part_count - self.shared, _TELLING_PARTS)
        ):
            return True
        is_long = sum(map(self.old.part_bytes, self.kept)) >= _TELLING_BYTES
        if self.kept[last] < self.new.part_count - 1:  # The conversation has gone on after it.
            return is_long or self._without_tools(last + 1) - self._without_tools(self.overlap) <= 1
        kind = self.kind
        if kind is DivergenceKind.COMPACTED_HISTORY:
            return is_long and len(self.kept) >= _TURN
        is_rest_kept = self.overlap >= last and kind is not DivergenceKind.EDITED_MESSAGE
        return is_rest_kept and (is_long or kind is DivergenceKind.REORDERED_TOOLS)

    def _keeps_recent_parts(self) -> bool:
        return max(self.kept) >= self.opening

    def _without_tools(self, count: int) -> int:
        """Leave the tools out of a count of equal parts, since many conversations share them."""
        return count - (self.shared > 0 and self.old.part(0).is_tools)
