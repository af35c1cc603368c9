"""The radix tree holds the tokens of the cached sequences, under one root for each scope.

An edge is never split. A sequence that diverges from a branch is attached to that branch as a fork,
at the position where it diverges. A sequence that continues a branch makes the branch longer. So a
path has only as many branches as it has real forks, and a branch's pages stay in one array. All
positions are multiples of the match unit.

A branch reaches only as far as its last page, saved state, fork or pin.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from kvatlas.cache.steps import EMPTY
from kvatlas.cache.token_sequence import RangeKey, TokenSequence
from kvatlas.scope import Media, Scope


class Branch:
    """A branch is an edge of the tree. It has the tokens from `start` up to `end`."""

    __slots__ = (
        "cached_ends",
        "end",
        "forks",
        "id",
        "key",
        "labels",
        "media",
        "pages",
        "parent",
        "pins",
        "scope",
        "start",
        "tokens",
    )

    def __init__(
        self,
        branch_id: int,
        parent: "Branch | None",
        start: int,
        key: RangeKey,
        scope: Scope,
        group_count: int,
    ) -> None:
        self.id = branch_id
        self.parent = parent
        self.key = key
        """A root's key is its scope's digest. A fork's key is that of its first match unit."""
        self.scope = scope
        self.start = self.end = start
        self.tokens = bytearray()
        self.media: tuple[Media, ...] = ()
        """These are all media that begin before `end`, including those on earlier branches."""
        self.labels = bytearray()
        """If the cache emits events, this has a u64 label for each match unit."""
        self.pages = [EMPTY] * group_count
        """Each group has a page or NO_PAGE for each block, from the block that contains `start`."""
        self.cached_ends = [0] * group_count
        """For each group, this is the position at which its last page on the branch ends."""
        self.forks: dict[int, dict[RangeKey, Branch]] = {}
        """The child branches are stored by their start, and then by their key."""
        self.pins: list[int] = []
        """Each running lease on this branch pins one position, which `trim` then keeps."""


class TreePosition(NamedTuple):
    """A tree position names a prefix by its length and by the branch that has its last token.

    The empty prefix is position 0 on a root.
    """

    branch: Branch
    position: int

    def back_to(self, position: int) -> "TreePosition":
        """Return the prefix of this prefix that has `position` tokens."""
        branch = self.branch
        while branch.start >= position and branch.parent is not None:
            branch = branch.parent
        return TreePosition(branch, position)

    def path(self, since: int = 0) -> list["TreePosition"]:
        """Return the position at which this prefix leaves each of its branches, the root first.

        Branches on which the prefix has no tokens after `since` are left out.
        """
        exits = [self]
        branch = self.branch
        while branch.start > since and branch.parent is not None:
            exits.append(TreePosition(branch.parent, branch.start))
            branch = branch.parent
        return exits[::-1]

    def has_continuation(self) -> bool:
        """Return whether the tree has a longer sequence that starts with this prefix."""
        return self.position < self.branch.end or self.position in self.branch.forks


class TreeObserver(Protocol):
    """A tree observer is told whenever a branch gains or loses tokens."""

    def after_extend(self, branch: Branch, start: int) -> None:
        """The branch has gained the tokens from `start` up to its end."""

    def before_truncate(self, branch: Branch, end: int) -> None:
        """The branch is about to lose the tokens from `end` on."""


class RadixTree:
    """The radix tree adds and removes branches. `GroupCache` puts the pages on them."""

    def __init__(self, unit: int, group_count: int, observer: TreeObserver | None) -> None:
        self.roots: dict[RangeKey, Branch] = {}
        self.branches: dict[int, Branch] = {}
        self._unit = unit
        self._group_count = group_count
        self._observer = observer
        self._branch_ids: Iterator[int] = itertools.count(1)

    def get_or_add_root(self, digest: bytes, scope: Scope) -> TreePosition:
        """Return the empty prefix of the scope that has this digest.

        The caller must pin a position under the root, because only `unpin` removes an empty root.
        """
        if digest not in self.roots:
            self.roots[digest] = self._add_branch(None, 0, digest, scope)
        return TreePosition(self.roots[digest], 0)

    def match(self, known: TreePosition, sequence: TokenSequence, limit: int) -> TreePosition:
        """Return the sequence's longest prefix in the tree that has at most `limit` tokens.

        The search starts at `known`, which must be a prefix of the sequence.
        """
        branch, position = known
        unit = self._unit
        while True:
            end = min(branch.end, limit)
            position = sequence.first_mismatch(
                position, end, branch.tokens, branch.start, branch.media
            )
            position -= position % unit
            forks = branch.forks.get(position) if position < limit else None
            fork = forks.get(sequence.key(position, position + unit)) if forks else None
            if fork is None:
                return TreePosition(branch, position)
            branch = fork

    def extend(self, pinned: TreePosition, sequence: TokenSequence, end: int) -> TreePosition:
        """Insert the sequence's first `end` tokens, and return the position after them.

        `pinned` must be a pinned prefix of the sequence. Its pin moves to the returned position.
        """
        if end == pinned.position:
            return pinned
        branch, position = self.match(pinned, sequence, end)
        if position < end:
            if position < branch.end:
                key = sequence.key(position, position + self._unit)
                fork = self._add_branch(branch, position, key, branch.scope)
                branch.forks.setdefault(position, {})[key] = fork
                branch = fork
            branch.tokens += memoryview(sequence.tokens)[4 * position : 4 * end]
            branch.end = end
            if sequence.media:
                branch.media = tuple(item for item in sequence.media if item.offset < end)
            else:
                branch.media = ()
            if self._observer is not None:
                self._observer.after_extend(branch, position)
        pinned.branch.pins.remove(pinned.position)
        return self.pin(TreePosition(branch, end))

    def pin(self, prefix: TreePosition) -> TreePosition:
        """Keep the prefix's tokens in the tree until `unpin`, even if it has no pages."""
        prefix.branch.pins.append(prefix.position)
        return prefix

    def unpin(self, prefix: TreePosition) -> None:
        """Remove one pin, and any tokens that only this pin kept."""
        prefix.branch.pins.remove(prefix.position)
        self.trim(prefix.branch)

    def trim(self, branch: Branch) -> None:
        """Cut the branch back to its last page, fork or pin.

        A branch that is left with nothing is removed, and then its parent is trimmed too.
        """
        while True:
            end = max(branch.start, *branch.cached_ends)
            if end >= branch.end and end != branch.start:
                return
            end = max(end, max(branch.forks, default=0), max(branch.pins, default=0))
            if end < branch.end:
                if self._observer is not None:
                    self._observer.before_truncate(branch, end)
                del branch.tokens[4 * (end - branch.start) :]
                branch.end = end
                if branch.media:
                    branch.media = tuple(item for item in branch.media if item.offset < end)
            if end > branch.start or branch.forks or branch.pins:
                return
            del self.branches[branch.id]
            if branch.parent is None:
                del self.roots[branch.key]
                return
            siblings = branch.parent.forks[branch.start]
            del siblings[branch.key]
            if not siblings:
                del branch.parent.forks[branch.start]
            branch = branch.parent

    def _add_branch(self, parent: Branch | None, start: int, key: RangeKey, scope: Scope) -> Branch:
        branch = Branch(next(self._branch_ids), parent, start, key, scope, self._group_count)
        self.branches[branch.id] = branch
        return branch
