"""Starts an HTTP server, times out its connections, and shuts it down gracefully."""

import asyncio
import contextlib
import os
import resource
import signal
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from functools import partial

import uvloop

from kvatlas.web.connection import Connection
from kvatlas.web.descriptors import DescriptorCheck
from kvatlas.web.garbage import short_collections
from kvatlas.web.http import App, shutting_down
from kvatlas.web.reader import UploadBudget

IDLE_SECONDS = 600
"""A connection is closed after this long without a request."""
STALL_SECONDS = 60.0
"""A client may pause for this long in the middle of its request, or in reading its response."""
DRAIN_SECONDS = 5.0
"""At shutdown, requests in progress have this long to finish."""
_CHECKS_PER_TIMEOUT = 4
_BACKLOG = 8192
"""The system lowers this to its own limit, which is `net.core.somaxconn` on Linux."""


class StartupError(Exception):
    """A server cannot start, for a reason that its operator can fix."""


@contextlib.asynccontextmanager
async def listening(
    app: App,
    host: str,
    port: int,
    *,
    drain_seconds: float = DRAIN_SECONDS,
    stall_seconds: float = STALL_SECONDS,
) -> AsyncIterator[str]:
    """Serve `app`, and yield its URL. On exit, requests in progress get `drain_seconds` to end."""
    sockets = await bind(host, port)
    async with serving(app, sockets, drain_seconds=drain_seconds, stall_seconds=stall_seconds):
        yield url_of(host, sockets[0])


async def shared_sockets(host: str, port: int, count: int) -> list[list[socket.socket]]:
    """Return `count` sets of sockets that listen on one port, and share its connections."""
    # Ordinary sockets come first, since only they fail if another gateway shares this port.
    addresses = []
    for probe in await bind(host, port):
        with probe:
            addresses.append((probe.getsockname(), probe.family))
    return [
        [
            socket.create_server(address, family=family, backlog=_BACKLOG, reuse_port=True)
            for address, family in addresses
        ]
        for _ in range(count)
    ]


async def free_port(host: str, port: int) -> int:
    """Return this port, or a free one in place of 0. Raise StartupError if it is taken."""
    probes = await bind(host, port)
    port = int(probes[0].getsockname()[1])
    for probe in probes:
        probe.close()
    return port


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url_of(host: str, listener: socket.socket, *, has_tls: bool = False) -> str:
    return f"{'https' if has_tls else 'http'}://{address_of(host, listener.getsockname()[1])}"


async def bind(host: str, port: int) -> list[socket.socket]:
    """Return a listening socket for each address of a host, or raise StartupError."""
    loop = asyncio.get_running_loop()
    try:
        server = await loop.create_server(asyncio.Protocol, host, port)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise StartupError(f"cannot listen on {host}:{port}: {reason}") from None
    with contextlib.closing(server):
        return [socket.socket(fileno=os.dup(one.fileno())) for one in server.sockets]


@contextlib.asynccontextmanager
async def serving(
    app: App,
    sockets: list[socket.socket],
    *,
    drain_seconds: float,
    stall_seconds: float,
    tls: ssl.SSLContext | None = None,
) -> AsyncIterator[None]:
    """Serve `app` on listening sockets. On exit, close those, and drain as `listening` does."""
    connections: set[Connection] = set()
    upload_budget = UploadBudget(app.max_body_bytes)
    new_connection = partial(Connection, app, connections, upload_budget, DescriptorCheck())
    loop = asyncio.get_running_loop()
    servers = [
        await loop.create_server(new_connection, sock=one, backlog=_BACKLOG, ssl=tls)
        for one in sockets
    ]
    timeout_task = asyncio.create_task(_enforce_timeouts(connections, stall_seconds))
    try:
        yield
    finally:
        timeout_task.cancel()
        for server in servers:
            server.close()
        try:
            await _drain(connections, drain_seconds)
        finally:  # A second signal cancels the drain, and the rest must still be done.
            handlers = [connection.task for connection in connections if connection.task]
            for handler in handlers:
                handler.cancel(shutting_down())
            await asyncio.gather(timeout_task, *handlers, return_exceptions=True)
            for connection in list(connections):
                connection.abort()


async def _drain(connections: set[Connection], seconds: float) -> None:
    """Tell each connection to close after its current request, and wait up to `seconds`."""
    for connection in list(connections):
        connection.stop()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while connections:  # noqa: ASYNC110
                await asyncio.sleep(0.005)


async def _enforce_timeouts(connections: set[Connection], stall_seconds: float) -> None:
    interval = min(IDLE_SECONDS, stall_seconds) / _CHECKS_PER_TIMEOUT
    while True:
        await asyncio.sleep(interval)
        for connection in list(connections):
            connection.check_timeouts(interval, IDLE_SECONDS, stall_seconds)


def run_until_signalled(service: AbstractAsyncContextManager[object]) -> None:
    """Run an event loop that enters `service`, and exits it on SIGINT or SIGTERM."""
    # Each worker and each stream in flight takes several file descriptors.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    async def serve() -> None:
        async with service:
            with short_collections():
                await asyncio.Event().wait()

    async def main() -> None:
        task = asyncio.create_task(serve())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    uvloop.run(main())
