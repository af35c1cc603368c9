"""`Predictor` works out how much of a prompt one rank would reuse, across its groups and tiers."""

from collections.abc import Callable, Iterator

from kvatlas._native import Chain, Table
from kvatlas.engines.adapter import CacheRules
from kvatlas.events.model import TOKENS_ONLY, Tier
from kvatlas.index.answers import Hit
from kvatlas.index.cache_layout import DEFAULT_LAYERS, CacheLayout
from kvatlas.index.hit_rule import GroupMasks, longest_hit
from kvatlas.index.lookup import UNKNOWN_TAIL, Lookup, tail_hashes
from kvatlas.index.rank import Rank
from kvatlas.keys import vllm

_MaskOf = Callable[[list[int]], bytes | bytearray]
"""This takes some holders, and returns a mask of the parts of the prompt that any of them has."""


def plain_hit(lookup: Lookup, blocks: int) -> Hit:
    """Return the hit of a rank that has one group of full attention, and only the device tier."""
    size = lookup.block_size
    matched = blocks * size
    limit = lookup.limit // size * size
    return Hit(matched if matched < limit else limit, matched, matched, matched)


class Predictor:
    """This predicts the `cached_tokens` that the ranks of one worker would report."""

    def __init__(self, table: Table, layout: CacheLayout, rules: CacheRules) -> None:
        self._table = table
        self._layout = layout
        self._rules = rules
        self._labels_recomputable = False
        """A label that the index recomputed has matched one of the worker's at least once."""

    def hit(self, rank: Rank, lookup: Lookup) -> tuple[Hit | None, bool]:
        """Return the rank's hit, or None if it has nothing, and whether that is certain."""
        layout = self._layout
        if not layout.hybrid and len(rank.tiers) == 1 and not self._needs_labels(lookup):
            blocks = lookup.leading[rank.device]
            hit = plain_hit(lookup, blocks) if blocks else None
            return hit, True
        device, host, disk, max_blocks = self._leading_tokens(rank, lookup)
        if layout.problem or not (max_blocks or rank.label_only_holders):
            hit = Hit(0, device, host, disk) if disk else None
            return hit, True

        hits = self._hits_of_keyed_blocks(rank, lookup, max_blocks)
        certain = True
        span = None
        if rank.label_only_holders:
            span = self._label_only_span(rank, lookup, hits[0], max_blocks)
        if span is not None:
            finer = self._hits_with_label_only_blocks(rank, lookup, max_blocks, *span)
            if finer is None:
                certain = False
            else:
                hits = list(map(max, hits, finer))

        cached = hits[-1]
        loaded = (hits[1] - hits[0], hits[2] - hits[1], hits[3] - hits[2])
        if layout.key_group is None:
            size = lookup.block_size
            device, host, disk = (tokens // size * size for tokens in (hits[0], hits[1], cached))
        if rank.kept_through_clear and any(loaded):
            certain = False
        hit = Hit(cached, device, host, disk, loaded) if cached or disk else None
        return hit, certain

    def _needs_labels(self, lookup: Lookup) -> bool:
        """Tell whether the engine separates this prompt from others that have the same keys.

        `kvatlas.cache` does so for media, an empty salt, and an adapter with a version.
        """
        prompt = lookup.prompt
        if not self._rules.compares_whole_scope or prompt is None:
            return False
        if prompt.media or prompt.scope.salt == "":
            return True
        adapter = prompt.scope.adapter
        return adapter is not None and bool(adapter.version)

    def _leading_tokens(self, rank: Rank, lookup: Lookup) -> tuple[int, int, int, int]:
        """Return `device`, `host` and `disk` of the key group, and a bound on any hit in blocks."""
        chain = lookup.chain
        key_group = self._layout.key_group
        holders = {
            tier: holder for (group, tier), holder in rank.holders.items() if group == key_group
        }
        device = lookup.leading[holders[Tier.DEVICE]] if Tier.DEVICE in holders else 0
        host = disk = device
        for tier, holder in holders.items():
            disk = self._table.reach(holder, chain, disk)
            if tier <= Tier.HOST:
                host = disk
        max_blocks = disk
        if key_group is None or self._needs_labels(lookup):
            max_blocks = len(chain)
        elif len(holders) > 1:
            # A prefix may go back and forth between the tiers.
            previous = -1
            while max_blocks > previous:
                previous = max_blocks
                for holder in holders.values():
                    max_blocks = self._table.reach(holder, chain, max_blocks)
        size = lookup.block_size
        return device * size, host * size, disk * size, max_blocks

    def _hits_of_keyed_blocks(self, rank: Rank, lookup: Lookup, max_blocks: int) -> list[int]:
        table = self._table
        size = lookup.block_size
        if self._needs_labels(lookup):
            labels = lookup.own_labels()[: 8 * max_blocks]
            return self._hits_by_tier(
                rank, lookup, size, lambda holders: table.has_labels(holders, labels)
            )
        return self._hits_by_tier(
            rank, lookup, size, lambda holders: table.has_keys(holders, lookup.chain, max_blocks)
        )

    def _hits_by_tier(self, rank: Rank, lookup: Lookup, grid: int, mask_of: _MaskOf) -> list[int]:
        """Return, for each tier, the hit that the rank would have without any slower tier.

        Each byte of a mask from `mask_of` stands for `grid` tokens.
        """
        layout = self._layout
        limit = lookup.limit
        masks = self._group_masks(rank, mask_of, Tier.DEVICE, Tier.DEVICE)
        hits = [longest_hit(layout, masks, grid, limit)]
        for tier in (Tier.HOST, Tier.DISK, Tier.EXTERNAL):
            if tier not in rank.tiers:
                hits.append(hits[-1])
                continue
            if self._rules.loads_after_device:
                # The device supplies its whole blocks, and only slower tiers may continue them.
                on_device = hits[0] // lookup.block_size * lookup.block_size // grid
                slower = self._group_masks(rank, mask_of, Tier.HOST, tier)
                masks = {
                    group: b"\1" * on_device + mask[on_device:] for group, mask in slower.items()
                }
                # vLLM then reports even the last token as cached, though it computes that again.
                if not layout.hybrid and lookup.prompt is not None:
                    limit = lookup.limit + 1
                hit = longest_hit(layout, masks, grid, limit, rank.chunk_blocks)
            else:
                masks = self._group_masks(rank, mask_of, Tier.DEVICE, tier)
                hit = longest_hit(layout, masks, grid, limit)
            hits.append(max(hit, hits[-1]))
        return hits

    def _group_masks(
        self, rank: Rank, mask_of: _MaskOf, fastest: Tier, slowest: Tier
    ) -> GroupMasks:
        """Return what each layer group holds of the prompt on a range of tiers."""
        groups = self._layout.groups.values() or [DEFAULT_LAYERS]
        by_group: dict[int, list[int]] = {
            layers.group: [] for layers in groups if layers.kind != TOKENS_ONLY
        }
        for (group, tier), holder in rank.all_holders():
            if group in by_group and fastest <= tier <= slowest:
                by_group[group].append(holder)
        return {group: mask_of(holders) for group, holders in by_group.items()}

    def _label_only_span(
        self, rank: Rank, lookup: Lookup, hit: int, max_blocks: int
    ) -> tuple[int, int] | None:
        """Return the part of the prompt in which label-only blocks could lengthen a hit, if any.

        The part is given as the number of its first block, and the token at which it ends.
        """
        layout = self._layout
        table = self._table
        size = lookup.block_size
        holders = [
            holder
            for (group, _), holder in rank.label_only_holders.items()
            if group != layout.key_group and table.size(holder)
        ]
        if not holders:
            return None
        end = min(lookup.limit, (max_blocks + 1) * size - 1) // layout.hit_step * layout.hit_step
        if lookup.prompt is None:
            return 0, end
        if end <= hit:
            return None
        if 1 in table.has_keys(holders, Chain.from_keys(UNKNOWN_TAIL), 1):
            return 0, end
        unit = layout.match_unit
        tails = Chain.from_keys(tail_hashes(bytes(lookup.prompt)[4 * hit : 4 * end], unit))
        found = table.has_keys(holders, tails, len(tails))
        if 1 not in found:
            return None
        first_block = (hit + found.find(1) * unit) // size
        last_block = (hit + found.rfind(1) * unit) // size
        return first_block, min(end, (last_block + 1) * size)

    def _hits_with_label_only_blocks(
        self, rank: Rank, lookup: Lookup, max_blocks: int, first_block: int, end: int
    ) -> list[int] | None:
        """Return the hits by tier after recomputing vLLM's labels, or None if that cannot work."""
        table = self._table
        unit = self._layout.match_unit
        stride = lookup.block_size // unit
        label_only_holders = [*rank.label_only_holders.values()]
        labels = None
        for labels in self._candidate_labels(rank, lookup, max_blocks, first_block, end):
            if 1 in table.has_labels(label_only_holders, labels):
                self._labels_recomputable = True
                break
        if labels is None or not self._labels_recomputable:
            return None

        def mask_of(holders: list[int]) -> bytearray:
            blocks = table.has_keys(holders, lookup.chain, max_blocks)
            mask = bytearray(max(len(blocks) * stride, end // unit))
            mask[stride - 1 : len(blocks) * stride : stride] = blocks
            mask[first_block * stride : end // unit] = table.has_labels(holders, labels)
            return mask

        return self._hits_by_tier(rank, lookup, unit, mask_of)

    def _candidate_labels(
        self, rank: Rank, lookup: Lookup, max_blocks: int, first_block: int, end: int
    ) -> Iterator[bytes]:
        """Yield the prompt's labels under each of vLLM's hash algorithms that the worker may use.

        If the rank holds the prompt's first whole block, that block's label settles the algorithm.
        """
        layout = self._layout
        prompt = lookup.prompt
        if prompt is None or prompt.scope.adapter is not None or layout.block_spec.bigram:
            return
        unit = layout.match_unit
        for algorithm in vllm.SERIALIZERS:
            if layout.key_group is None or not max_blocks:
                yield lookup.vllm_labels(algorithm, unit, first_block, end)
                continue
            first_label = lookup.vllm_labels(algorithm, unit, 0, lookup.block_size)[-8:]
            if 1 in self._table.has_labels(rank.holders_with_keys(), first_label):
                self._labels_recomputable = True
                yield lookup.vllm_labels(algorithm, unit, first_block, end)
                return
