"""Applying one worker's events, live or recovered, to its ranks.

Invariant: every block filed here is one that the engine holds, under the scope that it really has.
Whatever would put that in doubt makes the index skip it, and say why.
"""

from array import array
from collections.abc import Callable, Generator, Iterable

from kvatlas import _native
from kvatlas._native import Chain, Table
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
from kvatlas.index.rank import Rank
from kvatlas.index.snapshot import Room, Snapshot
from kvatlas.keys.dynamo import (
    MAX_BLOCK_SIZE,
    Geometry,
    SaltScheme,
    block_chain,
    extra_id,
    model_root,
    published_scope,
)

MAX_GROUPS = 64

HYBRID = "the model has several layer groups, or window or Mamba layers, which are not modelled"
OFFLOAD = "the worker offloads blocks, and predictions count only those on the device"
_ORPHAN = "blocks continue a parent that the index has missed, so their hits cannot be predicted"
_TOO_MANY_GROUPS = f"the model has over {MAX_GROUPS} layer groups"
_DEVICE, _PLAIN = Tier.DEVICE, Layers()


class _UnplacedError(Exception):
    """A store does not say enough to file its blocks."""


class Filer:
    """`report` is called, with any news for an operator, whenever a doubt comes or goes."""

    def __init__(
        self,
        table: Table,
        scheme: SaltScheme,
        model: str,
        block_size: int,
        report: Callable[[str | None], None],
    ) -> None:
        self.geometry, self.counts = Geometry(block_size), Counts()
        self.ranks: list[Rank] = []
        self.hybrid = self.offloads = False
        self.clears = 0
        self.record: list[Hashed] | None = None
        """If it is a list, each event is added to it as a journal would keep it."""
        self._table, self._scheme, self._root = table, scheme, model_root(model)
        self._report = report
        self._layers = {0: _PLAIN}

    def add_rank(self, number: int) -> Rank:
        self.ranks.append(Rank(self._table, number))
        return self.ranks[-1]

    def apply(self, rank: Rank, events: Iterable[Event | Run]) -> None:
        # A window's or a state's store may name blocks that only a later event of its batch
        # explains. It then waits for the batch's end, with all that follows it in its group.
        waiting: dict[int, list[Stored | Removed]] = {}
        for event in events:
            if type(event) is Stored:
                if not event.group and event.kind is FULL_ATTENTION and not self.hybrid:
                    self._store(rank, event, _PLAIN)
                elif event.group in waiting or not self._store_in_group(rank, event, last=False):
                    waiting.setdefault(event.group, []).append(event)
            elif type(event) is Removed:
                if waiting and event.group in waiting:
                    waiting[event.group].append(event)
                else:
                    self._remove(rank, event)
            elif type(event) is Run:
                self._store_run(rank, event)
            else:
                waiting.clear()
                self.clear(rank, None)
                if self.record is not None:
                    self.record.append(event)  # type: ignore[arg-type]
        for late in waiting.values() if waiting else ():
            for event in late:
                if type(event) is Stored:
                    self._store_in_group(rank, event, last=True)
                elif type(event) is Removed:
                    self._remove(rank, event)

    def clear(self, rank: Rank, doubt: str | None) -> None:
        rank.clear(doubt)
        self.clears += 1
        self._report(None)

    def doubt(self, rank: Rank, why: str) -> None:
        if rank.doubt is None:
            rank.doubt = why
            self._report(why)

    def disprove(self, rank: Rank, chain: Chain, start: int, end: int, copies: int) -> None:
        """Take a copy from those blocks of a chain, on the device, that have at least `copies`."""
        labels = self._table.labels_of(rank.device, chain, start, end, copies)
        if removed := self._table.remove(rank.device, labels):
            self.counts.corrected_blocks += removed
            self.doubt(rank, "the engine reported a miss where its events promised a hit")

    def anticipate(self, rank: Rank, *, growing: bool) -> None:
        """Call it between the pieces of a recovery, to shorten the pauses as its tables grow."""
        for holder in rank.holders.values():
            self._table.anticipate(holder, growing)

    def make_room(self) -> Generator[bytes, None, Room]:
        """Get the memory for snapshots ready in small steps, with an empty piece after each."""
        holders = [holder for rank in self.ranks for holder in rank.holders.values()]
        room = {holder: _native.Snapshot(self._table.places(holder)) for holder in holders}
        for part in room.values():
            while part.warm():
                yield b""
        return room

    def snapshot(self, rank: Rank, watermark: Watermark, room: Room | None = None) -> Snapshot:
        parts = []
        for group in self._layers:
            rank.holder(group, _DEVICE)
        for (group, tier), holder in rank.holders.items():
            part = room.pop(holder) if room and holder in room else _native.Snapshot(0)
            self._table.snapshot(holder, self._root, part)
            parts.append((self._layers[group], tier, part))
        return Snapshot(rank.number, watermark, self.geometry, self._root, parts)

    def _remove(self, rank: Rank, event: Removed) -> None:
        if event.group:
            self._learn(self._layers.get(event.group) or Layers(event.group, "unknown"))
            holder = rank.holders.get((event.group, event.tier))
        else:
            holder = rank.tiers.get(event.tier)
        if holder is not None:
            self.counts.removed_blocks += self._table.remove(holder, event.labels)
        if self.record is not None:
            self.record.append(event)

    def _store_in_group(self, rank: Rank, event: Stored, *, last: bool) -> bool:
        """Returns whether it has been dealt with."""
        layers = Layers(event.group, event.kind, event.window, event.sinks)
        if not self._learn(layers):
            self._skip(rank, len(event.labels) // 8, _TOO_MANY_GROUPS)
            return True
        known = all(map(rank.lineage, array("Q", event.labels)))
        dense = len(event.tokens) == len(event.labels) // 2 * event.block_size
        placed = dense and (event.parent is None or rank.lineage(event.parent))
        if not (last or known or placed):
            return False
        self._store(rank, event, layers, by_label=known or not placed)
        return True

    def _store(self, rank: Rank, event: Stored, layers: Layers, by_label: bool = False) -> None:
        count, filed = len(event.labels) // 8, 0
        holder = rank.device
        if layers is not _PLAIN or event.tier is not _DEVICE:
            holder = self._holder(rank, layers, event.tier)
            if by_label or event.tier is not _DEVICE:
                filed = self._table.store_from(holder, [*rank.holders.values()], event.labels)
                if self.record is not None and (filed or not count):
                    self._record_by_label(holder, event, layers)
        why = "a store had too few tokens for its blocks"
        if count and not filed:
            try:
                filed = self._file(rank, holder, event, layers)
            except _UnplacedError as unplaced:
                why = str(unplaced)
        self.counts.stored_blocks += filed
        if filed < count:
            self._skip(rank, count - filed, why)

    def _file(self, rank: Rank, holder: int, event: Stored, layers: Layers) -> int:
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
            self._adopt_geometry(event.block_size, event.bigram)
        chain, seed = block_chain(
            event.tokens, scope, event.media, self.geometry, self._scheme, after
        )
        if 8 * len(chain) > len(event.labels):
            raise _UnplacedError("a store left out some of its blocks, without saying which")
        if self.record is not None and len(chain):
            key = int.from_bytes(chain.keys()[:8], "little")
            run = self._run(event, layers, event.labels[: 8 * len(chain)], chain.hashes())
            run.parent, run.salt_seed = event.parent, seed
            run.key = None if after is None else key ^ self._root
            run.extras = [(block, extra_id(identity)) for block, identity in event.media]
            self.record.append(run)
        return self._table.store(holder, event.labels, event.parent, chain, seed)

    def _store_run(self, rank: Rank, run: Run) -> None:
        if self.record is not None:
            self.record.append(run)
        try:
            if not self._learn(run.layers):
                raise _UnplacedError(_TOO_MANY_GROUPS)
            if not run.labels:
                return
            key, seed = self._root, run.salt_seed
            if run.parent is not None and run.key is not None:
                key ^= run.key
            elif run.parent is not None:
                if (after := rank.lineage(run.parent)) is None:
                    raise _UnplacedError(_ORPHAN)
                key, seed = after
            if run.block_size and Geometry(run.block_size, run.bigram) != self.geometry:
                self._adopt_geometry(run.block_size, run.bigram)
        except _UnplacedError as unplaced:
            self._skip(rank, len(run.labels) // 8, str(unplaced))
            return
        anchored = run.parent is not None and run.key is not None
        chain = Chain.from_hashes(run.hashes, key, self._root, anchored)
        holder = self._holder(rank, run.layers, run.tier)
        self.counts.stored_blocks += self._table.store(holder, run.labels, run.parent, chain, seed)
        if run.copies:
            self._table.multiply(holder, run.labels, run.copies)

    def _record_by_label(self, holder: int, event: Stored, layers: Layers) -> None:
        assert self.record is not None
        run, previous = self._run(event, layers, b"", b""), None
        if not event.labels:
            self.record.append(run)
        for label in array("Q", event.labels):
            if (found := self._table.describe(holder, label)) is not None:
                parent, block_hash, key, seed = found
                if previous is None or parent != previous:
                    run = self._run(event, layers, b"", b"")
                    run.parent, run.salt_seed = parent, seed
                    run.key = None if parent is None else key ^ self._root
                    self.record.append(run)
                run.labels += label.to_bytes(8, "little")
                run.hashes += block_hash.to_bytes(8, "little")
                previous = label

    def _run(self, event: Stored, layers: Layers, labels: bytes, hashes: bytes) -> Run:
        geometry = self.geometry
        return Run(labels, hashes, None, event.tier, layers, geometry.block_size, geometry.bigram)

    def _holder(self, rank: Rank, layers: Layers, tier: Tier) -> int:
        if tier is not _DEVICE and not self.offloads:
            self.offloads = True
            self._report(OFFLOAD)
        return rank.holder(layers.group, tier)

    def _learn(self, layers: Layers) -> bool:
        """False for one group too many."""
        if layers != _PLAIN and not self.hybrid:
            self.hybrid = True
            self._report(HYBRID)
        if layers.group not in self._layers and len(self._layers) >= MAX_GROUPS:
            return False
        # An offload's event does not state the kind, which must not make it full attention.
        known = self._layers.get(layers.group)
        if known is None or known.kind == "unknown" or layers.kind != FULL_ATTENTION:
            self._layers[layers.group] = layers
        return True

    def _skip(self, rank: Rank, count: int, why: str) -> None:
        if not self.counts.skipped_blocks:
            self._report(why)
        self.doubt(rank, why)
        self.counts.skipped_blocks += count

    def _adopt_geometry(self, block_size: int, bigram: bool) -> None:
        """The events know best, but keys of two geometries cannot be mixed."""
        sizes = f"{block_size} tokens, not {self.geometry.block_size}"
        if any(rank.size() for rank in self.ranks) or not 0 < block_size <= MAX_BLOCK_SIZE:
            raise _UnplacedError(f"a store had blocks of another shape: {sizes}")
        if block_size != self.geometry.block_size and self.record is None:
            self._report(f"the worker's blocks have {sizes}; using the worker's size")
        self.geometry = Geometry(block_size, bigram)
