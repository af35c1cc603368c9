"""Watching a worker's answer go by, for its first token, its usage, its end and its errors."""

import re
from collections.abc import Callable
from typing import Protocol

from kvatlas.api.sse import EventBuffer, LineBuffer, event_data, event_span
from kvatlas.api.stream import CHOICE_CHUNKS, StreamFormat
from kvatlas.api.usage import TokenUsage, read_usage
from kvatlas.clients.upstream import UpstreamError, UpstreamFault
from kvatlas.gateway.retries import BUSY_STATUSES
from kvatlas.web.http import Headers, HttpError
from kvatlas.web.openai import error_body

MAX_EVENT_BYTES = 32 << 20
"""The limit for one event of a stream, which is held back until it is complete."""

_BUSY_EVENT = re.compile(rb'"code"\s*:\s*(?:429|503)\b|"type"\s*:\s*"overloaded_error"')


class OutputCounter(Protocol):
    outputs: int


class ResponseReader:
    """Reads one answer, and says which bytes the client gets. No method waits."""

    def __init__(
        self,
        status: int,
        worker_headers: Headers,
        client_headers: Headers,
        stream_format: StreamFormat | None,
        *,
        withhold_usage: bool = False,
        on_first_token: Callable[[], None] = lambda: None,
        progress: OutputCounter | None = None,
    ) -> None:
        """With `withhold_usage`, the usage chunk that only the gateway asked for is removed.

        Each chunk after the first token, and before any error, counts as an output in `progress`.
        """
        self.status = status
        self.client_headers = client_headers
        content_type = dict(worker_headers).get("content-type", "")
        self._format = stream_format or CHOICE_CHUNKS
        stream_type = "application/x-ndjson" if self._format.is_json_lines else "text/event-stream"
        self.is_stream = status == 200 and content_type.lower().startswith(stream_type)
        self.body = b""
        """The whole of an answer that is not a stream."""
        self.usage: TokenUsage | None = None
        self.failure: HttpError | None = None
        """Why a stream failed."""
        self.opens_as_busy = False
        """The stream's first events hold an error that stands for the status 429 or 503."""
        self.output_events: int | None = 0
        """The events from the first token on, which stand for the output if no usage comes.

        It is None if the body is not seen at all.
        """
        self._progress = progress
        self._withhold_usage = withhold_usage
        self._on_first_token = on_first_token
        self._awaits_token = True
        self._buffer = LineBuffer() if self._format.is_json_lines else EventBuffer()
        self._latest_events = b""

    @property
    def is_error(self) -> bool:
        """Whether the answer so far is a failure, which may be the request's or the worker's.

        An engine sends a stream's status before it can know, so the events count too.
        """
        return self.status >= 500 or self.failure is not None

    @property
    def says_busy(self) -> bool:
        """Whether the worker has refused the request for now, so that another may be tried."""
        return self.status in BUSY_STATUSES or self.opens_as_busy

    @property
    def awaits_token(self) -> bool:
        """Whether the stream has had neither a token nor an error yet."""
        return self._awaits_token

    @property
    def has_ended(self) -> bool:
        """Whether the stream has had its final event or an error, after which a client may go."""
        if self.failure is not None:
            return True
        return self._format.final_event.search(self._latest_events) is not None

    def without_body(self) -> None:
        """Note that only the answer's headers will be seen."""
        self.output_events = None

    def on_body(self, body: bytes) -> None:
        """Read the whole of an answer that is not a stream."""
        self.body = body
        self.usage = read_usage(body)

    def on_chunk(self, chunk: bytes) -> bytes:
        """Read the next piece of a stream. Return the whole events that the client gets now.

        UpstreamError is raised if an event is too large.
        """
        events = self._buffer.complete(chunk)
        if not events:
            if len(self._buffer) > MAX_EVENT_BYTES:
                why = f"an event in its stream has over {MAX_EVENT_BYTES >> 20} MiB"
                raise UpstreamError(UpstreamFault.BROKEN, why)
            return events
        # On bytes, `in` first tries to read its operand as an integer, so `find` is much quicker.
        may_be_error = events.find(b"error") >= 0 or events.find(b"failed") >= 0
        if may_be_error and self._format.error_event.search(events):
            self.failure = HttpError(502, "the worker has sent an error event", "worker_error")
            if not self._latest_events:
                self.opens_as_busy = _BUSY_EVENT.search(events) is not None
            self._awaits_token = False
        elif not self._awaits_token:
            self.output_events = (self.output_events or 0) + events.count(b"data:")
            if self._progress is not None and self.failure is None:
                self._progress.outputs += 1
        elif self._format.token_event.search(events):
            self._awaits_token = False
            self.output_events = events.count(b"data:")
            self._on_first_token()
        self._latest_events = events
        if events.find(self._format.usage_hint) >= 0:
            return self._take_usage(events)
        return events

    def on_last_chunk(self, chunk: bytes) -> bytes:
        """Like `on_chunk`, but also return the bytes of an event that was never completed."""
        events = self.on_chunk(chunk) if chunk else b""
        return events + self._buffer.rest()

    def interrupt(self, error: HttpError) -> bytes:
        """Note that the stream cannot go on. Return the event that tells the client."""
        self.failure = error
        return self._format.encode_error(error_body(error))

    def _take_usage(self, events: bytes) -> bytes:
        """Read the usage in these events, and return them without any that is withheld."""
        position = 0
        while found := self._format.usage_event.search(events, position):
            start, position = event_span(events, found.start())
            usage = read_usage(event_data(events[start:position]))
            if usage is None:
                continue
            self._merge_usage(usage)
            if self._withhold_usage and usage.without_choices:
                events = events[:start] + events[position:]
                position = start
        return events

    def _merge_usage(self, usage: TokenUsage) -> None:
        """Keep the latest usage. On the Messages API, the last one may count only the output."""
        if self.usage is not None and usage.prompt_tokens is None:
            self.usage = self.usage._replace(output_tokens=usage.output_tokens)
        else:
            self.usage = usage
