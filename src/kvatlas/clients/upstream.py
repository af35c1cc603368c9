"""The connections that carry requests to one worker. llhttp does the parsing.

A stream's chunks go from the socket's callback straight to a sink, without waking a task. That is
what a general HTTP client cannot do, and most of a gateway's work.
"""

import asyncio
import errno
import socket
import time
from collections import deque
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import cast
from urllib.parse import quote, urlsplit

import httptools

from kvatlas.clients.credentials import Credentials
from kvatlas.clients.session import CONNECT_SECONDS, KEEP_ALIVE_SECONDS, cannot_connect

MAX_ANSWER_BYTES = 512 << 20
"""Of one that is not a stream."""

_MAX_HEAD_BYTES = 1 << 20
_CROSSING_SECONDS = 0.1
_OUR_OWN_LIMITS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
# A host that vanishes sends no FIN. These notice it in about ten seconds.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 4, socket.TCP_KEEPINTVL: 2, socket.TCP_KEEPCNT: 3}


class UpstreamFault(Enum):
    UNREACHED = auto()
    """Nothing was sent."""
    EXHAUSTED = auto()
    """Nothing was sent, for lack of sockets here."""
    BROKEN = auto()
    SILENT = auto()


class UpstreamError(Exception):
    def __init__(self, fault: UpstreamFault, message: str) -> None:
        super().__init__(message)
        self.fault = fault


class UpstreamConnection(asyncio.Protocol):
    """A connection, and the one answer on it. Leaving its `with` block ends the request."""

    _transport: asyncio.Transport

    def __init__(self, pool: "ConnectionPool") -> None:
        self._pool, self._parser = pool, httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self.error: UpstreamError | None = None
        self.heard, self.paused = time.monotonic(), False
        self._reset()
        self._done = True

    def _reset(self) -> None:
        self.status = self.received = 0
        self.headers: list[tuple[str, str]] = []
        """Names are in lower case."""
        self._chunks: list[bytes] = []
        self._sink: Callable[[bytes], bool] | None = None
        self._done = self._reusable = False

    async def ask(self, head: bytes, body: bytes) -> None:
        """Returns with the answer's status and headers, once its body has begun or ended."""
        self._reset()
        self.heard = time.monotonic()
        if self.error is None and not self._transport.is_closing():
            self._transport.writelines([head, body])
        while not self.status:
            await self._progress()

    async def next(self) -> bytes:
        """What has come of the body; empty at its end."""
        while not (self._chunks or self._done):
            await self._progress()
        return self._take()

    async def read(self) -> bytes:
        while not self._done:
            if self.received > MAX_ANSWER_BYTES:
                self.fail(UpstreamFault.BROKEN, f"its answer has over {MAX_ANSWER_BYTES >> 20} MiB")
            await self._progress()
        return self._take()

    async def pump(self, sink: Callable[[bytes], bool]) -> bool:
        """Feed the body to `sink`, until that returns False or only the last piece is left."""
        self._sink = sink
        self._pause(False)
        self._deliver()
        while not (self._done or self.paused):
            await self._progress()
        return self._done

    def fail(self, fault: UpstreamFault, why: str) -> None:
        self.error = self.error or UpstreamError(fault, why)
        self._transport.abort()
        self._wake()

    def __enter__(self) -> "UpstreamConnection":
        return self

    def __exit__(self, *_: object) -> None:
        self._sink, self._chunks = None, []
        # An engine stops its work when the connection closes.
        if not self._reusable or self._transport.get_write_buffer_size():
            self.fail(UpstreamFault.BROKEN, "it was given up")
        self._pause(False)
        self._pool.release(self)

    async def _progress(self) -> None:
        if self.error is not None:
            raise UpstreamError(self.error.fault, str(self.error))
        self._waiter = self._pool.loop.create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _take(self) -> bytes:
        data, self._chunks = b"".join(self._chunks), []
        return data

    def _deliver(self) -> None:
        if self._sink is not None and self._chunks and not self._done:
            chunks, self._chunks = self._chunks, []
            if not self._sink(chunks[0] if len(chunks) == 1 else b"".join(chunks)):
                self._pause(True)

    def _pause(self, paused: bool) -> None:
        if paused != self.paused:
            self.paused, self.heard = paused, time.monotonic()
            if not self._transport.is_closing():
                (self._transport.pause_reading if paused else self._transport.resume_reading)()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            sock.setsockopt(socket.IPPROTO_TCP, option, value)

    def connection_lost(self, exc: Exception | None) -> None:
        framed = any(name in ("content-length", "transfer-encoding") for name, _ in self.headers)
        self._done |= bool(self.status) and not (framed or exc or self.error)
        self.error = self.error or UpstreamError(UpstreamFault.BROKEN, "it closed the connection")
        self._wake()

    def data_received(self, data: bytes) -> None:
        self.heard = self._pool.heard = time.monotonic()
        self.received += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.fail(UpstreamFault.BROKEN, f"its answer is not valid HTTP: {error}")
        self._deliver()
        if self._done or self.paused or self._chunks:
            self._wake()
        elif not self.status and self.received > _MAX_HEAD_BYTES:
            self.fail(UpstreamFault.BROKEN, "its answer's headers are too long")

    def on_message_begin(self) -> None:
        if self._done:
            raise ValueError("nobody has asked for it")
        self.headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # not a trailer
            self.headers.append((name.decode().lower(), value.decode("utf-8", "surrogateescape")))

    def on_headers_complete(self) -> None:
        self.status = status if (status := self._parser.get_status_code()) >= 200 else 0

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        if self.status:
            self._done, self._reusable = True, self._parser.should_keep_alive()


class ConnectionPool:
    """`patience` is for a worker's silence, before or within an answer, in seconds."""

    def __init__(self, base_url: str, credentials: Credentials, patience: float) -> None:
        self.loop, self.heard = asyncio.get_running_loop(), 0.0
        parts = urlsplit(base_url)
        secure, self._prefix = parts.scheme == "https", quote(parts.path, "/%:@")
        self._host, self._port = parts.hostname or "", parts.port or (443 if secure else 80)
        self._tls, self._patience = credentials.tls if secure else None, patience
        self._own_headers = {"host": parts.netloc, **credentials.headers}
        self._idle, self._active = deque[UpstreamConnection](), set[UpstreamConnection]()
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    async def send(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> UpstreamConnection:
        """Raises UpstreamError, as do the exchange's methods."""
        lines = "".join([f"{k}: {v}\r\n" for k, v in {**headers, **self._own_headers}.items()])
        length = f"content-length: {len(body)}\r\n" * (method != "GET")
        head = f"{method} {self._prefix}{target} HTTP/1.1\r\n{lines}{length}\r\n".encode()
        if (kept := self._kept()) is None:
            return await self._ask(await self._connect(), head, body)
        try:
            return await self._ask(kept, head, body)
        except UpstreamError as error:
            if (
                kept.received
                or error.fault is not UpstreamFault.BROKEN
                or time.monotonic() - kept.heard > _CROSSING_SECONDS
            ):
                raise
            # It may have closed an idle connection just then. If it has died, this fails as well.
            try:
                fresh = await self._connect()
            except UpstreamError:
                raise error from None
        return await self._ask(fresh, head, body)

    def release(self, exchange: UpstreamConnection) -> None:
        self._active.discard(exchange)
        if self._closed:
            exchange.fail(UpstreamFault.BROKEN, "the worker has left")
        elif exchange.error is None:
            self._idle.append(exchange)

    def abandon(self, why: str) -> None:
        """Fail every request that is waiting for the worker."""
        for exchange in self._active:
            if not exchange.paused:
                exchange.fail(UpstreamFault.BROKEN, why)

    def close(self) -> None:
        """Answers in progress go on."""
        self._closed = True
        while self._idle:
            self.release(self._idle.pop())

    async def _ask(
        self, exchange: UpstreamConnection, head: bytes, body: bytes
    ) -> UpstreamConnection:
        self._active.add(exchange)
        self._keep_watch()
        try:
            await exchange.ask(head, body)
        except BaseException:
            exchange.__exit__()
            raise
        return exchange

    def _kept(self) -> UpstreamConnection | None:
        while self._idle and time.monotonic() - self._idle[-1].heard < KEEP_ALIVE_SECONDS:
            if (exchange := self._idle.pop()).error is None:
                return exchange
        return None

    async def _connect(self) -> UpstreamConnection:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                return (
                    await self.loop.create_connection(
                        lambda: UpstreamConnection(self), self._host, self._port, ssl=self._tls
                    )
                )[1]
        except OSError as error:
            fault = (
                UpstreamFault.EXHAUSTED
                if error.errno in _OUR_OWN_LIMITS
                else UpstreamFault.UNREACHED
            )
            raise UpstreamError(fault, cannot_connect(error)) from None

    def _keep_watch(self) -> None:
        if self._timer is None and (self._active or self._idle):
            self._timer = self.loop.call_later(min(1, self._patience / 4), self._sweep)

    def _sweep(self) -> None:
        now, self._timer = time.monotonic(), None
        while self._idle and now - self._idle[0].heard >= KEEP_ALIVE_SECONDS:
            self._idle.popleft().fail(UpstreamFault.BROKEN, "it was idle")
        for exchange in self._active:
            if not exchange.paused and now - exchange.heard > self._patience:
                exchange.fail(UpstreamFault.SILENT, f"it has sent nothing for {self._patience:g} s")
        self._keep_watch()
