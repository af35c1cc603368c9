"""A request as the tokens that a model's workers will see."""

import asyncio
from dataclasses import dataclass, field

from kvatlas.api.inputs import Input, RenderInput
from kvatlas.api.request import ParsedRequest
from kvatlas.engines.models import ServedModel
from kvatlas.gateway.fleet import Offer
from kvatlas.gateway.settings import GatewaySettings
from kvatlas.gateway.tokenizing import ModelTokenizer, Tokenized
from kvatlas.scope import Prompt

_BYTES_PER_TOKEN = 4
_MAX_PIECES = 1024
_UNKNOWN_TOKENS_CAP = 8192  # an image is large in bytes, and small in tokens


@dataclass
class Reading:
    """A request as the workers of one offer will see it."""

    offer: Offer
    tokens: int
    prompts: list[Prompt] = field(default_factory=list)
    """Empty if they are not known; `tokens` is then a guess."""
    predictable: bool = True
    tokenized: list[Tokenized] = field(default_factory=list)
    pooled: bool = False
    """An embedding. Engines take no rank header for those, and count all their prompts' hits."""
    doubted: bool = False
    """The workers have lately counted other tokens for such a request."""

    @property
    def may_be_split(self) -> bool:
        return self.pooled and (not self.prompts or len(self.prompts) > len(self.tokenized))


class Reader:
    def __init__(self, settings: GatewaySettings) -> None:
        self.tokenizers: dict[ServedModel, ModelTokenizer] = {}
        self._settings = settings

    def tokenizer(self, model: ServedModel, stated: str | None = None) -> ModelTokenizer:
        if model not in self.tokenizers:
            self.tokenizers[model] = ModelTokenizer(
                model, *self._settings.tokenizer_of(model, stated)
            )
        return self.tokenizers[model]

    async def read(
        self,
        inference: ParsedRequest,
        offer: Offer,
        size: int,
        authorization: str | None,
        pooled: bool,
    ) -> Reading:
        """`size` is that of the request's body."""
        longest, scope = offer.base.max_model_len, offer.scope(inference.salt)
        guess = min(size // _BYTES_PER_TOKEN, longest or size, _UNKNOWN_TOKENS_CAP)
        unknown = Reading(offer, guess, pooled=pooled)
        if not inference.inputs:
            return unknown
        # Text that cannot possibly fit is not worth tokenizing.
        if longest and size - _media_bytes(inference.inputs[0]) > (1 << 20) + 64 * longest:
            return unknown

        async def tokenize(item: Input) -> Tokenized | None:
            if isinstance(item, bytes):
                return Tokenized(item)
            tokenizer = self.tokenizer(offer.base)
            return await tokenizer.tokenize(item, scope, size, offer.up(), authorization)

        if len(inference.inputs) == 1:
            results = [await tokenize(inference.inputs[0])]
        else:
            results = await asyncio.gather(*map(tokenize, inference.inputs))
        reading = Reading(offer, 0, [], inference.reads_cache, pooled=pooled)
        for result in results:
            tokens = None if result is None else _truncate(result.tokens, inference, longest)
            if result is None or tokens is None:
                return unknown
            if longest and len(tokens) > longest * (_MAX_PIECES if pooled else 1):
                return unknown  # the engine will refuse it
            if result.media and 4 * len(tokens) < len(result.tokens):
                return unknown
            reading.tokens += len(tokens)
            prompt = Prompt(tokens, scope, result.media)
            # A longer input is embedded in pieces, each a request of its own.
            reading.prompts += (
                prompt.pieces(longest) if longest and len(prompt) > longest else [prompt]
            )
            reading.tokenized.append(result)
            if result.trust is not None and result.trust.probation:
                reading.predictable, reading.doubted = False, True
        return reading


def _media_bytes(item: Input) -> int:
    """Roughly. A worker is left to judge a body that we cannot follow."""
    if not isinstance(item, RenderInput):
        return 0
    if item.chat is None:
        return len(item.body)
    sources = (one for part in item.chat.media() if isinstance(part, dict) for one in part.values())
    texts = (text for one in sources for text in (one.values() if isinstance(one, dict) else [one]))
    return sum(len(text) for text in texts if isinstance(text, str))


def _truncate(packed: bytes, inference: ParsedRequest, longest: int | None) -> memoryview | None:
    """None if the engine will cut the prompt, but the request does not say where."""
    tokens = memoryview(packed).cast("I")
    limit = longest if inference.truncate_to == -1 else inference.truncate_to
    if limit is None or len(tokens) <= limit:
        return tokens
    if inference.truncate_side is None or inference.truncate_to == -1 or limit < 1:
        return None
    return tokens[-limit:] if inference.truncate_side == "left" else tokens[:limit]
