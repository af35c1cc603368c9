"""A block table maps the blocks of one running lease to pages in one attention group."""

from collections.abc import Collection

import numpy as np

from kvatlas.cache.group_cache import GroupCache
from kvatlas.cache.pool import DEVICE
from kvatlas.cache.steps import EMPTY, NO_PAGE, Copy, Pages, no_pages
from kvatlas.cache.tree import TreePosition

_STEP_SHARE_DIVISOR = 8
"""One step of a sliding window may always allocate an eighth of the pool."""


class BlockTable:
    """A block table holds one pin on each page in `pages`.

    Steps share that array with the table, so the array is replaced and never changed in place.
    """

    def __init__(
        self,
        group: GroupCache,
        eviction_class: int,
        pages: Pages,
        position: int,
        cached_blocks: int,
    ) -> None:
        """Pin `pages`, which hold the first `position` tokens of the sequence.

        The pages of the first `cached_blocks` blocks are in the tree.
        """
        self.group = group
        self.eviction_class = eviction_class
        outside_window = group.blocks_outside_window(position - position % group.unit)
        pages = pages.copy()
        pages[outside_window] = NO_PAGE
        group.pool.pin(pages)
        self.pages = pages
        self._unchanged_blocks = 0
        """This many leading entries of `pages` are as they were in the last step planned."""
        self._window_start = outside_window.stop
        """The pages between the sink blocks and this block have been released."""
        self._blocks_to_copy = EMPTY
        """The first step copies these blocks to new pages: those on the host, and a partial one."""
        if group.pool.host_size:
            self._blocks_to_copy = (pages >= group.pool.size).nonzero()[0]
        self._partial_page: int | None = None
        """Until the first step, this is the last page if `position` is inside its block."""
        if position % group.block_size:
            self._partial_page = int(pages[-1])
            self._blocks_to_copy = np.union1d(self._blocks_to_copy, [len(pages) - 1])
        self._cached_blocks = cached_blocks
        """This many leading blocks are complete and need not be inserted into the tree again."""
        if len(self._blocks_to_copy):
            self._cached_blocks = min(cached_blocks, int(self._blocks_to_copy[0]))

    def window_step_limit(self) -> int:
        """Return the position at which a sliding window's next step should end at the latest.

        The window soon moves past its new pages and can then use them again. So a step takes the
        pages that are free or in a lower eviction class, or a fixed share of the pool if that is
        more, rather than evict everything that other requests could hit.
        """
        pool = self.group.pool
        cheap = pool.free(DEVICE) + pool.idle_below(self.eviction_class) - len(self._blocks_to_copy)
        count = min(self._spare_pages(), max(cheap, pool.size // _STEP_SHARE_DIVISOR, 1))
        return (len(self.pages) + count) * self.group.block_size

    def can_allocate(self, end: int, *, load: bool) -> bool:
        """Return whether there are enough pages for a step up to `end`."""
        block_count = -(-end // self.group.block_size)
        skipped = len(self._blocks_skipped_by_load(end)) if load else 0
        return block_count - len(self.pages) - skipped <= self._spare_pages()

    def plan(self, start: int, end: int, *, load: bool) -> tuple[list[Copy], Pages]:
        """Allocate a step's pages. Return its copies, and the pages to release once it has run."""
        group = self.group
        to_copy = self._blocks_to_copy
        first_changed = len(self.pages)
        block_count = -(-end // group.block_size)
        skipped = self._blocks_skipped_by_load(end) if load else range(0)
        count = block_count - len(self.pages) - len(skipped) + len(to_copy)
        if not count and not load:
            return [], EMPTY
        if self._partial_page is not None and count > group.pool.available():
            # The partial page stays in the table, so it needs no copy.
            fresh = group.reuse_in_place(self._partial_page, count, self.eviction_class)[1:]
            to_copy = to_copy[:-1]
        else:
            fresh = group.allocate(count)
        pages = np.concatenate((self.pages, fresh[len(to_copy) :]))
        if skipped:
            pages = np.insert(pages, skipped.start, no_pages(len(skipped)))
        copies = []
        to_release = EMPTY
        if len(to_copy):
            to_release = pages[to_copy]
            pages[to_copy] = fresh[: len(to_copy)]
            copies = list(group.copies_to_device(to_release, pages[to_copy]))
            first_changed = int(to_copy[0])
        if load and start % group.block_size:
            outside_window = group.blocks_outside_window(end)
            block = start // group.block_size
            if outside_window.start <= block < outside_window.stop:
                # The load's source may lack the rest of this block, which is outside the window.
                # The page is dropped so that it is never cached as if it were complete.
                to_release = np.append(to_release, pages[block])
                pages[block] = NO_PAGE
                first_changed = min(first_changed, block)
        self._blocks_to_copy = EMPTY
        self._partial_page = None
        self._replace_pages(pages, first_changed)
        return copies, to_release

    def pages_for_step(self) -> tuple[Pages, int]:
        """Return the table for a new step, and how many leading entries the previous step had."""
        unchanged_blocks = self._unchanged_blocks
        self._unchanged_blocks = len(self.pages)
        return self.pages, unchanged_blocks

    def publish(self, prefix: TreePosition, *, closing: bool) -> Pages:
        """Insert the pages of `prefix` into the tree, and return those that were duplicates.

        Where the tree has a page already, the table switches to that page, and the caller must
        release the duplicate. A partial page is not switched unless the lease is `closing`, because
        the lease may still write to it.
        """
        group = self.group
        first_block = self._cached_blocks
        block_count = -(-prefix.position // group.block_size)
        new = self.pages[first_block:block_count]
        existing = group.insert(prefix, first_block, new) if len(new) else ()
        self._cached_blocks = prefix.position // group.block_size
        if not existing:
            return EMPTY
        pages = self.pages.copy()
        for block, cached in existing:
            pages[block : block + len(cached)] = cached
        if not closing:
            pages[self._cached_blocks :] = self.pages[self._cached_blocks :]
        switched = pages != self.pages
        group.pool.pin(pages[switched])
        duplicates: Pages = self.pages[switched]
        first_changed, _ = existing[0]
        self._replace_pages(pages, first_changed)
        return duplicates

    def slide_window(self, position: int, reuse_points: Collection[int]) -> None:
        """Release the pages that no token from `position` on attends to.

        Pages that a hit at one of the `reuse_points` would need get the lease's eviction class. The
        other pages get the class below, so they are evicted first.
        """
        group = self.group
        start = self._window_start
        stop = group.blocks_outside_window(position).stop
        if stop <= start:
            return
        blocks = np.arange(start, stop)
        reusable = np.zeros(len(blocks), bool)
        for point in reuse_points:
            first_needed = group.blocks_outside_window(point).stop
            reusable |= (blocks >= first_needed) & (blocks * group.block_size < point)
        released = self.pages[start:stop]
        group.pool.release(released[~reusable], self.eviction_class - 1)
        group.pool.release(released[reusable], self.eviction_class)
        pages = self.pages.copy()
        pages[start:stop] = NO_PAGE
        self._window_start = stop
        self._replace_pages(pages, start)

    def rewind(self, position: int) -> None:
        """Release the pages that hold only tokens from `position` on."""
        block_count = -(-position // self.group.block_size)
        self.group.pool.release(self.pages[block_count:], self.eviction_class)
        self._replace_pages(self.pages[:block_count], block_count)

    def uncached_pages(self) -> tuple[int, list[int]]:
        """Return how many leading blocks can be found in the tree, and the pages after those."""
        return self._cached_blocks, self.pages[self._cached_blocks :].tolist()

    def pinned(self) -> Pages:
        return np.extract(self.pages != NO_PAGE, self.pages)

    def release(self) -> None:
        self.group.pool.release(self.pages, self.eviction_class)

    def _spare_pages(self) -> int:
        """Return how many new blocks can get a page, after the blocks that must be copied."""
        spare = self.group.pool.available() - len(self._blocks_to_copy)
        if self._partial_page is not None and self.group.can_reuse_in_place(self._partial_page):
            spare += 1
        return spare

    def _blocks_skipped_by_load(self, end: int) -> range:
        """Return the new blocks that a load up to `end` leaves out, as they are past the window."""
        outside_window = self.group.blocks_outside_window(end)
        return range(max(outside_window.start, len(self.pages)), outside_window.stop)

    def _replace_pages(self, pages: Pages, first_changed: int) -> None:
        pages.flags.writeable = False
        self.pages = pages
        self._unchanged_blocks = min(self._unchanged_blocks, first_changed)
