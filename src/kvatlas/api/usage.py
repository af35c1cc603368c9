"""Reads the token counts in a response's `usage`, under the field names of every API."""

from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct


class TokenUsage(NamedTuple):
    """The token counts that a response reports. A count that it leaves out is None."""

    prompt_tokens: int | None
    cached_tokens: int | None
    without_choices: bool
    """Whether the usage came without choices, as it does in the last chunk of a stream."""
    output_tokens: int | None = None


_Count = Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)]


class _InputDetails(Struct):
    cached_tokens: _Count | None = None


class _UsageFields(Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    output_tokens: _Count | None = None
    prompt_tokens_details: _InputDetails | None = None
    input_tokens: _Count | None = None
    input_tokens_details: _InputDetails | None = None
    cache_read_input_tokens: _Count | None = None
    cache_creation_input_tokens: _Count | None = None
    cached_tokens: _Count | None = None  # SGLang's own routes have this field.
    prompt_cache_hit_tokens: _Count | None = None  # This is DeepSeek's name for cached tokens.


class _NestedUsage(Struct):
    usage: _UsageFields | None = None


class _ResponseFields(Struct):
    usage: _UsageFields | None = None
    meta_info: _UsageFields | None = None  # This is the usage on SGLang's own routes.
    choices: list[Raw] | None = None
    # Streams of the Responses API and the Messages API put the usage inside these fields.
    response: _NestedUsage | None = None
    message: _NestedUsage | str | None = None


# SGLang's own routes answer a list of prompts with a list. Only a list of one is read, since the
# elements of a longer one may also be the samples of a single prompt.
_DECODER = msgspec.json.Decoder(_ResponseFields | tuple[_ResponseFields])


def read_usage(answer: bytes) -> TokenUsage | None:
    """Return the usage in the JSON of a response or of one stream event, or None without any."""
    try:
        parsed = _DECODER.decode(answer)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    if isinstance(parsed, tuple):
        parsed = parsed[0]
    usage = parsed.usage or parsed.meta_info
    if usage is None:
        nested = parsed.response or parsed.message
        if not isinstance(nested, _NestedUsage) or nested.usage is None:
            return None
        usage = nested.usage

    prompt_tokens = usage.prompt_tokens
    if prompt_tokens is None and usage.input_tokens is not None:
        # The Messages API's count leaves out what was read from the cache or written to it.
        prompt_tokens = (
            usage.input_tokens
            + (usage.cache_read_input_tokens or 0)
            + (usage.cache_creation_input_tokens or 0)
        )

    details = usage.prompt_tokens_details or usage.input_tokens_details
    if details is not None:
        cached_tokens = details.cached_tokens
    elif usage.cache_read_input_tokens is not None:
        cached_tokens = usage.cache_read_input_tokens
    elif usage.cached_tokens is not None:
        cached_tokens = usage.cached_tokens
    else:
        cached_tokens = usage.prompt_cache_hit_tokens

    output_tokens = usage.completion_tokens
    if output_tokens is None:
        output_tokens = usage.output_tokens

    has_no_counts = prompt_tokens is None and cached_tokens is None and output_tokens is None
    if has_no_counts and details is None:
        return None
    return TokenUsage(prompt_tokens, cached_tokens, not parsed.choices, output_tokens)
