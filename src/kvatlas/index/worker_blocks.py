"""`WorkerBlocks` holds the blocks of all ranks of one worker, with their layout and counters.

This file has the changes that both events and other causes make: removing blocks, clearing a rank,
dropping an adapter, and marking a view as partial. `event_applier.py` adds blocks.
"""

from collections import Counter

from kvatlas._native import Chain, Table
from kvatlas.engines import DEFAULT_ENGINE
from kvatlas.engines.adapter import CacheRules
from kvatlas.events.model import Layers, Removed, Tier, Watermark
from kvatlas.index.answers import Counts
from kvatlas.index.cache_layout import DEFAULT_LAYERS, UNKNOWN_KIND, CacheLayout, Report
from kvatlas.index.early_offloads import AWAITING_TOKENS, OFFLOAD_WITHOUT_SALT
from kvatlas.index.journal.recorder import JournalRecorder
from kvatlas.index.journal.snapshot import RankSnapshot
from kvatlas.index.rank import Rank
from kvatlas.keys.dynamo import MAX_BLOCK_SIZE, BlockSpec, adapter_id, model_root


class UnusableStoreError(Exception):
    """A store cannot be indexed. The message is the reason that the worker's status will give."""


class WorkerBlocks:
    """This is the index's copy of one worker's prefix cache."""

    def __init__(
        self,
        table: Table,
        model: str,
        block_size: int,
        report: Report,
        rules: CacheRules = DEFAULT_ENGINE.cache_rules,
        match_unit: int | None = None,
    ) -> None:
        self.table = table
        self.rules = rules
        self.model_root = model_root(model)
        self.layout = CacheLayout(block_size, match_unit, rules, report)
        self.ranks: list[Rank] = []
        self.counts = Counts()
        self.clears = 0
        self.adapter_drops: Counter[str] = Counter()
        """This counts how often each adapter's blocks have been dropped."""
        self.recorder: JournalRecorder | None = None
        """While a batch is being applied for a journal, this records each change."""
        self._report = report

    def add_rank(self, number: int) -> Rank:
        rank = Rank(self.table, number)
        self.ranks.append(rank)
        return rank

    def remove(self, rank: Rank, event: Removed) -> None:
        """Apply `BlockRemoved`."""
        if len(rank.holders) == 1 and not (event.group or event.tier or rank.label_only_holders):
            self.counts.removed_blocks += self.table.remove(rank.device, event.labels)
        elif self.ensure_group(event.group):
            self.counts.removed_blocks += rank.remove((event.group, event.tier), event.labels)
        if event.tier and rank.early_offloads:
            rank.early_offloads.remove(event)
            self.end_wait_for_tokens(rank)
        if self.recorder is not None:
            self.recorder.events.append(event)

    def clear(self, rank: Rank, partial_reason: str | None, tiers: set[Tier] | None = None) -> None:
        """Empty some tiers of a rank, or all of them. Without a reason, its view becomes exact."""
        rank.clear(tiers or Tier)
        rank.early_offloads.clear()
        if partial_reason == AWAITING_TOKENS:
            partial_reason = OFFLOAD_WITHOUT_SALT
        rank.partial_reason = partial_reason
        self.clears += 1
        if self.rules.only_windows and not any(other.size() for other in self.ranks):
            # The window sizes name the groups, and a restarted engine may have other windows.
            self.layout.forget_groups()
        self._report(None)

    def mark_partial(self, rank: Rank, reason: str) -> None:
        """Make a rank's view partial. If it is partial already, it keeps its first reason."""
        if rank.partial_reason in (None, AWAITING_TOKENS):
            rank.partial_reason = reason
            self._report(reason)

    def begin_wait_for_tokens(self, rank: Rank) -> None:
        """Make a rank's view partial, without a warning, for as long as it has early offloads."""
        if rank.partial_reason is None:
            rank.partial_reason = AWAITING_TOKENS
            self._report(None)

    def end_wait_for_tokens(self, rank: Rank) -> None:
        if rank.partial_reason == AWAITING_TOKENS and not rank.early_offloads:
            rank.partial_reason = None
            self._report(None)

    def skip(self, rank: Rank, count: int, reason: str) -> None:
        """Note that the engine has stored blocks that the index leaves out."""
        if not count:
            return
        if not self.counts.skipped_blocks:
            self._report(reason)  # The first skip is reported even if the view is partial already.
        self.mark_partial(rank, reason)
        self.counts.skipped_blocks += count

    def remove_mispredicted(
        self, rank: Rank, chain: Chain, start: int, end: int, min_copies: int
    ) -> None:
        """Remove one copy of each block from `start` up to `end` that has at least `min_copies`."""
        for holder in rank.holders.values():
            labels = self.table.labels_of(holder, chain, start, end, min_copies)
            removed = self.table.remove(holder, labels)
            if removed:
                self.counts.corrected_blocks += removed
                self.mark_partial(
                    rank, "the engine reported a miss where its events promised a hit"
                )

    def drop_adapter(self, rank: Rank, name: str) -> list[Removed]:
        """Remove the blocks of an adapter that has new weights, and return the removals.

        The engine keeps those blocks and announces no removal, but it can no longer use them.
        """
        self.adapter_drops[name] += 1
        removals = []
        for (group, tier), holder in rank.holders.items():
            labels = self.table.tagged(holder, adapter_id(name))
            if labels:
                removals.append(Removed(labels, tier, group))
        for removal in removals:
            self.remove(rank, removal)
        rank.forget_evicted()
        return removals

    def ensure_group(self, group: int) -> bool:
        """Add the group of an event that does not state its kind, and tell whether it was taken."""
        layout = self.layout
        if group not in layout.groups:
            self.learn_fast_path_group()
            layout.learn(Layers(group, UNKNOWN_KIND) if group or layout.hybrid else DEFAULT_LAYERS)
        return group in layout.groups

    def learn_fast_path_group(self) -> None:
        """Tell the layout of the default group, if stores on the fast path have bypassed it."""
        any_stores = self.counts.stored_blocks or self.counts.skipped_blocks
        if not self.layout.groups and any_stores and not self.rules.only_windows:
            self.layout.learn(DEFAULT_LAYERS)

    def holder_for_store(
        self, rank: Rank, group: int, tier: Tier, labels: bytes, *, chunk_blocks: int
    ) -> int:
        """Return the holder for a store of `labels`, and learn what the store shows of its tier.

        `chunk_blocks` is 0 unless the tier is persistent.
        """
        tier_count = len(rank.tiers)
        holder = rank.holder(group, tier)
        if chunk_blocks:
            rank.persistent_tiers.add(tier)
            rank.chunk_blocks = max(rank.chunk_blocks, chunk_blocks)
            # vLLM's connector never stores a block that it has, so the last reset did empty it.
            if rank.kept_through_clear and 1 in self.table.has_labels([holder], labels[-8:]):
                rank.clear(rank.persistent_tiers)
        if len(rank.tiers) != tier_count:
            self._report(None)
        return holder

    def adopt_block_spec(self, block_spec: BlockSpec) -> None:
        """Switch to the block spec that an event shows, or raise UnusableStoreError.

        The events override the configured block size, but keys of two block specs cannot be mixed.
        So a worker that holds keyed blocks switches only if those may have been short or partial
        blocks, and it then loses them.
        """
        layout = self.layout
        size = block_spec.block_size
        old_size = layout.block_spec.block_size
        sizes = f"{size} tokens, not {old_size}"
        filled = [rank for rank in self.ranks if any(map(self.table.size, rank.holders.values()))]
        is_multiple = size > old_size and size % old_size == 0
        were_partial = self.rules.partial_blocks and layout.hybrid and is_multiple
        may_switch = not filled or were_partial or self.rules.short_blocks
        if not may_switch or not 0 < size <= MAX_BLOCK_SIZE:
            difference = sizes
            if size == old_size:
                difference = "only some depend on the token after them (speculative decoding)"
            raise UnusableStoreError(f"a store had blocks of another shape: {difference}")

        warning = f"the worker's blocks have {sizes}; using the worker's size"
        groups = layout.groups
        for rank in filled:
            self.clear(rank, warning)
        layout.groups = groups  # `clear` may forget the groups, but the engine has not restarted.
        match_unit = None
        if were_partial and any(rank.label_only_holders for rank in self.ranks):
            match_unit = old_size
        warns = size != old_size and self.recorder is None
        layout.resize(block_spec, match_unit, warning if warns else None)

    def snapshot(self, rank: Rank, watermark: Watermark) -> RankSnapshot:
        return RankSnapshot(self.table, self.layout, self.model_root, rank, watermark)
