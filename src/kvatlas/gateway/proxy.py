"""Passing a request to a worker, and its answer back, with their bytes intact."""

import asyncio
import re
from collections.abc import Callable

import msgspec

from kvatlas.api.sse import EventBuffer, event_data, split_events
from kvatlas.api.usage import TokenUsage, read_usage
from kvatlas.clients.upstream import UpstreamConnection, UpstreamError, UpstreamFault
from kvatlas.web.http import Headers, HttpError, Request, Response, shutting_down
from kvatlas.web.openai import error_body

_USAGE = re.compile(rb'"usage"\s*:\s*\{')
_LAST_EVENT = re.compile(
    rb"^(data: ?\[DONE]|event: ?(message_stop|response\.completed))", re.MULTILINE
)
_ERROR_EVENT = re.compile(rb'^(event: ?error|data: ?\{\s*"error")', re.MULTILINE)
_ONE_HOP = {
    "connection",
    "content-length",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
}
_NOT_UPSTREAM = _ONE_HOP | {"accept-encoding", "expect", "host", "http2-settings"}
_NOT_DOWNSTREAM = _ONE_HOP | {
    "x-kvatlas-predicted-tokens",
    "x-kvatlas-rank",
    "x-kvatlas-worker",
    "x-request-id",
}


def upstream_headers(headers: dict[str, str], request_id: str) -> dict[str, str]:
    named = {name.strip() for name in headers.get("connection", "").lower().split(",")}
    kept = {k: v for k, v in headers.items() if k not in _NOT_UPSTREAM and k not in named}
    if "json" not in kept.get("content-type", "").lower():  # curl -d says that it sends a form
        kept["content-type"] = "application/json"
    return {**kept, "x-request-id": request_id}


def broken(error: UpstreamError) -> HttpError:
    if error.fault is UpstreamFault.SILENT:
        return HttpError(504, f"the worker timed out: {error}", "worker_timeout")
    return HttpError(502, f"the worker's connection failed: {error}", "worker_failed")


class Passage:
    """One answer on its way. Until `deliver`, the client has been sent nothing."""

    def __init__(
        self, request: Request, upstream: UpstreamConnection, *, withhold_usage: bool = False
    ) -> None:
        self.status = upstream.status
        self.usage: TokenUsage | None = None
        self.failure: HttpError | None = None
        """Why a stream ended early."""
        self._has_data = False
        """Whether more has come than comments that keep the connection alive."""
        self._request, self._upstream, self._withhold_usage = request, upstream, withhold_usage
        self._buffer, self._first = EventBuffer(), b""
        self._latest = b""
        kind = next((value for name, value in upstream.headers if name == "content-type"), "")
        self.is_stream = self.status == 200 and kind.lower().startswith("text/event-stream")

    @property
    def is_fault(self) -> bool:
        """Of the request or of the worker. A stream's status comes before an engine can know."""
        return self.status >= 500 or (self.is_stream and bool(_ERROR_EVENT.match(self._first)))

    async def begin(self) -> None:
        """Wait for a stream's first event, or for all of another answer. Raises UpstreamError."""
        if not self.is_stream:
            self._first = await self._upstream.read()
            self.usage = read_usage(self._first)
        while self.is_stream and not self._first and (chunk := await self._upstream.next()):
            self._first = self._buffer.complete(chunk)

    async def deliver(
        self, ours: Headers, on_data: Callable[[], None] = lambda: None
    ) -> Response | None:
        """A stream is written here, in whole events; if it breaks, the last is an error."""
        headers = [one for one in self._upstream.headers if one[0] not in _NOT_DOWNSTREAM]
        if not self.is_stream:
            return Response(self.status, self._first, [*headers, *ours])
        write = self._request.start_stream(self.status, [*headers, *ours])

        def prepared(events: bytes) -> bytes:
            if b"error" in events and _ERROR_EVENT.search(events):
                self.failure = HttpError(502, "the worker has sent an error event", "worker_error")
            elif not (self._has_data or self.failure) and b"data:" in events:
                self._has_data = True
                on_data()
            self._latest = events
            has_usage = b'"usage"' in events and _USAGE.search(events)
            return self._take_usage(events) if has_usage else events

        complete, send = self._buffer.complete, write.nowait
        try:
            send(prepared(self._first))
            while not await self._upstream.pump(lambda chunk: send(prepared(complete(chunk)))):
                await write(b"")
            write.end(prepared(complete(await self._upstream.read())) + self._buffer.rest())
        except UpstreamError as error:
            if not self._has_ended():
                self.failure = broken(error)
                write.end(self._error_event(self.failure))
        except asyncio.CancelledError:
            # A client may leave at the last event. One that is still there has met our shutdown.
            if not self._has_ended():
                write.end(self._error_event(shutting_down()))
                raise
        return None

    def _has_ended(self) -> bool:
        return bool(_LAST_EVENT.search(self._latest))

    def _take_usage(self, events: bytes) -> bytes:
        kept = []
        for event in split_events(events):
            if found := _USAGE.search(event) and read_usage(event_data(event)):
                if self.usage is not None and found.prompt_tokens is None:  # as in Messages
                    self.usage = self.usage._replace(output_tokens=found.output_tokens)
                else:
                    self.usage = found
            if not (self._withhold_usage and found and found.alone):
                kept.append(event)
        return b"".join(kept)

    def _error_event(self, error: HttpError) -> bytes:
        if self._request.path.endswith("completions"):
            return b"data: %s\n\n" % msgspec.json.encode(error_body(error))
        return b"event: error\ndata: %s\n\n" % msgspec.json.encode(
            {"type": "error"} | error_body(error)
        )
