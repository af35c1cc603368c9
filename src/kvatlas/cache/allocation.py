"""An allocation is everything that a running lease has pinned, across all layer groups.

One constructor starts every allocation, whether from a hit or from a suspended lease's pages. One
method plans every step, whether the step computes or loads. That method makes every check before
it allocates anything, so a step that cannot be planned changes nothing.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvatlas.cache.block_table import BlockTable
from kvatlas.cache.cache_state import CacheState, PrefixMatch
from kvatlas.cache.group_cache import GroupCache
from kvatlas.cache.pool import PageHandle
from kvatlas.cache.state_slots import StateSlots
from kvatlas.cache.steps import NO_PAGE, Copy, Pages, Save, Step, no_pages
from kvatlas.cache.token_sequence import TokenSequence
from kvatlas.cache.tree import TreePosition


class InitialPages(NamedTuple):
    """An allocation starts from these pages, which hold the first `position` tokens."""

    position: int
    pages: list[Pages]
    """Each attention group has a block table here, and each recurrent group has one slot."""
    cached_blocks: list[int]
    """For each group, this many leading blocks have their pages in the tree."""


def pages_of_hit(cache: CacheState, match: PrefixMatch) -> InitialPages:
    """Return the pages with which a lease starts from the match's hit."""
    hit = match.hit
    pages = []
    for group in cache.groups:
        block_count = -(-hit // group.block_size)
        pages.append(match.group_pages[group.id].pages[:block_count])
    for group in cache.recurrent_groups:
        pages[group.id] = pages[group.id][-1:] if hit else no_pages(1)
    return InitialPages(hit, pages, [hit // group.block_size for group in cache.groups])


class SuspendedPages(NamedTuple):
    """These are the pages and states that a lease had outside the tree when it was suspended.

    They are not pinned, so they can be offloaded or evicted like cached pages.
    """

    position: int
    handles: list[list[PageHandle]]
    """For each group, these refer to the pages that follow the first `cached_blocks` blocks."""
    cached_blocks: list[int]

    def restore(self, cache: CacheState, match: PrefixMatch) -> InitialPages | None:
        """Return the pages to resume at `position` with, or None if any needed page is gone.

        `match` supplies the leading pages, which are in the tree.
        """
        tables = []
        for group, found in zip(cache.groups, match.group_pages, strict=True):
            cached_blocks = self.cached_blocks[group.id]
            handles = self.handles[group.id]
            pages = no_pages(cached_blocks + len(handles))
            ends = found.ends[:cached_blocks]
            complete = np.flatnonzero(ends == np.arange(1, len(ends) + 1) * group.block_size)
            pages[complete] = found.pages[complete]
            pages[cached_blocks:] = [group.pool.locate(handle) for handle in handles]
            needed = np.delete(pages, group.blocks_outside_window(self.position))
            if NO_PAGE in needed:
                return None
            tables.append(pages)
        return InitialPages(self.position, tables, self.cached_blocks)

    def close_handles(self, cache: CacheState) -> None:
        for group, handles in zip(cache.groups, self.handles, strict=True):
            for handle in handles:
                group.pool.close_handle(handle)


class PendingStep(NamedTuple):
    """A pending step is in flight: it has been planned and is not yet committed."""

    step: Step
    to_release: list[tuple[GroupCache, Pages]]
    """No later step reads these pages, so they are released when this step is committed."""
    offload_round: int
    """At this `offload_round`, the engine has taken the offloads that make room for the step."""


class Allocation:
    """An allocation has a running lease's block tables, state slots and pin in the tree."""

    def __init__(
        self, cache: CacheState, eviction_class: int, prefix: TreePosition, initial: InitialPages
    ) -> None:
        self._cache = cache
        self._eviction_class = eviction_class
        self.prefix = cache.tree.pin(prefix)
        """The lease pins this prefix of its sequence in the tree, and extends it by publishing."""
        self.pending_steps: deque[PendingStep] = deque()
        self.tables = [
            BlockTable(
                group,
                eviction_class,
                initial.pages[group.id],
                initial.position,
                initial.cached_blocks[group.id],
            )
            for group in cache.attention_groups
        ]
        self.states = [
            StateSlots(group, eviction_class, int(initial.pages[group.id][0]))
            for group in cache.recurrent_groups
        ]
        self._parts: list[BlockTable | StateSlots] = [*self.tables, *self.states]
        """This list has the tables and the states together, in the order of their groups."""
        self._parts.sort(key=lambda part: part.group.id)
        self._published_boundary: int | None = None
        """This is the last boundary that `publish` handled, or -1 if it has handled none.

        It is None until the first step has run. Nothing may be published before then, because that
        step's copies fill pages that are already in the tables.
        """
        for state in self.states:
            state.allocate_live_slot()
        cache.running_leases += 1

    def plan(
        self,
        start: int,
        end: int,
        required_saves: Sequence[int],
        optional_saves: Sequence[int],
        *,
        load: bool,
    ) -> Step | None:
        """Allocate a step in every group, or return None if any group lacks the room.

        The states at the positions in `required_saves` must get a slot for the step to be planned.
        Those in `optional_saves` are skipped if there is no slot for them.
        """
        for table in self.tables:
            if not table.can_allocate(end, load=load):
                return None
        for state in self.states:
            slots_needed = len(state.unsaved(required_saves)) if required_saves else 0
            if slots_needed > state.spare_slots():
                return None
        copies: list[Copy] = []
        saves: list[Save] = []
        to_release = []
        for part in self._parts:
            if isinstance(part, BlockTable):
                part_copies, part_to_release = part.plan(start, end, load=load)
            else:
                part_copies, part_saves, part_to_release = part.plan(
                    start, required_saves, optional_saves
                )
                saves += part_saves
            copies += part_copies
            if len(part_to_release):
                to_release.append((part.group, part_to_release))
        pages, changed = zip(*[part.pages_for_step() for part in self._parts], strict=True)
        step = Step(start, end, load, pages, changed, tuple(copies), tuple(saves))
        offload_round = self._cache.offload_round
        if self._cache.has_offloads():
            offload_round += 1
        self.pending_steps.append(PendingStep(step, to_release, offload_round))
        return step

    def commit(self) -> None:
        """Record that the oldest pending step has run. The caller must call `publish` next."""
        self._release_pages(self.pending_steps.popleft().to_release)
        for state in self.states:
            state.commit()
        if self._published_boundary is None:
            self._published_boundary = -1

    def publish(
        self,
        sequence: TokenSequence | None,
        final_tokens: int,
        reuse_points: Collection[int],
        *,
        may_roll_back: bool,
        closing: bool,
    ) -> None:
        """Cache the first `final_tokens` tokens, which are both computed and verified.

        This also releases the pages that have left a window and the states that no rollback needs.
        Without a `sequence`, it only releases. With `may_roll_back`, the state at `final_tokens`
        stays with the lease, because a rollback may return to it.
        """
        if self._published_boundary is None:
            return
        boundary = final_tokens - final_tokens % self._cache.unit
        # A partial page is inserted once more on closing, in case the page that the tree had for
        # that block has been evicted.
        retry = closing and any(boundary % table.group.block_size for table in self.tables)
        nothing_new = boundary == self._published_boundary and not retry
        if nothing_new and not any(state.saved for state in self.states):
            return
        self._published_boundary = boundary
        prefix = None
        if sequence is not None:
            prefix = self.prefix = self._cache.tree.extend(self.prefix, sequence, boundary)
        for table in self.tables:
            if prefix is not None:
                duplicates = table.publish(prefix, closing=closing)
                if len(duplicates):
                    self._release_after_pending_steps(table.group, duplicates)
            table.slide_window(boundary, reuse_points)
        last_final_state = final_tokens - 1 if may_roll_back else final_tokens
        for state in self.states:
            state.publish(last_final_state, prefix, reuse_points)

    def rewind(self, position: int) -> None:
        """Return every group to `position`, after drafts were rejected."""
        for part in self._parts:
            part.rewind(position)

    def suspended_pages(self, position: int) -> SuspendedPages:
        """Open handles for the pages that the tree cannot give back. No step may be in flight."""
        handles = []
        cached_blocks = []
        for part in self._parts:
            block_count, pages = part.uncached_pages()
            handles.append([part.group.pool.open_handle(page) for page in pages])
            cached_blocks.append(block_count)
        return SuspendedPages(position, handles, cached_blocks)

    def pinned(self) -> Iterator[tuple[GroupCache, Pages]]:
        """Yield all pages that the allocation has pinned, once for each pin."""
        for pending in self.pending_steps:
            yield from pending.to_release
        for part in self._parts:
            yield part.group, part.pinned()

    def release(self) -> None:
        """Remove all of the allocation's pins, including those of the steps in flight."""
        for pending in self.pending_steps:
            self._release_pages(pending.to_release)
        for part in self._parts:
            part.release()
        self._cache.tree.unpin(self.prefix)
        self._cache.running_leases -= 1

    def _release_after_pending_steps(self, group: GroupCache, pages: Pages) -> None:
        """Release pages that have left a table, once the steps that may read them have run."""
        if self.pending_steps:
            self.pending_steps[-1].to_release.append((group, pages))
        else:
            group.pool.release(pages, self._eviction_class)

    def _release_pages(self, to_release: list[tuple[GroupCache, Pages]]) -> None:
        for group, pages in to_release:
            group.pool.release(pages, self._eviction_class)
