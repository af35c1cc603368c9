"""The server's side of one HTTP/1.1 connection, which answers the client's requests in order.

This is a bare asyncio protocol, because an index query takes less CPU than aiohttp, uvicorn or
Granian take to deliver it. A handler that does not have to wait is answered without a task.
"""

import asyncio
import logging
from collections.abc import Coroutine
from http import HTTPStatus
from typing import Any, cast

from kvatlas.web.descriptors import DescriptorCheck
from kvatlas.web.http import (
    App,
    Headers,
    HttpError,
    Response,
    Write,
    internal_error,
    shutting_down,
    too_busy,
)
from kvatlas.web.reader import RequestReader, UploadBudget, out_of_memory

_log = logging.getLogger(__name__)
_REASON_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_LINGER_SECONDS = 10.0
"""After a final error, the client has this long to stop sending and to read the response."""


class Connection(asyncio.Protocol):
    """Passes one client's requests to an app, one at a time, and writes the responses.

    The connection stops reading while pipelined requests wait for their turn. It starts no further
    request while the client is behind in reading.
    """

    _transport: asyncio.Transport

    def __init__(
        self,
        app: App,
        open_connections: set["Connection"],
        upload_budget: UploadBudget,
        descriptor_check: DescriptorCheck,
    ) -> None:
        self.task: asyncio.Task[None] | None = None
        """The task of the current request, if its handler has to wait."""
        self._app = app
        self._open_connections = open_connections
        self._reader = RequestReader(app.max_body_bytes, upload_budget, self._start_stream)
        self._descriptor_check = descriptor_check
        self._writable = asyncio.Event()
        self._writable.set()
        self._reading_paused = False
        self._stopping = False
        # These fields measure how long the client has made no progress.
        self._idle_seconds = 0.0
        self._stalled_seconds = 0.0
        self._unsent_bytes = 0
        # These fields describe the current request.
        self._keep_alive = False
        self._chunked = False
        self._head_only = False
        self._stream: _BodyWriter | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._open_connections.add(self)
        if self._descriptor_check.lacks_descriptors(transport):
            self._reader.refuse(too_busy("kvatlas has too many open connections"))
            self._serve_ready_requests()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.discard(self)
        self._reader.detach()
        if self.task is not None:
            self.task.cancel()
            # A cancelled task keeps its traceback, and with it this connection and the body.
            self.task.add_done_callback(self._forget_task)

    def data_received(self, data: bytes) -> None:
        self._idle_seconds = 0
        self._reader.feed(data)
        self._serve_ready_requests()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()
        self._stalled_seconds = 0
        asyncio.get_running_loop().call_soon(self._serve_ready_requests)

    def stop(self) -> None:
        """Close the connection as soon as the current request has been answered."""
        self._stopping = True
        if self.task is None and not self._reader.in_request:
            self._transport.close()

    def check_timeouts(self, elapsed: float, idle_limit: float, stall_limit: float) -> None:
        """Abort the connection if the client has made no progress for too long.

        `elapsed` is the time since the last check. `idle_limit` applies between requests, and
        `stall_limit` to a client that stops in the middle of a request or stops reading.
        """
        unsent = self._transport.get_write_buffer_size()
        client_is_not_reading = 0 < self._unsent_bytes <= unsent
        self._unsent_bytes = unsent
        self._stalled_seconds = self._stalled_seconds + elapsed if client_is_not_reading else 0
        self._idle_seconds = 0 if self.task or unsent else self._idle_seconds + elapsed
        silence_limit = stall_limit if self._reader.in_request else idle_limit
        if self._stalled_seconds >= stall_limit or self._idle_seconds > silence_limit:
            self.abort()

    def abort(self) -> None:
        self._transport.abort()

    def _forget_task(self, task: asyncio.Task[None]) -> None:
        self.task = None

    def _serve_ready_requests(self) -> None:
        reader = self._reader
        while reader.ready and self.task is None and self._writable.is_set():
            self._serve_next_request()
        if self._reading_paused != bool(reader.ready) and not self._transport.is_closing():
            self._reading_paused = not self._reading_paused
            if self._reading_paused:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()
        if reader.awaits_continue and self.task is None and not reader.ready:
            reader.awaits_continue = False
            self._send(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _serve_next_request(self) -> None:
        received = self._reader.ready.popleft()
        self._stream = None
        if isinstance(received, HttpError):
            self._keep_alive = False
            self._head_only = False
            self._finish(self._app.refuse(received))
            return
        request = received.request
        self._keep_alive = received.keep_alive
        self._chunked = received.accepts_chunked
        self._head_only = request.method == "HEAD"
        try:
            answer = self._app.handle(request)
        except Exception as error:
            answer = self._error_response(error)
        if isinstance(answer, Response):
            self._finish(answer)
        else:
            self.task = asyncio.create_task(self._await_handler(answer))
            # A task that is cancelled before it starts never awaits the handler.
            self.task.add_done_callback(lambda _: answer.close())

    async def _await_handler(self, handler: Coroutine[Any, Any, Response | None]) -> None:
        try:
            response = await handler
        except asyncio.CancelledError:
            if self._stopping and not self._transport.is_closing():
                # The server's time for draining has run out, and the client is still there.
                if self._stream is None:
                    self._finish(self._app.refuse(shutting_down()))
                self._transport.close()
            raise
        except Exception as error:
            response = self._error_response(error)
            if self._stream is not None:
                # It is too late for a status. Closing shows that the body is incomplete.
                self._transport.close()
                return
        self._finish(response)
        self.task = None
        self._idle_seconds = 0
        self._serve_ready_requests()

    def _error_response(self, error: Exception) -> Response:
        if isinstance(error, MemoryError):
            error = out_of_memory()
        elif not isinstance(error, HttpError):
            _log.error("a request failed", exc_info=error)
            error = internal_error()
        return self._app.refuse(error)

    def _finish(self, response: Response | None) -> None:
        """Send the response or end its stream, and close the connection unless it is kept alive."""
        if response is not None:
            length = f"content-length: {len(response.body)}\r\n"
            head = self._encode_head(response.status, response.headers, length)
            self._send(head if self._head_only else head + response.body)
        elif self._stream is not None:
            self._stream.end(b"")
        if self._stopping:
            self._reader.close()
            self._transport.close()
        elif not self._keep_alive and not self._transport.is_closing():
            self._reader.close()
            if self._transport.can_write_eof():  # TLS has no half-close.
                self._transport.write_eof()
            if response is None or response.status < 400:
                self._transport.close()
            else:
                # The client may still be sending. Closing now would reset the connection before
                # the client has read the error.
                asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._transport.close)

    def _encode_head(self, status: int, headers: Headers, framing: str) -> bytes:
        """Return the status line and the headers. `framing` is the header that delimits the body.

        Header values come from an HTTP parser or from kvatlas itself, so none holds a line break.
        """
        head = f"HTTP/1.1 {status} {_REASON_PHRASES.get(status, '')}\r\n{framing}"
        for name, value in headers:
            head += f"{name}: {value}\r\n"
        if self._stopping or not self._keep_alive:
            head += "connection: close\r\n"
        return f"{head}\r\n".encode("utf-8", "surrogateescape")

    def _start_stream(self, status: int, headers: Headers) -> Write:
        framing = "transfer-encoding: chunked\r\n" if self._chunked else ""
        head = self._encode_head(status, headers, framing)
        self._stream = _BodyWriter(
            self._transport, self._writable, head, chunked=self._chunked, drop_body=self._head_only
        )
        return self._stream

    def _send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)


class _BodyWriter:
    """Writes a streamed response, and implements `Write`.

    To save system calls, the head is sent with the first piece of the body, and the terminating
    chunk with the last piece.
    """

    def __init__(
        self,
        transport: asyncio.Transport,
        writable: asyncio.Event,
        head: bytes,
        *,
        chunked: bool,
        drop_body: bool,
    ) -> None:
        self._transport = transport
        self._writable = writable
        self._unsent_head = head
        self._chunked = chunked
        self._drop_body = drop_body

    async def __call__(self, data: bytes) -> None:
        if not self.nowait(data):
            await self._writable.wait()

    def nowait(self, data: bytes, terminator: bytes = b"") -> bool:
        if self._drop_body:
            data = b""
        elif self._chunked:
            data = b"%x\r\n%s\r\n%s" % (len(data), data, terminator) if data else terminator
        if self._unsent_head:
            data = self._unsent_head + data
            self._unsent_head = b""
        if data and not self._transport.is_closing():
            self._transport.write(data)
        return self._writable.is_set()

    def end(self, data: bytes) -> None:
        self.nowait(data, b"0\r\n\r\n")
        self._drop_body = True
