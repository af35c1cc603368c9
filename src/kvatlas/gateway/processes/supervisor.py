"""Starting the front processes, replacing those that end, and stopping them all.

Each front gets sockets of its own on the public port, over which the kernel spreads the clients'
connections. The supervisor keeps those sockets open. So while a front is being replaced, new
connections wait for its successor, and none is refused.
"""

import asyncio
import contextlib
import logging
import pickle
import socket
import subprocess
import sys
from collections.abc import AsyncIterator

from kvatlas.gateway.coordination.coordinator import Coordinator
from kvatlas.gateway.processes import front_process
from kvatlas.gateway.processes.front_process import FrontSetup
from kvatlas.gateway.processes.remote_front import RemoteFront
from kvatlas.gateway.settings import GatewaySettings
from kvatlas.web.server import StartupError, shared_sockets, url_of

_log = logging.getLogger(__name__)
_PROGRAM = f"import {front_process.__name__} as front; front.main()"
_RETRY_SECONDS = 1.0
_EXIT_SECONDS = 3.0
"""A front is killed if it takes this long to end, once it should have."""


@contextlib.asynccontextmanager
async def running_fronts(settings: GatewaySettings, coordinator: Coordinator) -> AsyncIterator[str]:
    """Run `settings.processes` fronts, and yield their URL. On exit, they drain."""
    sockets = await shared_sockets(settings.host, settings.port, settings.processes)
    url = url_of(settings.host, sockets[0][0], has_tls=bool(settings.certificate))
    supervisors = [_Supervisor(settings, coordinator, listeners) for listeners in sockets]
    tasks = [asyncio.create_task(supervisor.run()) for supervisor in supervisors]
    try:
        for supervisor in supervisors:
            if not await asyncio.shield(supervisor.first_start):
                raise StartupError("a front process could not start; the log above says why")
        yield url
    finally:
        for supervisor in supervisors:
            supervisor.stop()
        try:
            await asyncio.wait(tasks, timeout=settings.drain_seconds + _EXIT_SECONDS)
        finally:  # A second signal cancels the drain, and the fronts must still end.
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


class _Supervisor:
    """Keeps one front running on one set of sockets."""

    def __init__(
        self, settings: GatewaySettings, coordinator: Coordinator, listeners: list[socket.socket]
    ) -> None:
        self.first_start: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        """Whether the very first process has begun to serve."""
        self._settings = settings
        self._coordinator = coordinator
        self._listeners = listeners
        self._front: RemoteFront | None = None
        self._is_stopping = False

    async def run(self) -> None:
        """Return once the front has drained."""
        while not self._is_stopping:
            front = RemoteFront(self._coordinator, lambda: self._note_start(succeeded=True))
            try:
                outcome = await self._run_front(front)
            except OSError as error:
                outcome = f"a front process could not be started: {error}"
            finally:
                self._note_start(succeeded=False)
            if self._is_stopping:
                return
            _log.error("%s", outcome)
            if not front.has_served:
                await asyncio.sleep(_RETRY_SECONDS)

    def stop(self) -> None:
        self._is_stopping = True
        for listener in self._listeners:
            listener.close()
        if self._front is not None:
            self._front.order("stop")

    def _note_start(self, *, succeeded: bool) -> None:
        if not self.first_start.done():
            self.first_start.set_result(succeeded)

    async def _run_front(self, front: RemoteFront) -> str:
        """Run a front's process until it ends, and return a sentence about that for the log."""
        own_end, other_end = socket.socketpair()
        with other_end:
            await front.channel.connect(own_end)
            if self._is_stopping:
                return "no front process was started"
            listeners = [listener.fileno() for listener in self._listeners]
            log_level = logging.getLogger("kvatlas").getEffectiveLevel()
            setup = FrontSetup(self._settings, log_level, other_end.fileno(), listeners)
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", _PROGRAM),
                stdin=subprocess.PIPE,
                pass_fds=[setup.channel, *listeners],
            )
        self._coordinator.fronts.add(front)
        try:
            assert process.stdin is not None
            process.stdin.write(pickle.dumps(setup))
            process.stdin.close()
            self._front = front
            front.order("serve")
            if self._is_stopping:
                front.order("stop")
            await asyncio.shield(front.channel.closed)
        finally:
            self._front = None
            self._coordinator.fronts.remove(front)
            front.channel.close()
            lost_requests = front.release_all()
            status = await _wait_for_exit(process)
        return (
            f"the front process {process.pid} has ended with the status {status} "
            f"and {lost_requests} requests in flight"
        )


async def _wait_for_exit(process: asyncio.subprocess.Process) -> int:
    try:
        return await asyncio.wait_for(process.wait(), _EXIT_SECONDS)
    except TimeoutError:
        process.kill()
        return await process.wait()
