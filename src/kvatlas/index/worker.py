"""Applying one worker's events.

Invariant: every block filed here is one that the engine holds, under the scope that it really has.
Whatever would put that in doubt makes the index forget or skip, and say why.
"""

from collections.abc import Sequence
from copy import copy

from kvatlas._native import Table
from kvatlas.events.model import FULL_ATTENTION, Batch, MalformedError, Removed, Stored, Tier
from kvatlas.events.vllm import VllmDecoder
from kvatlas.index.answers import Counts, Hit, Match, Status, View
from kvatlas.index.rank import Lookup, Rank
from kvatlas.index.stream import Break
from kvatlas.keys.dynamo import MAX_BLOCK_SIZE, Geometry, SaltScheme, block_chain, published_scope

MAX_RANKS = 1024

# For each engine, why its events cannot be used, if they cannot.
ENGINES: dict[str, str | None] = {
    "vllm": None,
    "kvatlas": None,
    "sglang": None,
    "trtllm": "TensorRT-LLM's events may leave out the adapter and the salt, so they are not used",
}

_HYBRID = "the model has several layer groups, or window or Mamba layers, which are not modelled"
_OFFLOAD = "the worker offloads blocks, and predictions count only those on the device"
_ORPHAN = "blocks continue a parent that the index has missed, so their hits cannot be predicted"
_DEVICE = Tier.DEVICE


class Worker:
    def __init__(
        self, table: Table, scheme: SaltScheme, model: str, block_size: int, engine: str, rank: int
    ) -> None:
        self.model = model
        self.geometry = Geometry(block_size)
        self.ranks: dict[int, Rank] = {}
        self.view = View.PARTIAL
        self.simple: tuple[int, int] | None = None
        """With one rank and one tier: its holder, and a number for all else in its matches."""
        self._table = table
        self._scheme = scheme
        self._default_rank = rank
        self._decoder = VllmDecoder(model)
        self._counts = Counts()
        self._last_seq: int | None = None
        self._unusable = ENGINES[engine]
        self._offloads = False
        self._news: str | None = None

    def feed(self, frames: Sequence[bytes]) -> str | None:
        """Apply one message, and return what an operator should hear about it."""
        try:
            self._apply(self._decoder.decode(frames), frames[2])
        except MalformedError as error:
            self._counts.malformed_messages += 1
            self.forget(f"a malformed message may have held removals ({error})")
        news, self._news = self._news, None
        return news

    def forget(self, reason: str) -> None:
        for rank in self.ranks.values():
            rank.stream.interrupt()
            rank.clear(reason)
        self._report(reason)

    def match(self, lookup: Lookup) -> Match:
        hits: dict[int, Hit] = {}
        cached = longest = 0
        for number, rank in self.ranks.items():
            if (hit := rank.hit(lookup)) is not None:
                hits[number] = hit
                cached = hit.cached_tokens if hit.cached_tokens > cached else cached
                longest = hit.disk if hit.disk > longest else longest
        return Match(cached, longest, self.view, hits)

    def status(self) -> Status:
        blocks = sum(rank.size() for rank in self.ranks.values())
        size = self.geometry.block_size
        return Status(self.view, self._reason(), self._last_seq, size, blocks, copy(self._counts))

    def _reason(self) -> str | None:
        if self._unusable or not self.ranks:
            return self._unusable or "no batch has arrived yet"
        doubts = (rank.doubt for rank in self.ranks.values() if rank.doubt)
        return next(doubts, _OFFLOAD if self._offloads else None)

    def _report(self, news: str | None) -> None:
        """Every change to what `_reason` reads ends here."""
        self._news = news or self._news
        self.view = View.PARTIAL if self._reason() else View.EXACT
        self.simple = None
        if len(self.ranks) == 1 and not self._offloads:
            [(number, rank)] = self.ranks.items()
            self.simple = rank.device, 2 * number + (self.view is View.EXACT)

    def _apply(self, batch: Batch, message: object) -> None:
        number = self._default_rank if batch.rank is None else batch.rank
        rank = self.ranks.get(number) or self._add_rank(number)
        last = rank.stream.last_seq
        if (found := rank.stream.admit(batch.seq, message)) is not None:
            if found is Break.REPEAT:
                return
            self._start_over(rank, found, last, batch.seq)
        self._last_seq = batch.seq
        self._counts.batches += 1
        self._counts.unknown_events += batch.unknown
        for event in batch.events:
            if self._unusable:
                break
            if type(event) is Stored:
                self._store(rank, event)
            elif type(event) is Removed:
                self._remove(rank, event)
            else:
                rank.clear(None)
                self._report(None)

    def _add_rank(self, number: int) -> Rank:
        if len(self.ranks) >= MAX_RANKS:
            raise MalformedError(f"a worker may have at most {MAX_RANKS} ranks")
        rank = self.ranks[number] = Rank(self._table)
        self._report(self._unusable)
        return rank

    def _start_over(self, rank: Rank, found: Break, last: int | None, seq: int) -> None:
        doubt = None
        if found is Break.GAP:
            self._counts.gaps += 1
            doubt = f"batches were lost between {last} and {seq}"
        elif found is Break.RESTART:
            self._counts.restarts += 1
            doubt = f"the engine restarted: batch {seq} came after {last}"
        rank.clear(doubt)
        self._report(doubt)

    def _remove(self, rank: Rank, event: Removed) -> None:
        if event.group:
            self._give_up(_HYBRID)
        elif (holder := rank.holders.get(event.tier)) is not None:
            self._counts.removed_blocks += self._table.remove(holder, event.labels)

    def _store(self, rank: Rank, event: Stored) -> None:
        if event.group or event.kind != FULL_ATTENTION:
            self._give_up(_HYBRID)
            return
        count, filed = len(event.labels) // 8, 0
        if event.tier is not _DEVICE:
            if not self._offloads:
                self._offloads = True
                self._report(_OFFLOAD)
            filed = rank.copy_down(event.labels, event.tier)
        why = "a store had too few tokens for its blocks"
        if count and not filed:
            try:
                filed = self._file(rank, event, count)
            except _UnplacedError as unplaced:
                why = str(unplaced)
        self._counts.stored_blocks += filed
        if filed < count:
            if rank.doubt is None or not self._counts.skipped_blocks:
                rank.doubt = rank.doubt or why
                self._report(why)
            self._counts.skipped_blocks += count - filed

    def _file(self, rank: Rank, event: Stored, count: int) -> int:
        if event.hidden:
            raise _UnplacedError(f"the worker's blocks depend on {event.hidden}")
        scope, after = event.scope, None
        if event.parent is not None:
            # Only a sequence's first block shows its salt, so an unknown parent hides the tenant.
            if (after := rank.lineage(event.parent)) is None:
                raise _UnplacedError(_ORPHAN)
        elif event.tier is not _DEVICE:
            raise _UnplacedError("blocks were offloaded without their salt")
        else:
            scope = published_scope(scope, self._scheme)
        if event.block_size != self.geometry.block_size or event.bigram != self.geometry.bigram:
            self._adopt_geometry(event)
        chain, salt_seed = block_chain(
            event.tokens, scope, event.media, self.geometry, self._scheme, after
        )
        if len(chain) > count:
            raise _UnplacedError("a store left out some of its blocks, without saying which")
        return self._table.store(
            rank.holders[event.tier], event.labels, event.parent, chain, salt_seed
        )

    def _adopt_geometry(self, event: Stored) -> None:
        """The events know best, but keys of two geometries cannot be mixed."""
        sizes = f"{event.block_size} tokens, not {self.geometry.block_size}"
        if any(rank.size() for rank in self.ranks.values()) or not (
            0 < event.block_size <= MAX_BLOCK_SIZE
        ):
            raise _UnplacedError(f"a store had blocks of another shape: {sizes}")
        if event.block_size != self.geometry.block_size:
            self._report(f"the worker's blocks have {sizes}; using the worker's size")
        self.geometry = Geometry(event.block_size, event.bigram)

    def _give_up(self, reason: str) -> None:
        self._unusable = reason
        for rank in self.ranks.values():
            rank.clear(reason)
        self._report(reason)


class _UnplacedError(Exception):
    """A store does not say enough to file its blocks."""
