"""One client's connection: answers its requests in order.

This is an asyncio protocol, not a framework, because a query takes less CPU than aiohttp, uvicorn
or Granian take to deliver it. A handler that needs to wait for nothing is answered without a task.
"""

import asyncio
import logging
from collections.abc import Coroutine
from http import HTTPStatus
from typing import Any, cast

from kvatlas.web.http import App, Headers, HttpError, Response, Write, shutting_down
from kvatlas.web.reader import RequestReader, Uploads

_log = logging.getLogger(__name__)
_REASONS = {status.value: status.phrase for status in HTTPStatus}
_LINGER_SECONDS = 10.0


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, app: App, peers: set["Connection"], uploads: Uploads) -> None:
        self.task: asyncio.Task[None] | None = None
        self._idle_seconds = self._stalled_seconds = 0.0
        self._unsent = 0
        self._app, self._peers = app, peers
        self._reader = RequestReader(app.max_body_bytes, uploads, self._start_stream)
        self._writable = asyncio.Event()
        self._writable.set()
        self._paused = self._stopping = False
        # Of the request that is being answered:
        self._keep_alive = self._chunked = self._head_only = False
        self._stream: _Pieces | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._peers.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._peers.discard(self)
        self._reader.close()
        if self.task is not None:
            self.task.cancel()

    def data_received(self, data: bytes) -> None:
        self._idle_seconds = 0
        self._reader.feed(data)
        self._advance()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()
        self._stalled_seconds = 0
        asyncio.get_running_loop().call_soon(self._advance)

    def stop(self) -> None:
        """Close once the answer in progress is complete."""
        self._stopping = True
        if self.task is None and not self._reader.midway:
            self._transport.close()

    def sweep(self, seconds: float, idle_limit: float, stall_limit: float) -> None:
        """Called every so many seconds, to drop a client that neither sends nor reads."""
        unsent = self._transport.get_write_buffer_size()
        stuck, self._unsent = 0 < self._unsent <= unsent, unsent
        self._stalled_seconds = self._stalled_seconds + seconds if stuck else 0
        self._idle_seconds = 0 if self.task or unsent else self._idle_seconds + seconds
        limit = stall_limit if self._reader.midway else idle_limit
        if self._stalled_seconds >= stall_limit or self._idle_seconds > limit:
            self.abort()

    def abort(self) -> None:
        self._transport.abort()

    def _advance(self) -> None:
        reader, transport = self._reader, self._transport
        while reader.ready and self.task is None and self._writable.is_set():
            self._answer_next()
        if self._paused != bool(reader.ready) and not transport.is_closing():
            self._paused = not self._paused
            (transport.pause_reading if self._paused else transport.resume_reading)()
        if reader.awaits_continue and self.task is None and not reader.ready:
            reader.awaits_continue = False
            self._send(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _answer_next(self) -> None:
        incoming = self._reader.ready.popleft()
        self._stream = None
        if isinstance(incoming, HttpError):
            self._keep_alive = self._head_only = False
            self._finish(self._app.refuse(incoming))
            return
        request = incoming.request
        self._keep_alive, self._chunked = incoming.keep_alive, incoming.chunked
        self._head_only = request.method == "HEAD"
        try:
            answer = self._app.handle(request)
        except Exception as error:
            answer = self._refusal(error)
        if isinstance(answer, Response):
            self._finish(answer)
        else:
            self.task = asyncio.create_task(self._await(answer))
            # A task that is cancelled before it starts never awaits the handler.
            self.task.add_done_callback(lambda _: answer.close())

    async def _await(self, answer: Coroutine[Any, Any, Response | None]) -> None:
        try:
            response = await answer
        except asyncio.CancelledError:
            if self._stopping and not self._transport.is_closing():  # its time has run out
                if self._stream is None:
                    self._finish(self._app.refuse(shutting_down()))
                self._transport.close()
            raise
        except Exception as error:
            response = self._refusal(error)
            if (
                self._stream is not None
            ):  # too late for a status; the client must not take it as complete
                self._transport.close()
                return
        self._finish(response)
        self.task, self._idle_seconds = None, 0
        self._advance()

    def _refusal(self, error: Exception) -> Response:
        if not isinstance(error, HttpError):
            _log.error("a request failed", exc_info=error)
            error = HttpError(500, "kvatlas failed; its log has the cause", "internal_error")
        return self._app.refuse(error)

    def _finish(self, response: Response | None) -> None:
        if response is not None:
            length = f"content-length: {len(response.body)}\r\n"
            head = self._head(response.status, response.headers, length)
            self._send(head if self._head_only else head + response.body)
        elif self._stream is not None:
            self._stream.end(b"")
        if self._stopping:
            self._reader.close()
            self._transport.close()
        elif not self._keep_alive and not self._transport.is_closing():
            # Closing on a client that is still sending would reset it before it reads the answer.
            self._reader.close()
            self._transport.write_eof()
            if response is None or response.status < 400:
                self._transport.close()
            else:
                asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._transport.close)

    def _head(self, status: int, headers: Headers, framing: str) -> bytes:
        """Header values come from parsers or from us, so none holds a line break."""
        head = f"HTTP/1.1 {status} {_REASONS.get(status, '')}\r\n{framing}"
        for name, value in headers:
            head += f"{name}: {value}\r\n"
        if self._stopping or not self._keep_alive:
            head += "connection: close\r\n"
        return f"{head}\r\n".encode("utf-8", "surrogateescape")

    def _start_stream(self, status: int, headers: Headers) -> Write:
        head = self._head(status, headers, "transfer-encoding: chunked\r\n" * self._chunked)
        self._stream = _Pieces(
            self._transport, self._writable, head, chunked=self._chunked, mute=self._head_only
        )
        return self._stream

    def _send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)


class _Pieces:
    """The head goes with the first piece and the end with the last, to save system calls."""

    def __init__(
        self,
        transport: asyncio.Transport,
        writable: asyncio.Event,
        head: bytes,
        *,
        chunked: bool,
        mute: bool,
    ) -> None:
        self._transport, self._writable, self._head = transport, writable, head
        self._chunked, self._mute = chunked, mute

    async def __call__(self, data: bytes) -> None:
        if not self.nowait(data):
            await self._writable.wait()

    def nowait(self, data: bytes, last: bytes = b"") -> bool:
        if self._mute:
            data = b""
        elif self._chunked:
            data = b"%x\r\n%s\r\n%s" % (len(data), data, last) if data else last
        if self._head:
            data, self._head = self._head + data, b""
        if data and not self._transport.is_closing():
            self._transport.write(data)
        return self._writable.is_set()

    def end(self, data: bytes) -> None:
        self.nowait(data, b"0\r\n\r\n")
        self._mute = True
