"""This module manages the slots that one running lease has in one recurrent group.

The engine updates the live slot in place. That slot is private to the lease for as long as the
lease runs, and is never published. A state that must be kept is saved to another slot, which is
recorded with its position as soon as the save is planned. No position is ever derived from a slot,
so any step may end anywhere.
"""

from collections import deque
from collections.abc import Collection, Sequence

import numpy as np

from kvatlas.cache.group_cache import GroupCache
from kvatlas.cache.steps import EMPTY, NO_PAGE, Copy, Pages, Save
from kvatlas.cache.tree import TreePosition


class StateSlots:
    """This class pins a lease's live slot, the state it resumes from and its unpublished saves."""

    def __init__(self, group: GroupCache, eviction_class: int, source: int) -> None:
        """Pin the slot `source`, which has the state to resume from, unless it is NO_PAGE.

        The caller must call `allocate_live_slot` next.
        """
        self.group = group
        self.eviction_class = eviction_class
        self.saved: dict[int, int] = {}
        """These slots, by position, are written but not yet published or freed."""
        self._pending_saves: deque[dict[int, int]] = deque()
        """Each step in flight has an entry with the slots that it will write, by position."""
        self._source = EMPTY if source == NO_PAGE else np.array([source])
        """The next step copies this slot to the live slot. It is empty if no copy is needed."""
        self._live = EMPTY
        self._unchanged_slots = 0
        """This is 1 once a step has told the engine the live slot, which never changes."""
        self._replaceable_save: tuple[int, int] | None = None
        """This is the slot and epoch of the last state published away from a reuse point."""
        group.pool.pin(self._source)

    def allocate_live_slot(self) -> None:
        """Allocate the live slot if a slot is available.

        If the source was the last available slot, it stays cached until a step needs to reuse it.
        """
        if self.group.pool.available():
            self._live = self.group.allocate(1)

    def spare_slots(self) -> int:
        """Return how many states a step could save, or -1 if it could not get a live slot."""
        available = self.group.pool.available()
        if len(self._live):
            return available
        if not available and self.group.can_reuse_in_place(self._current_slot()):
            return 0
        return available - 1

    def unsaved(self, positions: Sequence[int]) -> list[int]:
        """Return the positions that have no slot yet, in their order and without repeats."""
        known = (self.saved, *self._pending_saves)
        return [
            position
            for position in dict.fromkeys(positions)
            if not any(position in slots for slots in known)
        ]

    def plan(
        self, start: int, required_saves: Sequence[int], optional_saves: Sequence[int]
    ) -> tuple[list[Copy], list[Save], Pages]:
        """Allocate a step's slots. Return its copies, its saves and the slots to release after it.

        The caller has checked that there are slots for the positions in `required_saves`. Those in
        `optional_saves` get a slot while any are left.
        """
        group = self.group
        if not len(self._live):
            self.allocate_live_slot()
        if not len(self._live):
            self._live = group.reuse_in_place(self._current_slot(), 1, self.eviction_class)
            self._source = EMPTY
        source = self._source
        copies: list[Copy] = []
        if len(source):
            copies += group.copies_to_device(source, self._live)
            if source[0] >= group.pool.size and start % group.unit == 0:
                # Saving a state from the host again brings it back to the device for other leases.
                optional_saves = [*optional_saves, start]
        saves = []
        slots: dict[int, int] = {}
        if required_saves or optional_saves:
            positions = self.unsaved([*required_saves, *optional_saves])[: group.pool.available()]
            slots = dict(zip(positions, group.allocate(len(positions)).tolist(), strict=True))
            if start in slots:
                # The state at `start` exists before the step runs, so a copy saves it.
                current = np.array([self._current_slot()])
                copies += group.copies_to_device(current, np.array([slots[start]]))
            saves = [
                Save(group.id, position, slots[position])
                for position in sorted(slots)
                if position != start
            ]
        self._pending_saves.append(slots)
        self._source = EMPTY
        return copies, saves, source

    def pages_for_step(self) -> tuple[Pages, int]:
        """Return the live slot for a new step, and 1 if the previous step had it, or else 0."""
        unchanged_slots = self._unchanged_slots
        self._unchanged_slots = 1
        self._live.flags.writeable = False
        return self._live, unchanged_slots

    def commit(self) -> None:
        """Record that the oldest step in flight has written its saves."""
        self.saved.update(self._pending_saves.popleft())

    def publish(self, end: int, prefix: TreePosition | None, reuse_points: Collection[int]) -> None:
        """Publish or free the states saved up to and including `end`, which no rollback will need.

        A state is published along `prefix`. It is freed if there is no prefix, or if no hit can end
        at its position. States at `reuse_points` stay until they are evicted. Any other state
        replaces the last such state, so that a long generation does not fill the pool.
        """
        group = self.group
        pool = group.pool
        for position in sorted(saved_at for saved_at in self.saved if saved_at <= end):
            slot = np.array([self.saved.pop(position)])
            if prefix is None or position % group.unit or not position:
                pool.release(slot, self.eviction_class)
                continue
            state_prefix = prefix.back_to(position)
            block = position // group.unit - 1
            is_new = group.page_at(state_prefix.branch, block) == NO_PAGE
            for _, existing in group.insert(state_prefix, block, slot):
                # The tree has this state already. Pinning it briefly counts as a use.
                pool.pin(existing)
                pool.release(existing, self.eviction_class)
            pool.release(slot, self.eviction_class)
            if position not in reuse_points:
                self._discard_replaceable_save()
                pool.pinned_since[slot] = False
                if is_new:
                    self._replaceable_save = (int(slot[0]), int(pool.epochs[slot[0]]))
                else:
                    self._replaceable_save = None

    def rewind(self, position: int) -> None:
        """Make the next step start from the state saved at `position`, and free later states."""
        self._source = np.array([self.saved[position]])
        self.group.pool.pin(self._source)
        later = [self.saved.pop(saved_at) for saved_at in list(self.saved) if saved_at > position]
        self.group.pool.release(np.array(later, np.intp), self.eviction_class)

    def uncached_pages(self) -> tuple[int, list[int]]:
        """Return 0 cached blocks and the current state's slot, in the form that a table does."""
        return 0, [self._current_slot()]

    def pinned(self) -> Pages:
        """Return the pinned slots. A slot appears once for each pin."""
        saves = [slot for slots in (self.saved, *self._pending_saves) for slot in slots.values()]
        return np.concatenate((np.array(saves, np.intp), self._source, self._live))

    def release(self) -> None:
        self.group.pool.release(self.pinned(), self.eviction_class)

    def _current_slot(self) -> int:
        """Return the slot that has the state from which the next step starts."""
        slots = self._source if len(self._source) else self._live
        return int(slots[0])

    def _discard_replaceable_save(self) -> None:
        """Remove the replaceable state from the tree, unless it has been used or evicted since."""
        if self._replaceable_save is not None:
            slot, epoch = self._replaceable_save
            pool = self.group.pool
            if pool.epochs[slot] == epoch and not pool.pinned_since[slot]:
                self.group.discard(slot)
