"""A group cache inserts one layer group's pages into the tree, offloads them and evicts them.

A page is cached while a branch of the tree lists it. A cached page holds its block from the block's
start up to the page's end, and is listed on the branch that has its last token. Those tokens are
never written again; the lease that wrote them can only add more. A saved state is cached like a
page of one match unit that ends at the position where the state was saved.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from kvatlas.cache.event_emitter import EventEmitter
from kvatlas.cache.groups import Group, RecurrentState, SlidingWindow
from kvatlas.cache.pool import DEVICE, HOST, NO_OWNER, GroupPool
from kvatlas.cache.steps import EMPTY, NO_PAGE, Copy, Pages, no_pages
from kvatlas.cache.tree import Branch, RadixTree, TreePosition
from kvatlas.events.model import Tier

_HIGHEST_EVICTION_CLASS = 255
_SKIP = -1
"""When pages are compared, this marks a block for which there is nothing to insert or adopt."""


class GroupCache:
    """A group cache manages the cached pages, or the saved states, of one layer group."""

    def __init__(
        self, group_id: int, spec: Group, unit: int, tree: RadixTree, emitter: EventEmitter | None
    ) -> None:
        self.id = group_id
        self.spec = spec
        self.unit = unit
        if isinstance(spec, RecurrentState):
            self.block_size = unit
            self.pool = GroupPool(spec.slots, spec.host_slots)
        else:
            self.block_size = spec.block_size
            self.pool = GroupPool(spec.pages, spec.host_pages)
        self.window: int | None = None
        self.sink_blocks = 0
        if isinstance(spec, SlidingWindow):
            self.window = spec.window
            self.sink_blocks = -(-spec.sinks // spec.block_size)
        self.offloads: list[tuple[Pages, Pages]] = []
        """The engine has yet to take these copies, each from device pages to host pages."""
        self.dependent_groups: list[GroupCache] = []
        """Full attention lists the window and recurrent groups, which cannot hit without it."""
        self._tree = tree
        self._emitter = emitter

    def blocks_outside_window(self, position: int) -> slice:
        """Return the blocks that no token from `position` on attends to.

        The slice is empty unless the group is a sliding window.
        """
        first_needed = 0 if self.window is None else (position + 1 - self.window) // self.block_size
        return slice(self.sink_blocks, max(first_needed, self.sink_blocks))

    def page_at(self, branch: Branch, block: int) -> int:
        """Return the page that the branch lists for a block of the sequence, or NO_PAGE."""
        cached = branch.pages[self.id]
        index = block - branch.start // self.block_size
        return int(cached[index]) if index < len(cached) else NO_PAGE

    def insert(
        self, prefix: TreePosition, first_block: int, pages: Pages
    ) -> list[tuple[int, Pages]]:
        """Cache pinned pages that hold the blocks from `first_block` up to the end of `prefix`.

        A page is not inserted where the tree already has another that is as good. The result lists
        the tree's pages in those places, as runs that each come with their first block.
        """
        block_size = self.block_size
        existing = []
        for branch, exit_position in prefix.path(first_block * block_size):
            branch_block = branch.start // block_size
            low = max(first_block, branch_block)
            # A block that continues on a later branch is listed on that branch.
            if branch is prefix.branch:
                high = -(-exit_position // block_size)
            else:
                high = exit_position // block_size
            if low >= high:
                continue
            new = pages[low - first_block : high - first_block]
            owner = self.pool.owners[new[0]]
            if owner > NO_OWNER and owner != branch.id:
                # The page was cached on an earlier branch, when it ended before the fork.
                self.discard(int(new[0]))
            for start, stop, new_is_better in self._compare(branch, low, new, exit_position):
                if new_is_better:
                    end = min((low + stop) * block_size, exit_position)
                    self._put_on_branch(branch, low + start, new[start:stop], end)
                else:
                    cached = branch.pages[self.id][low - branch_block :]
                    existing.append((low + start, cached[start:stop]))
        return existing

    def discard(self, page: int) -> None:
        """Remove a page from the tree without offloading it."""
        self._evict(page, 1, offload=False)

    def allocate(self, count: int) -> Pages:
        """Return `count` pinned device pages, evicting idle pages as needed.

        The caller must have checked that so many are available.
        """
        return self._allocate(DEVICE, count, _HIGHEST_EVICTION_CLASS)

    def can_reuse_in_place(self, page: int) -> bool:
        """Return whether a page that the caller has pinned is on the device with no other pin."""
        return page < self.pool.size and bool(self.pool.pins[page] == 1)

    def reuse_in_place(self, page: int, count: int, eviction_class: int) -> Pages:
        """Allocate `count` pages when one too few are available, by evicting `page` as well.

        `page` is a page that the caller has pinned and would otherwise copy. It comes first in the
        result and keeps its contents, which saves both the copy and the page to copy it to.
        """
        self.pool.release(np.array([page]), eviction_class)
        pages = self.allocate(count)
        return np.concatenate(([page], pages[pages != page]))

    def copies_to_device(self, sources: Pages, targets: Pages) -> Iterator[Copy]:
        """Yield the copies from `sources` to the device pages `targets`, one per source tier."""
        device_size = self.pool.size
        on_host = sources >= device_size
        tiers = ((Tier.DEVICE, ~on_host, 0), (Tier.HOST, on_host, device_size))
        for tier, chosen, first_page in tiers:
            if chosen.any():
                yield Copy(
                    self.id, tier, sources[chosen] - first_page, Tier.DEVICE, targets[chosen]
                )

    def take_offloads(self) -> Copy:
        """Return the pending offloads as one copy, and forget them. There must be at least one."""
        source_runs, target_runs = zip(*self.offloads, strict=True)
        self.offloads = []
        sources = np.concatenate(source_runs)[::-1]
        targets = np.concatenate(target_runs)[::-1]
        # A host page may have been evicted and allocated again since it first became a target.
        # Only the last copy to it counts, and after the reversal np.unique finds that copy.
        targets, latest = np.unique(targets, return_index=True)
        return Copy(self.id, Tier.DEVICE, sources[latest], Tier.HOST, targets - self.pool.size)

    def _compare(
        self, branch: Branch, first_block: int, new: Pages, end: int
    ) -> list[tuple[int, int, bool]]:
        """Compare new pages, which hold tokens up to `end`, with those that the branch lists.

        Each result is a range of indices into `new`, and whether the new pages there are better. A
        new page is better if it holds more tokens, or as many as a cached page on the host. Blocks
        without a new page are left out, and so are pages that are cached already and hold no more.
        """
        pool = self.pool
        block_size = self.block_size
        cached = branch.pages[self.id][first_block - branch.start // block_size :][: len(new)]
        if not len(cached) and self.window is None:
            return [(0, len(new), True)]
        cached = np.concatenate((cached, no_pages(len(new) - len(cached))))
        block_ends = np.arange(first_block + 1, first_block + 1 + len(new)) * block_size
        extra_tokens = np.minimum(block_ends, end) - pool.ends[cached]
        better = (extra_tokens > 0) | ((extra_tokens == 0) & (cached >= pool.size))
        skipped = (new == NO_PAGE) | ((new == cached) & ~better)
        outcomes = np.where(skipped, _SKIP, better)
        changes = (outcomes[1:] != outcomes[:-1]).nonzero()[0] + 1
        return [
            (start, stop, bool(outcomes[start]))
            for start, stop in itertools.pairwise([0, *changes.tolist(), len(new)])
            if outcomes[start] != _SKIP
        ]

    def _put_on_branch(self, branch: Branch, first_block: int, pages: Pages, end: int) -> None:
        """List the pages of consecutive blocks on a branch, replacing any pages listed for them.

        A page keeps the eviction class of the page that it replaces, if that class is higher.
        """
        pool = self.pool
        block_size = self.block_size
        cached = branch.pages[self.id]
        index = first_block - branch.start // block_size
        old = cached[index : index + len(pages)]
        replaced = (old != NO_PAGE).nonzero()[0] if len(old) else EMPTY
        if self._emitter is not None:
            self._emit_insertion(branch, first_block * block_size, end, old[replaced])
        if len(replaced):
            old = old[replaced]
            new = pages[replaced]
            classes = pool.eviction_classes
            classes[new] = np.maximum(classes[new], classes[old])
            pool.disown(old)
        pool.assign(pages, branch.id, block_size, end)
        if index <= len(cached):
            parts = [cached[:index], pages, cached[index + len(pages) :]]
        else:
            parts = [cached, no_pages(index - len(cached)), pages]
        branch.pages[self.id] = np.concatenate(parts)
        branch.cached_ends[self.id] = max(branch.cached_ends[self.id], end)

    def _emit_insertion(self, branch: Branch, start: int, end: int, replaced: Pages) -> None:
        """Emit the events for pages that now hold the positions from `start` up to `end`.

        Tokens that a replaced device page held are not reported as stored a second time. Tokens
        that a replaced host page held are reported as removed from the host.
        """
        assert self._emitter is not None
        host_ranges: list[list[int]] = []
        page_ends = self.pool.ends[replaced].tolist()
        for page, page_end in zip(replaced.tolist(), page_ends, strict=True):
            page_start = (page_end - 1) // self.block_size * self.block_size
            if page < self.pool.size:
                self._emitter.emit_stored(self.id, Tier.DEVICE, branch, start, page_start)
                start = page_end
            elif host_ranges and host_ranges[-1][1] == page_start:
                host_ranges[-1][1] = page_end
            else:
                host_ranges.append([page_start, page_end])
        self._emitter.emit_stored(self.id, Tier.DEVICE, branch, start, end)
        for host_start, host_end in host_ranges:
            self._emitter.emit_removed(self.id, Tier.HOST, branch, host_start, host_end)

    def _allocate(self, tier: bool, count: int, highest_class: int) -> Pages:
        """Return up to `count` pinned pages of a tier, evicting no class above `highest_class`."""
        pool = self.pool
        while True:
            missing = count - pool.free(tier)
            if missing <= 0:
                break
            last_page, victim_count = pool.victims(tier, missing, highest_class, self.block_size)
            if not victim_count:
                count -= missing
                break
            has_lower_tier = tier is DEVICE and pool.host_size > 0
            # Pages of an even class have left a sliding window, and are not worth offloading.
            offload = has_lower_tier and pool.eviction_classes.item(last_page) % 2 == 1
            self._evict(last_page, victim_count, offload=offload)
        pages = np.empty(count, np.intp)
        pool.take(tier, pages)
        return pages

    def _evict(self, last_page: int, count: int, *, offload: bool) -> None:
        """Evict the pages of `count` consecutive blocks, of which `last_page` holds the last.

        With `offload`, as many of the leading pages as fit are moved to the host.
        """
        pool = self.pool
        block_size = self.block_size
        end = pool.ends.item(last_page)
        host_pages = EMPTY
        if offload:
            host_pages = self._allocate(HOST, count, pool.eviction_classes.item(last_page))
        moved = len(host_pages)
        branch = self._tree.branches.get(pool.owners.item(last_page))
        if branch is None:
            # The page is not in the tree, and was kept only for a suspended lease.
            pages = np.array([last_page])
        else:
            cached = branch.pages[self.id]
            first_block = (end - 1) // block_size + 1 - count
            index = first_block - branch.start // block_size
            pages = cached[index : index + count].copy()
            cached[index : index + count] = NO_PAGE
            if self._emitter is not None:
                tier = Tier.HOST if last_page >= pool.size else Tier.DEVICE
                start = first_block * block_size
                moved_end = min(start + moved * block_size, end)
                self._emitter.emit_stored(self.id, Tier.HOST, branch, start, moved_end)
                self._emitter.emit_removed(self.id, tier, branch, start, end)
        if moved:
            pool.transfer(pages[:moved], host_pages)
            pool.release(host_pages, pool.eviction_classes.item(last_page))
            self.offloads.append((pages[:moved], host_pages))
        pool.disown(pages)
        if branch is not None:
            cached[index : index + moved] = host_pages
            if index + count == len(cached) and moved < count:
                self._truncate(branch, cached[: index + moved])

    def _truncate(self, branch: Branch, remaining: Pages) -> None:
        """Leave a branch that has lost its last pages with `remaining`, and trim the tree."""
        if len(remaining) and remaining[-1] == NO_PAGE:
            last_index = (remaining != NO_PAGE).tobytes().rfind(True)
            remaining = remaining[: last_index + 1]
        branch.pages[self.id] = remaining.copy()
        end = self.pool.ends.item(remaining[-1]) if len(remaining) else 0
        if self.dependent_groups:
            reachable = max(end, branch.start - branch.start % self.block_size)
            if max(branch.forks, default=0) > reachable:
                # A fork's page may still hold the next block.
                reachable += self.block_size
            # A running lease has its own pages up to the position that it pins.
            reachable = max(reachable, max(branch.pins, default=0))
            for group in self.dependent_groups:
                group._evict_beyond(branch, reachable)
        branch.cached_ends[self.id] = end
        self._tree.trim(branch)

    def _evict_beyond(self, branch: Branch, position: int) -> None:
        """Evict the branch's idle pages that start at or after `position`.

        Full attention ends at that position, so no hit can reach those pages any more.
        """
        if branch.cached_ends[self.id] <= position:
            return
        pool = self.pool
        cached = branch.pages[self.id]
        starts = (np.arange(len(cached)) + branch.start // self.block_size) * self.block_size
        unreachable = (cached != NO_PAGE) & (starts >= position) & (pool.pins[cached] == 0)
        pages = cached[unreachable]
        if not len(pages):
            return
        starts = starts[unreachable]
        # Each eviction takes a run of consecutive blocks on one tier.
        on_host = pages >= pool.size
        breaks = (pool.ends[pages[:-1]] != starts[1:]) | (on_host[:-1] != on_host[1:])
        for run in reversed(np.split(pages, breaks.nonzero()[0] + 1)):
            self._evict(int(run[-1]), len(run), offload=False)
