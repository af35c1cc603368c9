"""A running lease's slots in one recurrent group.

The live slot is the lease's own for as long as it runs, and is never published. A state that is to
last is saved to another slot, which is filed under its position from the moment that it is planned.
Nothing derives a position from a slot, so any step may end anywhere.
"""

from collections import deque
from collections.abc import Collection, Sequence

import numpy as np

from kvatlas.cache.steps import EMPTY, NO_PAGE, Copy, Pages, Save
from kvatlas.cache.store import Store
from kvatlas.cache.tree import Place


class LiveState:
    def __init__(self, store: Store, rank: int, source: int) -> None:
        """Pin the state to resume from. `claim_slot` must follow."""
        self.store, self.rank = store, rank
        self.saved: dict[int, int] = {}
        """Slots by position, which are written but not yet published or freed."""
        self._unwritten: deque[dict[int, int]] = deque()
        self._source = EMPTY if source == NO_PAGE else np.array([source])
        """What the next step copies into the live slot, if that is not up to date."""
        self._live, self._changed = EMPTY, 0
        self._latest: tuple[int, int] | None = None
        store.pool.pin(self._source)

    def claim_slot(self) -> None:
        """If the hit's own slot is the last, taking that over waits until a step needs it."""
        if self.store.pool.available():
            self._live = self.store.allocate(1)

    def spare(self) -> int:
        """How many states a step could save. Negative if it could not even run."""
        available = self.store.pool.available()
        if len(self._live) or (not available and self.store.may_take_over(self._current())):
            return available
        return available - 1

    def unsaved(self, positions: Sequence[int]) -> list[int]:
        known = (self.saved, *self._unwritten)
        return [at for at in dict.fromkeys(positions) if not any(at in slots for slots in known)]

    def plan(
        self, start: int, needed: Sequence[int], wanted: Sequence[int]
    ) -> tuple[list[Copy], list[Save], Pages]:
        """Returns the step's copies and saves, and slots to release once it has run.

        The states at `wanted` are saved as far as there are slots.
        """
        store, saves = self.store, []
        if not len(self._live):
            self.claim_slot()
        if not len(self._live):
            self._live, self._source = store.take_over(self._current(), 1, self.rank), EMPTY
        spent = self._source
        if len(spent) and spent[0] >= store.pool.size and start % store.unit == 0:
            wanted = [*wanted, start]  # which brings it back to the device for others, too
        copies = list(store.copies(spent, self._live)) if len(spent) else []
        slots: dict[int, int] = {}
        if needed or wanted:
            positions = self.unsaved([*needed, *wanted])[: store.pool.available()]
            slots = dict(zip(positions, store.allocate(len(positions)).tolist(), strict=True))
            if start in slots:
                copies += store.copies(np.array([self._current()]), np.array([slots[start]]))
            saves = [Save(store.number, at, slots[at]) for at in sorted(slots) if at != start]
        self._unwritten.append(slots)
        self._source = EMPTY
        return copies, saves, spent

    def show(self) -> tuple[Pages, int]:
        changed, self._changed = self._changed, 1
        self._live.flags.writeable = False
        return self._live, changed

    def commit(self) -> None:
        self.saved.update(self._unwritten.popleft())

    def settle(self, final: int, place: Place | None, marks: Collection[int]) -> None:
        """Publish or free the states up to `final`, which no rollback will need.

        Those at `marks` are there to stay. Any other replaces the one before it.
        """
        store, pool = self.store, self.store.pool
        for position in sorted(at for at in self.saved if at <= final):
            slot = np.array([self.saved.pop(position)])
            if place is None or position % store.unit or not position:
                pool.release(slot, self.rank)
                continue
            at, block = place.back_to(position), position // store.unit - 1
            is_new = store.page_at(at.branch, block) == NO_PAGE
            for _, listed in store.offer(at, block, slot):  # to count as used
                pool.pin(listed)
                pool.release(listed, self.rank)
            pool.release(slot, self.rank)
            if position not in marks:
                self._drop_latest()
                pool.pinned_since[slot] = False
                self._latest = (int(slot[0]), int(pool.epochs[slot[0]])) if is_new else None

    def rewind(self, position: int) -> None:
        self._source = np.array([self.saved[position]])
        self.store.pool.pin(self._source)
        later = [self.saved.pop(at) for at in list(self.saved) if at > position]
        self.store.pool.release(np.array(later, np.intp), self.rank)

    def unlisted(self) -> tuple[int, list[int]]:
        return 0, [self._current()]

    def pinned(self) -> Pages:
        """A slot is there once for each pin."""
        saves = [slot for slots in (self.saved, *self._unwritten) for slot in slots.values()]
        return np.concatenate((np.array(saves, np.intp), self._source, self._live))

    def release(self) -> None:
        self.store.pool.release(self.pinned(), self.rank)

    def _current(self) -> int:
        """The slot that has the state after the last step."""
        return int((self._source if len(self._source) else self._live)[0])

    def _drop_latest(self) -> None:
        """Unless someone has used it, or it has been evicted."""
        if self._latest is not None:
            (slot, epoch), pool = self._latest, self.store.pool
            if pool.epochs[slot] == epoch and not pool.pinned_since[slot]:
                self.store.withdraw(slot)
