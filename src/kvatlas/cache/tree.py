"""A radix tree of sequences, with one root for each opaque digest.

An edge is never split. A sequence that leaves a branch hangs on it as a fork, at that position, and
one that continues a branch lengthens it. So a path has as many branches as it has real forks, and a
branch's pages stay in one array. All positions are multiples of the match unit.

A branch reaches as far as something needs it: a page or state, a fork, or a lease's anchor.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from kvatlas.cache.content import Content, Key
from kvatlas.cache.steps import EMPTY
from kvatlas.scope import Media


class Branch:
    __slots__ = (
        *("anchors", "end", "forks", "held_to", "key", "labels", "media"),
        *("number", "owner", "parent", "rows", "start", "tokens"),
    )

    def __init__(
        self, number: int, parent: "Branch | None", start: int, key: Key, owner: Any, groups: int
    ) -> None:
        self.number, self.parent, self.key = number, parent, key
        self.owner = owner
        """Whatever came with the root's digest."""
        self.start = self.end = start
        self.tokens = bytearray()
        self.media: tuple[Media, ...] = ()
        """All that begin before `end`, also on earlier branches."""
        self.labels = bytearray()
        """For events: a u64 for each unit."""
        self.rows = [EMPTY] * groups
        """For each group, a page for each block, from the one in which the branch starts."""
        self.held_to = [0] * groups
        """For each group, the position at which its last page ends."""
        self.forks: dict[int, dict[Key, Branch]] = {}
        self.anchors: list[int] = []


class Place(NamedTuple):
    """A prefix: the branch that has its last token, or a root, and its length."""

    branch: Branch
    position: int

    def back_to(self, position: int) -> "Place":
        branch = self.branch
        while branch.start >= position and branch.parent is not None:
            branch = branch.parent
        return Place(branch, position)

    def path(self, since: int = 0) -> list["Place"]:
        """Where it leaves each branch on which it has tokens after `since`, the root first."""
        places, branch = [self], self.branch
        while branch.start > since and branch.parent is not None:
            places.append(Place(branch.parent, branch.start))
            branch = branch.parent
        return places[::-1]

    def goes_on(self) -> bool:
        return self.position < self.branch.end or self.position in self.branch.forks


class Watcher(Protocol):
    def grown(self, branch: Branch, start: int) -> None: ...
    def shrinking(self, branch: Branch, end: int) -> None: ...


class Tree:
    def __init__(self, unit: int, groups: int, watcher: Watcher | None) -> None:
        self.roots: dict[Key, Branch] = {}
        self.branches: dict[int, Branch] = {}
        self._unit, self._groups, self._watcher = unit, groups, watcher
        self._numbers: Iterator[int] = itertools.count(1)

    def plant(self, digest: bytes, owner: object) -> Place:
        """The root for a digest. The caller anchors it, so that it goes again."""
        if digest not in self.roots:
            self.roots[digest] = self._branch(None, 0, digest, owner)
        return Place(self.roots[digest], 0)

    def follow(self, place: Place, content: Content, limit: int) -> Place:
        """The longest prefix of `content`, from `place` up to `limit`, that is in the tree."""
        (branch, position), unit = place, self._unit
        while True:
            end = min(branch.end, limit)
            position = content.agreement(position, end, branch.tokens, branch.start, branch.media)
            position -= position % unit
            forks = branch.forks.get(position) if position < limit else None
            fork = forks.get(content.key(position, position + unit)) if forks else None
            if fork is None:
                return Place(branch, position)
            branch = fork

    def extend(self, anchor: Place, content: Content, end: int) -> Place:
        """Add `content` up to `end`, and move an anchor on its path there."""
        if end == anchor.position:
            return anchor
        branch, position = self.follow(anchor, content, end)
        if position < end:
            if position < branch.end:
                key = content.key(position, position + self._unit)
                fork = self._branch(branch, position, key, branch.owner)
                branch.forks.setdefault(position, {})[key] = fork
                branch = fork
            branch.tokens += memoryview(content.tokens)[4 * position : 4 * end]
            branch.end = end
            branch.media = content.media and tuple(m for m in content.media if m.offset < end)
            if self._watcher is not None:
                self._watcher.grown(branch, position)
        anchor.branch.anchors.remove(anchor.position)
        return self.anchor(Place(branch, end))

    def anchor(self, place: Place) -> Place:
        place.branch.anchors.append(place.position)
        return place

    def weigh_anchor(self, place: Place) -> None:
        place.branch.anchors.remove(place.position)
        self.trim(place.branch)

    def trim(self, branch: Branch) -> None:
        """Cut off what nothing needs any more."""
        while (end := max(branch.start, *branch.held_to)) < branch.end or end == branch.start:
            end = max(end, max(branch.forks, default=0), max(branch.anchors, default=0))
            if end < branch.end:
                if self._watcher is not None:
                    self._watcher.shrinking(branch, end)
                del branch.tokens[4 * (end - branch.start) :]
                branch.end = end
                branch.media = branch.media and tuple(m for m in branch.media if m.offset < end)
            if end > branch.start or branch.forks or branch.anchors:
                return
            del self.branches[branch.number]
            if branch.parent is None:
                del self.roots[branch.key]
                return
            siblings = branch.parent.forks[branch.start]
            del siblings[branch.key]
            if not siblings:
                del branch.parent.forks[branch.start]
            branch = branch.parent

    def _branch(self, parent: Branch | None, start: int, key: Key, owner: object) -> Branch:
        branch = Branch(next(self._numbers), parent, start, key, owner, self._groups)
        self.branches[branch.number] = branch
        return branch
