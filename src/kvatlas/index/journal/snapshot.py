"""Copies of a worker's blocks, read back as runs."""

from collections.abc import Generator, Iterable, Iterator

from msgspec.structs import replace

from kvatlas import _native
from kvatlas._native import Table
from kvatlas.events.model import Layers, Run, Tier, Watermark
from kvatlas.index.layout import PLAIN, UNKNOWN, Layout
from kvatlas.index.rank import Rank

MAX_RUN = 1024

Room = dict[int, _native.Snapshot]
"""Empty ones, by holder."""


def make_room(table: Table, ranks: Iterable[Rank]) -> Generator[bytes, None, Room]:
    """Get the memory for snapshots ready in small steps, with an empty piece after each."""
    holders = [holder for rank in ranks for _, holder in rank.shelves()]
    room = {holder: _native.Snapshot(table.places(holder)) for holder in holders}
    for part in room.values():
        while part.warm():
            yield b""
    return room


class Snapshot:
    def __init__(
        self, table: Table, layout: Layout, root: int, rank: Rank, watermark: Watermark, room: Room
    ) -> None:
        self.rank, self.watermark = rank.number, watermark
        self._root, geometry = root, layout.geometry
        self._groups = [*layout.groups.values()] if layout.hybrid else []
        self._blank = Run(b"", b"", None, Tier.DEVICE, PLAIN, geometry.block_size, geometry.bigram)
        self._blank.lookahead = geometry.lookahead
        self._loaded_as = {
            adapter: sorted(numbers) for adapter, numbers in rank.adapter_ids.items()
        }
        self._parts: list[tuple[Run, _native.Snapshot]] = []
        for (group, tier), holder in rank.shelves():
            part = room.pop(holder) if holder in room else _native.Snapshot(0)
            table.snapshot(holder, root, part)
            layers = layout.groups.get(group) or (Layers(group, UNKNOWN) if group else PLAIN)
            shared = replace(self._blank, tier=tier, layers=layers)
            shared.loose, shared.lasting = (
                rank.loose.get((group, tier)) == holder,
                rank.chunk * (tier in rank.lasting),
            )
            shared.outlasted = tier in rank.lasting and rank.outlasted
            self._parts.append((shared, part))

    def runs(self) -> Iterator[Run]:
        """Once only. Each comes after the one with its parent, if its group and tier hold that."""
        for layers in self._groups:  # that a group exists matters, even if it is empty
            yield replace(self._blank, layers=layers)
        while self._parts:
            shared, part = self._parts.pop(0)
            while (found := part.next_run(MAX_RUN)) is not None:
                run = replace(shared)
                run.labels, run.hashes, parent, key, run.salt_seed, run.adapter, run.copies = found
                if parent is not None and not run.loose:
                    run.parent, run.key = parent, key ^ self._root
                run.loaded_as = self._loaded_as.pop(run.adapter, ())
                yield run
