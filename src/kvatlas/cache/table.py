"""A running lease's pages in one attention group."""

from collections.abc import Collection

import numpy as np

from kvatlas.cache.pool import DEVICE
from kvatlas.cache.steps import EMPTY, NO_PAGE, Copy, Pages, no_pages
from kvatlas.cache.store import Store
from kvatlas.cache.tree import Place

_SHARE = 8


class Table:
    """Pins each page in `pages` once. That array is replaced, never changed: steps share it."""

    def __init__(self, store: Store, rank: int, pages: Pages, position: int, listed: int) -> None:
        """Take `pages`, which hold `position` tokens. Those of `listed` blocks are the tree's."""
        self.store, self.rank = store, rank
        passed = store.passed(position - position % store.unit)
        self.pages = pages = pages.copy()
        pages[passed] = NO_PAGE
        store.pool.pin(pages)
        self._changed, self._passed = 0, passed.stop
        # The first step swaps these for pages of our own: those on the host, and an unfinished one.
        self._borrowed = (pages >= store.pool.size).nonzero()[0] if store.pool.host_size else EMPTY
        self._unfinished = int(pages[-1]) if position % store.block else None
        if self._unfinished is not None:
            self._borrowed = np.union1d(self._borrowed, [len(pages) - 1])
        self.listed = min(listed, int(self._borrowed[0])) if len(self._borrowed) else listed

    def furthest(self) -> int:
        """How far a window's next step should go.

        It will soon pass over its new pages and can then use them again, so it need not evict
        more than a share of what others would like to keep.
        """
        pool = self.store.pool
        cheap = pool.free(DEVICE) + pool.idle_below(self.rank) - len(self._borrowed)
        count = min(self._spare(), max(cheap, pool.size // _SHARE, 1))
        return (len(self.pages) + count) * self.store.block

    def can_reach(self, end: int, *, load: bool) -> bool:
        skipped = len(self._skipped(end)) if load else 0
        return -(-end // self.store.block) - len(self.pages) - skipped <= self._spare()

    def plan(self, start: int, end: int, *, load: bool) -> tuple[list[Copy], Pages]:
        """Returns the step's copies, and pages to release once it has run."""
        store, borrowed, first = self.store, self._borrowed, len(self.pages)
        skipped = self._skipped(end) if load else range(0)
        count = -(-end // store.block) - first - len(skipped) + len(borrowed)
        if not count and not load:
            return [], EMPTY
        if self._unfinished is not None and count > store.pool.available():
            fresh, borrowed = store.take_over(self._unfinished, count, self.rank)[1:], borrowed[:-1]
        else:
            fresh = store.allocate(count)
        pages = np.concatenate((self.pages, fresh[len(borrowed) :]))
        if skipped:
            pages = np.insert(pages, skipped.start, no_pages(len(skipped)))
        copies, spent = [], EMPTY
        if len(borrowed):
            spent, pages[borrowed] = pages[borrowed], fresh[: len(borrowed)]
            copies, first = list(store.copies(spent, pages[borrowed])), int(borrowed[0])
        if load and start % store.block:
            passed, block = store.passed(end), start // store.block
            if passed.start <= block < passed.stop:
                # The source need not have the rest of this block, so it must never pass for whole.
                spent, pages[block] = np.append(spent, pages[block]), NO_PAGE
                first = min(first, block)
        self._borrowed, self._unfinished = EMPTY, None
        self._set(pages, first)
        return copies, spent

    def show(self) -> tuple[Pages, int]:
        """The table for a step, and how much of it the step before had."""
        changed, self._changed = self._changed, len(self.pages)
        return self.pages, changed

    def offer(self, place: Place, *, closing: bool) -> Pages:
        """Publish up to `place`. Where the tree has a page already, take it, and return ours.

        An unfinished page stays ours while we may write to it.
        """
        store, first = self.store, self.listed
        ours = self.pages[first : -(-place.position // store.block)]
        rivals = store.offer(place, first, ours) if len(ours) else ()
        self.listed = place.position // store.block
        if not rivals:
            return EMPTY
        pages = self.pages.copy()
        for block, listed in rivals:
            pages[block : block + len(listed)] = listed
        if not closing:
            pages[self.listed :] = self.pages[self.listed :]
        swapped = pages != self.pages
        store.pool.pin(pages[swapped])
        duplicates: Pages = self.pages[swapped]
        self._set(pages, rivals[0][0])
        return duplicates

    def slide(self, position: int, marks: Collection[int]) -> None:
        """Let go of what is out of the window. Only the windows before `marks` keep their rank."""
        store = self.store
        first, last = self._passed, store.passed(position).stop
        if last <= first:
            return
        blocks = np.arange(first, last)
        wanted = np.zeros(len(blocks), bool)
        for mark in marks:
            wanted |= (blocks >= store.passed(mark).stop) & (blocks * store.block < mark)
        passed = self.pages[first:last]
        store.pool.release(passed[~wanted], self.rank - 1)
        store.pool.release(passed[wanted], self.rank)
        pages = self.pages.copy()
        pages[first:last], self._passed = NO_PAGE, last
        self._set(pages, first)

    def rewind(self, position: int) -> None:
        blocks = -(-position // self.store.block)
        self.store.pool.release(self.pages[blocks:], self.rank)
        self._set(self.pages[:blocks], blocks)

    def unlisted(self) -> tuple[int, list[int]]:
        """How many leading pages the tree can give back, and the others."""
        return self.listed, self.pages[self.listed :].tolist()

    def pinned(self) -> Pages:
        return np.extract(self.pages != NO_PAGE, self.pages)

    def release(self) -> None:
        self.store.pool.release(self.pages, self.rank)

    def _spare(self) -> int:
        """How many new blocks can have a page, once the borrowed ones have theirs."""
        takes_over = self._unfinished is not None and self.store.may_take_over(self._unfinished)
        return self.store.pool.available() + takes_over - len(self._borrowed)

    def _skipped(self, end: int) -> range:
        """The new blocks that a load up to `end` leaves out."""
        passed = self.store.passed(end)
        return range(max(passed.start, len(self.pages)), passed.stop)

    def _set(self, pages: Pages, first_changed: int) -> None:
        pages.flags.writeable = False
        self.pages, self._changed = pages, min(self._changed, first_changed)
