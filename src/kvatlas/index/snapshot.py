"""A copy of one rank's blocks, read back as runs."""

from collections.abc import Iterator
from typing import NamedTuple

from kvatlas import _native
from kvatlas.events.model import Layers, Run, Tier, Watermark
from kvatlas.keys.dynamo import Geometry

MAX_RUN = 1024

Room = dict[int, _native.Snapshot]
"""Empty ones, by holder."""


class Snapshot(NamedTuple):
    rank: int
    watermark: Watermark
    geometry: Geometry
    root: int
    parts: list[tuple[Layers, Tier, _native.Snapshot]]

    def runs(self) -> Iterator[Run]:
        """Once only. Each comes after the one with its parent, if its group and tier hold that."""
        size, bigram = self.geometry.block_size, self.geometry.bigram
        while self.parts:
            layers, tier, part = self.parts.pop(0)
            empty = True
            while (found := part.next_run(MAX_RUN)) is not None:
                labels, hashes, parent, key, seed, copies = found
                anchor, empty = None if parent is None else key ^ self.root, False
                yield Run(labels, hashes, parent, tier, layers, size, bigram, anchor, seed, copies)
            if empty and tier is Tier.DEVICE and layers != Layers():
                yield Run(b"", b"", None, tier, layers)  # that the group exists matters too
