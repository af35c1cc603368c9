"""One worker in the index: its ranks, each with a stream, and what they add up to."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from copy import copy

from kvatlas._native import Table
from kvatlas.engines.adapter import EngineAdapter
from kvatlas.events.model import Batch, MalformedError, Removed
from kvatlas.index.answers import Counts, Hit, Match, Status, View
from kvatlas.index.event_applier import EventApplier
from kvatlas.index.journal.snapshot import Room, Snapshot
from kvatlas.index.lookup import Lookup
from kvatlas.index.predictor import Predictor, plain_hit
from kvatlas.index.rank import Rank
from kvatlas.index.recovery.sources import Source
from kvatlas.index.recovery.stream import Stream
from kvatlas.index.trtllm import TrtllmPredictor
from kvatlas.keys.dynamo import SaltScheme, prompt_chain
from kvatlas.scope import Prompt

MAX_RANKS = 1024


class WorkerIndex:
    def __init__(
        self,
        table: Table,
        scheme: SaltScheme,
        model: str,
        block_size: int,
        match_unit: int | None,
        engine: EngineAdapter,
        rank: int,
        sources: Collection[Source],
        on_change: Callable[[], None],
    ) -> None:
        rules = engine.cache_rules
        self._on_change = on_change
        self._disconnections = 0
        self.model, self.scheme = model, scheme
        self.filer = EventApplier(table, scheme, model, block_size, self._report, rules, match_unit)
        self.layout = self.filer.layout
        predictor = TrtllmPredictor if rules.scope_only_in_hashes else Predictor
        self._predictor, self._engine = predictor(table, self.layout, rules), engine
        self.view = View.PARTIAL
        self.simple: tuple[int, int] | None = None
        """With one rank, group and tier: its holder, and a number for all else in its matches."""
        self._default_rank, self._decoder = rank, engine.decoder(model)
        self._news: str | None = None
        self._adapters: dict[str, tuple[str | None, int]] = {}
        self._dropped: dict[tuple[Rank, str], list[Removed]] = {}
        self._visible: list[Stream] = []
        self.main = Stream(self.filer.add_rank(rank), self.filer, sources, self._report)
        """The one that sources and peers speak of. The first live batch gives its number."""
        self._streams: dict[int, Stream] = {}
        self._newest = self.main
        self._report(None)

    @property
    def streams(self) -> Collection[Stream]:
        return self._streams.values() or (self.main,)

    @property
    def block_size(self) -> int:
        return self.layout.geometry.block_size

    @property
    def counts(self) -> Counts:
        """The live counters of the worker's event streams. `status` returns a copy."""
        return self.filer.counts

    @property
    def layout_problem(self) -> str | None:
        """Why the worker's layer groups allow no prediction, if that is so."""
        return self.layout.obstacle

    @property
    def has_recovery_sources(self) -> bool:
        return bool(self.main.sources)

    @property
    def resets(self) -> int:
        """How often the worker may have lost its whole cache: restarts, clears and disconnects."""
        return self.filer.counts.restarts + self.filer.clears + self._disconnections

    def start_empty(self) -> None:
        """Declare that the worker's cache is empty, so that its view is exact from the start."""
        self.main.start_empty()

    def apply(self, batch: Batch) -> None:
        """Apply a live batch that is already decoded, for a worker with one rank."""
        self.main.live(batch)

    def feed(self, frames: Sequence[bytes]) -> str | None:
        """Apply one live message, and return what an operator should hear about it."""
        try:
            batch = self._decoder.decode(frames)
            number = self._default_rank if batch.rank is None else batch.rank
            stream = self._newest = self._streams.get(number) or self._add_stream(number, batch)
        except MalformedError as error:
            split_events = self._engine.split_polled_events
            if len(frames) == 1 and split_events is not None:
                with contextlib.suppress(MalformedError):
                    news = [self.feed(message) for message in [*split_events(frames[0])]]
                    return next(filter(None, news), None)
            self.filer.counts.malformed_messages += 1
            seq = int.from_bytes(frames[1]) if len(frames) == 3 and len(frames[1]) == 8 else None
            for stream in self.streams:
                stream.unreadable(f"a malformed message may have held removals ({error})", seq)
        else:
            stream.live(batch)
        return self._news and self.take_news()

    def decode_replayed(self, frames: Sequence[bytes]) -> Batch:
        try:
            return self._decoder.decode(frames)
        except MalformedError:
            self.filer.counts.malformed_messages += 1
            return Batch(int.from_bytes(frames[1]), None, (), lost=True)

    def takes_journal_of(self, rank: int) -> bool:
        """Other engines' streams have one rank each, whatever number it was registered with."""
        return not self._engine.cache_rules.ranks_share_stream or rank == self.main.rank.number

    def take_news(self) -> str | None:
        news, self._news = self._news, None
        return news

    def disconnected(self, reason: str) -> None:
        self._disconnections += 1
        for stream in self.streams:
            stream.disconnected(reason)

    def match(self, lookup: Lookup) -> Match:
        hits: dict[int, Hit] = {}
        cached, longest, view = 0, 0, self.view
        for stream in self._visible:
            hit, certain = self._predictor.hit(stream.rank, lookup)
            if not certain and view is View.EXACT:
                view = View.PARTIAL
            if hit is not None:
                hits[stream.rank.number] = hit
                cached = hit.cached_tokens if hit.cached_tokens > cached else cached
                longest = hit.disk if hit.disk > longest else longest
        return Match(cached, longest, view, hits)

    def hit_on_any_rank(self, lookup: Lookup) -> tuple[Hit | None, View]:
        """Return the hit that a request gets whichever rank the engine chooses, and the view."""
        match = self.match(lookup)
        ranks = len(self.streams)
        if ranks == 1:
            return next(iter(match.ranks.values()), None), match.view
        if len(match.ranks) < ranks:
            return None, View.PARTIAL
        return min(match.ranks.values(), key=lambda hit: hit.cached_tokens), View.PARTIAL

    def simple_match(self, lookup: Lookup, blocks: int) -> Match:
        """The same as `match`, for a worker that is `simple` and has so many leading blocks."""
        if not blocks:
            return Match(0, 0, self.view, {})
        hit = plain_hit(lookup, blocks)
        return Match(hit.cached_tokens, hit.disk, self.view, {self._visible[0].rank.number: hit})

    def drops(self) -> int:
        return self.filer.counts.removed_blocks + self.filer.clears

    def correct(self, prompt: Prompt, reported: int, predicted: int, drops: int) -> bool:
        """The engine has just computed the blocks in question, and may have announced that.

        So a copy too many is all that is certain. If the stream has removed something since the
        prediction, that may explain the miss, and a single copy is believed.

        Return whether such evictions fully explain the miss, so that the prediction was right.
        """
        geometry, copies = self.layout.geometry, 1 if drops == self.drops() else 2
        corrected_before = self.counts.corrected_blocks
        chain = prompt_chain(prompt, geometry, self.scheme)
        start, end = reported // geometry.block_size, predicted // geometry.block_size
        for stream in self._visible:
            self.filer.disprove(stream.rank, chain, start, end, copies)
        # It may have been reloaded, and the block by which events would show that has just gone.
        if prompt.scope.adapter is not None and not reported and copies == 1:
            self.drop_adapter(prompt.scope.adapter.name)
        return copies == 2 and self.counts.corrected_blocks == corrected_before

    def drop_adapter(self, name: str) -> None:
        """For a reload that no event has shown, and that a journal therefore does not know of."""
        for rank in self.filer.ranks:
            self._dropped[rank, name] = self.filer.drop_adapter(rank, name)

    def adapter_has(self, name: str, path: str | None) -> None:
        """Call it regularly. Events may show a reload sooner, and then its blocks are new."""
        before, drops = self._adapters.get(name, (path, 0))
        if path != before and drops == self.filer.reloads[name]:
            self.drop_adapter(name)
        self._adapters[name] = path, self.filer.reloads[name]

    def status(self) -> Status:
        blocks = sum(stream.rank.size() for stream in self.streams if stream.blocked is None)
        stream, size = self._newest, self.layout.geometry.block_size
        last = (
            stream.seen.seq
            if stream.last is None and stream.seen and not stream.sources
            else stream.last
        )
        last_seq = None if last is None or last < 0 else last
        return Status(self.view, self._reason(), last_seq, size, blocks, copy(self.filer.counts))

    def snapshots(self, room: Room | None = None) -> list[Snapshot]:
        """Of the ranks that are not blocked."""
        return [
            self.filer.snapshot(stream.rank, stream.watermark(), room)
            for stream in self.streams
            if stream.blocked is None
        ]

    def close(self) -> None:
        self.disconnected("the worker is no longer followed")
        for rank in self.filer.ranks:
            rank.close()
        self.filer.ranks.clear()

    def _reason(self) -> str | None:
        if why := self.layout.obstacle:
            return why
        for stream in self.streams:
            if stream.blocked is None and stream.last is None and stream.seen is None:
                return "no batch has arrived yet"
            if why := stream.blocked or stream.rank.doubt:
                return why
        return self.layout.caveat

    def _report(self, news: str | None) -> None:
        """Every change to what `_reason` reads ends here."""
        self._news, streams = news or self._news, self.streams
        self.view = View.PARTIAL if self._reason() else View.EXACT
        if any(stream.blocked is not None and stream.hopeful for stream in streams):
            self.view = View.RECOVERING
        before, self._visible = self._visible, [s for s in streams if s.blocked is None]
        for (rank, _), removals in self._dropped.items():
            if any(stream.rank is rank and stream not in before for stream in self._visible):
                self.filer.apply(rank, removals)  # a recovery may have brought them back
                rank.forget_departed()
        self.simple = None
        if len(self._visible) == len(streams) == 1 and not self.layout.hybrid:
            rank = self._visible[0].rank
            rules = self._engine.cache_rules
            needs_labels = rules.compares_whole_scope or rules.scope_only_in_hashes
            if len(rank.tiers) == 1 and not needs_labels:
                self.simple = rank.device, 2 * rank.number + (self.view is View.EXACT)
        self._on_change()

    def _add_stream(self, number: int, batch: Batch) -> Stream:
        if batch.interleaved and not self._streams and number != self._default_rank:
            self._add_stream(self._default_rank, batch)  # the sources speak of that one
        if len(self._streams) >= MAX_RANKS:
            raise MalformedError(f"a worker may have at most {MAX_RANKS} ranks")
        stream = self.main
        if self._streams:
            stream = Stream(self.filer.add_rank(number), self.filer, (), self._report)
        self._streams[number], stream.rank.number = stream, number
        self._report(None)
        return stream
