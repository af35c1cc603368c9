"""The program of a front process, which only the supervisor starts.

It reads a `FrontSetup` from its standard input. It ignores SIGINT and SIGTERM, since those may be
sent to all of the gateway's processes at once. It drains when the supervisor says so, and ends at
once when its channel closes.
"""

import asyncio
import contextlib
import logging
import logging.handlers
import pickle
import signal
import socket
import sys
from typing import Any, NamedTuple

import uvloop

from kvatlas.fleet.traffic import TrafficReport
from kvatlas.gateway.front import Front
from kvatlas.gateway.processes.remote_coordinator import RemoteCoordinator
from kvatlas.gateway.settings import GatewaySettings
from kvatlas.tenants import file as tenant_file
from kvatlas.web.garbage import short_collections
from kvatlas.web.loop_lag import LoopLag

_REPORT_SECONDS = 0.2


class FrontSetup(NamedTuple):
    settings: GatewaySettings
    log_level: int
    channel: int
    """The descriptor of the front's end of its channel."""
    listeners: list[int]
    """The descriptors of the front's sockets on the public port."""


class _LogForwarder(logging.handlers.QueueHandler):
    """Sends log records to the coordinator's process, which has the gateway's log."""

    def __init__(self, coordinator: RemoteCoordinator) -> None:
        logging.Handler.__init__(self)
        self._coordinator = coordinator
        self._loop = asyncio.get_running_loop()

    def enqueue(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._coordinator.tell, "log", record)


class _FrontProcess:
    def __init__(self, setup: FrontSetup) -> None:
        self._setup = setup
        self._front = Front(setup.settings)
        self._coordinator = RemoteCoordinator(self._obey)
        self._orders = {"serve": asyncio.Event(), "stop": asyncio.Event()}

    async def run(self) -> None:
        channel = self._coordinator.channel
        await channel.connect(socket.socket(fileno=self._setup.channel))
        logging.root.addHandler(_LogForwarder(self._coordinator))
        logging.getLogger("kvatlas").setLevel(self._setup.log_level)
        logging.getLogger(tenant_file.__name__).disabled = True  # The coordinator says the same.
        server = asyncio.create_task(self._serve())
        await asyncio.wait([server, channel.closed], return_when=asyncio.FIRST_COMPLETED)
        while not server.done():  # The first cancellation starts the drain, and the next ends it.
            server.cancel()
            await asyncio.wait([server], timeout=_REPORT_SECONDS)
        await self._front.close()
        channel.close()
        await channel.closed
        if not server.cancelled():
            server.result()

    def _obey(self, method: str, arguments: tuple[Any, ...]) -> None:
        if method in self._orders:
            self._orders[method].set()
        else:
            getattr(self._front.fleet, method)(*arguments)

    async def _serve(self) -> None:
        settings = self._setup.settings
        await self._orders["serve"].wait()
        async with contextlib.AsyncExitStack() as stack:
            lag = LoopLag()
            stack.enter_context(lag.measuring())
            if settings.tenants is not None:
                await stack.enter_async_context(settings.tenants.watching())
            stack.callback(asyncio.create_task(self._report_forever()).cancel)
            sockets = [socket.socket(fileno=number) for number in self._setup.listeners]
            await stack.enter_async_context(self._front.serving(self._coordinator, lag, sockets))
            stack.enter_context(short_collections())
            self._coordinator.tell("serving")
            await self._orders["stop"].wait()

    async def _report_forever(self) -> None:
        """Tell the coordinator what has changed in the workers' traffic and in tokenizing."""
        fleet = self._front.fleet
        reported: dict[str, TrafficReport] = {}
        reported_tokenizers = None
        while True:
            traffic = {url: fleet.traffic_of(url) for url in fleet.workers}
            changes = {url: one for url, one in traffic.items() if one != reported.get(url)}
            tokenizers = fleet.tokenizer_status()
            if changes or tokenizers != reported_tokenizers:
                self._coordinator.tell("report", changes, tokenizers)
            reported = traffic
            reported_tokenizers = tokenizers
            await asyncio.sleep(min(_REPORT_SECONDS, self._setup.settings.poll_seconds))


def main() -> None:
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    setup = pickle.load(sys.stdin.buffer)

    async def run() -> None:
        await _FrontProcess(setup).run()

    uvloop.run(run())
