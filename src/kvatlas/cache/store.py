"""One group's cached pages: where they are in the tree, and how they enter, move and leave.

A listed page holds its block from the start up to the page's `end`, and sits on the branch that has
its last token. What it holds is never written again; its writer only adds to it. A saved state is
listed like a page of one match unit, under the position that it was saved at.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvatlas.cache.announcer import Announcer
from kvatlas.cache.groups import Group, RecurrentState, SlidingWindow
from kvatlas.cache.pool import DEVICE, HOST, NOBODY, Pool
from kvatlas.cache.steps import EMPTY, NO_PAGE, Copy, Pages, no_pages
from kvatlas.cache.tree import Branch, Place, Tree
from kvatlas.events.model import Tier

_ANY_RANK = 255
_FEW_FORKS = 16
_Run = tuple[int, int, bool]


class Cover(NamedTuple):
    """For each block of a prefix, the page that holds most of it, and up to which position."""

    pages: Pages
    ends: NDArray[np.int32]


class Store:
    def __init__(
        self, number: int, group: Group, unit: int, tree: Tree, announcer: Announcer | None
    ) -> None:
        self.number, self.group, self.unit = number, group, unit
        if isinstance(group, RecurrentState):
            self.block, self.pool = unit, Pool(group.slots, group.host_slots)
        else:
            self.block, self.pool = group.block_size, Pool(group.pages, group.host_pages)
        self.window = group.window if isinstance(group, SlidingWindow) else None
        self.sink_blocks = -(-group.sinks // self.block) if isinstance(group, SlidingWindow) else 0
        self.offloads: list[tuple[Pages, Pages]] = []
        self.dependants: list[Store] = []
        """For full attention: the windows and states, which are of no use without it."""
        self._tree, self._announcer = tree, announcer

    def passed(self, position: int) -> slice:
        """The blocks that no token from `position` on attends to."""
        first = 0 if self.window is None else (position + 1 - self.window) // self.block
        return slice(self.sink_blocks, max(first, self.sink_blocks))

    def cover(self, path: list[Place]) -> Cover:
        size = self.block
        pages = no_pages(-(-path[-1].position // size))
        for branch, leaves in path:
            first = branch.start // size
            row = branch.rows[self.number][: leaves // size - first]
            pages[first : first + len(row)] = row
        ends = self.pool.ends[pages]
        if size > self.unit:
            # Part of a block is also in each page that goes another way within that block.
            for branch, leaves in reversed(path):
                block = leaves // size
                page = self.page_at(branch, block)
                if leaves % size and (end := min(self.pool.ends[page], leaves)) > ends[block]:
                    pages[block], ends[block] = page, end
                for position in self._forks_to_try(branch, ends[: -(-leaves // size)]):
                    block, end = position // size, min(position, leaves)
                    longer = block * size < end and ends[block] < end
                    if longer and (page := self._page_in_forks(branch, position)) != NO_PAGE:
                        pages[block], ends[block] = page, end
        return Cover(pages, ends)

    def offer(self, place: Place, first: int, pages: Pages) -> list[tuple[int, Pages]]:
        """List pinned pages that hold the blocks from `first` on, up to `place`.

        Where others are listed already and as good, returns runs of those, with their first blocks.
        """
        size, rivals = self.block, []
        for branch, leaves in place.path(first * size):
            low = max(first, branch.start // size)
            high = -(-leaves // size) if branch is place.branch else leaves // size
            if low >= high:
                continue
            ours = pages[low - first : high - first]
            if self.pool.owners[ours[0]] > NOBODY and self.pool.owners[ours[0]] != branch.number:
                self.withdraw(int(ours[0]))  # it was listed before the fork, when it held less
            for start, stop, better in self._compare(branch, low, ours, leaves):
                if better:
                    end = min((low + stop) * size, leaves)
                    self._list(branch, low + start, ours[start:stop], end)
                else:
                    index = low - branch.start // size
                    rivals.append((low + start, branch.rows[self.number][index:][start:stop]))
        return rivals

    def withdraw(self, page: int) -> None:
        self._evict(page, 1, move=False)

    def allocate(self, count: int) -> Pages:
        """Device pages, pinned. The caller has made sure that as many are available."""
        return self._allocate(DEVICE, count, _ANY_RANK)

    def may_take_over(self, page: int) -> bool:
        return page < self.pool.size and bool(self.pool.pins[page] == 1)

    def take_over(self, page: int, count: int, rank: int) -> Pages:
        """Allocate where that is one page short: a borrowed one is evicted, and comes first.

        Its contents stay in it, which saves both the copy and the page for it.
        """
        self.pool.release(np.array([page]), rank)
        pages = self.allocate(count)
        return np.concatenate(([page], pages[pages != page]))

    def copies(self, sources: Pages, targets: Pages) -> Iterator[Copy]:
        """To the device."""
        size = self.pool.size
        on_host = sources >= size
        for tier, chosen, first in ((Tier.DEVICE, ~on_host, 0), (Tier.HOST, on_host, size)):
            if chosen.any():
                yield Copy(self.number, tier, sources[chosen] - first, Tier.DEVICE, targets[chosen])

    def take_offloads(self) -> Copy:
        sources, targets = (np.concatenate(side)[::-1] for side in zip(*self.offloads, strict=True))
        self.offloads = []
        # A host page may have been given away again meanwhile, and only its last copy counts.
        targets, last = np.unique(targets, return_index=True)
        return Copy(self.number, Tier.DEVICE, sources[last], Tier.HOST, targets - self.pool.size)

    def page_at(self, branch: Branch, block: int) -> int:
        row, index = branch.rows[self.number], block - branch.start // self.block
        return int(row[index]) if index < len(row) else NO_PAGE

    def _forks_to_try(self, branch: Branch, ends: NDArray[np.int32]) -> Iterable[int]:
        """At least the positions of forks in blocks that are not whole."""
        size, first = self.block, branch.start // self.block
        if len(branch.forks) < _FEW_FORKS:
            return branch.forks
        starts = np.arange(first, len(ends)) * size
        short = starts[ends[first:] < starts + size]
        if len(short) * size > len(branch.forks) * self.unit:
            return branch.forks
        positions = (short[:, None] + np.arange(self.unit, size, self.unit)).ravel()
        return [position for position in positions.tolist() if position in branch.forks]

    def _page_in_forks(self, branch: Branch, position: int) -> int:
        block = position // self.block
        unseen = [reversed(branch.forks[position].values())]
        while unseen:
            for fork in unseen.pop():
                if (page := self.page_at(fork, block)) != NO_PAGE:
                    return page
                within = (at for at in fork.forks if at // self.block == block)
                unseen += [reversed(fork.forks[at].values()) for at in within]
        return NO_PAGE

    def _compare(self, branch: Branch, low: int, ours: Pages, leaves: int) -> list[_Run]:
        """The runs in which our pages are better than those listed, and those where they lose."""
        pool, size = self.pool, self.block
        listed = branch.rows[self.number][low - branch.start // size :][: len(ours)]
        if not len(listed) and self.window is None:
            return [(0, len(ours), True)]
        listed = np.concatenate((listed, no_pages(len(ours) - len(listed))))
        lead = (
            np.minimum(np.arange(low + 1, low + 1 + len(ours)) * size, leaves) - pool.ends[listed]
        )
        better = (lead > 0) | ((lead == 0) & (listed >= pool.size))
        verdicts = np.where((ours == NO_PAGE) | ((ours == listed) & ~better), -1, better)
        cuts = [0, *((verdicts[1:] != verdicts[:-1]).nonzero()[0] + 1).tolist(), len(ours)]
        return [(a, b, bool(verdicts[a])) for a, b in itertools.pairwise(cuts) if verdicts[a] >= 0]

    def _list(self, branch: Branch, block: int, pages: Pages, end: int) -> None:
        """Put pages of consecutive blocks on a branch, in place of any that hold no more."""
        pool, size, row = self.pool, self.block, branch.rows[self.number]
        index = block - branch.start // size
        old = row[index : index + len(pages)]
        replaced = (old != NO_PAGE).nonzero()[0] if len(old) else old
        if self._announcer is not None:
            self._announce(branch, block * size, end, old[replaced])
        if len(replaced):
            old, new = old[replaced], pages[replaced]
            pool.ranks[new] = np.maximum(pool.ranks[new], pool.ranks[old])
            pool.disown(old)
        pool.assign(pages, branch.number, size, end)
        before = (row[:index],) if index <= len(row) else (row, no_pages(index - len(row)))
        branch.rows[self.number] = np.concatenate((*before, pages, row[index + len(pages) :]))
        branch.held_to[self.number] = max(branch.held_to[self.number], end)

    def _announce(self, branch: Branch, start: int, end: int, replaced: Pages) -> None:
        """What the device had already is not news."""
        assert self._announcer is not None
        reloaded: list[list[int]] = []
        for page, held in zip(replaced.tolist(), self.pool.ends[replaced].tolist(), strict=True):
            first = (held - 1) // self.block * self.block
            if page < self.pool.size:
                self._announcer.stored(self.number, Tier.DEVICE, branch, start, first)
                start = held
            elif reloaded and reloaded[-1][1] == first:
                reloaded[-1][1] = held
            else:
                reloaded.append([first, held])
        self._announcer.stored(self.number, Tier.DEVICE, branch, start, end)
        for first, held in reloaded:
            self._announcer.removed(self.number, Tier.HOST, branch, first, held)

    def _allocate(self, tier: bool, count: int, highest: int) -> Pages:
        """As many as can be had without evicting a rank above `highest`."""
        pool = self.pool
        while (short := count - pool.free(tier)) > 0:
            last, victims = pool.victims(tier, short, highest, self.block)
            if not victims:
                count -= short
                break
            # An even rank is that of pages that a window has merely passed over.
            moves = tier is DEVICE and pool.host_size > 0 and pool.ranks.item(last) % 2 == 1
            self._evict(last, victims, move=moves)
        pages = np.empty(count, np.intp)
        pool.take(tier, pages)
        return pages

    def _evict(self, last: int, count: int, *, move: bool) -> None:
        """Take a run of pages off its tier. With `move`, as many as fit go on to the host."""
        pool, size, end = self.pool, self.block, self.pool.ends.item(last)
        copies = self._allocate(HOST, count, pool.ranks.item(last)) if move else EMPTY
        if (branch := self._tree.branches.get(pool.owners.item(last))) is None:
            pages = np.array([last])  # a ticket holder's
        else:
            row, block = branch.rows[self.number], (end - 1) // size + 1 - count
            index = block - branch.start // size
            pages = row[index : index + count].copy()
            row[index : index + count] = NO_PAGE
            if self._announcer is not None:
                tier, moved = Tier(last >= pool.size), min((block + len(copies)) * size, end)
                self._announcer.stored(self.number, Tier.HOST, branch, block * size, moved)
                self._announcer.removed(self.number, tier, branch, block * size, end)
        if len(copies):
            pool.hand_over(pages[: len(copies)], copies)
            pool.release(copies, pool.ranks.item(last))
            self.offloads.append((pages[: len(copies)], copies))
        pool.disown(pages)
        if branch is not None:
            row[index : index + len(copies)] = copies
            if index + count == len(row) and len(copies) < count:
                self._shorten(branch, row[: index + len(copies)])

    def _shorten(self, branch: Branch, row: Pages) -> None:
        if len(row) and row[-1] == NO_PAGE:
            row = row[: (row != NO_PAGE).tobytes().rfind(True) + 1]
        branch.rows[self.number], end = row.copy(), self.pool.ends.item(row[-1]) if len(row) else 0
        if self.dependants:
            # A fork's page may still hold the next block, and a running lease has its own pages.
            reach = max(end, branch.start - branch.start % self.block)
            reach += self.block * (max(branch.forks, default=0) > reach)
            for store in self.dependants:
                store._drop_beyond(branch, max(reach, max(branch.anchors, default=0)))
        branch.held_to[self.number] = end
        self._tree.trim(branch)

    def _drop_beyond(self, branch: Branch, position: int) -> None:
        """Idle pages that no hit can reach any more, since full attention ends at `position`."""
        if branch.held_to[self.number] <= position:
            return
        pool, row = self.pool, branch.rows[self.number]
        starts = (np.arange(len(row)) + branch.start // self.block) * self.block
        dead = (row != NO_PAGE) & (starts >= position) & (pool.pins[row] == 0)
        pages, starts = row[dead], starts[dead]
        on_host = pages >= pool.size
        breaks = (pool.ends[pages[:-1]] != starts[1:]) | (on_host[:-1] != on_host[1:])
        for run in reversed(np.split(pages, breaks.nonzero()[0] + 1)) if len(pages) else ():
            self._evict(int(run[-1]), len(run), move=False)
