"""Recognizing the events of a streamed answer: tokens, the end, and errors."""

import re
from typing import Any

import msgspec
from msgspec import Struct


class StreamFormat(Struct, frozen=True, kw_only=True, eq=False):
    """The server-sent events of one API. Each pattern is searched for in a run of whole events.

    The patterns look at the text, since decoding every chunk would double the cost of a stream.
    """

    token_event: re.Pattern[bytes]
    """Matches an event with generated output. Only such an event shows that the prefill is over.

    Engines send other events, such as `response.created`, before they have computed anything.
    """
    final_event: re.Pattern[bytes]
    """Matches an event after which the client expects no more."""
    error_event: re.Pattern[bytes]
    """Matches an event that reports a failure. Such an event must contain `error` or `failed`."""
    usage_hint: bytes = b'"usage"'
    """Bytes that every event with usage contains. Finding them is quicker than a pattern."""
    usage_event: re.Pattern[bytes] = re.compile(rb'"usage"\s*:\s*\{')
    is_json_lines: bool = False
    """The stream has a line of JSON for each event, in place of server-sent events."""
    names_events: bool
    """Each event has an `event:` line, and repeats that name as its `type`."""
    usage_is_optional: bool = False
    """The stream has usage only if the request sets `stream_options.include_usage`."""

    def encode_error(self, error: dict[str, Any]) -> bytes:
        """Return the event that ends a stream with an error body."""
        if self.is_json_lines:
            return msgspec.json.encode(error) + b"\n"
        if self.names_events:
            return b"event: error\ndata: %b\n\n" % msgspec.json.encode({"type": "error"} | error)
        return b"data: %b\n\n" % msgspec.json.encode(error)


def named_event(names: bytes) -> re.Pattern[bytes]:
    """Return the pattern for events whose name matches the regular expression `names`."""
    return re.compile(_named(names), re.MULTILINE)


def error_event(names: bytes = b"error") -> re.Pattern[bytes]:
    """Like `named_event`, but also match the bare error objects that engines write on any route."""
    bare = rb'^data: ?\{\s*(?:"error"\s*:\s*[^n\s]|"object"\s*:\s*"error")'
    return re.compile(_named(names) + b"|" + bare, re.MULTILINE)


def _named(names: bytes) -> bytes:
    return rb'^(?:event: ?|data: ?\{\s*"type"\s*:\s*")(?:%b)["\r\n]' % names


CHOICE_CHUNKS = StreamFormat(
    # A chat's first chunk has only the role. A quote inside a JSON string is escaped, so generated
    # text cannot be mistaken for one of these fields.
    token_event=re.compile(
        rb'"(?:text|content|reasoning|reasoning_content|refusal|finish_reason)"\s*:\s*"[^"]'
        rb'|"(?:tool_calls|token_ids)"\s*:\s*\[\s*[^\s\]]'
    ),
    final_event=re.compile(rb"^data: ?\[DONE]", re.MULTILINE),
    error_event=error_event(),
    names_events=False,
    usage_is_optional=True,
)
"""The format of OpenAI's completions and chat completions."""
