"""What TensorRT-LLM adds to the hit rule: scopes that only a hash shows, and short last blocks."""

from array import array
from functools import lru_cache

from msgspec.structs import replace

from kvatlas._native import Chain
from kvatlas.events.model import Tier
from kvatlas.index.answers import Hit
from kvatlas.index.lookup import Lookup
from kvatlas.index.predictor import Predictor
from kvatlas.index.rank import Rank, each, selected
from kvatlas.keys import trtllm
from kvatlas.keys.dynamo import BlockSpec, block_chain, prompt_chain
from kvatlas.scope import Media, Prompt, Scope

_LONGEST_SHORT_BLOCK = 255


@lru_cache(maxsize=256)
def _first_labels(tokens: bytes, scope: Scope, media: tuple[trtllm.MediaKey, ...]) -> bytes:
    try:
        return array("Q", trtllm.first_labels(array("I", tokens), scope, None, media)).tobytes()
    except ValueError:  # an adapter without a usable number
        return b""


class TrtllmPredictor(Predictor):
    def hit(self, rank: Rank, lookup: Lookup) -> tuple[Hit | None, bool]:
        # To the keys an empty salt is none, but not to the engine.
        stated = [] if lookup.prompt and lookup.prompt.scope.salt == "" else [lookup]
        hits = [self._with_short_block(rank, one) for one in (*stated, *self._hidden(rank, lookup))]
        adapter = lookup.prompt and lookup.prompt.scope.adapter
        best = max(filter(None, hits), key=lambda hit: (hit.cached_tokens, hit.disk), default=None)
        return best, not adapter or adapter.engine_id is not None

    def _hidden(self, rank: Rank, lookup: Lookup) -> list[Lookup]:
        """The prompt as it is filed if events have not shown its scope; see events/trtllm.py."""
        prompt, size, found = lookup.prompt, lookup.block_size, []
        if (
            prompt is None
            or len(prompt) < size
            or (prompt.scope.adapter, prompt.scope.salt) == (None, None)
        ):
            return []
        media = tuple(trtllm.media_keys(prompt.media, 0, size))
        labels = _first_labels(bytes(prompt)[: 4 * size], prompt.scope, media)
        for label in each(selected(labels, self._table.has_labels(rank.sources(), labels), 1)):
            plain = Scope(prompt.scope.model, None, None)
            try:
                filed = Prompt(prompt.tokens, plain, [*prompt.media, Media(label[::-1], 0, 1)])
            except ValueError:  # it has all the media that a prompt may have
                continue
            chain = prompt_chain(filed, self._layout.geometry, lookup.scheme)
            found.append(
                replace(lookup, chain=chain, leading=self._table.leading(chain), prompt=filed)
            )
        return found

    def _with_short_block(self, rank: Rank, lookup: Lookup) -> Hit | None:
        """It also reuses part of a block that the prompt leaves, which no key can show."""
        hit, prompt, size = (
            super().hit(rank, lookup)[0] or Hit(0, 0, 0, 0),
            lookup.prompt,
            lookup.block_size,
        )
        start, groups = hit.cached_tokens, self._layout.groups
        longest = min(size - 1, lookup.limit - start, _LONGEST_SHORT_BLOCK)
        if prompt is not None and longest > 0 and groups and not self._layout.obstacle:
            keys = Chain.from_keys(self._short_keys(lookup, prompt, start, longest))
            for tier in rank.tiers:
                shelves = [
                    [h for (g, t), h in rank.holders.items() if g == group and t <= tier]
                    for group in groups
                ]
                masks = [self._table.has_keys(holders, keys, longest) for holders in shelves]
                more = (
                    start
                    + bytes(map(all, zip(*masks, strict=True))).rfind(1)
                    + 1
                    - hit.cached_tokens
                )
                if more > 0:
                    host, disk, far = hit.loaded
                    loaded = (
                        host + more * (tier is Tier.HOST),
                        disk + more * (tier > Tier.HOST),
                        far,
                    )
                    hit = replace(hit, cached_tokens=hit.cached_tokens + more, loaded=loaded)
        return hit if hit.cached_tokens or hit.disk else None

    def _short_keys(self, lookup: Lookup, prompt: Prompt, start: int, longest: int) -> bytes:
        """Of the blocks at `start` with each length from 1 to `longest`."""
        if (name := ("short", prompt.scope, prompt.media, start)) not in lookup.shared:
            scope, scheme, after = prompt.scope, lookup.scheme, None
            if start:
                seed = block_chain(b"", scope, (), self._layout.geometry, scheme, None)[1]
                after = array("Q", lookup.chain.keys())[start // lookup.block_size - 1], seed
            keys = b""
            for end in range(start + 1, start + longest + 1):
                media = [(0, m.id) for m in prompt.media if start - m.length < m.offset < end]
                tokens = bytes(prompt)[4 * start : 4 * end]
                keys += block_chain(tokens, scope, media, BlockSpec(end - start), scheme, after)[
                    0
                ].keys()
            lookup.shared[name] = keys
        found: bytes = lookup.shared[name]
        return found
