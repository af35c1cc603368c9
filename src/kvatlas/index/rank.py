"""The blocks of one data-parallel rank, group by group and tier by tier."""

from msgspec import Struct

from kvatlas._native import Chain, Table
from kvatlas.events.model import Tier
from kvatlas.index.answers import Hit, Match


class Lookup(Struct, gc=False):
    """One query, cut into blocks of one size."""

    chain: Chain
    leading: list[int]
    """For each holder, how many of the first blocks it has."""
    block_size: int
    reusable: int
    """How many blocks an engine may take from its cache."""
    shared: dict[tuple[int, int], Match]


class Rank:
    __slots__ = ("_table", "device", "doubt", "holders", "number", "tiers")

    def __init__(self, table: Table, number: int) -> None:
        self._table, self.number = table, number
        self.device = table.add_holder()
        self.tiers = {Tier.DEVICE: self.device}
        """The first group's holders, fastest first."""
        self.holders = {(0, Tier.DEVICE): self.device}
        self.doubt: str | None = "the worker stored blocks before the index began to follow it"
        """Why the engine may hold blocks that are not here."""

    def holder(self, group: int, tier: Tier) -> int:
        if (group, tier) not in self.holders:
            self.holders = dict(
                sorted({**self.holders, (group, tier): self._table.add_holder()}.items())
            )
            self.tiers = {
                tier: holder for (group, tier), holder in self.holders.items() if not group
            }
        return self.holders[group, tier]

    def lineage(self, label: int) -> tuple[int, int] | None:
        """What a block's children take from it. A label means the same in every group and tier."""
        found = self._table.lineage(self.device, label)
        if found is None:
            for holder in self.holders.values():
                found = found or self._table.lineage(holder, label)
        return found

    def hit(self, lookup: Lookup) -> Hit | None:
        device = host = disk = lookup.leading[self.device]
        if len(self.tiers) > 1:
            for tier, holder in self.tiers.items():
                disk = self._table.reach(holder, lookup.chain, disk)
                if tier <= Tier.HOST:
                    host = disk
        if not disk:
            return None
        size = lookup.block_size
        cached = device if device < lookup.reusable else lookup.reusable
        return Hit(cached * size, device * size, host * size, disk * size)

    def size(self) -> int:
        return sum(self._table.size(holder) for holder in self.holders.values())

    def clear(self, doubt: str | None) -> None:
        for holder in self.holders.values():
            self._table.clear(holder)
        self.doubt = doubt

    def close(self) -> None:
        for holder in self.holders.values():
            self._table.drop_holder(holder)
