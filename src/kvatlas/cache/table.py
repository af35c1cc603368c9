"""A running lease's pages in one attention group."""

from collections.abc import Collection

import numpy as np

from kvatlas.cache.steps import NO_PAGE, Copy, Pages
from kvatlas.cache.store import Store, no_pages
from kvatlas.cache.tree import Place

_NONE = no_pages(0)


class Table:
    """Pins each page in `pages` once. That array is replaced, never changed: steps share it."""

    def __init__(self, store: Store, rank: int, pages: Pages, position: int, listed: int) -> None:
        """Take `pages`, which hold `position` tokens. Those of `listed` blocks are the tree's."""
        self.store, self.rank = store, rank
        pages = pages.copy()
        pages[store.passed(position - position % store.unit)] = NO_PAGE
        store.pool.pin(self._present(pages))
        self.pages, self._changed = pages, 0
        # The first step swaps these for pages of our own: those on the host, and an unfinished one.
        borrowed = pages >= store.pool.size
        if position % store.block:
            borrowed[-1] = True
        self._borrowed = np.flatnonzero(borrowed)
        self._unfinished = int(pages[-1]) if position % store.block else None
        self.listed = min(listed, int(self._borrowed[0])) if len(self._borrowed) else listed
        self._passed = store.passed(position - position % store.unit).stop

    def furthest(self) -> int:
        """The position up to which a step could get its pages now."""
        return (len(self.pages) + self._spare()) * self.store.block

    def can_reach(self, end: int, *, load: bool) -> bool:
        if not load and end <= len(self.pages) * self.store.block and not len(self._borrowed):
            return True
        return len(self._new_blocks(end, load=load)) <= self._spare()

    def plan(self, start: int, end: int, *, load: bool) -> tuple[list[Copy], Pages]:
        """Returns the step's copies, and pages to release once it has run."""
        store, blocks = self.store, -(-end // self.store.block)
        if blocks == len(self.pages) and not len(self._borrowed) and not load:
            return [], _NONE
        new, borrowed = self._new_blocks(end, load=load), self._borrowed
        pages = np.concatenate((self.pages, no_pages(blocks - len(self.pages))))
        count, first = len(new) + len(borrowed), len(self.pages)
        if count > store.pool.available:
            assert self._unfinished is not None
            fresh = store.take_over(self._unfinished, count, self.rank)[1:]
            borrowed = borrowed[:-1]
        else:
            fresh = store.allocate(count)
        copies, spent = [], pages[borrowed[::-1]]
        if len(borrowed):
            copies = list(store.copies(pages[borrowed], fresh[: len(borrowed)]))
            pages[borrowed], first = fresh[: len(borrowed)], int(borrowed[0])
        pages[new] = fresh[len(borrowed) :]
        passed, block = store.passed(end), start // store.block
        if load and start % store.block and passed.start <= block < passed.stop:
            # The source need not have the rest of this block, so it must never pass for whole.
            spent, pages[block] = np.append(spent, pages[block]), NO_PAGE
            first = min(first, block)
        self._borrowed, self._unfinished = _NONE, None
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
        if not len(ours):
            return _NONE
        listed = store.offer(place, first, ours)
        self.listed = place.position // store.block
        swapped = np.flatnonzero((listed != ours)[: None if closing else self.listed - first])
        if not len(swapped):
            return _NONE
        store.pool.pin(listed[swapped])
        pages = self.pages.copy()
        pages[first + swapped] = listed[swapped]
        self._set(pages, first + int(swapped[0]))
        return ours[swapped]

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
        store.pool.release(self._present(passed[~wanted]), self.rank - 1)
        store.pool.release(self._present(passed[wanted]), self.rank)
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
        return self._present(self.pages)

    def release(self) -> None:
        self.store.pool.release(self.pinned()[::-1], self.rank)

    def _spare(self) -> int:
        """How many new blocks can have a page, once the borrowed ones have theirs."""
        takes_over = self._unfinished is not None and self.store.may_take_over(self._unfinished)
        return self.store.pool.available + takes_over - len(self._borrowed)

    def _new_blocks(self, end: int, *, load: bool) -> Pages:
        blocks = np.arange(len(self.pages), -(-end // self.store.block))
        if load:
            passed = self.store.passed(end)
            blocks = blocks[(blocks < passed.start) | (blocks >= passed.stop)]
        return blocks

    def _present(self, pages: Pages) -> Pages:
        return pages if self.store.window is None else pages[pages != NO_PAGE]

    def _set(self, pages: Pages, first_changed: int) -> None:
        pages.flags.writeable = False
        self.pages, self._changed = pages, min(self._changed, first_changed)
