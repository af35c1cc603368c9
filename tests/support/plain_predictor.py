"""A slow and plain prediction for one rank at a time, against which the index's is tested.

It reads the index's blocks, but shares none of its hit rule. A mask here is a list with a bool for
every `grid` tokens, and a hit is found by trying every length.
"""

import math
from array import array

from msgspec.structs import replace

from kvatlas import Media, Prompt, Scope
from kvatlas._native import Chain
from kvatlas.events.model import FULL_ATTENTION, MAMBA, TOKENS_ONLY, Tier
from kvatlas.index import Hit, Match, View
from kvatlas.index.cache_layout import DEFAULT_LAYERS
from kvatlas.index.lookup import UNKNOWN_TAIL, tail_hashes
from kvatlas.keys import own, trtllm, vllm
from kvatlas.keys.dynamo import BlockSpec, block_chain, prompt_chain

MISS = Hit(0, 0, 0, 0)


def plain_match(worker, query):
    """Return the `Match` of a `WorkerIndex` for a prompt or a chain of block hashes."""
    hits = {}
    view = worker.view
    for rank in worker.visible_ranks():
        if worker.blocks.rules.scope_only_in_hashes:
            hit, certain = trtllm_hit(worker, rank, query)
        else:
            hit, certain = PlainRank(worker, rank, query).hit()
        if view is View.EXACT and not certain:
            view = View.PARTIAL
        if hit != MISS:
            hits[rank.number] = hit
    cached = max((hit.cached_tokens for hit in hits.values()), default=0)
    return Match(cached, max((hit.disk for hit in hits.values()), default=0), view, hits)


def run_from(start, held):
    """Return the first position from `start` on that is not held."""
    return [*held, False].index(False, start)


class PlainRank:
    """One rank and one query."""

    def __init__(self, worker, rank, query):
        self.worker = worker
        self.rank = rank
        self.table = worker.blocks.table
        self.rules = worker.blocks.rules
        self.layout = worker.layout
        spec = self.layout.block_spec
        self.size = spec.block_size
        self.prompt = query if isinstance(query, Prompt) else None
        if self.prompt is None:
            self.chain = query
            self.limit = max(len(query) - 1, 0) * self.size
        else:
            self.chain = prompt_chain(query, spec, worker.scheme)
            self.limit = max(len(query) - 1 - (spec.bigram and not spec.lookahead), 0)

    def keys_in(self, holders, chain=None):
        chain = self.chain if chain is None else chain
        return [*map(bool, self.table.has_keys(holders, chain, len(chain)))]

    def labels_in(self, holders, labels):
        return [*map(bool, self.table.has_labels(holders, labels))]

    def hit(self):
        """Return the hit, and whether it is certain."""
        rank = self.rank
        key_group = self.layout.key_group
        of_key_group = {tier: one for (n, tier), one in rank.holders.items() if n == key_group}
        ends = [0]
        for tier in Tier:
            holders = [of_key_group[tier]] if tier in of_key_group else []
            ends.append(run_from(ends[-1], self.keys_in(holders)))
        device, host, _, disk = (blocks * self.size for blocks in ends[1:])
        if self.layout.problem:
            return Hit(0, device, host, disk), True

        bound = run_from(0, self.keys_in([*of_key_group.values()]))
        if key_group is None:
            bound = len(self.chain)
        certain = True
        if self.needs_own_labels():
            labels = own.prompt_labels(self.prompt, self.size)
            hits = self.hits_by_tier(self.size, lambda holders: self.labels_in(holders, labels))
        else:
            hits = self.hits_by_tier(self.size, lambda holders: self.keys_in(holders)[:bound])
            span = self.label_only_span(hits[0], bound)
            if span is not None:
                finer = self.hits_with_label_only_blocks(bound, *span)
                certain = finer is not None
                hits = [*map(max, hits, finer or hits)]
        loaded = (hits[1] - hits[0], hits[2] - hits[1], hits[3] - hits[2])
        if key_group is None:
            device, host, _, disk = (tokens // self.size * self.size for tokens in hits)
        certain = certain and not (rank.kept_through_clear and any(loaded))
        return Hit(hits[3], device, host, disk, loaded), certain

    def needs_own_labels(self):
        if self.prompt is None or not self.rules.compares_whole_scope:
            return False
        scope = self.prompt.scope
        return self.prompt.media or scope.salt == "" or (scope.adapter and scope.adapter.version)

    def hits_by_tier(self, grid, mask_of):
        def masks(fastest, slowest):
            return {
                layers: mask_of(
                    [
                        holder
                        for (group, tier), holder in self.rank.all_holders()
                        if group == layers.group and fastest <= tier <= slowest
                    ]
                )
                for layers in self.layout.groups.values() or [DEFAULT_LAYERS]
                if layers.kind != TOKENS_ONLY
            }

        hits = [self.longest_hit(masks(Tier.DEVICE, Tier.DEVICE), grid, self.limit)]
        for tier in Tier.HOST, Tier.DISK, Tier.EXTERNAL:
            if tier not in self.rank.tiers:
                hit = 0
            elif self.rules.loads_after_device:
                given = hits[0] // self.size * self.size // grid
                continued = {
                    layers: [True] * given + mask[given:]
                    for layers, mask in masks(Tier.HOST, tier).items()
                }
                limit = self.limit + (self.prompt is not None and not self.layout.hybrid)
                chunk = self.rank.chunk_blocks * self.size if self.rank.chunk_blocks > 1 else 1
                hit = self.longest_hit(continued, grid, limit, chunk)
            else:
                hit = self.longest_hit(masks(Tier.DEVICE, tier), grid, self.limit)
            hits.append(max(hit, hits[-1]))
        return hits

    def longest_hit(self, masks, grid, limit, chunk=1):
        step = math.lcm(self.layout.hit_step, grid, chunk)
        for layers, mask in masks.items():
            if layers.kind == FULL_ATTENTION:
                limit = min(limit, self.full_attention_hit(layers, mask, grid, limit))
        others = [item for item in masks.items() if item[0].kind != FULL_ATTENTION]
        for length in range(limit // step * step, 0, -step):
            if all(self.can_resume(layers, mask, grid, length) for layers, mask in others):
                return length
        return 0

    def full_attention_hit(self, layers, mask, grid, limit):
        size = self.layout.block_size_of(layers)
        if size % grid:
            return 0
        ends = [(n + 1) * grid for n, held in enumerate(mask[: limit // grid]) if held]
        whole = 0
        while whole + size in ends:
            whole += size
        return max([whole, *(end for end in ends if end < whole + size)])

    def can_resume(self, layers, mask, grid, length):
        if length > len(mask) * grid:
            return False
        if layers.kind == MAMBA:
            return mask[length // grid - 1]
        size = self.layout.block_size_of(layers)
        if size % grid or length % size:
            return False
        blocks = mask[size // grid - 1 : length // grid : size // grid]
        if all(blocks) or not layers.window:
            return all(blocks)
        first_needed = len(blocks) - math.ceil((layers.window - 1) / size)
        has_sinks = run_from(0, blocks) * size >= layers.sinks
        return has_sinks and first_needed >= 0 and all(blocks[first_needed:])

    def label_only_span(self, hit, bound):
        """Return the first block and the last token at which label-only blocks may count."""
        holders = [
            holder
            for (group, _), holder in self.rank.label_only_holders.items()
            if group != self.layout.key_group and self.table.size(holder)
        ]
        step = self.layout.hit_step
        end = min(self.limit, (bound + 1) * self.size - 1) // step * step
        if not holders or (self.prompt is not None and end <= hit):
            return None
        if self.prompt is None or any(self.keys_in(holders, Chain.from_keys(UNKNOWN_TAIL))):
            return 0, end
        unit = self.layout.match_unit
        tails = Chain.from_keys(tail_hashes(bytes(self.prompt)[4 * hit : 4 * end], unit))
        held = self.keys_in(holders, tails)
        blocks = [(hit + n * unit) // self.size for n in range(len(held)) if held[n]]
        return (blocks[0], min(end, (blocks[-1] + 1) * self.size)) if blocks else None

    def hits_with_label_only_blocks(self, bound, first_block, end):
        prompt = self.prompt
        if prompt is None or prompt.scope.adapter or self.layout.block_spec.bigram:
            return None
        unit = self.layout.match_unit
        stride = self.size // unit
        span = slice(first_block * stride, end // unit)
        has_first_block = self.layout.key_group is not None and bound
        for algorithm in vllm.SERIALIZERS:
            every = array("Q", vllm.block_hashes(prompt, unit, algorithm=algorithm))
            labels = every[span].tobytes()
            if has_first_block:
                proof = self.rank.holders_with_keys(), every[stride - 1 : stride].tobytes()
            else:
                proof = [*self.rank.label_only_holders.values()], labels
            if any(self.labels_in(*proof)):
                break
        else:
            if has_first_block or not self.worker.labels_recomputable:
                return None

        def mask_of(holders):
            mask = [False] * max(bound * stride, span.stop)
            mask[stride - 1 : bound * stride : stride] = self.keys_in(holders)[:bound]
            mask[span] = self.labels_in(holders, labels)
            return mask

        return self.hits_by_tier(unit, mask_of)


def trtllm_hit(worker, rank, query):
    """Return the best hit under the stated scope and under each hidden scope, and its certainty."""
    if not isinstance(query, Prompt):
        return PlainRank(worker, rank, query).hit()[0], True
    scope = query.scope
    size = worker.block_size
    certain = scope.adapter is None or scope.adapter.engine_id is not None
    prompts = [] if scope.salt == "" else [query]
    if len(query) >= size and certain and scope != Scope(scope.model, None, None):
        media = tuple(trtllm.media_keys(query.media, 0, size))
        for label in trtllm.first_labels(array("I", query.tokens[:size]), scope, None, media):
            if 1 in worker.blocks.table.has_labels(
                rank.holders_with_keys(), array("Q", [label]).tobytes()
            ):
                marked = [*query.media, Media(label.to_bytes(8), 0, 1)]
                prompts.append(Prompt(query.tokens, Scope(scope.model, None, None), marked))
    hits = [hit_with_short_block(PlainRank(worker, rank, prompt)) for prompt in prompts]
    return max(hits, key=lambda hit: (hit.cached_tokens, hit.disk), default=MISS), certain


def hit_with_short_block(plain):
    hit, _ = plain.hit()
    start = hit.cached_tokens
    if plain.layout.problem or not plain.layout.groups:
        return hit
    for slowest in plain.rank.tiers:
        for end in range(hit.cached_tokens + 1, min(start + plain.size, plain.limit + 1)):
            key = short_block_chain(plain, start, end)
            held_in = {
                group
                for (group, tier), holder in plain.rank.holders.items()
                if tier <= slowest and any(plain.keys_in([holder], key))
            }
            if held_in >= plain.layout.groups.keys():
                loaded = [*hit.loaded]
                if slowest is not Tier.DEVICE:
                    loaded[slowest > Tier.HOST] += end - hit.cached_tokens
                hit = replace(hit, cached_tokens=end, loaded=tuple(loaded))
    return hit


def short_block_chain(plain, start, end):
    prompt = plain.prompt
    scheme = plain.worker.scheme
    lineage = None
    if start:
        _, seed = block_chain(b"", prompt.scope, (), BlockSpec(1), scheme, None)
        lineage = array("Q", plain.chain.keys())[start // plain.size - 1], seed
    media = [(0, item.id) for item in prompt.media if start - item.length < item.offset < end]
    tokens = bytes(prompt)[4 * start : 4 * end]
    return block_chain(tokens, prompt.scope, media, BlockSpec(end - start), scheme, lineage)[0]
