"""The blocks of one data-parallel rank, group by group and tier by tier.

Most are *placed*: their key is known. The rest are *loose*: the engine has not said what they
continue, so only its label identifies them. Those are filed under a hash of their last tokens,
which tells a query whether it is worth recomputing the engine's labels.
"""

from array import array
from collections.abc import Iterable, Iterator

from kvatlas._native import Table
from kvatlas.events.model import Tier

Shelf = tuple[int, Tier]
"""A group and a tier."""

_DEPARTED_BLOCKS = 1 << 14


class Rank:
    def __init__(self, table: Table, number: int) -> None:
        self._table, self.number = table, number
        self.device = table.add_holder()
        self.holders: dict[Shelf, int] = {(0, Tier.DEVICE): self.device}
        """In order, so each group's fastest comes first."""
        self.loose: dict[Shelf, int] = {}
        self.tiers = [Tier.DEVICE]
        self.lasting: set[Tier] = set()
        """The tiers that a clear need not empty."""
        self.chunk = 1
        """How many blocks they load at a time."""
        self.has_media = self.outlasted = False
        """Some block has had media; the lasting tiers have been kept through a clear."""
        self.adapter_ids: dict[int, set[int]] = {}
        """The numbers under which the engine has had each adapter loaded."""
        self.doubt: str | None = "the worker stored blocks before the index began to follow it"
        """Why the engine may hold blocks that are not here."""
        self._departed: list[int] = []

    def holder(self, group: int, tier: Tier, *, loose: bool = False) -> int:
        shelves = self.loose if loose else self.holders
        if (group, tier) not in shelves:
            ordered = sorted({**shelves, (group, tier): self._table.add_holder()}.items())
            shelves.clear()
            shelves.update(ordered)
            self.tiers = sorted({*self.tiers, tier})
        return shelves[group, tier]

    def shelves(self) -> Iterator[tuple[Shelf, int]]:
        """With their holders, placed and then loose."""
        yield from self.holders.items()
        yield from self.loose.items()

    def sources(self) -> list[int]:
        """Where a label's key can be found. A label means the same in every group and tier."""
        return [*self.holders.values(), *self._departed]

    def lineage(self, label: int) -> tuple[int, int] | None:
        """What a block's children take from it."""
        found = self._table.lineage(self.device, label)
        if found is None:
            for holder in self.sources():
                found = found or self._table.lineage(holder, label)
        return found

    def remove(self, shelf: Shelf, labels: bytes) -> int:
        """Take a copy of each, and return how many there were."""
        table, placed, loose = self._table, self.holders.get(shelf), self.loose.get(shelf)
        if placed is not None and len(self.tiers) > 1 and shelf[1] is Tier.DEVICE:
            self._remember(placed, labels)
        if placed is None or loose is None:
            holder = loose if placed is None else placed
            return 0 if holder is None else table.remove(holder, labels)
        return sum(table.remove(placed, one) or table.remove(loose, one) for one in each(labels))

    def size(self) -> int:
        return sum(self._table.size(holder) for _, holder in self.shelves())

    def clear(self, tiers: Iterable[Tier] = Tier) -> None:
        wanted = set(tiers)
        for (_, tier), holder in self.shelves():
            if tier in wanted:
                self._table.clear(holder)
        self.forget_departed()
        self.outlasted = not self.lasting <= wanted

    def forget_departed(self) -> None:
        while self._departed:
            self._table.drop_holder(self._departed.pop())

    def close(self) -> None:
        self.clear()
        for _, holder in self.shelves():
            self._table.drop_holder(holder)

    def _remember(self, holder: int, labels: bytes) -> None:
        """An offload is announced once it is complete, when the device may have let go already."""
        departed = self._departed
        if not departed or self._table.size(departed[-1]) >= _DEPARTED_BLOCKS:
            if len(departed) == 2:
                self._table.drop_holder(departed.pop(0))
            departed.append(self._table.add_holder())
        self._table.store_from(departed[-1], [holder], labels)


def each(labels: bytes) -> Iterator[bytes]:
    return (labels[at : at + 8] for at in range(0, len(labels), 8))


def selected(labels: bytes, mask: bytes, wanted: int) -> bytes:
    pairs = zip(array("Q", labels), mask, strict=True)
    return array("Q", [label for label, held in pairs if held == wanted]).tobytes()
