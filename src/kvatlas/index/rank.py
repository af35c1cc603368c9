"""A `Rank` holds the blocks of one data-parallel rank, by layer group and by tier.

The blocks themselves are in the native table, which calls a set of blocks a *holder* and knows it
by a number. A rank has up to two holders for each pair of a group and a tier.

- Most blocks are *keyed*: the index knows their whole prefix, and so their key.
- The rest are *label-only*: the engine has not said which prefix they continue, so only the
  engine's label identifies them. They are stored under a hash of their last tokens. That hash tells
  a query whether recomputing the engine's labels could find a hit.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator

from kvatlas._native import Table
from kvatlas.events.model import Tier
from kvatlas.index.early_offloads import EarlyOffloads

GroupTier = tuple[int, Tier]
"""This is the number of a layer group, with a tier."""

_EVICTED_BLOCKS_PER_HOLDER = 1 << 14


class Rank:
    """This is the index's copy of one data-parallel rank's prefix cache."""

    def __init__(self, table: Table, number: int) -> None:
        self._table = table
        self.number = number
        self.on_reshape: Callable[[], None] = lambda: None
        """This is called after any change to the rank's holders or its `RankShape`."""
        self.device = table.add_holder()
        """This holder has the keyed blocks of group 0 on the device."""
        self.holders: dict[GroupTier, int] = {(0, Tier.DEVICE): self.device}
        """The holders of keyed blocks are sorted, so each group's fastest tier comes first."""
        self.label_only_holders: dict[GroupTier, int] = {}
        self.tiers = [Tier.DEVICE]
        self.persistent_tiers: set[Tier] = set()
        """A cache reset need not empty these tiers, which belong to vLLM's offloading connector."""
        self.has_media = False
        """Some block of this rank has contained an image or other media."""
        self.adapter_engine_ids: dict[int, set[int]] = {}
        """For each adapter, this has the numbers under which the engine has had it loaded."""
        self.partial_reason: str | None = (
            "the worker stored blocks before the index began to follow it"
        )
        """This says why the engine may hold blocks that the index lacks."""
        self.evicted_holders: list[int] = []
        """These holders have the keys of blocks that have recently left the device."""
        self.early_offloads = EarlyOffloads()
        self._chunk_blocks = 1
        self._kept_through_clear = False

    @property
    def chunk_blocks(self) -> int:
        """The persistent tiers load this many blocks at a time."""
        return self._chunk_blocks

    @chunk_blocks.setter
    def chunk_blocks(self, blocks: int) -> None:
        if blocks != self._chunk_blocks:
            self._chunk_blocks = blocks
            self.on_reshape()

    @property
    def kept_through_clear(self) -> bool:
        """The index kept the persistent tiers through a reset that may have emptied them."""
        return self._kept_through_clear

    @kept_through_clear.setter
    def kept_through_clear(self, kept: bool) -> None:
        if kept != self._kept_through_clear:
            self._kept_through_clear = kept
            self.on_reshape()

    def holder(self, group: int, tier: Tier, *, label_only: bool = False) -> int:
        """Return the holder for a group and a tier, and add it to the table if it is new."""
        holders = self.label_only_holders if label_only else self.holders
        if (group, tier) not in holders:
            holders[group, tier] = self._table.add_holder()
            ordered = sorted(holders.items())
            holders.clear()
            holders.update(ordered)
            self.tiers = sorted({*self.tiers, tier})
            self.on_reshape()
        return holders[group, tier]

    def all_holders(self) -> Iterator[tuple[GroupTier, int]]:
        """Yield each holder with its group and tier, with the holders of keyed blocks first."""
        yield from self.holders.items()
        yield from self.label_only_holders.items()

    def offloaded_blocks(self) -> int:
        """Return the blocks of the first layer group in all tiers but the device."""
        return sum(
            self._table.size(holder)
            for (group, tier), holder in self.all_holders()
            if not group and tier is not Tier.DEVICE
        )

    def holders_with_keys(self) -> list[int]:
        """Return the holders that can give a label's key, including those of recent evictions.

        A label stands for the same prefix in every group and tier.
        """
        return [*self.holders.values(), *self.evicted_holders]

    def lineage(self, label: int) -> tuple[int, int] | None:
        """Return the key and the salt seed that a block's children inherit, if it is known."""
        found = self._table.lineage(self.device, label)
        if found is None:
            for holder in self.holders_with_keys():
                found = self._table.lineage(holder, label)
                if found is not None:
                    break
        return found

    def remove(self, group_tier: GroupTier, labels: bytes) -> int:
        """Remove one copy of each block, and return how many of the blocks were held."""
        table = self._table
        keyed = self.holders.get(group_tier)
        label_only = self.label_only_holders.get(group_tier)
        if keyed is None:
            return 0 if label_only is None else table.remove(label_only, labels)
        if len(self.tiers) > 1 and group_tier[1] is Tier.DEVICE:
            self._remember_evicted(keyed, labels)
        if label_only is None:
            return table.remove(keyed, labels)
        removed = 0
        for label in split_labels(labels):
            if table.remove(keyed, label) or table.remove(label_only, label):
                removed += 1
        return removed

    def size(self) -> int:
        """Return the number of blocks in all groups and tiers."""
        return sum(self._table.size(holder) for _, holder in self.all_holders())

    def clear(self, tiers: Iterable[Tier] = Tier) -> None:
        cleared = set(tiers)
        for (_, tier), holder in self.all_holders():
            if tier in cleared:
                self._table.clear(holder)
        self.forget_evicted()
        self.kept_through_clear = not self.persistent_tiers <= cleared

    def forget_evicted(self) -> None:
        """Drop the keys of recently evicted blocks, so that a late offload cannot restore them."""
        while self.evicted_holders:
            self._table.drop_holder(self.evicted_holders.pop())
            self.on_reshape()

    def close(self) -> None:
        """Give the rank's holders back to the table."""
        self.clear()
        for _, holder in self.all_holders():
            self._table.drop_holder(holder)

    def _remember_evicted(self, holder: int, labels: bytes) -> None:
        """Keep the keys of blocks that leave the device, in two holders that are used in turn.

        An engine announces an offload when the copy is complete. By then it may have evicted the
        device's block, from which the offload takes its key.
        """
        evicted = self.evicted_holders
        if not evicted or self._table.size(evicted[-1]) >= _EVICTED_BLOCKS_PER_HOLDER:
            if len(evicted) == 2:
                self._table.drop_holder(evicted.pop(0))
            evicted.append(self._table.add_holder())
            self.on_reshape()
        self._table.store_from(evicted[-1], [holder], labels)


def split_labels(labels: bytes) -> Iterator[bytes]:
    """Yield the 8 bytes of each packed label."""
    return (labels[start : start + 8] for start in range(0, len(labels), 8))


def select_labels(labels: bytes, mask: bytes, wanted: int) -> bytes:
    """Return the packed labels whose byte in `mask` equals `wanted`."""
    pairs = zip(array("Q", labels), mask, strict=True)
    return array("Q", [label for label, flag in pairs if flag == wanted]).tobytes()
