"""A `RankSnapshot` keeps a rank's blocks as they were at one moment, for a dump to read slowly."""

from collections.abc import Iterator

from msgspec.structs import replace

from kvatlas._native import Snapshot, Table
from kvatlas.events.model import Layers, Run, Watermark
from kvatlas.index.cache_layout import DEFAULT_LAYERS, UNKNOWN_KIND, CacheLayout
from kvatlas.index.rank import Rank

MAX_RUN = 1024
"""A run in a dump has at most this many blocks."""


class RankSnapshot:
    """This has one rank's blocks at the position `watermark` in its stream.

    A block is copied only if it changes while the snapshot exists. Until the snapshot has been read
    or dropped, the memory of the rank's blocks is not given back.
    """

    def __init__(
        self, table: Table, layout: CacheLayout, model_root: int, rank: Rank, watermark: Watermark
    ) -> None:
        self.rank = rank.number
        self.watermark = watermark
        self._model_root = model_root
        self._groups = [*layout.groups.values()] if layout.hybrid else []
        self._empty_run = Run(
            labels=b"",
            hashes=b"",
            parent=None,
            block_size=layout.block_spec.block_size,
            bigram=layout.block_spec.bigram,
            lookahead=layout.block_spec.lookahead,
        )
        self._adapter_engine_ids = {
            adapter: sorted(engine_ids) for adapter, engine_ids in rank.adapter_engine_ids.items()
        }
        self._holders: list[tuple[Run, Snapshot]] = []
        """For each holder, this has the fields that all its runs share, and its blocks."""
        for (group, tier), holder in rank.all_holders():
            default_layers = Layers(group, UNKNOWN_KIND) if group else DEFAULT_LAYERS
            layers = layout.groups.get(group, default_layers)
            template = replace(self._empty_run, tier=tier, layers=layers)
            template.loose = rank.label_only_holders.get((group, tier)) == holder
            if tier in rank.persistent_tiers:
                template.lasting = rank.chunk_blocks
                template.outlasted = rank.kept_through_clear
            self._holders.append((template, table.snapshot(holder, model_root)))

    def runs(self) -> Iterator[Run]:
        """Yield the blocks as runs. This consumes the snapshot, so it can be called only once.

        A run comes after the run that has its parent, if the same group and tier hold the parent.
        """
        for layers in self._groups:  # A reader must learn of every group, even if it is empty.
            yield replace(self._empty_run, layers=layers)
        while self._holders:
            template, blocks = self._holders.pop(0)
            while (found := blocks.next_run(MAX_RUN)) is not None:
                run = replace(template)
                run.labels, run.hashes, parent, key, run.salt_seed, run.adapter, run.copies = found
                if parent is not None and not run.loose:
                    run.parent = parent
                    run.key = key ^ self._model_root
                run.loaded_as = self._adapter_engine_ids.pop(run.adapter, ())
                yield run
