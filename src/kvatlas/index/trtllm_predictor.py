"""`TrtllmPredictor` adds two things that TensorRT-LLM needs to the common hit rule.

The engine's events may omit the salt and the adapter, which then show only in its block hashes.
The engine also reuses the short last block of a sequence.
"""

from array import array
from functools import lru_cache

from msgspec.structs import replace

from kvatlas._native import Chain
from kvatlas.events.model import Tier
from kvatlas.index.answers import Hit
from kvatlas.index.lookup import Lookup
from kvatlas.index.predictor import Predictor
from kvatlas.index.rank import Rank, select_labels, split_labels
from kvatlas.keys import trtllm
from kvatlas.keys.dynamo import BlockSpec, block_chain, prompt_chain
from kvatlas.scope import Media, Prompt, Scope

_LONGEST_SHORT_BLOCK = 255
_MISS = Hit(0, 0, 0, 0)


@lru_cache(maxsize=256)
def _first_labels(tokens: bytes, scope: Scope, media: tuple[trtllm.MediaKey, ...]) -> bytes:
    """Return the labels that the versions of TensorRT-LLM would give to a prompt's first block."""
    try:
        return array("Q", trtllm.first_labels(array("I", tokens), scope, None, media)).tobytes()
    except ValueError:  # The adapter has no usable engine id.
        return b""


class TrtllmPredictor(Predictor):
    """This predicts hits for an engine whose cache rules have `scope_only_in_hashes`."""

    def hit(self, rank: Rank, lookup: Lookup) -> tuple[Hit | None, bool]:
        prompt = lookup.prompt
        lookups = self._lookups_for_hidden_scope(rank, lookup)
        # The index's keys treat an empty salt as no salt, but the engine keeps the two apart.
        if prompt is None or prompt.scope.salt != "":
            lookups.insert(0, lookup)
        hits = [self._hit_with_short_block(rank, candidate) for candidate in lookups]
        best = max(filter(None, hits), key=lambda hit: (hit.cached_tokens, hit.disk), default=None)
        adapter = None if prompt is None else prompt.scope.adapter
        certain = adapter is None or adapter.engine_id is not None
        return best, certain

    def _lookups_for_hidden_scope(self, rank: Rank, lookup: Lookup) -> list[Lookup]:
        """Return the lookups that find the prompt if the events did not state its scope.

        The decoder in events/trtllm.py stores such a sequence without a scope, and with the label
        of its first block as a media id. So a lookup is made for each label that the prompt's
        first block could have, if the rank holds that label.
        """
        prompt = lookup.prompt
        size = lookup.block_size
        if prompt is None or len(prompt) < size:
            return []
        if prompt.scope.adapter is None and prompt.scope.salt is None:
            return []
        media = tuple(trtllm.media_keys(prompt.media, 0, size))
        labels = _first_labels(bytes(prompt)[: 4 * size], prompt.scope, media)
        held = self._table.has_labels(rank.holders_with_keys(), labels)
        lookups = []
        for label in split_labels(select_labels(labels, held, 1)):
            unscoped = Scope(prompt.scope.model, None, None)
            try:
                stored = Prompt(prompt.tokens, unscoped, [*prompt.media, Media(label[::-1], 0, 1)])
            except ValueError:  # The prompt already has as much media as a prompt may have.
                continue
            chain = prompt_chain(stored, self._layout.block_spec, lookup.scheme)
            leading = self._table.leading(chain)
            lookups.append(replace(lookup, chain=chain, leading=leading, prompt=stored))
        return lookups

    def _hit_with_short_block(self, rank: Rank, lookup: Lookup) -> Hit | None:
        """Return the common hit, lengthened by a short block that the prompt contains whole.

        The engine can also reuse the start of a block from which the prompt then departs. No key
        shows that, so it is not predicted.
        """
        hit = super().hit(rank, lookup)[0] or _MISS
        prompt = lookup.prompt
        start = hit.cached_tokens
        longest = min(lookup.block_size - 1, lookup.limit - start, _LONGEST_SHORT_BLOCK)
        if prompt is not None and longest > 0 and self._layout.groups and not self._layout.problem:
            keys = Chain.from_keys(self._short_block_keys(lookup, prompt, start, longest))
            for tier in rank.tiers:
                cached = start + self._longest_short_block(rank, keys, tier)
                if cached > hit.cached_tokens:
                    hit = _lengthened(hit, cached, tier)
        return hit if hit.cached_tokens or hit.disk else None

    def _longest_short_block(self, rank: Rank, keys: Chain, slowest: Tier) -> int:
        """Return the length of the longest short block that every group has, up to a tier."""
        masks = []
        for wanted in self._layout.groups:
            holders = [
                holder
                for (group, tier), holder in rank.holders.items()
                if group == wanted and tier <= slowest
            ]
            masks.append(self._table.has_keys(holders, keys, len(keys)))
        in_every_group = bytes(map(all, zip(*masks, strict=True)))
        return in_every_group.rfind(1) + 1

    def _short_block_keys(self, lookup: Lookup, prompt: Prompt, start: int, longest: int) -> bytes:
        """Return the key of the block at the token `start`, for each length from 1 to `longest`."""
        memo_key = ("short", prompt.scope, prompt.media, start)
        keys: bytes | None = lookup.memo.get(memo_key)
        if keys is not None:
            return keys
        scope = prompt.scope
        scheme = lookup.scheme
        lineage = None
        if start:
            _, seed = block_chain(b"", scope, (), self._layout.block_spec, scheme, None)
            parent_key = array("Q", lookup.chain.keys())[start // lookup.block_size - 1]
            lineage = (parent_key, seed)
        keys = b""
        for end in range(start + 1, start + longest + 1):
            media = [
                (0, item.id) for item in prompt.media if start - item.length < item.offset < end
            ]
            tokens = bytes(prompt)[4 * start : 4 * end]
            chain, _ = block_chain(tokens, scope, media, BlockSpec(end - start), scheme, lineage)
            keys += chain.keys()
        lookup.memo[memo_key] = keys
        return keys


def _lengthened(hit: Hit, cached_tokens: int, tier: Tier) -> Hit:
    """Return a hit with more cached tokens, where the additional tokens are on `tier`."""
    from_host, from_disk, from_external = hit.loaded
    if tier is Tier.HOST:
        from_host += cached_tokens - hit.cached_tokens
    elif tier > Tier.HOST:
        from_disk += cached_tokens - hit.cached_tokens
    return replace(hit, cached_tokens=cached_tokens, loaded=(from_host, from_disk, from_external))
