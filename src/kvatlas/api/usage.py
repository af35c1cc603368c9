"""What an answer says about its prompt, in the words of each API."""

from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct


class TokenUsage(NamedTuple):
    prompt_tokens: int | None
    cached_tokens: int | None
    alone: bool
    """Whether it came without choices, as in the last chunk of a stream."""
    output_tokens: int | None = None


_Count = Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)]


class _Details(Struct):
    cached_tokens: _Count | None = None


class _Usage(Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    output_tokens: _Count | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: _Count | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: _Count | None = None
    cache_creation_input_tokens: _Count | None = None
    prompt_cache_hit_tokens: _Count | None = None  # DeepSeek's


class _Inner(Struct):
    usage: _Usage | None = None


class _Answer(Struct):
    usage: _Usage | None = None
    choices: list[Raw] | None = None
    # In streams of the Responses and the Messages API.
    response: _Inner | None = None
    message: _Inner | str | None = None


_ANSWER = msgspec.json.Decoder(_Answer)


def read_usage(answer: bytes) -> TokenUsage | None:
    """From the JSON of an answer, or of one chunk of a stream."""
    try:
        parsed = _ANSWER.decode(answer)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    inner = parsed.response or parsed.message
    if (usage := parsed.usage or (inner.usage if isinstance(inner, _Inner) else None)) is None:
        return None
    details = usage.prompt_tokens_details or usage.input_tokens_details
    tokens, read = usage.prompt_tokens, usage.cache_read_input_tokens
    if tokens is None and usage.input_tokens is not None:
        # The Messages API leaves out what it has read from the cache, or written to it.
        tokens = usage.input_tokens + (read or 0) + (usage.cache_creation_input_tokens or 0)
    read = usage.prompt_cache_hit_tokens if read is None else read
    output = usage.output_tokens if usage.completion_tokens is None else usage.completion_tokens
    if tokens is None and details is None and read is None and output is None:
        return None
    return TokenUsage(
        tokens, details.cached_tokens if details else read, not parsed.choices, output
    )
