"""Turns a request's body into tokenized prompts that the engine can run."""

import asyncio
import re
from typing import NamedTuple

import numpy as np

from kvatlas.api.inputs import ONLY_TEXT, Input, RenderInput, TextInput
from kvatlas.api.request import BodyError, ParsedRequest
from kvatlas.api.route import Route
from kvatlas.scope import Prompt, Scope
from kvatlas.web.http import HttpError
from kvatlas.worker.loader import LoadedModel
from kvatlas.worker.model.layers import LoraWeights
from kvatlas.worker.schema import bad_request

MAX_PROMPTS = 2048

_VALID_SALT = re.compile(r"[^@/\\\0]{1,128}")
_MAX_INLINE_BYTES = 8 << 10
"""A larger body is tokenized in a thread, so that it does not block the event loop."""


class PreparedPrompts(NamedTuple):
    """The prompts of one request, tokenized and truncated."""

    model_name: str
    """The name by which the client has asked for the model or the adapter."""
    prompts: list[Prompt]
    texts: list[str | None]
    """The text of each prompt, or None for a prompt that came as token ids or as a chat."""
    lora: LoraWeights | None


async def prepare_prompts(
    loaded: LoadedModel, route: Route, body: bytes, max_length: int
) -> PreparedPrompts:
    """Read and tokenize a request's prompts, or raise HttpError.

    `max_length` is the length to which `truncate_prompt_tokens: -1` cuts a prompt.
    """
    request = _parse(route, body)
    name = request.model or loaded.name
    variant = loaded.variants.get(name)
    if variant is None:
        names = ", ".join(loaded.variants)
        message = f"the model `{name[:200]}` does not exist; choose one of: {names}"
        raise HttpError(404, message, "model_not_found")
    if request.salt is not None and not _VALID_SALT.fullmatch(request.salt):
        raise bad_request("cache_salt must have 1 to 128 characters, and none of @, /, \\ and NUL")
    scope = Scope(loaded.name, variant.adapter, request.salt)
    # As in vLLM, an embedding keeps the start of its input by default, and a generation the end.
    default_side = "right" if loaded.is_embedder else "left"
    side = request.truncate_side or default_side

    def tokenize_all() -> list[Prompt]:
        return [
            Prompt(_truncate(_tokenize(loaded, item), request.truncate_to, side, max_length), scope)
            for item in request.inputs
        ]

    if len(body) <= _MAX_INLINE_BYTES:
        prompts = tokenize_all()
    else:
        prompts = await asyncio.to_thread(tokenize_all)
    texts = [item.text if isinstance(item, TextInput) else None for item in request.inputs]
    return PreparedPrompts(name, prompts, texts, variant.lora)


def check_length(prompt: Prompt, max_length: int, reason: str) -> None:
    """Raise HttpError if the prompt is empty or too long. `reason` explains the limit."""
    if not len(prompt):
        raise bad_request("a prompt must have at least one token")
    if len(prompt) > max_length:
        message = f"the prompt has {len(prompt)} tokens, but at most {max_length} fit: {reason}"
        raise bad_request(message, "context_length_exceeded")


def check_token_ids(loaded: LoadedModel, field: str, tokens: list[int]) -> None:
    """Raise HttpError if a token id in the named field is outside the model's vocabulary."""
    size = loaded.engine.model.config.vocab_size
    for token in tokens:
        if not 0 <= token < size:
            raise bad_request(f"{field} has the token id {token}, outside the vocabulary of {size}")


def _parse(route: Route, body: bytes) -> ParsedRequest:
    try:
        request = route.parse_body(body, MAX_PROMPTS)
    except BodyError as error:
        raise bad_request(str(error)) from None
    if request.unreadable_reason is not None:
        raise bad_request(request.unreadable_reason)
    if any(isinstance(item, RenderInput) for item in request.inputs):
        raise bad_request(ONLY_TEXT)
    return request


def _tokenize(loaded: LoadedModel, item: Input) -> np.ndarray:
    assert not isinstance(item, RenderInput)
    try:
        packed = item if isinstance(item, bytes) else loaded.tokenizer.encode(item)
    except ValueError as error:
        raise bad_request(str(error)) from None
    tokens = np.frombuffer(packed, np.uint32)
    check_token_ids(loaded, "the prompt", [int(tokens.max(initial=0))])
    return tokens


def _truncate(tokens: np.ndarray, limit: int | None, side: str, max_length: int) -> np.ndarray:
    """Cut tokens off the given side, until at most `limit` are left."""
    if limit is None:
        return tokens
    if limit == -1:
        limit = max(max_length, 1)
    elif limit < 1:
        raise bad_request("truncate_prompt_tokens must be -1, or 1 or more")
    return tokens[:limit] if side == "right" else tokens[-limit:]
