"""What all leases of a cache share: the tree, and each group's pages."""

from collections.abc import Sequence
from typing import NamedTuple

from kvatlas.cache.announcer import Announcer
from kvatlas.cache.content import Content
from kvatlas.cache.groups import FullAttention, Group, RecurrentState
from kvatlas.cache.hits import longest_hit
from kvatlas.cache.store import Cover, Store
from kvatlas.cache.tree import Place, Tree


class Found(NamedTuple):
    place: Place
    """As far as the tree has the tokens."""
    covers: list[Cover]
    hit: int


class Inventory:
    def __init__(
        self,
        groups: Sequence[Group],
        unit: int,
        announcer: Announcer | None,
        max_leases: int | None,
    ) -> None:
        self.unit = unit
        self.tree = Tree(unit, len(groups), announcer)
        self.stores = [
            Store(number, group, unit, self.tree, announcer) for number, group in enumerate(groups)
        ]
        self.recurrent = [store for store in self.stores if isinstance(store.group, RecurrentState)]
        # Full attention comes first, so that its events place the labels that the others name.
        self.paged = sorted(
            (store for store in self.stores if store not in self.recurrent),
            key=lambda store: store.window is not None,
        )
        sparse = [store for store in self.stores if not isinstance(store.group, FullAttention)]
        for store in self.stores:
            store.dependants = [] if store in sparse else sparse
        self.resumes_anywhere = not sparse
        self.stops_to_save = any(
            isinstance(group, RecurrentState) and not group.saves_within_steps for group in groups
        )
        self.running = 0
        self.offload_round = 0
        """How often the engine has taken the offloads."""
        self._max_leases = max_leases

    def find(self, root: Place, content: Content, limit: int) -> Found:
        place = self.tree.follow(root, content, limit)
        path = place.path()
        covers = [store.cover(path) for store in self.stores]
        return Found(place, covers, longest_hit(self.stores, covers, place.position))

    def last_boundary(self, length: int) -> int:
        """The longest possible hit: the last token is always computed, for its logits."""
        return max(length - 1, 0) // self.unit * self.unit

    def saturated(self) -> bool:
        """Whether one more lease cannot run."""
        if self.running == self._max_leases:
            return True
        return any(not store.pool.available() for store in self.recurrent)

    def has_offloads(self) -> bool:
        return any(store.offloads for store in self.stores)
