"""A copy of the blocks on one tier of one rank, read back as runs."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from kvatlas.events.model import Run, Tier

MAX_RUN = 4096
_RECORD = struct.Struct("<7Q")  # Record in native/table.hpp


class Snapshot(NamedTuple):
    rank: int
    tier: Tier
    records: bytes

    def runs(self) -> Iterator[Run]:
        """Each run comes after the one with its parent, unless that is on another tier or gone."""
        run: Run | None = None
        previous = None
        for label, parent, has_parent, block_hash, key, seed, copies in _RECORD.iter_unpack(
            self.records
        ):
            parent = parent if has_parent else None
            if run is None or parent != previous or len(run.blocks) == MAX_RUN:
                if run is not None:
                    yield run
                run = Run(parent, key, seed, [])
            run.blocks.append((label, block_hash, copies))
            previous = label
        if run is not None:
            yield run
