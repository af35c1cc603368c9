"""Stores that only a later event of their batch may explain.

A window's or a state's store names blocks whose tokens come with full attention's, and an offload
may come before its parent.
"""

from array import array
from collections.abc import Iterator

from kvatlas.events.model import Removed, Stored
from kvatlas.index.layout import DENSE_KINDS


class Waiting:
    def __init__(self) -> None:
        self.removals: list[Removed] = []
        """Those that must not overtake the stores."""
        self._stores: list[Stored] = []
        self._needed: set[int | None] = set()

    def add(self, event: Stored) -> None:
        self._stores.append(event)
        self._needed.update(array("Q", event.labels), [event.parent])

    def delays(self, event: Removed) -> bool:
        if delayed := not self._needed.isdisjoint(array("Q", event.labels)):
            self.removals.append(event)
        return delayed

    def stores(self) -> Iterator[Stored]:
        """Each after those that can explain it."""
        stores = sorted(self._stores, key=lambda one: (one.tier, one.kind not in DENSE_KINDS))
        first = {
            label: n for n, one in [*enumerate(stores)][::-1] for label in array("Q", one.labels)
        }
        done: set[int | None] = {None}
        for number in range(len(stores)):
            ancestors, at = [], number
            while at not in done:
                done.add(at)
                ancestors.append(stores[at])
                at = first.get(stores[at].parent)  # type: ignore[arg-type, assignment]
            yield from reversed(ancestors)
