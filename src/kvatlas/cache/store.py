"""One group's cached pages: where they are in the tree, and how they enter, move and leave.

A listed page holds its block from the block's start up to `ends[page]`, and sits on the branch that
has its last token. What it holds is never written again; its writer only adds to it. A saved state
is listed like a page of one match unit, under the position that it was saved at.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvatlas.cache.announcer import Announcer
from kvatlas.cache.groups import Group, RecurrentState, SlidingWindow
from kvatlas.cache.pool import NOBODY, Pool, TierPool
from kvatlas.cache.steps import NO_PAGE, Copy, Pages
from kvatlas.cache.tree import Branch, Place, Tree
from kvatlas.events.model import Tier

_ANY_RANK = 255


class Cover(NamedTuple):
    """For each block of a prefix, the page that holds most of it, and up to which position."""

    pages: Pages
    ends: Pages


def no_pages(count: int) -> Pages:
    pages = np.empty(count, np.intp)
    pages.fill(NO_PAGE)
    return pages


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
        self.ends: Pages = np.zeros(len(self.pool.pins), np.intp)
        self.offloads: list[tuple[Pages, Pages]] = []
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
        ends = self.ends[pages]
        if size > self.unit:
            # Part of a block is also in each page that goes another way within that block.
            for branch, leaves in reversed(path):
                block = leaves // size
                page = self._page_at(branch, block)
                if leaves % size and (end := min(self.ends[page], leaves)) > ends[block]:
                    pages[block], ends[block] = page, end
                for position in branch.forks:
                    block, end = position // size, min(position, leaves)
                    longer = block * size < end and ends[block] < end
                    if longer and (page := self._page_in_forks(branch, position)) != NO_PAGE:
                        pages[block], ends[block] = page, end
        return Cover(pages, ends)

    def offer(self, place: Place, first: int, pages: Pages) -> Pages:
        """List pinned pages that hold the blocks from `first` on, up to `place`.

        Returns the page that is now listed for each block, which is another one if that was there
        already and is as good.
        """
        size, listed = self.block, pages.copy()
        for branch, leaves in place.path(first * size):
            low = max(first, branch.start // size)
            high = -(-leaves // size) if branch is place.branch else leaves // size
            if low < high:
                self._offer_on(branch, low, listed[low - first : high - first], leaves)
        return listed

    def withdraw(self, pages: Pages) -> None:
        """Take listed pages out of the tree."""
        self._relist(pages, None)
        self.pool.disown(pages)

    def allocate(self, count: int) -> Pages:
        """Device pages, pinned. The caller has made sure that as many are available."""
        return self._allocate(self.pool.device, count, _ANY_RANK)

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

    def _page_at(self, branch: Branch, block: int) -> int:
        row, index = branch.rows[self.number], block - branch.start // self.block
        return int(row[index]) if index < len(row) else NO_PAGE

    def _page_in_forks(self, branch: Branch, position: int) -> int:
        block = position // self.block
        unseen = [reversed(branch.forks[position].values())]
        while unseen:
            for fork in unseen.pop():
                if (page := self._page_at(fork, block)) != NO_PAGE:
                    return page
                within = (at for at in fork.forks if at // self.block == block)
                unseen += [reversed(fork.forks[at].values()) for at in within]
        return NO_PAGE

    def _offer_on(self, branch: Branch, low: int, pages: Pages, leaves: int) -> None:
        """Leaves the listed pages in `pages`."""
        size, pool = self.block, self.pool
        if pool.owners[pages[0]] > NOBODY and pool.owners[pages[0]] != branch.number:
            self.withdraw(pages[:1])  # it was listed before the fork, when it held less
        row, index = branch.rows[self.number], low - branch.start // size
        if (missing := index + len(pages) - len(row)) > 0:
            row = branch.rows[self.number] = np.concatenate((row, no_pages(missing)))
        listed = row[index : index + len(pages)]
        ends = np.arange((low + 1) * size, (low + len(pages)) * size + 1, size)
        ends[-1] = min(ends[-1], leaves)
        old_ends = self.ends[listed]
        better = old_ends < ends
        if pool.host.size:
            better |= (old_ends == ends) & (listed >= pool.size)
        if self.window is not None:
            better &= pages != NO_PAGE
        if count := np.count_nonzero(better):
            chosen = slice(None) if count == len(pages) else better
            self._replace(branch, listed[chosen], pages[chosen], ends[chosen])
            listed[chosen] = pages[chosen]
        np.copyto(pages, listed, where=pages != NO_PAGE)

    def _replace(self, branch: Branch, old: Pages, new: Pages, ends: Pages) -> None:
        pool, old_ends = self.pool, self.ends[old]
        if self._announcer is not None:
            starts, on_host = self._starts(ends), old >= pool.size
            known = np.where(on_host, starts, np.maximum(starts, old_ends))
            self._announcer.stored(self.number, Tier.DEVICE, branch, known, ends)
            self._announcer.removed(
                self.number, Tier.HOST, branch, starts[on_host], old_ends[on_host]
            )
        if np.count_nonzero(old_ends):
            pool.ranks[new] = np.maximum(pool.ranks[new], pool.ranks[old])
            pool.disown(old[(old != NO_PAGE) & (old != new)])
        pool.owners[new], self.ends[new] = branch.number, ends
        branch.held_to[self.number] = max(branch.held_to[self.number], int(ends[-1]))

    def _allocate(self, tier: TierPool, count: int, highest: int) -> Pages:
        """As many as can be had without evicting a rank above `highest`."""
        pool = self.pool
        for rank, pages in pool.victims(tier, count - tier.free, highest):
            dropped = pages
            if tier is pool.device and pool.host.size:
                copies = self._allocate(pool.host, len(pages), rank)
                dropped, moved = np.split(pages, [len(pages) - len(copies)])
            self._relist(dropped, None)
            if len(dropped) < len(pages):
                self._relist(moved, copies)
                self.ends[copies] = self.ends[moved]
                pool.hand_over(moved, copies)
                pool.release(copies, rank)
                self.offloads.append((moved, copies))
            pool.owners[pages] = NOBODY
            pool.free(tier, pages)
        return pool.take(tier, min(count, tier.free))

    def _relist(self, pages: Pages, copies: Pages | None) -> None:
        """Replace pages of one tier in the tree, with their copies on the host or with nothing."""
        if not len(pages):
            return
        owners, size = self.pool.owners[pages], self.block
        tier = Tier.DEVICE if pages[0] < self.pool.size else Tier.HOST
        cuts = (np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist()
        for low, high in itertools.pairwise([0, *cuts, len(pages)]):
            if owners[low] <= NOBODY:
                continue
            branch, ends = self._tree.branches[int(owners[low])], self.ends[pages[low:high]]
            if self._announcer is not None:
                if copies is not None:
                    self._announcer.stored(self.number, Tier.HOST, branch, self._starts(ends), ends)
                self._announcer.removed(self.number, tier, branch, self._starts(ends), ends)
            row = branch.rows[self.number]
            indices = (ends - (1 + branch.start // size * size)) // size
            row[indices] = NO_PAGE if copies is None else copies[low:high]
            if row[-1] == NO_PAGE:
                self._shorten(branch, row)

    def _shorten(self, branch: Branch, row: Pages) -> None:
        length = (row != NO_PAGE).tobytes().rfind(True) + 1
        branch.rows[self.number] = row[:length].copy()
        branch.held_to[self.number] = int(self.ends[row[length - 1]]) if length else 0
        self._tree.trim(branch)

    def _starts(self, ends: Pages) -> Pages:
        return (ends - 1) // self.block * self.block
