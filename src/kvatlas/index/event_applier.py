"""`EventApplier` applies a worker's KV events, live or recovered, to the index.

Invariant: the engine holds every block that the index has, and under the same scope. If an event
leaves a block's prefix or scope uncertain, the index keeps only the block's label. Failing that, it
skips the block, and the worker's view becomes partial with the reason.

A store is applied in one of four ways.

| The store                                         | Method              |
|---------------------------------------------------|---------------------|
| has its tokens, and its parent or scope is known  | `_store_by_tokens`  |
| names blocks that another group or tier has keyed | `_store_by_label`   |
| ends within a block, and omits the earlier tokens | `_store_label_only` |
| comes from a journal or a dump, already hashed    | `_store_run`        |
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from kvatlas._native import Chain
from kvatlas.events.model import FULL_ATTENTION, Cleared, Event, Hashed, Removed, Run, Stored, Tier
from kvatlas.index.deferred_stores import DeferredStores
from kvatlas.index.early_offloads import OFFLOAD_WITHOUT_SALT
from kvatlas.index.journal.recorder import JournalRecorder
from kvatlas.index.lookup import UNKNOWN_TAIL, tail_hashes
from kvatlas.index.rank import Rank, select_labels, split_labels
from kvatlas.index.worker_blocks import UnusableStoreError, WorkerBlocks
from kvatlas.keys.dynamo import BlockSpec, SaltScheme, adapter_id, block_chain, published_scope
from kvatlas.scope import Adapter

_UNKNOWN_PARENT = (
    "blocks continue a parent that the index has missed, so their hits cannot be predicted"
)
_BLOCKS_LEFT_OUT = "a store left out some of its blocks, without saying which"
_DEVICE = Tier.DEVICE
_MAX_ADAPTERS = 1 << 16


class EventApplier:
    """This turns the events of one worker into changes to its `WorkerBlocks`."""

    def __init__(self, blocks: WorkerBlocks, scheme: SaltScheme) -> None:
        self.blocks = blocks
        self._scheme = scheme
        self._table = blocks.table
        self._layout = blocks.layout
        self._rules = blocks.rules
        self._counts = blocks.counts

    def apply(self, rank: Rank, events: Sequence[Event | Run]) -> None:
        """Apply the events of one batch to a rank."""
        layout = self._layout
        deferred = None
        for event in events:
            if type(event) is Stored:
                if (
                    layout.allows_fast_path
                    and not (event.group or event.tier or event.groups)
                    and event.kind is FULL_ATTENTION
                    and event.block_size == layout.block_spec.block_size
                ):
                    self._store_by_tokens(rank, rank.device, event)
                    continue
                if deferred is None:
                    deferred = DeferredStores()
                    self._learn_group_kinds(events)
                if not self._store(rank, event, can_defer=True):
                    deferred.add(event)
            elif type(event) is Removed:
                if deferred is None or not deferred.defer_removal(event):
                    self.blocks.remove(rank, event)
            elif type(event) is Run:
                self._store_run(rank, event)
            else:
                if deferred is not None:
                    self._apply_deferred(rank, deferred)
                    deferred = None
                self._apply_cleared(rank)
        if deferred is not None:
            self._apply_deferred(rank, deferred)
        if rank.persistent_tiers and rank.early_offloads:
            self._store_early_offloads(rank, events)

    def apply_and_record(self, rank: Rank, events: Sequence[Event | Run]) -> list[Hashed]:
        """Apply the events of one batch, and return them in the form that a journal keeps."""
        recorder = JournalRecorder(self._table, self._layout, self.blocks.model_root)
        self.blocks.recorder = recorder
        try:
            self.apply(rank, events)
        finally:
            self.blocks.recorder = None
        return recorder.events

    def _learn_group_kinds(self, events: Sequence[Event | Run]) -> None:
        """Learn the groups of a whole batch first, since they decide what each store means."""
        self.blocks.learn_fast_path_group()
        for event in events:
            if type(event) is Stored and (event.tier is _DEVICE or self._rules.only_windows):
                self._layout.learn_kind(event)

    def _apply_deferred(self, rank: Rank, deferred: DeferredStores) -> None:
        for store in deferred.in_dependency_order():
            self._store(rank, store, can_defer=False)
        for removal in deferred.removals:
            self.blocks.remove(rank, removal)

    def _store_early_offloads(self, rank: Rank, events: Sequence[Event | Run]) -> None:
        """Store the offloaded blocks whose labels have got their keys from these events."""
        for event in events:
            if type(event) is not Stored or event.tier is not _DEVICE:
                continue
            keyed = self._table.has_labels(rank.holders_with_keys(), event.labels)
            for offload, label in rank.early_offloads.take(select_labels(event.labels, keyed, 1)):
                holder = rank.holder(offload.group, offload.tier)
                self._store_by_label(rank, holder, replace(offload, labels=label), b"\1")
        self.blocks.end_wait_for_tokens(rank)

    def _apply_cleared(self, rank: Rank) -> None:
        """Apply `AllBlocksCleared`.

        vLLM sends the same event whether or not the reset included its offloading connector. By
        default it does not, so the offloaded blocks are kept, and a partial view stays partial.
        """
        partial_reason = rank.partial_reason if rank.persistent_tiers else None
        self.blocks.clear(rank, partial_reason, set(Tier) - rank.persistent_tiers)
        if self.blocks.recorder is not None:
            self.blocks.recorder.events.append(Cleared())

    def _store(self, rank: Rank, event: Stored, *, can_defer: bool) -> bool:
        """Apply a `BlockStored` that cannot take the fast path.

        With `can_defer`, return False instead if later events of the batch may identify its blocks.
        """
        blocks = self.blocks
        layout = self._layout
        size = event.block_size
        count = len(event.labels) // 8
        if not blocks.ensure_group(event.group):
            blocks.skip(rank, count, layout.problem or "")
            return True
        if self._rules.partial_blocks and layout.is_partial_block(event):
            layout.learn_size(event, partial=True)
            self._store_label_only(rank, event, event.labels, _tail_hash(event))
            return True

        holder = blocks.holder_for_store(
            rank, event.group, event.tier, event.labels, chunk_blocks=layout.chunk_blocks_of(event)
        )
        on_device = event.tier is _DEVICE
        usual_size = layout.block_spec.block_size
        is_short = self._rules.short_blocks and count == 1 and 0 < size < usual_size
        has_other_size = not is_short and size not in (0, usual_size)
        if on_device and has_other_size and layout.key_group in (None, event.group):
            try:
                blocks.adopt_block_spec(BlockSpec(size, event.bigram, event.lookahead))
            except UnusableStoreError as error:
                blocks.skip(rank, count, str(error))
                return True

        keyed = self._table.has_labels(rank.holders_with_keys(), event.labels)
        duplicates = b""
        if not self._rules.counts_copies:
            duplicates = self._table.has_labels([holder], event.labels)
        if 0 not in keyed:
            self._store_by_label(rank, holder, event, keyed)
        elif self._can_hash(rank, event, is_short=is_short, can_defer=can_defer):
            self._store_by_tokens(rank, holder, event)
        elif can_defer:
            return False
        else:
            self._store_by_label(rank, holder, event, keyed)
        if 1 in duplicates:
            # One removal undoes all of this engine's stores of a block, so one copy is kept.
            labels = select_labels(event.labels, duplicates, 1)
            blocks.remove(rank, Removed(labels, event.tier, event.group))
        return True

    def _can_hash(self, rank: Rank, event: Stored, *, is_short: bool, can_defer: bool) -> bool:
        """Tell whether the keys of a store should now be computed from its tokens."""
        size = event.block_size
        if len(event.tokens) // 4 - event.bigram != len(event.labels) // 8 * size:
            return False
        if not is_short and size != self._layout.block_spec.block_size:
            return False
        if event.parent is not None:
            return rank.lineage(event.parent) is not None
        # An offload may lack its salt, so it waits for a store of the same blocks on the device.
        return event.tier is _DEVICE or not can_defer

    def _store_by_tokens(self, rank: Rank, holder: int, event: Stored) -> None:
        """Store blocks under keys that are computed from their tokens, and skip any others."""
        count = len(event.labels) // 8
        if not count:
            return
        try:
            stored = self._hash_and_insert(rank, holder, event)
        except UnusableStoreError as error:
            self.blocks.skip(rank, count, str(error))
            return
        self._counts.stored_blocks += stored
        if stored < count:
            self.blocks.skip(rank, count - stored, "a store had too few tokens for its blocks")

    def _hash_and_insert(self, rank: Rank, holder: int, event: Stored) -> int:
        """Return how many blocks were inserted, or raise UnusableStoreError."""
        if event.hidden:
            raise UnusableStoreError(f"the worker's blocks depend on {event.hidden}")
        if event.media:
            rank.has_media = True
        elif event.tier and rank.has_media and not self._rules.scoped_offloads:
            raise UnusableStoreError("blocks were offloaded without their images")

        scope = event.scope
        lineage = None
        if event.parent is not None:
            # Only a sequence's first block shows its salt, so an unknown parent hides the tenant.
            lineage = rank.lineage(event.parent)
            if lineage is None:
                raise UnusableStoreError(_UNKNOWN_PARENT)
        elif event.tier is not _DEVICE and not self._rules.scoped_offloads:
            raise UnusableStoreError(OFFLOAD_WITHOUT_SALT)
        else:
            scope = published_scope(scope, self._scheme)

        spec = self._layout.block_spec
        if event.bigram != spec.bigram or event.lookahead != spec.lookahead:
            spec = BlockSpec(event.block_size, event.bigram, event.lookahead)
            self.blocks.adopt_block_spec(spec)
        if event.block_size != spec.block_size:
            spec = BlockSpec(event.block_size)  # This is the short last block of a sequence.
        chain, seed = block_chain(event.tokens, scope, event.media, spec, self._scheme, lineage)
        if 8 * len(chain) > len(event.labels):
            raise UnusableStoreError(_BLOCKS_LEFT_OUT)

        adapter = 0
        if scope.adapter is not None:
            adapter = adapter_id(scope.adapter.name)
            if self._detect_reload(rank, event, chain, scope.adapter):
                self.blocks.drop_adapter(rank, scope.adapter.name)
        recorder = self.blocks.recorder
        if recorder is not None and len(chain):
            recorder.stored_by_tokens(event, chain, seed, adapter)
        inserted = self._table.store(holder, event.labels, event.parent, chain, seed)
        if adapter:
            self._table.tag(holder, event.labels, adapter)
        return inserted

    def _detect_reload(self, rank: Rank, event: Stored, chain: Chain, adapter: Adapter) -> bool:
        """Note the engine's number for an adapter, and tell whether a store shows new weights.

        No event announces a reload. But the first block of a sequence then has a new label, and
        either its key is held already or the engine has given the adapter a new number.
        """
        if self._rules.adapter_versions:
            return False
        if len(rank.adapter_engine_ids) > _MAX_ADAPTERS:
            rank.adapter_engine_ids.clear()
        engine_ids = rank.adapter_engine_ids.setdefault(adapter_id(adapter.name), set())
        renumbered = False
        if adapter.engine_id:
            renumbered = bool(engine_ids) and adapter.engine_id not in engine_ids
            engine_ids.add(adapter.engine_id)
        holders = [*rank.holders.values()]
        if event.parent is not None or 1 in self._table.has_labels(holders, event.labels[:8]):
            return False
        return renumbered or 1 in self._table.has_keys(holders, chain, 1)

    def _store_by_label(self, rank: Rank, holder: int, event: Stored, keyed: bytes) -> None:
        """Store blocks under the keys that their labels already have in another group or tier.

        `keyed` has a 1 for each of the event's labels that has such a key.
        """
        if event.tier is _DEVICE and event.block_size > 0 and not self._rules.short_blocks:
            self._layout.learn_size(event, partial=False)
        all_keyed = 0 not in keyed
        labels = event.labels if all_keyed else select_labels(event.labels, keyed, 1)
        stored = self._table.store_from(holder, rank.holders_with_keys(), labels)
        self._counts.stored_blocks += stored
        if self.blocks.recorder is not None:
            self.blocks.recorder.stored_by_label(event, holder, labels)
        if not all_keyed:
            for label in split_labels(select_labels(event.labels, keyed, 0)):
                self._store_or_skip_unkeyed(rank, event, label)

    def _store_or_skip_unkeyed(self, rank: Rank, event: Stored, label: bytes) -> None:
        """Keep the label of a block that has no key, if a query could recompute that label."""
        layout = self._layout
        tail = self._known_tail_hash(label, rank.label_only_holders.values())
        # No key exists without a key group, or between the ends of the key group's blocks.
        group_size = layout.block_size_of(layout.groups[event.group])
        never_keyed = layout.key_group is None or group_size % layout.block_spec.block_size != 0
        if tail is not None:
            self._store_label_only(rank, event, label, tail)
        elif self._rules.partial_blocks and never_keyed:
            self._store_label_only(rank, event, label, UNKNOWN_TAIL)
        elif self._rules.partial_blocks and layout.may_be_partial_block(event):
            # The block size that the index assumes may be wrong.
            self._store_label_only(rank, event, label, _tail_hash(event))
        elif event.tier is not _DEVICE and event.parent is None:
            # A journal cannot tell its readers of a block that has no key yet.
            if rank.early_offloads.add(event, label) and self.blocks.recorder is None:
                self.blocks.begin_wait_for_tokens(rank)
            else:
                self.blocks.skip(rank, 1, OFFLOAD_WITHOUT_SALT)
        elif event.parent is not None and rank.lineage(event.parent) is None:
            self.blocks.skip(rank, 1, _UNKNOWN_PARENT)
        else:
            self.blocks.skip(rank, 1, _BLOCKS_LEFT_OUT)

    def _store_label_only(self, rank: Rank, event: Stored, label: bytes, tail: bytes) -> None:
        """Store one block without a key, under the hash of its last tokens."""
        holder = rank.holder(event.group, event.tier, label_only=True)
        # Under another hash, the table would replace the block instead of adding a copy.
        tail = self._known_tail_hash(label, [holder]) or tail
        chain = Chain.from_keys(tail)
        self._counts.stored_blocks += self._table.store(holder, label, None, chain, 0)
        if self.blocks.recorder is not None:
            self.blocks.recorder.stored_label_only(event, label, tail)

    def _known_tail_hash(self, label: bytes, holders: Iterable[int]) -> bytes | None:
        """Return the hash under which one of these holders has a label-only block."""
        for holder in holders:
            description = self._table.describe(holder, int.from_bytes(label, "little"))
            if description is not None:
                return description[1].to_bytes(8, "little")
        return None

    def _store_run(self, rank: Rank, run: Run) -> None:
        """Apply a store from a journal or a dump, which has block hashes in place of tokens."""
        blocks = self.blocks
        if blocks.recorder is not None:
            blocks.recorder.events.append(run)
        try:
            self._learn_layout_of_run(run)
            if not run.labels:
                return
            chain, seed = self._chain_of_run(rank, run)
        except UnusableStoreError as error:
            blocks.skip(rank, len(run.labels) // 8, str(error))
            return

        group = run.layers.group
        holder = blocks.holder_for_store(
            rank, group, run.tier, run.labels, chunk_blocks=run.lasting
        )
        rank.kept_through_clear |= run.outlasted
        if run.loose:
            holder = rank.holder(group, run.tier, label_only=True)
        self._counts.stored_blocks += self._table.store(holder, run.labels, run.parent, chain, seed)
        if run.copies:
            self._table.multiply(holder, run.labels, run.copies)
        if run.adapter:
            self._table.tag(holder, run.labels, run.adapter)
            rank.adapter_engine_ids.setdefault(run.adapter, set()).update(run.loaded_as)

    def _learn_layout_of_run(self, run: Run) -> None:
        """Learn a run's block spec and layer group, or raise UnusableStoreError."""
        layout = self._layout
        if run.block_size:
            block_spec = BlockSpec(run.block_size, run.bigram, run.lookahead)
            if block_spec != layout.block_spec:
                self.blocks.adopt_block_spec(block_spec)
        if layout.groups.get(run.layers.group) != run.layers:
            self.blocks.learn_fast_path_group()
            # An engine's own journal may give full attention as the kind of whatever it offloads.
            if run.tier is _DEVICE or run.layers.kind != FULL_ATTENTION:
                layout.learn(run.layers)
        if not self.blocks.ensure_group(run.layers.group):
            raise UnusableStoreError(layout.problem)

    def _chain_of_run(self, rank: Rank, run: Run) -> tuple[Chain, int]:
        """Return a run's keys and its salt seed, or raise UnusableStoreError."""
        root = self.blocks.model_root
        seed = run.salt_seed
        # `key` is that of the first block if the run states it, and otherwise that of the parent.
        states_key = False
        if run.parent is None:
            key = root
        elif run.key is not None:
            key = root ^ run.key
            states_key = True
        else:
            lineage = rank.lineage(run.parent)
            if lineage is None:
                raise UnusableStoreError(_UNKNOWN_PARENT)
            key, seed = lineage
        if run.loose:
            return Chain.from_keys(run.hashes), seed
        return Chain.from_hashes(run.hashes, key, root, states_key), seed


def _tail_hash(event: Stored) -> bytes:
    """Return the key for a label-only block whose store has only the block's last tokens."""
    return tail_hashes(event.tokens[: 4 * event.block_size], event.block_size)
