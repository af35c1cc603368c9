"""`WorkerIndex` is one worker's part of the index: its ranks, their streams, and its view."""

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from copy import copy
from functools import partial

from kvatlas._native import Table
from kvatlas.engines.adapter import EngineAdapter
from kvatlas.events.model import MAMBA, Batch, MalformedError, Removed
from kvatlas.index.answers import Counts, Status, View
from kvatlas.index.event_applier import EventApplier
from kvatlas.index.journal.snapshot import RankSnapshot
from kvatlas.index.rank import Rank
from kvatlas.index.rank_shape import RankShape
from kvatlas.index.recovery.sources import RecoverySourceKind
from kvatlas.index.recovery.stream import EventStream
from kvatlas.index.worker_blocks import WorkerBlocks
from kvatlas.keys.dynamo import SaltScheme, prompt_chain
from kvatlas.scope import Prompt

MAX_RANKS = 1024
NO_BATCH_YET = "no batch has arrived yet"


class WorkerIndex:
    """This decodes one worker's messages, and passes each to its rank's stream.

    `blocks` and `layout` are for the `index` package only.
    """

    def __init__(
        self,
        table: Table,
        scheme: SaltScheme,
        *,
        model: str,
        block_size: int,
        match_unit: int | None,
        engine: EngineAdapter,
        rank: int,
        sources: Collection[RecoverySourceKind],
        on_change: Callable[["WorkerIndex"], None],
    ) -> None:
        rules = engine.cache_rules
        self.model = model
        self.scheme = scheme
        self.view = View.PARTIAL
        self.labels_recomputable = False
        """A label that the index recomputed has matched one of the worker's at least once."""
        self.blocks = WorkerBlocks(table, model, block_size, self._refresh, rules, match_unit)
        self.layout = self.blocks.layout
        self._applier = EventApplier(self.blocks, scheme)
        self._engine = engine
        self._decoder = engine.decoder(model)
        self._default_rank = rank
        self._on_change = on_change
        self._disconnections = 0
        self._warning: str | None = None
        self._adapter_paths: dict[str, tuple[str | None, int]] = {}
        """For each adapter, this has its path and its count of drops at the last check."""
        self._adapter_removals: dict[tuple[Rank, str], list[Removed]] = {}
        """These removals dropped adapters without an event, so they are repeated after recovery."""

        self.main_stream = self._new_stream(rank, sources)
        """Recovery sources and peers serve this stream. The first live batch gives its rank."""
        self.id = self.main_stream.rank.device
        """The native core knows the worker by this number."""
        self._streams_by_rank: dict[int, EventStream] = {}
        self._unblocked_streams: list[EventStream] = []
        self._last_fed_stream = self.main_stream
        self._refresh(None)

    @property
    def rank_count(self) -> int:
        """Return how many data-parallel ranks the events have shown, which is at least 1."""
        return len(self._streams)

    @property
    def block_size(self) -> int:
        return self.layout.block_spec.block_size

    @property
    def counts(self) -> Counts:
        """Return the live counters of the worker's event streams. `status` returns a copy."""
        return self.blocks.counts

    @property
    def layout_problem(self) -> str | None:
        """Return why the worker's layer groups allow no prediction, if that is so."""
        return self.layout.problem

    @property
    def has_recurrent_state(self) -> bool:
        """Whether the worker's events have shown a layer group with Mamba-like state."""
        return any(layers.kind == MAMBA for layers in self.layout.groups.values())

    @property
    def has_recovery_sources(self) -> bool:
        return bool(self.main_stream.sources)

    @property
    def resets(self) -> int:
        """Count the restarts, clears and disconnects, each of which may have emptied the cache."""
        return self.counts.restarts + self.blocks.clears + self._disconnections

    def is_at_window_edge(self, tokens: int) -> bool:
        """Tell whether a block leaves a sliding window with the last of so many tokens."""
        for layers in self.layout.groups.values():
            outside = tokens - (layers.window or math.inf) + 1
            if outside > 0 and outside % self.layout.block_size_of(layers) == 0:
                return True
        return False

    def start_empty(self) -> None:
        """Declare that the worker's cache is empty, so that its view is exact from the start."""
        self.main_stream.start_empty()

    def apply(self, batch: Batch) -> None:
        """Apply a live batch that is already decoded, for a worker with one rank."""
        self.main_stream.on_live_batch(batch)

    def feed(self, frames: Sequence[bytes]) -> str | None:
        """Apply one live message, and return a warning for the log if there is one."""
        try:
            batch = self._decoder.decode(frames)
            rank = self._default_rank if batch.rank is None else batch.rank
            stream = self._streams_by_rank.get(rank)
            if stream is None:
                stream = self._add_stream(rank, batch)
        except MalformedError as error:
            return self._feed_undecodable(frames, error)
        self._last_fed_stream = stream
        stream.on_live_batch(batch)
        return None if self._warning is None else self.take_warning()

    def decode_replayed(self, frames: Sequence[bytes]) -> Batch:
        """Decode a replayed message. A malformed message becomes a batch that is marked as lost."""
        try:
            return self._decoder.decode(frames)
        except MalformedError:
            self.counts.malformed_messages += 1
            return Batch(int.from_bytes(frames[1]), None, (), lost=True)

    def accepts_journal_of(self, rank: int) -> bool:
        """Tell whether the journal of a rank can be that of the main stream.

        The number matters only if the engine's ranks share a stream. Any other stream carries a
        single rank, whatever number it was registered with.
        """
        if not self._engine.cache_rules.ranks_share_stream:
            return True
        return rank == self.main_stream.rank.number

    def take_warning(self) -> str | None:
        """Return the newest warning for the log, unless it has been returned already."""
        warning = self._warning
        self._warning = None
        return warning

    def on_connect(self) -> None:
        """Note that the engine can be reached, so that recovery may resume."""
        self.main_stream.on_connect()

    def on_disconnect(self, reason: str) -> None:
        """Hide or drop the worker's blocks, because messages may have been lost."""
        self._disconnections += 1
        for stream in self._streams:
            stream.on_disconnect(reason)

    def visible_ranks(self) -> list[Rank]:
        """Return the ranks whose blocks queries may see, which leaves out those that recover."""
        return [stream.rank for stream in self._unblocked_streams]

    def shape_of(self, rank: Rank) -> RankShape:
        return RankShape.of(rank, self.layout, self._engine.cache_rules, self.labels_recomputable)

    def offloaded_tokens(self) -> int:
        """Return the tokens that the slower tiers hold of the first layer group."""
        return self.block_size * sum(rank.offloaded_blocks() for rank in self.blocks.ranks)

    def drops(self) -> int:
        """Return a number that rises whenever the worker evicts blocks or is cleared."""
        return self.blocks.counts.removed_blocks + self.blocks.clears

    def correct(self, prompt: Prompt, reported: int, predicted: int, drops: int) -> bool:
        """Remove one copy of each block that was predicted as a hit and reported as a miss.

        Only one copy is removed, because the engine has just computed these blocks and may have
        announced them again. `drops` is what `drops()` returned at the time of the prediction. If
        the worker has evicted anything since then, blocks with a single copy are kept, because
        the eviction may explain the miss.

        Return whether such evictions fully explain the miss, so that the prediction was right.
        """
        evicted_since = drops != self.drops()
        min_copies = 2 if evicted_since else 1
        corrected_before = self.counts.corrected_blocks
        chain = prompt_chain(prompt, self.layout.block_spec, self.scheme)
        start = reported // self.block_size
        end = predicted // self.block_size
        for stream in self._unblocked_streams:
            self.blocks.remove_mispredicted(stream.rank, chain, start, end, min_copies)
        # The adapter may have been reloaded. Events would show that by storing the first block
        # under a new label, but the old first block has just been removed.
        if prompt.scope.adapter is not None and not reported and not evicted_since:
            self.drop_adapter(prompt.scope.adapter.name)
        return evicted_since and self.counts.corrected_blocks == corrected_before

    def drop_adapter(self, name: str) -> None:
        """Drop an adapter's blocks after a reload that no event, and so no journal, has shown."""
        for rank in self.blocks.ranks:
            self._adapter_removals[rank, name] = self.blocks.drop_adapter(rank, name)

    def adapter_has(self, name: str, path: str | None) -> None:
        """Note the path that the worker lists for an adapter, and drop its blocks if that is new.

        Call this regularly. If events have shown the reload since the last call, the adapter's
        blocks are already those of the new weights, and are kept.
        """
        old_path, old_drops = self._adapter_paths.get(name, (path, 0))
        if path != old_path and old_drops == self.blocks.adapter_drops[name]:
            self.drop_adapter(name)
        self._adapter_paths[name] = (path, self.blocks.adapter_drops[name])

    def status(self) -> Status:
        blocks = sum(
            stream.rank.size() for stream in self._streams if stream.blocked_reason is None
        )
        return Status(
            view=self.view,
            reason=self._inexact_reason(),
            last_seq=self._last_seq(),
            block_size=self.block_size,
            blocks=blocks,
            counts=copy(self.counts),
        )

    def snapshots(self) -> list[RankSnapshot]:
        """Take a snapshot of each rank whose stream is not blocked."""
        return [
            self.blocks.snapshot(stream.rank, stream.watermark())
            for stream in self._streams
            if stream.blocked_reason is None
        ]

    def close(self) -> None:
        self.on_disconnect("the worker is no longer followed")
        for rank in self.blocks.ranks:
            rank.close()
        self.blocks.ranks.clear()

    @property
    def _streams(self) -> Collection[EventStream]:
        """Return each rank's stream. Before the first live batch, there is only the main stream."""
        return self._streams_by_rank.values() or (self.main_stream,)

    def _new_stream(self, number: int, sources: Collection[RecoverySourceKind]) -> EventStream:
        rank = self.blocks.add_rank(number)
        rank.on_reshape = partial(self._on_change, self)
        return EventStream(rank, self._applier, sources, self._refresh)

    def _add_stream(self, rank: int, batch: Batch) -> EventStream:
        """Return a stream for a new rank. The worker's first rank takes over the main stream."""
        if batch.interleaved and not self._streams_by_rank and rank != self._default_rank:
            # The recovery sources serve the default rank, so that rank must get the main stream.
            self._add_stream(self._default_rank, batch)
        if len(self._streams_by_rank) >= MAX_RANKS:
            raise MalformedError(f"a worker may have at most {MAX_RANKS} ranks")
        if self._streams_by_rank:
            stream = self._new_stream(rank, ())
        else:
            stream = self.main_stream
            stream.rank.number = rank
        self._streams_by_rank[rank] = stream
        self._refresh(None)
        return stream

    def _feed_undecodable(self, frames: Sequence[bytes], error: MalformedError) -> str | None:
        """Feed the events of a polled answer one by one, or else count the message as malformed."""
        split_events = self._engine.split_polled_events
        if len(frames) == 1 and split_events is not None:
            with contextlib.suppress(MalformedError):
                messages = list(split_events(frames[0]))
                warnings = [self.feed(message) for message in messages]
                return next(filter(None, warnings), None)
        self.counts.malformed_messages += 1
        has_seq = len(frames) == 3 and len(frames[1]) == 8
        seq = int.from_bytes(frames[1]) if has_seq else None
        for stream in self._streams:
            stream.on_malformed(f"a malformed message may have held removals ({error})", seq)
        return self.take_warning()

    def _last_seq(self) -> int | None:
        stream = self._last_fed_stream
        seq = stream.last_seq
        if seq is None and stream.newest_live is not None and not stream.sources:
            seq = stream.newest_live.seq
        return None if seq is None or seq < 0 else seq

    def _inexact_reason(self) -> str | None:
        """Return why the view is not exact. Every change to what this reads calls `_refresh`."""
        if self.layout.problem:
            return self.layout.problem
        for stream in self._streams:
            unstarted = stream.last_seq is None and stream.newest_live is None
            if stream.blocked_reason is None and unstarted:
                return NO_BATCH_YET
            reason = stream.blocked_reason or stream.rank.partial_reason
            if reason:
                return reason
        return self.layout.partial_reason

    def _refresh(self, warning: str | None) -> None:
        """Recompute the view and all else that queries read, and keep a warning for the log."""
        if warning:
            self._warning = warning
        streams = self._streams
        self.view = View.PARTIAL if self._inexact_reason() else View.EXACT
        if any(stream.blocked_reason is not None and stream.recovering for stream in streams):
            self.view = View.RECOVERING
        unblocked_before = self._unblocked_streams
        self._unblocked_streams = [stream for stream in streams if stream.blocked_reason is None]
        for stream in self._unblocked_streams:
            if stream not in unblocked_before:
                self._repeat_adapter_removals(stream.rank)
        self._on_change(self)

    def _repeat_adapter_removals(self, rank: Rank) -> None:
        """Remove the blocks of dropped adapters again, since a recovery may have restored them."""
        for (dropped_from, _), removals in self._adapter_removals.items():
            if dropped_from is rank:
                self._applier.apply(rank, removals)
                rank.forget_evicted()
