"""What one rank would reuse of a prompt, across its groups and tiers."""

from collections.abc import Callable, Iterator

from kvatlas._native import Chain, Table
from kvatlas.engines.adapter import CacheRules
from kvatlas.events.model import TOKENS_ONLY, Tier
from kvatlas.index.answers import Hit
from kvatlas.index.layout import PLAIN, Layout
from kvatlas.index.lookup import UNKNOWN_TAIL, Lookup, tail_hashes
from kvatlas.index.rank import Rank
from kvatlas.index.rule import Masks, longest_hit
from kvatlas.keys import vllm

_Evidence = Callable[[list[int]], bytes | bytearray]
"""From some holders to a mask of what they have of the prompt."""


def plain_hit(lookup: Lookup, blocks: int) -> Hit:
    """With one group of full attention, on the device alone."""
    size = lookup.block_size
    held, most = blocks * size, lookup.limit // size * size
    return Hit(held if held < most else most, held, held, held)


class Predictor:
    def __init__(self, table: Table, layout: Layout, rules: CacheRules) -> None:
        self._table, self._layout, self._rules = table, layout, rules
        self._recomputable = False
        """Whether a recomputed label has ever been one of the worker's."""

    def hit(self, rank: Rank, lookup: Lookup) -> tuple[Hit | None, bool]:
        """Also returns whether it is certain."""
        layout, size = self._layout, lookup.block_size
        if not layout.hybrid and len(rank.tiers) == 1 and not self._needs_labels(lookup):
            blocks = lookup.leading[rank.device]
            return plain_hit(lookup, blocks) if blocks else None, True
        device, host, disk, reach = self._leading(rank, lookup)
        if layout.obstacle or not (reach or rank.loose):
            return Hit(0, device, host, disk) if disk else None, True

        if self._needs_labels(lookup):
            labels = lookup.own_labels()[: 8 * reach]
            hits = self._by_tier(rank, lookup, size, lambda of: self._table.has_labels(of, labels))
        else:
            chain = lookup.chain
            hits = self._by_tier(
                rank, lookup, size, lambda of: self._table.has_keys(of, chain, reach)
            )
        certain = True
        if rank.loose and (span := self._loose_span(rank, lookup, hits[0], reach)):
            finer = self._with_loose(rank, lookup, reach, *span)
            hits, certain = list(map(max, hits, finer or hits)), finer is not None
        cached = hits[-1]
        loaded = (hits[1] - hits[0], hits[2] - hits[1], hits[3] - hits[2])
        if layout.dense is None:
            device, host, disk = (tokens // size * size for tokens in (*hits[:2], cached))
        certain = certain and not (rank.outlasted and any(loaded))
        return Hit(cached, device, host, disk, loaded) if cached or disk else None, certain

    def _needs_labels(self, lookup: Lookup) -> bool:
        """Our own cache tells some prompts apart that have the same keys."""
        if not self._rules.compares_whole_scope or (prompt := lookup.prompt) is None:
            return False
        adapter = prompt.scope.adapter
        return bool(prompt.media or prompt.scope.salt == "" or (adapter and adapter.version))

    def _leading(self, rank: Rank, lookup: Lookup) -> tuple[int, int, int, int]:
        """The dense group's leading tokens on each tier, and a bound in blocks for any hit."""
        chain, size, dense = lookup.chain, lookup.block_size, self._layout.dense
        holders = {tier: holder for (group, tier), holder in rank.holders.items() if group == dense}
        device = host = disk = lookup.leading[holders[Tier.DEVICE]] if Tier.DEVICE in holders else 0
        for tier, holder in holders.items():
            disk = self._table.reach(holder, chain, disk)
            host = disk if tier <= Tier.HOST else host
        reach = disk
        if dense is None or self._needs_labels(lookup):
            reach = len(chain)
        elif len(holders) > 1:  # a prefix may go back and forth between tiers
            every = [*holders.values()]
            while (further := max(self._table.reach(h, chain, reach) for h in every)) > reach:
                reach = further
        return device * size, host * size, disk * size, reach

    def _by_tier(self, rank: Rank, lookup: Lookup, grid: int, evidence: _Evidence) -> list[int]:
        """For each tier, the hit if there were no slower one."""
        layout, limit = self._layout, lookup.limit
        hits = [
            longest_hit(layout, self._masks(rank, evidence, Tier.DEVICE, Tier.DEVICE), grid, limit)
        ]
        for tier in (Tier.HOST, Tier.DISK, Tier.EXTERNAL):
            if tier not in rank.tiers:
                hits.append(hits[-1])
                continue
            if self._rules.loads_after_device:
                ready = hits[0] // lookup.block_size * lookup.block_size // grid
                slower = self._masks(rank, evidence, Tier.HOST, tier)
                masks = {group: b"\1" * ready + held[ready:] for group, held in slower.items()}
                # It then reports even the last token as cached, though it computes that again.
                if not layout.hybrid and lookup.prompt is not None:
                    limit = lookup.limit + 1
                hit = longest_hit(layout, masks, grid, limit, rank.chunk)
            else:
                hit = longest_hit(
                    layout, self._masks(rank, evidence, Tier.DEVICE, tier), grid, limit
                )
            hits.append(max(hit, hits[-1]))
        return hits

    def _masks(self, rank: Rank, evidence: _Evidence, fastest: Tier, slowest: Tier) -> Masks:
        groups = self._layout.groups.values() or [PLAIN]
        holders: dict[int, list[int]] = {one.group: [] for one in groups if one.kind != TOKENS_ONLY}
        for (group, tier), holder in rank.shelves():
            if group in holders and fastest <= tier <= slowest:
                holders[group].append(holder)
        return {group: evidence(of) for group, of in holders.items()}

    def _loose_span(
        self, rank: Rank, lookup: Lookup, hit: int, reach: int
    ) -> tuple[int, int] | None:
        """Where loose blocks could lengthen a hit: the first block's number, and the end."""
        layout, table, size = self._layout, self._table, lookup.block_size
        holders = [h for (g, _), h in rank.loose.items() if g != layout.dense and table.size(h)]
        unit, step = layout.unit, layout.step
        end = min(lookup.limit, (reach + 1) * size - 1) // step * step
        if not holders or (end <= hit and lookup.prompt is not None):
            return None
        if lookup.prompt is None or 1 in table.has_keys(holders, Chain.from_keys(UNKNOWN_TAIL), 1):
            return 0, end
        tails = Chain.from_keys(tail_hashes(bytes(lookup.prompt)[4 * hit : 4 * end], unit))
        found = table.has_keys(holders, tails, len(tails))
        if 1 not in found:
            return None
        first, last = (hit + number * unit for number in (found.find(1), found.rfind(1)))
        return first // size, min(end, (last // size + 1) * size)

    def _with_loose(
        self, rank: Rank, lookup: Lookup, reach: int, first: int, end: int
    ) -> list[int] | None:
        """By recomputing vLLM's labels. None if that cannot be done."""
        table, unit = self._table, self._layout.unit
        stride, loose = lookup.block_size // unit, [*rank.loose.values()]
        labels = None
        for labels in self._candidates(rank, lookup, reach, first, end):
            if 1 in table.has_labels(loose, labels):
                self._recomputable = True
                break
        if labels is None or not self._recomputable:
            return None

        def evidence(holders: list[int]) -> bytearray:
            blocks = table.has_keys(holders, lookup.chain, reach)
            held = bytearray(max(len(blocks) * stride, end // unit))
            held[stride - 1 : len(blocks) * stride : stride] = blocks
            held[first * stride : end // unit] = table.has_labels(holders, labels)
            return held

        return self._by_tier(rank, lookup, unit, evidence)

    def _candidates(
        self, rank: Rank, lookup: Lookup, reach: int, first: int, end: int
    ) -> Iterator[bytes]:
        """The labels by each algorithm that the worker's whole blocks do not refute."""
        layout, prompt = self._layout, lookup.prompt
        if prompt is None or prompt.scope.adapter is not None or layout.geometry.bigram:
            return
        for algorithm in vllm.SERIALIZERS:
            if layout.dense is not None and reach:
                whole = lookup.vllm_labels(algorithm, layout.unit, 0, lookup.block_size)[-8:]
                if 1 in self._table.has_labels(rank.sources(), whole):
                    self._recomputable = True
                    yield lookup.vllm_labels(algorithm, layout.unit, first, end)
                    return
            else:
                yield lookup.vllm_labels(algorithm, layout.unit, first, end)
