"""Listening and stopping."""

import asyncio
import contextlib
import gc
import os
import resource
import signal
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

import uvloop

from kvatlas.web.connection import Connection
from kvatlas.web.http import App, shutting_down
from kvatlas.web.reader import Uploads

IDLE_SECONDS = 600
STALL_SECONDS = 60.0
"""For a client that stops in the middle of its request, or stops reading its answer."""
DRAIN_SECONDS = 5.0
_SWEEPS = 4


class StartupError(Exception):
    """A server cannot start, for a reason that its operator can mend."""


@contextlib.asynccontextmanager
async def listening(
    app: App,
    host: str,
    port: int,
    *,
    drain_seconds: float = DRAIN_SECONDS,
    stall_seconds: float = STALL_SECONDS,
) -> AsyncIterator[str]:
    """Serve `app`, and give its URL. On leaving, answers in progress get `drain_seconds`."""
    connections, uploads = set[Connection](), Uploads(app.max_body_bytes)
    try:
        server = await asyncio.get_running_loop().create_server(
            lambda: Connection(app, connections, uploads), host, port, backlog=2048
        )
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise StartupError(f"cannot listen on {host}:{port}: {why}") from None
    sweeper = asyncio.create_task(_sweep(connections, stall_seconds))
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{server.sockets[0].getsockname()[1]}"
    finally:
        sweeper.cancel()
        server.close()
        for connection in list(connections):
            connection.stop()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(drain_seconds):
                    while connections:  # noqa: ASYNC110
                        await asyncio.sleep(0.005)
        finally:  # also on a second signal
            tasks = [connection.task for connection in connections if connection.task]
            for task in tasks:
                task.cancel(shutting_down())
            await asyncio.gather(sweeper, *tasks, return_exceptions=True)
            for connection in list(connections):
                connection.abort()


async def _sweep(connections: set[Connection], stall_seconds: float) -> None:
    while True:
        await asyncio.sleep(pause := min(IDLE_SECONDS, stall_seconds) / _SWEEPS)
        for connection in list(connections):
            connection.sweep(pause, IDLE_SECONDS, stall_seconds)


def run_until_signalled(service: AbstractAsyncContextManager[object]) -> None:
    """Enter `service`, and leave it on SIGINT or SIGTERM."""
    # Each worker and each stream in flight takes several descriptors.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def hold() -> None:
        async with service:
            gc.freeze()  # or each full collection would go through all that was imported
            await asyncio.Event().wait()

    async def main() -> None:
        task = asyncio.create_task(hold())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    uvloop.run(main())
