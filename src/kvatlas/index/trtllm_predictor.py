"""`TrtllmPredictor` adds two things that TensorRT-LLM needs to the common hit rule.

The engine's events may omit the salt and the adapter, which then show only in its block hashes.
The engine also reuses the short last block of a sequence.
"""

from array import array
from collections.abc import Iterator
from functools import cached_property, lru_cache

from msgspec.structs import astuple, replace

from kvatlas._native import Chain, RankSet, short_block_keys
from kvatlas.events.model import Tier
from kvatlas.index.answers import Hit
from kvatlas.index.lookup import Lookup
from kvatlas.index.predictor import Predictor
from kvatlas.index.rank import split_labels
from kvatlas.keys import trtllm
from kvatlas.keys.dynamo import BlockSpec, block_chain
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

    def predict(self, ranks: RankSet, lookup: Lookup) -> None:
        prompt = lookup.prompt
        candidates = list(self._lookups_for_hidden_scope(ranks, lookup))
        # The index's keys treat an empty salt as no salt, but the engine keeps the two apart.
        if prompt is None or prompt.scope.salt != "":
            candidates.insert(0, (ranks, lookup))
        hits = [found for candidate in candidates for found in self._hits(*candidate)]
        ranks.set_hit(astuple(_MISS), False)
        for part, hit in hits:
            part.set_hit(astuple(hit), True)
        adapter = None if prompt is None else prompt.scope.adapter
        ranks.set_certain(adapter is None or adapter.engine_id is not None)

    def _lookups_for_hidden_scope(
        self, ranks: RankSet, lookup: Lookup
    ) -> Iterator[tuple[RankSet, Lookup]]:
        """Yield ranks with a lookup that finds the prompt if their events did not state its scope.

        The decoder in events/trtllm.py stores such a sequence without a scope, and with the label
        of its first block as a media id. So a lookup is made for each label that the prompt's
        first block could have, if any rank holds that label.
        """
        prompt = lookup.prompt
        size = lookup.block_size
        if prompt is None or len(prompt) < size:
            return
        if prompt.scope.adapter is None and prompt.scope.salt is None:
            return
        media = tuple(trtllm.media_keys(prompt.media, 0, size))
        for label in split_labels(_first_labels(bytes(prompt)[: 4 * size], prompt.scope, media)):
            holding, _ = ranks.split_by_labels(self._roles.with_keys, label)
            if not holding:
                continue
            unscoped = Scope(prompt.scope.model, None, None)
            try:
                stored = Prompt(prompt.tokens, unscoped, [*prompt.media, Media(label[::-1], 0, 1)])
            except ValueError:  # The prompt already has as much media as a prompt may have.
                continue
            yield holding, lookup.of_other_scope(stored, self.shape.block_spec)

    def _hits(self, ranks: RankSet, lookup: Lookup) -> Iterator[tuple[RankSet, Hit]]:
        """Yield ranks with their common hit, lengthened by a short block that the prompt contains.

        The engine can also reuse the start of a block from which the prompt then departs. No key
        shows that, so it is not predicted.
        """
        prompt = lookup.prompt
        ranks.predict(lookup.query)
        for hit, _, alike in ranks.split_by_prediction(Hit):
            start = hit.cached_tokens
            longest = min(lookup.block_size - 1, lookup.limit - start, _LONGEST_SHORT_BLOCK)
            if prompt is None or longest <= 0 or not self._short_block_roles:
                yield alike, hit
                continue
            keys = Chain.from_keys(_short_block_keys(lookup, prompt, start, longest))
            for masks, part in alike.split_by_keys(self._short_block_roles, keys):
                yield part, self._with_short_block(hit, masks)

    @cached_property
    def _tiers(self) -> list[Tier]:
        return sorted({tier for _, tier in self.shape.keyed})

    @cached_property
    def _short_block_roles(self) -> list[list[int]]:
        """For each tier and then each group, this has the group's roles up to that tier."""
        shape = self.shape
        return [
            [
                role
                for role, (group, tier) in enumerate(shape.keyed)
                if group == layers.group and tier <= slowest
            ]
            for slowest in self._tiers
            for layers in shape.groups
            if shape.is_predictable
        ]

    def _with_short_block(self, hit: Hit, masks: list[bytes]) -> Hit:
        """Add the longest short block that every group has. `masks` follow `_short_block_roles`."""
        start = hit.cached_tokens
        count = len(self.shape.groups)
        for position, tier in enumerate(self._tiers):
            of_groups = masks[position * count : (position + 1) * count]
            if not all(1 in mask for mask in of_groups):
                continue
            in_every_group = bytes(map(all, zip(*of_groups, strict=True)))
            cached = start + in_every_group.rfind(1) + 1
            if cached > hit.cached_tokens:
                hit = _lengthened(hit, cached, tier)
        return hit


def _short_block_keys(lookup: Lookup, prompt: Prompt, start: int, longest: int) -> bytes:
    """Return the key of the block at the token `start`, for each length from 1 to `longest`."""
    scope = prompt.scope
    scheme = lookup.scheme
    lineage = None
    if start:
        _, seed = block_chain(b"", scope, (), BlockSpec(lookup.block_size), scheme, None)
        parent_key = memoryview(lookup.chain.keys()).cast("Q")[start // lookup.block_size - 1]
        lineage = (parent_key, seed)
    items = [item for item in prompt.media if start - item.length < item.offset < start + longest]
    keys = b""
    # The blocks that end before the same item of media have the same media.
    for end in sorted({start + longest, *(item.offset for item in items if item.offset > start)}):
        media = [(0, item.id) for item in items if item.offset < end]
        tokens = bytes(prompt)[4 * start : 4 * end]
        chain, _ = block_chain(tokens, scope, media, BlockSpec(end - start), scheme, lineage)
        keys += short_block_keys(chain)[len(keys) :]
    return keys


def _lengthened(hit: Hit, cached_tokens: int, tier: Tier) -> Hit:
    """Return a hit with more cached tokens, where the additional tokens are on `tier`."""
    from_host, from_disk, from_external = hit.loaded
    if tier is Tier.HOST:
        from_host += cached_tokens - hit.cached_tokens
    elif tier > Tier.HOST:
        from_disk += cached_tokens - hit.cached_tokens
    return replace(hit, cached_tokens=cached_tokens, loaded=(from_host, from_disk, from_external))
