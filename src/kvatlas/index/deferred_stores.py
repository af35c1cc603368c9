"""Some stores can be applied only after later events of the same batch.

The store of a sliding window or a Mamba state names blocks whose tokens come with the store of the
full attention group. The offload of a block may also come before that of its parent.
"""

from array import array
from collections.abc import Iterator

from kvatlas.events.model import Removed, Stored
from kvatlas.index.cache_layout import KEY_GROUP_KINDS


class DeferredStores:
    """This collects the stores of one batch that wait for its end, and the removals behind them."""

    def __init__(self) -> None:
        self.removals: list[Removed] = []
        """These removals name a deferred block or its parent, so they must follow the stores."""
        self._stores: list[Stored] = []
        self._labels_and_parents: set[int | None] = set()

    def add(self, event: Stored) -> None:
        self._stores.append(event)
        self._labels_and_parents.update(array("Q", event.labels), [event.parent])

    def defer_removal(self, event: Removed) -> bool:
        """Defer a removal if it must not overtake a deferred store, and return whether it must."""
        if self._labels_and_parents.isdisjoint(array("Q", event.labels)):
            return False
        self.removals.append(event)
        return True

    def in_dependency_order(self) -> Iterator[Stored]:
        """Yield each store after the stores that can supply its keys or its parent."""
        stores = sorted(
            self._stores, key=lambda store: (store.tier, store.kind not in KEY_GROUP_KINDS)
        )
        # Going backwards leaves each label with the position of the first store that has it.
        first_store_of: dict[int | None, int] = {
            label: position
            for position in reversed(range(len(stores)))
            for label in array("Q", stores[position].labels)
        }
        done: set[int] = set()
        for start in range(len(stores)):
            ancestry = []
            position: int | None = start
            while position is not None and position not in done:
                done.add(position)
                ancestry.append(stores[position])
                position = first_store_of.get(stores[position].parent)
            yield from reversed(ancestry)
