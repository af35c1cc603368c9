"""Turning a parsed request into the prompts that one model pool's workers will see."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvatlas.api.fingerprints import Conversation
from kvatlas.api.inputs import Input, RenderInput
from kvatlas.api.request import ParsedRequest
from kvatlas.api.route import Route
from kvatlas.api.usage import TokenUsage
from kvatlas.engines.adapter import EngineAdapter, EngineInfo
from kvatlas.engines.models import ServedModel
from kvatlas.fleet.models import ModelPool, ModelServer
from kvatlas.gateway.tokenize.model_tokenizer import ModelTokenizer, TokenizedInput
from kvatlas.routing.types import TokenizedRequest
from kvatlas.scope import Prompt, Scope
from kvatlas.tokenization.settings import TokenizerSettings

_BYTES_PER_TOKEN = 4
_MOST_BYTES_PER_TOKEN = 64
_BYTES_PER_TOKEN_ID = 4
_MAX_TOKENS_GUESSED_FROM_BODY = 8192
"""An image is large in bytes and small in tokens, so a guess from the body's size is capped."""
_LONGEST_LIKELY_CONTEXT = 1 << 20
_MAX_PIECES = 1024
"""An input to a pooling route may be split into at most so many pieces."""


@dataclass(slots=True)
class PoolRequest:
    """A request as one model pool will see it, with the origin of its tokens."""

    pool: ModelPool
    tokenized: TokenizedRequest
    inputs: list[TokenizedInput] = field(default_factory=list)
    longest_prompt: int = 0
    """The tokens that the longest prompt is known to have, even if it is too long to be served."""

    @property
    def may_be_split(self) -> bool:
        """Whether the engine may embed some input in several pieces."""
        prompts = self.tokenized.prompts
        return self.tokenized.pooled and (not prompts or len(prompts) > len(self.inputs))

    def set_conversation(self, conversation: Conversation) -> None:
        """Add the fingerprints. If the tokens are unknown, they tell how much text there is."""
        tokenized = self.tokenized
        tokenized.conversation = conversation
        if not tokenized.prompts:
            guess = _guess_tokens(conversation.text_bytes, self.pool, _LONGEST_LIKELY_CONTEXT)
            tokenized.tokens = max(tokenized.tokens, guess)

    def check_against(self, usage: TokenUsage) -> None:
        """Learn from an answer's usage whether the tokens were right."""
        if usage.prompt_tokens is None:
            return
        agrees = usage.prompt_tokens == self.tokenized.tokens
        for item in self.inputs:
            if item.is_in_doubt or not agrees:
                item.check_count(agrees=agrees)


class RequestTokenizer:
    """Tokenizes requests, with one `ModelTokenizer` for each base model and engine."""

    def __init__(self, settings: TokenizerSettings) -> None:
        self._models: dict[tuple[ServedModel, EngineAdapter], ModelTokenizer] = {}
        self._settings = settings

    def worker_joined(self, worker: ModelServer) -> None:
        """Start loading the worker's tokenizer, and check it anew, since flags may have changed."""
        if worker.base_model is not None:
            self._start(worker.base_model, worker.engine, worker.info)

    def counts(self) -> Counter[tuple[str, str]]:
        """Return the number of prompts by their model and by who tokenized them."""
        counts = Counter[tuple[str, str]]()
        for (model, _), tokenizer in self._models.items():
            counts.update({(model.id, source): n for source, n in tokenizer.counts.items()})
        return counts

    def local_models(self) -> frozenset[tuple[ServedModel, str]]:
        """Return the models for which the gateway's own tokenizer is in use, with their engines."""
        local = (key for key, tokenizer in self._models.items() if tokenizer.is_local())
        return frozenset((model, engine.name) for model, engine in local)

    async def tokenize(
        self,
        route: Route,
        request: ParsedRequest,
        pool: ModelPool,
        body_size: int,
        authorization: str | None,
    ) -> PoolRequest:
        """Tokenize a request. If that is not possible, the result only guesses its length."""
        if not route.uses_cache:
            return PoolRequest(pool, TokenizedRequest(pool.id, 0))
        pooled = route.kind == "pool"
        max_length = pool.base_model.max_model_len
        if request.truncate_to is not None and not pool.engine.prompt_rules.reads_tokenizer_fields:
            request = replace(request, truncate_to=None)
        longest = 0
        if request.inputs and _is_far_too_long(request.inputs[0], body_size, max_length):
            longest = body_size // _MOST_BYTES_PER_TOKEN
        elif request.inputs:
            scope = pool.scope(request.salt)
            inputs = await self._tokenize_inputs(request, pool, scope, body_size, authorization)
            tokenized = _to_prompts(inputs, request, pool, scope, pooled=pooled)
            known = [item for item in inputs if item is not None]
            if request.truncate_to is None:
                longest = max(
                    (len(item.tokens) // _BYTES_PER_TOKEN_ID for item in known), default=0
                )
            if tokenized is not None:
                return PoolRequest(pool, tokenized, known, longest)
        guess = _guess_tokens(body_size, pool, _MAX_TOKENS_GUESSED_FROM_BODY)
        return PoolRequest(pool, TokenizedRequest(pool.id, guess, pooled=pooled), [], longest)

    async def _tokenize_inputs(
        self,
        request: ParsedRequest,
        pool: ModelPool,
        scope: Scope,
        body_size: int,
        authorization: str | None,
    ) -> list[TokenizedInput | None]:
        tokenizer = self._models.get((pool.base_model, pool.engine))
        if tokenizer is None:  # The model is not the first that its workers list.
            tokenizer = self._start(pool.base_model, pool.engine, EngineInfo())
        calls = [
            tokenizer.tokenize(item, scope, body_size, pool.workers_up, authorization)
            for item in request.inputs
        ]
        return [await calls[0]] if len(calls) == 1 else await asyncio.gather(*calls)

    def _start(self, model: ServedModel, engine: EngineAdapter, info: EngineInfo) -> ModelTokenizer:
        tokenizer = self._models.get((model, engine))
        if tokenizer is None:
            tokenizer = ModelTokenizer(model, engine, self._settings.template_of(model))
            self._models[model, engine] = tokenizer
        own_source = engine.prompt_rules.tokenizer_name(model, info.tokenizer)
        tokenizer.worker_joined(self._settings.source_of(model, own_source), info.template_file)
        return tokenizer


def _to_prompts(
    inputs: list[TokenizedInput | None],
    request: ParsedRequest,
    pool: ModelPool,
    scope: Scope,
    *,
    pooled: bool,
) -> TokenizedRequest | None:
    """Cut and split the tokens as the engine will. Return None if its prompts cannot be known."""
    max_length = pool.base_model.max_model_len
    result = TokenizedRequest(pool.id, 0, predictable=request.reads_cache, pooled=pooled)
    for item in inputs:
        tokens = None if item is None else _truncate(item.tokens, request, max_length)
        if item is None or tokens is None:
            return None
        if item.media and tokens.nbytes < len(item.tokens):
            return None  # The cut would move or split the images.
        if max_length and len(tokens) > max_length * (_MAX_PIECES if pooled else 1):
            return None  # The engine will refuse the request.
        prompt = Prompt(tokens, scope, item.media)
        result.tokens += len(prompt)
        if max_length and len(prompt) > max_length:
            result.prompts += prompt.pieces(max_length)  # Each piece is a request of its own.
        else:
            result.prompts.append(prompt)
        if item.is_in_doubt:
            result.predictable = False
            result.tokens_in_doubt = True
    return result


def _guess_tokens(size: int, pool: ModelPool, limit: int) -> int:
    return min(size // _BYTES_PER_TOKEN, pool.base_model.max_model_len or limit, limit)


def _is_far_too_long(item: Input, body_size: int, max_length: int | None) -> bool:
    """Tell whether a request's text cannot possibly fit, so that it is not worth tokenizing."""
    if max_length is None:
        return False
    limit = (1 << 20) + _MOST_BYTES_PER_TOKEN * max_length
    return body_size > limit and body_size - _media_bytes(item) > limit


def _media_bytes(item: Input) -> int:
    """Estimate the bytes of a request's images. A body that is not understood may be all images."""
    if not isinstance(item, RenderInput):
        return 0
    if item.chat is None:
        return len(item.body)
    total = 0
    for part in item.chat.media():
        for value in part.values() if isinstance(part, dict) else ():
            texts = value.values() if isinstance(value, dict) else [value]
            total += sum(len(text) for text in texts if isinstance(text, str))
    return total


def _truncate(packed: bytes, request: ParsedRequest, max_length: int | None) -> memoryview | None:
    """Apply `truncate_prompt_tokens`. Return None if the request does not say where to cut."""
    tokens = memoryview(packed).cast("I")
    limit = max_length if request.truncate_to == -1 else request.truncate_to
    if limit is None or len(tokens) <= limit:
        return tokens
    if request.truncate_side is None or request.truncate_to == -1 or limit < 1:
        return None
    return tokens[-limit:] if request.truncate_side == "left" else tokens[:limit]
