"""The HTTP/1.1 client that forwards requests to one worker. llhttp parses the responses.

A stream's chunks go from the socket's callback straight to a sink, without waking a task. Passing
chunks on is most of a gateway's work, and a general HTTP client cannot do it this way.
"""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import cast
from urllib.parse import quote, urlsplit

import httptools

from kvatlas.clients.credentials import Credentials
from kvatlas.clients.session import (
    CONNECT_SECONDS,
    KEEP_ALIVE_SECONDS,
    cannot_connect,
    is_out_of_resources,
)

MAX_ANSWER_BYTES = 512 << 20
"""The limit for a response that is read whole. A stream has no limit."""

_MAX_HEAD_BYTES = 1 << 20
_CLOSE_RACE_SECONDS = 0.1
"""A reused connection that fails this soon may have been closed as idle before the request came."""
_TCP_KEEPALIVE = {socket.TCP_KEEPIDLE: 4, socket.TCP_KEEPINTVL: 2, socket.TCP_KEEPCNT: 3}
"""A host that vanishes sends no FIN. With these options, TCP notices in about ten seconds."""


class UpstreamFault(Enum):
    """The ways in which a request to a worker can fail."""

    CONNECT_FAILED = auto()
    """No connection could be made, so nothing was sent."""
    EXHAUSTED = auto()
    """This process has run out of sockets or memory, so nothing was sent."""
    BROKEN = auto()
    """The connection was closed or aborted, or the response was invalid."""
    READ_TIMEOUT = auto()
    """The worker has sent nothing for longer than the pool's read timeout."""


class UpstreamError(Exception):
    """A request to a worker has failed. In the message, "it" is the worker."""

    def __init__(self, fault: UpstreamFault, message: str) -> None:
        super().__init__(message)
        self.fault = fault


class UpstreamConnection(asyncio.Protocol):
    """A connection to a worker, and the response that is arriving on it.

    Leaving the `with` block ends the request. The connection then returns to its pool, or is closed
    if the response is incomplete. The coroutines raise UpstreamError.
    """

    _transport: asyncio.Transport

    def __init__(self, pool: "ConnectionPool") -> None:
        self._pool = pool
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append  # The parser calls this for each chunk.
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self.error: UpstreamError | None = None
        self.last_activity = time.monotonic()
        """The time of the last activity, from which the read and idle timeouts count."""
        self.sent_at = self.last_activity
        """The time at which the current request was sent."""
        self.paused = False
        """Reading has stopped because the sink is full, so the worker's silence means nothing."""
        self._reset()
        self._done = True  # No response is expected before the first request.

    def _reset(self) -> None:
        self.status = 0
        """The response's status, or 0 until its headers are complete."""
        self.received = 0
        """The bytes received since the request was sent."""
        self.headers: list[tuple[str, str]] = []
        """The response's headers, with their names in lower case."""
        self._chunks.clear()
        self._sink: Callable[[bytes], bool] | None = None
        self._done = False
        self._reusable = False
        self.is_starting = True
        """The reader has not yet settled down to the body, with `read` or `stream_to`."""

    @property
    def is_relaying(self) -> bool:
        return self._sink is not None

    @property
    def has_ended(self) -> bool:
        return self._done

    async def send_request(self, head: bytes, body: bytes) -> None:
        """Send a request, and wait until the response's body has begun or ended."""
        self._reset()
        self.sent_at = self.last_activity = time.monotonic()
        if self.error is None and not self._transport.is_closing():
            self._transport.writelines([head, body])
        while not self.status:
            await self._wait()

    async def read_some(self) -> bytes:
        """Wait for more of the body, and return what has arrived. At the end, that is empty."""
        while not (self._chunks or self._done):
            await self._wait()
        return self._take_chunks()

    async def read(self) -> bytes:
        """Return the whole rest of the body."""
        self.is_starting = False
        while not self._done:
            if self.received > MAX_ANSWER_BYTES:
                self.fail(UpstreamFault.BROKEN, f"its answer has over {MAX_ANSWER_BYTES >> 20} MiB")
            await self._wait()
        return self._take_chunks()

    async def stream_to(self, sink: Callable[[bytes], bool]) -> bool:
        """Pass the body to `sink` as it arrives, and return whether the body has ended.

        If `sink` returns False, reading pauses until `stream_to` is called again. The piece that
        arrives together with the end of the body does not go to `sink`, but is left for `read`.
        `sink` may raise UpstreamError to fail the request.
        """
        self._sink = sink
        self.is_starting = False
        if self.paused:
            self._set_paused(False)
        self._deliver(sink)
        while not (self._done or self.paused):
            await self._wait()
        return self._done

    def fail(self, fault: UpstreamFault, why: str) -> None:
        """Abort the connection. Its reader gets this error, unless there is an earlier one."""
        if self.error is None:
            self.error = UpstreamError(fault, why)
        self._transport.abort()
        self._wake()

    def __enter__(self) -> "UpstreamConnection":
        return self

    def __exit__(self, *_: object) -> None:
        self._sink = None
        self._chunks.clear()
        # Closing the connection makes an engine stop its work on an unfinished request.
        if not self._reusable or self._transport.get_write_buffer_size():
            self.fail(UpstreamFault.BROKEN, "the request was abandoned")
        if self.paused:
            self._set_paused(False)
        self._pool.release(self)

    async def _wait(self) -> None:
        """Wait for the next change, or raise the connection's error."""
        if self.error is not None:
            raise UpstreamError(self.error.fault, str(self.error))
        self._waiter = self._pool.loop.create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _take_chunks(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        return data

    def _deliver(self, sink: Callable[[bytes], bool]) -> None:
        if self._chunks and not self._done:
            try:
                if not sink(self._take_chunks()):
                    self._set_paused(True)
            except UpstreamError as error:
                self.fail(error.fault, str(error))

    def _set_paused(self, paused: bool) -> None:
        self.paused = paused
        self.last_activity = time.monotonic()
        if self._transport.is_closing():
            return
        if paused:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    # asyncio calls the next three methods.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _TCP_KEEPALIVE.items():
            sock.setsockopt(socket.IPPROTO_TCP, option, value)

    def connection_lost(self, exc: Exception | None) -> None:
        # A body with neither a length nor chunks ends when the worker closes the connection.
        framed = any(name in ("content-length", "transfer-encoding") for name, _ in self.headers)
        if self.status and not framed and exc is None and self.error is None:
            self._done = True
        if self.error is None:
            self.error = UpstreamError(UpstreamFault.BROKEN, "it closed the connection")
        self._wake()

    def data_received(self, data: bytes) -> None:
        self.last_activity = self._pool.last_activity = time.monotonic()
        self.received += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.fail(UpstreamFault.BROKEN, f"its answer is not valid HTTP: {error}")
        if self._sink is not None:
            self._deliver(self._sink)
        if self._done or self.paused or self._chunks:
            self._wake()
        elif not self.status and self.received > _MAX_HEAD_BYTES:
            self.fail(UpstreamFault.BROKEN, "its answer's headers are too long")

    # The parser calls the remaining methods.

    def on_message_begin(self) -> None:
        if self._done:
            raise ValueError("a response has arrived without a request")
        self.headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # A header that comes after the status is set is a trailer.
            self.headers.append((name.decode().lower(), value.decode("utf-8", "surrogateescape")))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self.status = status if status >= 200 else 0  # The real response follows a 1xx.

    def on_message_complete(self) -> None:
        if self.status:
            self._done = True
            self._reusable = self._parser.should_keep_alive()


class ConnectionPool:
    """The keep-alive connections to one worker.

    `read_timeout` gives the seconds for which the worker may send nothing, before a response or
    within one. It also limits the whole wait for a response's headers and a stream's first event.
    """

    def __init__(self, base_url: str, credentials: Credentials, read_timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.last_activity = 0.0
        """The last time at which the worker sent anything, on any connection."""
        url = urlsplit(base_url)
        is_https = url.scheme == "https"
        self._host = url.hostname or ""
        self._port = url.port or (443 if is_https else 80)
        self._tls = credentials.tls if is_https else None
        self.path_prefix = quote(url.path, "/%:@")
        self._own_headers = {"host": url.netloc, **credentials.headers}
        self._read_timeout = read_timeout
        self._idle: deque[UpstreamConnection] = deque()
        """The connections that can be reused, with the most recently released last."""
        self._active: set[UpstreamConnection] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    async def send(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> UpstreamConnection:
        """Send a request, and return its connection once the response's body has begun or ended.

        Use the connection in a `with` block. A failure raises UpstreamError.
        """
        all_headers = {**headers, **self._own_headers}
        lines = "".join([f"{name}: {value}\r\n" for name, value in all_headers.items()])
        length = "" if method == "GET" else f"content-length: {len(body)}\r\n"
        head = f"{method} {self.path_prefix}{target} HTTP/1.1\r\n{lines}{length}\r\n".encode()

        reused = self._take_idle()
        if reused is None:
            return await self._send_on(await self._connect(), head, body)
        try:
            return await self._send_on(reused, head, body)
        except UpstreamError as error:
            may_have_closed_as_idle = (
                not reused.received
                and error.fault is UpstreamFault.BROKEN
                and time.monotonic() - reused.last_activity <= _CLOSE_RACE_SECONDS
            )
            if not may_have_closed_as_idle:
                raise
            try:
                fresh = await self._connect()
            except UpstreamError:
                # The worker has died, and the first error says that it may have had the request.
                raise error from None
        return await self._send_on(fresh, head, body)

    def release(self, connection: UpstreamConnection) -> None:
        """Take back a connection whose request has ended, and keep it if it can be reused."""
        self._active.discard(connection)
        if self._closed:
            connection.fail(UpstreamFault.BROKEN, "the worker has left")
        elif connection.error is None:
            self._idle.append(connection)

    @property
    def has_open_requests(self) -> bool:
        """Whether some request is waiting for the worker, and not for a slow client."""
        return any(not connection.paused for connection in self._active)

    def fail_waiting(self, why: str) -> None:
        """Fail every request that is waiting for the worker, and not for a slow client."""
        for connection in self._active:
            if not connection.paused:
                connection.fail(UpstreamFault.BROKEN, why)

    def fail_unanswered(self, why: str) -> None:
        """Fail the requests of which the client has been sent nothing, so that they are retried."""
        for connection in self._active:
            if not connection.is_relaying:
                connection.fail(UpstreamFault.BROKEN, why)

    def close(self) -> None:
        """Close the idle connections now, and each active one when its request ends."""
        self._closed = True
        while self._idle:
            self.release(self._idle.pop())

    async def _send_on(
        self, connection: UpstreamConnection, head: bytes, body: bytes
    ) -> UpstreamConnection:
        self._active.add(connection)
        self._schedule_timeout_check()
        try:
            await connection.send_request(head, body)
        except BaseException:
            connection.__exit__()
            raise
        return connection

    def _take_idle(self) -> UpstreamConnection | None:
        while self._idle and time.monotonic() - self._idle[-1].last_activity < KEEP_ALIVE_SECONDS:
            connection = self._idle.pop()
            if connection.error is None:
                return connection
        return None

    async def _connect(self) -> UpstreamConnection:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                _, connection = await self.loop.create_connection(
                    lambda: UpstreamConnection(self), self._host, self._port, ssl=self._tls
                )
        except OSError as error:
            is_local = is_out_of_resources(error)
            fault = UpstreamFault.EXHAUSTED if is_local else UpstreamFault.CONNECT_FAILED
            raise UpstreamError(fault, cannot_connect(error)) from None
        return connection

    def _schedule_timeout_check(self) -> None:
        """Keep one timer running for the whole pool, which costs less than one for each read."""
        if self._timer is None and (self._active or self._idle):
            delay = min(1, self._read_timeout / 4)
            self._timer = self.loop.call_later(delay, self._check_timeouts)

    def _check_timeouts(self) -> None:
        self._timer = None
        now = time.monotonic()
        while self._idle and now - self._idle[0].last_activity >= KEEP_ALIVE_SECONDS:
            self._idle.popleft().fail(UpstreamFault.BROKEN, "the connection was idle")
        for connection in self._active:
            if not connection.paused and now - connection.last_activity > self._read_timeout:
                why = f"it has sent nothing for {self._read_timeout:g} s"
                connection.fail(UpstreamFault.READ_TIMEOUT, why)
            elif connection.is_starting and now - connection.sent_at > self._read_timeout:
                why = f"its answer has not begun after {self._read_timeout:g} s"
                connection.fail(UpstreamFault.READ_TIMEOUT, why)
        self._schedule_timeout_check()
