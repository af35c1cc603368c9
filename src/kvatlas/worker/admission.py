"""From a request's body to prompts that the engine can run."""

import asyncio
import re
from typing import NamedTuple

import numpy as np

from kvatlas.api import ROUTES
from kvatlas.api.inputs import ONLY_TEXT, Input, RenderInput, TextInput
from kvatlas.api.request import BodyError
from kvatlas.scope import Prompt, Scope
from kvatlas.web.http import HttpError
from kvatlas.worker.model.layers import Lora
from kvatlas.worker.schema import invalid
from kvatlas.worker.served import Served

MAX_INPUTS = 2048

_SALT = re.compile(r"[^@/\\\0]{1,128}")
_INLINE_BYTES = 8 << 10


class Admitted(NamedTuple):
    name: str
    """Of the model or adapter, as the client has it."""
    prompts: list[Prompt]
    texts: list[str | None]
    """Of the prompts that came as text."""
    lora: Lora | None


async def admit(served: Served, route: str, body: bytes, longest: int) -> Admitted:
    """`longest` is what `truncate_prompt_tokens: -1` cuts a prompt to."""
    try:
        inference = ROUTES[route].parse_body(body, MAX_INPUTS)
    except BodyError as error:
        raise invalid(str(error)) from None
    if inference.unreadable_reason is not None:
        raise invalid(inference.unreadable_reason)
    if any(isinstance(item, RenderInput) for item in inference.inputs):
        raise invalid(ONLY_TEXT)
    name = inference.model or served.name
    if (variant := served.variants.get(name)) is None:
        names = ", ".join(served.variants)
        message = f"the model `{name[:200]}` does not exist; choose one of: {names}"
        raise HttpError(404, message, "model_not_found")
    if inference.salt is not None and not _SALT.fullmatch(inference.salt):
        raise invalid("cache_salt must have 1 to 128 characters, and none of @, /, \\ and NUL")
    scope = Scope(served.name, variant.adapter, inference.salt)

    side = inference.truncate_side or ("right" if served.embeds else "left")  # as vLLM

    def prompts() -> list[Prompt]:
        tokens = (_tokens(served, item) for item in inference.inputs)
        return [
            Prompt(_truncate(each, inference.truncate_to, side, longest), scope) for each in tokens
        ]

    found = prompts() if len(body) <= _INLINE_BYTES else await asyncio.to_thread(prompts)
    texts = [item.text if isinstance(item, TextInput) else None for item in inference.inputs]
    return Admitted(name, found, texts, variant.lora)


def require_runnable(prompt: Prompt, longest: int, why: str) -> None:
    """`why` says where the limit comes from."""
    if not len(prompt):
        raise invalid("a prompt must have at least one token")
    if len(prompt) > longest:
        message = f"the prompt has {len(prompt)} tokens, but at most {longest} fit: {why}"
        raise invalid(message, "context_length_exceeded")


def require_known(served: Served, name: str, tokens: list[int]) -> None:
    size = served.engine.network.config.vocab_size
    if (unknown := next((token for token in tokens if not 0 <= token < size), None)) is not None:
        raise invalid(f"{name} has the token id {unknown}, outside the vocabulary of {size}")


def _tokens(served: Served, item: Input) -> np.ndarray:
    assert not isinstance(item, RenderInput)
    try:
        packed = item if isinstance(item, bytes) else served.tokenizer.encode(item)
    except ValueError as error:
        raise invalid(str(error)) from None
    tokens = np.frombuffer(packed, np.uint32)
    require_known(served, "the prompt", [int(tokens.max(initial=0))])
    return tokens


def _truncate(tokens: np.ndarray, limit: int | None, side: str, longest: int) -> np.ndarray:
    if limit is None:
        return tokens
    if limit < 1 and limit != -1:
        raise invalid("truncate_prompt_tokens must be -1, or 1 or more")
    limit = max(longest, 1) if limit == -1 else limit
    return tokens[:limit] if side == "right" else tokens[-limit:]
