"""Listening and stopping."""

import asyncio
import contextlib
import os
import resource
import signal
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

import uvloop

from kvatlas.web.connection import Connection
from kvatlas.web.http import App

IDLE_SECONDS = 600
DRAIN_SECONDS = 5.0
_SWEEPS = 10


class StartupError(Exception):
    """A server cannot start, for a reason that its operator can mend."""


@contextlib.asynccontextmanager
async def listening(app: App, host: str, port: int) -> AsyncIterator[str]:
    """Serve `app`, and give its URL. On leaving, answers in progress get a little time."""
    connections: set[Connection] = set()
    try:
        server = await asyncio.get_running_loop().create_server(
            lambda: Connection(app, connections), host, port, backlog=2048
        )
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise StartupError(f"cannot listen on {host}:{port}: {why}") from None
    sweeper = asyncio.create_task(_close_idle(connections))
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{server.sockets[0].getsockname()[1]}"
    finally:
        sweeper.cancel()
        server.close()
        tasks = [connection.task for connection in connections if connection.task]
        for connection in list(connections):
            connection.stop()
        if tasks:
            await asyncio.wait(tasks, timeout=DRAIN_SECONDS)
        for connection in list(connections):
            connection.abort()
        await asyncio.gather(sweeper, *tasks, return_exceptions=True)


async def _close_idle(connections: set[Connection]) -> None:
    while True:
        await asyncio.sleep(IDLE_SECONDS / _SWEEPS)
        for connection in list(connections):
            connection.idle_sweeps += 1
            if connection.idle_sweeps > _SWEEPS and connection.task is None:
                connection.abort()


def run_until_signalled(service: AbstractAsyncContextManager[object]) -> None:
    """Enter `service`, and leave it on SIGINT or SIGTERM."""
    # Each worker and each stream in flight takes several descriptors.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def hold() -> None:
        async with service:
            await asyncio.Event().wait()

    async def main() -> None:
        task = asyncio.create_task(hold())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    uvloop.run(main())
