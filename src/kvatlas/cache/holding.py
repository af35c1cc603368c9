"""Everything that a running lease holds, across its groups, and what a suspended one remembers.

There is one way in, the constructor, whether the prefix is a hit or was set aside. There is one way
to plan, whether a step computes or loads. Every check comes before the first allocation.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvatlas.cache.content import Content
from kvatlas.cache.inventory import Found, Inventory
from kvatlas.cache.pool import Ticket
from kvatlas.cache.state import LiveState
from kvatlas.cache.steps import NO_PAGE, Copy, Pages, Save, Step, no_pages
from kvatlas.cache.store import Store
from kvatlas.cache.table import Table
from kvatlas.cache.tree import Place


class Prefix(NamedTuple):
    """Where a lease starts. The lists have an entry for each group."""

    position: int
    pages: list[Pages]
    """A table, or the one slot."""
    listed: list[int]
    """How many leading blocks are the tree's."""


def prefix_of_hit(inventory: Inventory, found: Found) -> Prefix:
    hit, stores = found.hit, inventory.stores
    pages = [found.covers[store.number].pages[: -(-hit // store.block)] for store in stores]
    for store in inventory.recurrent:
        pages[store.number] = pages[store.number][-1:] if hit else no_pages(1)
    return Prefix(hit, pages, [hit // store.block for store in stores])


class Deposit(NamedTuple):
    """What a suspended lease had beyond the tree's pages. It may be evicted like those."""

    position: int
    tickets: list[list[Ticket]]
    listed: list[int]

    def prefix(self, inventory: Inventory, found: Found) -> Prefix | None:
        """None if any of it has gone."""
        tables = []
        for store, cover in zip(inventory.stores, found.covers, strict=True):
            listed, tickets = self.listed[store.number], self.tickets[store.number]
            pages = no_pages(listed + len(tickets))
            ends = cover.ends[:listed]
            whole = np.flatnonzero(ends == np.arange(1, len(ends) + 1) * store.block)
            pages[whole] = cover.pages[whole]
            pages[listed:] = [store.pool.locate(ticket) for ticket in tickets]
            if NO_PAGE in np.delete(pages, store.passed(self.position)):
                return None
            tables.append(pages)
        return Prefix(self.position, tables, self.listed)

    def surrender(self, inventory: Inventory) -> None:
        for store, tickets in zip(inventory.stores, self.tickets, strict=True):
            for ticket in tickets:
                store.pool.surrender(ticket)


class Flight(NamedTuple):
    """A step that is planned, and not yet committed."""

    step: Step
    spent: list[tuple[Store, Pages]]
    """What only this step and those before it still read."""
    offload_round: int
    """That in which the engine will have taken the offloads that make room for it."""


class Holding:
    def __init__(self, inventory: Inventory, rank: int, place: Place, prefix: Prefix) -> None:
        self._inventory, self._rank = inventory, rank
        self.place = inventory.tree.anchor(place)
        self.flights: deque[Flight] = deque()
        self.tables = [
            Table(store, rank, prefix.pages[n := store.number], prefix.position, prefix.listed[n])
            for store in inventory.paged
        ]
        self.states = [
            LiveState(store, rank, int(prefix.pages[store.number][0]))
            for store in inventory.recurrent
        ]
        self._groups: list[Table | LiveState] = [*self.tables, *self.states]
        self._groups.sort(key=lambda held: held.store.number)
        self._settled: int | None = None
        """None until the first step has run, since its copies fill pages that are in the tables."""
        for state in self.states:
            state.claim_slot()
        inventory.running += 1

    def plan(
        self, start: int, end: int, needed: Sequence[int], wanted: Sequence[int], *, load: bool
    ) -> Step | None:
        """`needed` and `wanted` are positions at which to save states."""
        for table in self.tables:
            if not table.can_reach(end, load=load):
                return None
        for state in self.states:
            if len(state.unsaved(needed) if needed else ()) > state.spare():
                return None
        copies: list[Copy] = []
        saves: list[Save] = []
        spent = []
        for held in self._groups:
            if isinstance(held, Table):
                its_copies, its_spent = held.plan(start, end, load=load)
            else:
                its_copies, its_saves, its_spent = held.plan(start, needed, wanted)
                saves += its_saves
            copies += its_copies
            if len(its_spent):
                spent.append((held.store, its_spent))
        pages, changed = zip(*[held.show() for held in self._groups], strict=True)
        step = Step(start, end, load, pages, changed, tuple(copies), tuple(saves))
        inventory = self._inventory
        self.flights.append(Flight(step, spent, inventory.offload_round + inventory.has_offloads()))
        return step

    def commit(self) -> None:
        """Of the oldest step. `settle` must follow."""
        self._release(self.flights.popleft().spent)
        for state in self.states:
            state.commit()
        if self._settled is None:
            self._settled = -1

    def settle(
        self,
        content: Content | None,
        final: int,
        undoable: bool,
        marks: Collection[int],
        *,
        closing: bool = False,
    ) -> None:
        """The first `final` tokens are computed and verified: publish them, if there is `content`.

        With `undoable`, a rollback may still return to the state at `final`.
        """
        boundary = final - final % self._inventory.unit
        if self._settled is None:
            return
        # On closing, an unfinished page gets one more chance, in case its rival has been evicted.
        again = closing and any(boundary % table.store.block for table in self.tables)
        if boundary == self._settled and not again and not any(s.saved for s in self.states):
            return
        self._settled, place = boundary, None
        if content is not None:
            place = self.place = self._inventory.tree.extend(self.place, content, boundary)
        for table in self.tables:
            if place is not None and len(duplicates := table.offer(place, closing=closing)):
                if self.flights:
                    self.flights[-1].spent.append((table.store, duplicates))
                else:
                    self._release([(table.store, duplicates)])
            table.slide(boundary, marks)
        for state in self.states:
            state.settle(final - undoable, place, marks)

    def rewind(self, position: int) -> None:
        for held in self._groups:
            held.rewind(position)

    def deposit(self, position: int) -> Deposit:
        """No step may be in flight."""
        tickets, listed = [], []
        for held in self._groups:
            first, pages = held.unlisted()
            tickets.append([held.store.pool.issue(page) for page in pages])
            listed.append(first)
        return Deposit(position, tickets, listed)

    def pinned(self) -> Iterator[tuple[Store, Pages]]:
        for flight in self.flights:
            yield from flight.spent
        for held in self._groups:
            yield held.store, held.pinned()

    def release(self) -> None:
        for flight in self.flights:
            self._release(flight.spent)
        for held in self._groups:
            held.release()
        self._inventory.tree.weigh_anchor(self.place)
        self._inventory.running -= 1

    def _release(self, spent: list[tuple[Store, Pages]]) -> None:
        for store, pages in spent:
            store.pool.release(pages, self._rank)
