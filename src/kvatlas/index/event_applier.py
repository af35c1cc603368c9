"""Applying one worker's events, live or recovered, to its ranks.

Invariant: every block filed here is one that the engine holds, under the scope that it really has.
Whatever would put that in doubt makes the index keep just the label, or skip it and say why.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence

from kvatlas._native import Chain, Table
from kvatlas.engines import DEFAULT_ENGINE
from kvatlas.engines.adapter import CacheRules
from kvatlas.events.model import (
    FULL_ATTENTION,
    Event,
    Hashed,
    Layers,
    Removed,
    Run,
    Stored,
    Tier,
    Watermark,
)
from kvatlas.index.answers import Counts
from kvatlas.index.deferred_stores import Waiting
from kvatlas.index.journal.recorder import Recorder
from kvatlas.index.journal.snapshot import Room, Snapshot, make_room
from kvatlas.index.layout import PLAIN, UNKNOWN, Layout
from kvatlas.index.lookup import UNKNOWN_TAIL, tail_hashes
from kvatlas.index.rank import Rank, each, selected
from kvatlas.keys.dynamo import (
    MAX_BLOCK_SIZE,
    BlockSpec,
    SaltScheme,
    adapter_id,
    block_chain,
    model_root,
    published_scope,
)
from kvatlas.scope import Adapter

_ORPHAN = "blocks continue a parent that the index has missed, so their hits cannot be predicted"
_LEFT_OUT = "a store left out some of its blocks, without saying which"
_OVERLAP = "only some depend on the token after them (speculative decoding)"
_DEVICE = Tier.DEVICE
_MAX_ADAPTERS = 1 << 16


class _UnplacedError(Exception):
    """A store does not say enough to file its blocks."""


class EventApplier:
    """`report` is called, with any news for an operator, whenever the view may have changed."""

    def __init__(
        self,
        table: Table,
        scheme: SaltScheme,
        model: str,
        block_size: int,
        report: Callable[[str | None], None],
        rules: CacheRules = DEFAULT_ENGINE.cache_rules,
        match_unit: int | None = None,
    ) -> None:
        self.layout, self.counts = Layout(block_size, match_unit, rules, report), Counts()
        self.ranks: list[Rank] = []
        self.clears = 0
        self.reloads: Counter[str] = Counter()
        """How often each adapter's blocks have been dropped."""
        self._table, self._scheme, self._root = table, scheme, model_root(model)
        self._report, self._rules = report, rules
        self._recorder: Recorder | None = None

    def add_rank(self, number: int) -> Rank:
        self.ranks.append(Rank(self._table, number))
        return self.ranks[-1]

    def apply(self, rank: Rank, events: Sequence[Event | Run]) -> None:
        layout, waiting = self.layout, None
        for event in events:
            if type(event) is Stored:
                if (
                    layout.plain
                    and not (event.group or event.tier or event.groups)
                    and event.kind is FULL_ATTENTION
                    and event.block_size == layout.geometry.block_size
                ):
                    self._store_chain(rank, rank.device, event)
                    continue
                if waiting is None:
                    waiting = Waiting()
                    self._survey(events)
                if not self._store(rank, event, last=False):
                    waiting.add(event)
            elif type(event) is Removed:
                if waiting is None or not waiting.delays(event):
                    self._remove(rank, event)
            elif type(event) is Run:
                self._store_run(rank, event)
            else:
                self._finish(rank, waiting)
                waiting = None
                self._cleared(rank)
                if self._recorder is not None:
                    self._recorder.events.append(event)  # type: ignore[arg-type]
        if waiting is not None:
            self._finish(rank, waiting)

    def apply_recording(self, rank: Rank, events: Sequence[Event | Run]) -> list[Hashed]:
        """Also returns them as a journal keeps them."""
        self._recorder = recorder = Recorder(self._table, self.layout, self._root)
        try:
            self.apply(rank, events)
        finally:
            self._recorder = None
        return recorder.events

    def clear(self, rank: Rank, doubt: str | None, tiers: set[Tier] | None = None) -> None:
        rank.clear(tiers or Tier)
        rank.doubt = doubt
        self.clears += 1
        if self._rules.only_windows and not any(one.size() for one in self.ranks):
            self.layout.forget_groups()  # a new life may have other windows, which name them
        self._report(None)

    def doubt(self, rank: Rank, why: str) -> None:
        if rank.doubt is None:
            rank.doubt = why
            self._report(why)

    def disprove(self, rank: Rank, chain: Chain, start: int, end: int, copies: int) -> None:
        """Take a copy from those blocks of a chain that have at least `copies`."""
        for holder in rank.holders.values():
            labels = self._table.labels_of(holder, chain, start, end, copies)
            if removed := self._table.remove(holder, labels):
                self.counts.corrected_blocks += removed
                self.doubt(rank, "the engine reported a miss where its events promised a hit")

    def drop_adapter(self, rank: Rank, name: str) -> list[Removed]:
        """It has other weights now, so the engine cannot use its blocks, though it keeps them."""
        self.reloads[name] += 1
        held = ((at, self._table.tagged(h, adapter_id(name))) for at, h in rank.holders.items())
        removals = [Removed(labels, tier, group) for (group, tier), labels in held if labels]
        for removal in removals:
            self._remove(rank, removal)
        rank.forget_departed()
        return removals

    def anticipate(self, rank: Rank, *, growing: bool) -> None:
        """Call it between the pieces of a recovery, to shorten the pauses as its tables grow."""
        for holder in rank.holders.values():
            self._table.anticipate(holder, growing)

    def make_room(self) -> Generator[bytes, None, Room]:
        return make_room(self._table, self.ranks)

    def snapshot(self, rank: Rank, watermark: Watermark, room: Room | None = None) -> Snapshot:
        return Snapshot(self._table, self.layout, self._root, rank, watermark, room or {})

    def _survey(self, events: Sequence[Event | Run]) -> None:
        """What one store means depends on the kinds of groups in the rest of its batch."""
        self._admit_plain()
        for event in events:
            if type(event) is Stored and (event.tier is _DEVICE or self._rules.only_windows):
                self.layout.learn_kind(event)

    def _admit_plain(self) -> None:
        """Plain stores take a short cut past the layout."""
        seen = self.counts.stored_blocks + self.counts.skipped_blocks
        if not self.layout.groups and seen and not self._rules.only_windows:
            self.layout.learn(PLAIN)

    def _has_group(self, group: int) -> bool:
        """For an event that does not state its group's kind."""
        if group not in self.layout.groups:
            self._admit_plain()
            self.layout.learn(Layers(group, UNKNOWN) if group or self.layout.hybrid else PLAIN)
        return group in self.layout.groups

    def _finish(self, rank: Rank, waiting: Waiting | None) -> None:
        if waiting is not None:
            for store in waiting.stores():
                self._store(rank, store, last=True)
            for removal in waiting.removals:
                self._remove(rank, removal)

    def _cleared(self, rank: Rank) -> None:
        """vLLM says the same whether or not it has also emptied its connector, as it seldom has."""
        self.clear(rank, rank.doubt if rank.lasting else None, set(Tier) - rank.lasting)

    def _remove(self, rank: Rank, event: Removed) -> None:
        if len(rank.holders) == 1 and not (event.group or event.tier or rank.loose):
            self.counts.removed_blocks += self._table.remove(rank.device, event.labels)
        elif self._has_group(event.group):
            self.counts.removed_blocks += rank.remove((event.group, event.tier), event.labels)
        if self._recorder is not None:
            self._recorder.events.append(event)

    def _store(self, rank: Rank, event: Stored, *, last: bool) -> bool:
        """Returns False if the rest of the batch may yet explain it, unless that is `last`."""
        layout, size, count = self.layout, event.block_size, len(event.labels) // 8
        if not self._has_group(event.group):
            self._skip(rank, count, layout.obstacle or "")
            return True
        on_device = event.tier is _DEVICE
        if self._rules.partial_blocks and layout.is_partial(event):
            layout.learn_size(event, partial=True)
            self._store_loose(rank, event, event.labels, _tail(event))
            return True
        holder = self._holder(
            rank, event.group, event.tier, event.labels, lasting=layout.chunk_of(event)
        )
        short = self._rules.short_blocks and count == 1 and 0 < size < layout.geometry.block_size
        if (
            on_device
            and not short
            and size not in (0, layout.geometry.block_size)
            and layout.dense in (None, event.group)
        ):
            try:
                self._adopt(BlockSpec(size, event.bigram, event.lookahead))
            except _UnplacedError as unplaced:
                self._skip(rank, count, str(unplaced))
                return True
        known = self._table.has_labels(rank.sources(), event.labels)
        complete = len(event.tokens) // 4 - event.bigram == count * size
        fits = short or size == layout.geometry.block_size
        held = b"" if self._rules.counts_copies else self._table.has_labels([holder], event.labels)
        placed = event.parent is None or rank.lineage(event.parent)
        if (
            0 in known
            and complete
            and fits
            and placed
            and (on_device or event.parent is not None or last)
        ):
            self._store_chain(rank, holder, event)
        elif 0 in known and not last:
            return False
        else:
            self._store_by_label(rank, holder, event, known)
        if 1 in held:
            self._remove(rank, Removed(selected(event.labels, held, 1), event.tier, event.group))
        return True

    def _store_by_label(self, rank: Rank, holder: int, event: Stored, known: bytes) -> None:
        layout, labels = self.layout, event.labels
        if event.tier is _DEVICE and event.block_size > 0 and not self._rules.short_blocks:
            layout.learn_size(event, partial=False)
        if 0 in known:
            labels = selected(event.labels, known, 1)
        self.counts.stored_blocks += self._table.store_from(holder, rank.sources(), labels)
        if self._recorder is not None:
            self._recorder.copied(event, holder, labels)
        for label in each(selected(event.labels, known, 0) if 0 in known else b""):
            tail = self._tail_of(label, rank.loose.values())
            # Without a dense group, or between the ends of its blocks, nothing can place them.
            finer = layout.size_of(layout.groups[event.group]) % layout.geometry.block_size
            if tail or (self._rules.partial_blocks and (layout.dense is None or finer)):
                self._store_loose(rank, event, label, tail or UNKNOWN_TAIL)
            elif self._rules.partial_blocks and layout.may_be_partial(event):
                self._store_loose(rank, event, label, _tail(event))  # the block size may be wrong
            elif event.tier is not _DEVICE and event.parent is None:
                self._skip(rank, 1, "blocks were offloaded without their salt")
            else:
                placed = event.parent is None or rank.lineage(event.parent)
                self._skip(rank, 1, _LEFT_OUT if placed else _ORPHAN)

    def _tail_of(self, label: bytes, holders: Iterable[int]) -> bytes | None:
        for holder in holders:
            if found := self._table.describe(holder, int.from_bytes(label, "little")):
                return found[1].to_bytes(8, "little")
        return None

    def _store_loose(self, rank: Rank, event: Stored, label: bytes, tail: bytes) -> None:
        holder = rank.holder(event.group, event.tier, loose=True)
        tail = self._tail_of(label, [holder]) or tail  # under another, it would not be a copy
        self.counts.stored_blocks += self._table.store(
            holder, label, None, Chain.from_keys(tail), 0
        )
        if self._recorder is not None:
            self._recorder.loose(event, label, tail)

    def _store_chain(self, rank: Rank, holder: int, event: Stored) -> None:
        count, filed, why = len(event.labels) // 8, 0, "a store had too few tokens for its blocks"
        try:
            filed = self._chain(rank, holder, event) if count else 0
        except _UnplacedError as unplaced:
            why = str(unplaced)
        self.counts.stored_blocks += filed
        if filed < count:
            self._skip(rank, count - filed, why)

    def _chain(self, rank: Rank, holder: int, event: Stored) -> int:
        if event.hidden:
            raise _UnplacedError(f"the worker's blocks depend on {event.hidden}")
        scope, after, geometry = event.scope, None, self.layout.geometry
        if event.media:
            rank.has_media = True
        elif event.tier and rank.has_media and not self._rules.scoped_offloads:
            raise _UnplacedError("blocks were offloaded without their images")
        if event.parent is not None:
            # Only a sequence's first block shows its salt, so an unknown parent hides the tenant.
            if (after := rank.lineage(event.parent)) is None:
                raise _UnplacedError(_ORPHAN)
        elif event.tier is not _DEVICE and not self._rules.scoped_offloads:
            raise _UnplacedError("blocks were offloaded without their salt")
        else:
            scope = published_scope(scope, self._scheme)
        if event.bigram != geometry.bigram or event.lookahead != geometry.lookahead:
            self._adopt(geometry := BlockSpec(event.block_size, event.bigram, event.lookahead))
        if event.block_size != geometry.block_size:
            geometry = BlockSpec(event.block_size)  # a short block
        chain, seed = block_chain(event.tokens, scope, event.media, geometry, self._scheme, after)
        if 8 * len(chain) > len(event.labels):
            raise _UnplacedError(_LEFT_OUT)
        adapter = 0
        if scope.adapter is not None:
            adapter = adapter_id(scope.adapter.name)
            if self._is_reloaded(rank, event, chain, scope.adapter):
                self.drop_adapter(rank, scope.adapter.name)
        if self._recorder is not None and len(chain):
            self._recorder.chained(event, chain, seed, adapter)
        filed = self._table.store(holder, event.labels, event.parent, chain, seed)
        if adapter:
            self._table.tag(holder, event.labels, adapter)
        return filed

    def _is_reloaded(self, rank: Rank, event: Stored, chain: Chain, adapter: Adapter) -> bool:
        """No event says so, but the engine gives it a new number, and its blocks new labels."""
        if self._rules.adapter_versions:
            return False
        if len(rank.adapter_ids) > _MAX_ADAPTERS:
            rank.adapter_ids.clear()
        numbers = rank.adapter_ids.setdefault(adapter_id(adapter.name), set())
        renumbered = bool(numbers and adapter.engine_id) and adapter.engine_id not in numbers
        numbers.update([adapter.engine_id] if adapter.engine_id else ())
        holders = [*rank.holders.values()]
        if event.parent is not None or 1 in self._table.has_labels(holders, event.labels[:8]):
            return False
        return renumbered or 1 in self._table.has_keys(holders, chain, 1)

    def _store_run(self, rank: Rank, run: Run) -> None:
        if self._recorder is not None:
            self._recorder.events.append(run)
        layout, group, key, seed = self.layout, run.layers.group, self._root, run.salt_seed
        try:
            geometry = BlockSpec(run.block_size or 0, run.bigram, run.lookahead)
            if run.block_size and geometry != layout.geometry:
                self._adopt(geometry)
            if layout.groups.get(group) != run.layers:
                self._admit_plain()
                # An engine's journal may not know the kind of what it offloads.
                if run.tier is _DEVICE or run.layers.kind != FULL_ATTENTION:
                    layout.learn(run.layers)
            if not self._has_group(group):
                raise _UnplacedError(layout.obstacle)
            if not run.labels:
                return
            if run.parent is not None and run.key is not None:
                key ^= run.key
            elif run.parent is not None:
                if (after := rank.lineage(run.parent)) is None:
                    raise _UnplacedError(_ORPHAN)
                key, seed = after
        except _UnplacedError as unplaced:
            self._skip(rank, len(run.labels) // 8, str(unplaced))
            return
        holder = self._holder(rank, group, run.tier, run.labels, lasting=run.lasting)
        rank.outlasted |= run.outlasted
        if run.loose:
            holder, chain = rank.holder(group, run.tier, loose=True), Chain.from_keys(run.hashes)
        else:
            anchored = run.parent is not None and run.key is not None
            chain = Chain.from_hashes(run.hashes, key, self._root, anchored)
        self.counts.stored_blocks += self._table.store(holder, run.labels, run.parent, chain, seed)
        if run.copies:
            self._table.multiply(holder, run.labels, run.copies)
        if run.adapter:
            self._table.tag(holder, run.labels, run.adapter)
            rank.adapter_ids.setdefault(run.adapter, set()).update(run.loaded_as)

    def _holder(self, rank: Rank, group: int, tier: Tier, labels: bytes, *, lasting: int) -> int:
        """For a store of `labels`."""
        tiers, holder = len(rank.tiers), rank.holder(group, tier)
        if lasting:
            rank.lasting.add(tier)
            rank.chunk = max(rank.chunk, lasting)
            # The connector never stores what it has, so the clear did empty it.
            if rank.outlasted and 1 in self._table.has_labels([holder], labels[-8:]):
                rank.clear(rank.lasting)
        if len(rank.tiers) != tiers:
            self._report(None)
        return holder

    def _skip(self, rank: Rank, count: int, why: str) -> None:
        if count:
            if not self.counts.skipped_blocks:
                self._report(why)
            self.doubt(rank, why)
            self.counts.skipped_blocks += count

    def _adopt(self, geometry: BlockSpec) -> None:
        """The events know best, but keys of two geometries cannot be mixed."""
        layout, size, before = self.layout, geometry.block_size, self.layout.geometry.block_size
        sizes = f"{size} tokens, not {before}"
        filled = [rank for rank in self.ranks if any(map(self._table.size, rank.holders.values()))]
        # What passed for a hybrid's whole blocks can turn out to have been partial ones.
        grown = self._rules.partial_blocks and layout.hybrid and size > before and not size % before
        if (filled and not (grown or self._rules.short_blocks)) or not 0 < size <= MAX_BLOCK_SIZE:
            raise _UnplacedError(
                f"a store had blocks of another shape: {sizes if size != before else _OVERLAP}"
            )
        news = f"the worker's blocks have {sizes}; using the worker's size"
        groups = layout.groups
        for rank in filled:
            self.clear(rank, news)
        layout.groups = groups  # this is the same life of the engine
        unit = before if grown and any(rank.loose for rank in self.ranks) else None
        layout.resize(geometry, unit, news if size != before and self._recorder is None else None)


def _tail(event: Stored) -> bytes:
    return tail_hashes(event.tokens[: 4 * event.block_size], event.block_size)
