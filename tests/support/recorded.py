"""The recorded answers of real engines, prepared for the stand-in engines to replay.

tests/live/record_answers.py makes the recordings in tests/data/answers. A replay differs from its
recording only in the id, the creation time, the model's name and the counts of prompt tokens.
"""

import functools
import gzip
import json
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parents[1] / "data" / "answers"

GENERATING_ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
COUNT_TOKENS = "/v1/messages/count_tokens"
EMBEDDINGS = "/v1/embeddings"

CREATED = 1_800_000_000
"""The creation time of every completion, so that answers from two recordings can be compared."""

ENDINGS = {
    # The model stops by itself.
    "completed": "completed",
    # The limit on output tokens cuts the answer off.
    "incomplete": "incomplete",
    # The first token is a stop string, so no event carries text.
    "empty": "empty",
    # The model calls a tool, and may reach the token limit. /v1/completions has no such ending.
    "tool_call": "tool_call",
    # The engine refuses the request's JSON schema after the stream has begun. On /v1/responses,
    # SGLang sends `response.failed`, but vLLM breaks the connection.
    "failed": "bad_schema",
    # The prompt is too long. SGLang says so inside a stream of /v1/responses or /v1/messages, and
    # every other answer has the status 400.
    "too_long": "too_long",
}
"""The endings that a test can choose, each with the name of its recording."""

ERROR_ENDINGS = ("failed", "too_long")
"""The endings in which the engine never prefills the prompt."""

_FINAL_EVENT_TYPES = (
    ".done",
    "response.completed",
    "response.incomplete",
    "response.failed",
    "content_block_stop",
    "message_delta",
    "message_stop",
)


class PromptUsage(NamedTuple):
    """What a stand-in reports about a request's prompt."""

    tokens: int
    cached: int | None
    """The number of tokens that were cached, or None if the engine does not report it."""
    written: int = 0
    """The number of tokens that the request added to the cache."""


class RecordedBody(NamedTuple):
    """An answer that is not a stream."""

    status: int
    text: str


class RecordedStream(NamedTuple):
    """A stream's events as raw text, grouped by when the engine sent them."""

    content_type: str
    headers_before_prefill: bool
    before_prefill: list[str]
    tokens: list[str]
    """The events from the end of the prefill up to the last one that carries output."""
    final: list[str]
    connection_broken: bool
    """Whether the engine closed the connection without ending the response."""


@functools.cache
def load(engine):
    """Return everything that was recorded from "vllm" or "sglang". Callers must not change it."""
    return json.loads(gzip.decompress((FOLDER / f"{engine}.json.gz").read_bytes()))


@functools.cache
def answer(engine, route, ending="completed", *, stream=False, include_usage=False):
    """Return the RecordedStream or RecordedBody for a request.

    A request for which the ending was not recorded gets the ending "completed".
    """
    recordings = load(engine)
    name = ENDINGS[ending]
    if route == EMBEDDINGS:
        record = recordings["embeddings"]
    elif stream and route in GENERATING_ROUTES:
        streams = recordings["streams"][route]
        if name not in streams:
            name = "completed"
        if include_usage and f"{name}_with_usage" in streams:
            name = f"{name}_with_usage"
        record = streams[name]
    else:
        bodies = recordings["unstreamed"][route]
        record = bodies.get(name, bodies["completed"])
    if "events" in record:
        return _group_events(record)
    return RecordedBody(record["status"], record["body"])


def _group_events(record):
    early = [event["text"] for event in record["events"] if event["before_prefill"]]
    late = [event["text"] for event in record["events"] if not event["before_prefill"]]
    first_final = next((n for n, text in enumerate(late) if _is_final(text)), len(late))
    return RecordedStream(
        content_type=record["content_type"],
        headers_before_prefill=record["headers"]["before_prefill"],
        before_prefill=early,
        tokens=late[:first_final],
        final=late[first_final:],
        connection_broken=record.get("connection_broken", False),
    )


def _is_final(event):
    """Return whether the engine sends this event only after it has stopped generating."""
    data = event.partition("data: ")[2]
    if not data.startswith("{"):
        return True
    payload = json.loads(data)
    if "type" in payload:
        return payload["type"].endswith(_FINAL_EVENT_TYPES)
    if not payload.get("choices"):
        return True
    choice = payload["choices"][0]
    has_text = choice.get("text") or choice.get("delta", {}).get("content")
    return choice.get("finish_reason") is not None and not has_text


def fill_event(event, *, response_id, model, usage):
    """Return an event's bytes, with the changes that `fill_body` makes to its data."""
    head, _, data = event.partition("data: ")
    if not data.startswith("{"):
        return event.encode()
    filled = fill_body(data, response_id=response_id, model=model, usage=usage)
    return b"%sdata: %s\n\n" % (head.encode(), filled)


def fill_body(text, *, response_id, model, usage):
    """Return a recorded JSON body with another id, model and usage.

    If `usage` is None, the recorded counts stay.
    """
    payload = json.loads(text)
    described = payload.get("response") or payload.get("message")
    if not isinstance(described, dict):
        described = payload
    if "id" in described:
        described["id"] = response_id
    if "created" in described:
        described["created"] = CREATED
    if "model" in described:
        described["model"] = model
    if usage is not None:
        if described.get("usage"):
            _fill_usage(described["usage"], usage)
        elif "input_tokens" in described:
            _fill_token_count(described, usage)
    # The engines write most JSON without spaces, but some errors with them.
    separators = (", ", ": ") if text.startswith('{"error": ') else (",", ":")
    return json.dumps(payload, separators=separators).encode()


def _fill_token_count(counts, usage):
    counts["input_tokens"] = usage.tokens
    if "context_management" in counts:
        counts["context_management"]["original_input_tokens"] = usage.tokens


def _fill_usage(counts, usage):
    if "prompt_tokens" in counts:
        _fill_completions_usage(counts, usage)
    elif "input_tokens_details" in counts:
        _fill_responses_usage(counts, usage)
    elif "input_tokens" in counts:
        _fill_messages_usage(counts, usage)


def _fill_completions_usage(counts, usage):
    counts["prompt_tokens"] = usage.tokens
    counts["total_tokens"] = usage.tokens + (counts.get("completion_tokens") or 0)
    if usage.cached is None:
        counts["prompt_tokens_details"] = None
        return
    details = {**(counts["prompt_tokens_details"] or {}), "cached_tokens": usage.cached}
    counts["prompt_tokens_details"] = details
    if details.get("created_cache_tokens") is not None:
        details["created_cache_tokens"] = usage.written


def _fill_responses_usage(counts, usage):
    counts["input_tokens"] = usage.tokens
    counts["total_tokens"] = usage.tokens + counts["output_tokens"]
    details = counts["input_tokens_details"]
    details["cached_tokens"] = usage.cached or 0
    if details.get("cache_write_tokens"):
        details["cache_write_tokens"] = usage.written


def _fill_messages_usage(counts, usage):
    """Divide the prompt between the input fields that the recording has, which add up to it."""
    remaining = usage.tokens
    cache_fields = {
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": usage.written,
    }
    for name, tokens in cache_fields.items():
        if usage.cached is None:
            counts.pop(name, None)
        elif name in counts:
            counts[name] = tokens
            remaining -= tokens
    counts["input_tokens"] = remaining
