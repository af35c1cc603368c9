"""Following one ZMQ event stream into an index, on the event loop.

Sockets are read as the loop finds them ready, a bounded slice at a time, so one busy engine stalls
neither another nor a query.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable

import zmq

from kvatlas.feeds.endpoint import Endpoint, Side
from kvatlas.feeds.recovery import Recoverer, Remedies
from kvatlas.feeds.sockets import MAX_MESSAGE_BYTES, context
from kvatlas.feeds.turns import SLICE_SECONDS
from kvatlas.index import Index

_log = logging.getLogger(__name__)
# A backlog waits in TCP and at the engine, which keeps 100,000 batches, instead of in our memory.
_QUEUED_MESSAGES = 100
_REDIAL_SECONDS = 2.0
_WARN_SECONDS = 10.0
_monitors = itertools.count()
_NOBLOCK = int(zmq.NOBLOCK)
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
# A host that vanishes sends no FIN. These notice it in about five seconds.
_KEEPALIVE = {
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 2,
    zmq.TCP_KEEPALIVE_INTVL: 1,
    zmq.TCP_KEEPALIVE_CNT: 3,
}


def _discard(frames: list[bytes]) -> None:
    """Nothing tells the messages of two engines on one socket apart."""


class Subscriber:
    """Feeds `worker` in `index` from `endpoint` until closed. `on_batches` follows each slice.

    `remedies` are the sources that the worker was added with. Raises OSError if the endpoint cannot
    be opened.
    """

    def __init__(
        self,
        index: Index,
        worker: str,
        endpoint: Endpoint,
        on_batches: Callable[[], None] | None = None,
        remedies: Remedies | None = None,
    ) -> None:
        self.connected = asyncio.Event()
        self.worker, self._name, self._on_batches = index.worker(worker), worker, on_batches
        self.address = endpoint.address
        self._loop = asyncio.get_running_loop()
        self._publishers = 0
        self._failed_handshake = False
        self._lost: str | None = None
        self._next_slice: asyncio.Handle | None = None
        self._redial: asyncio.Handle | None = None
        self._quiet_until = 0.0
        sockets: list[zmq.Socket[bytes]] = []
        try:
            sockets.append(context().socket(zmq.SUB))
            self._socket = sockets[0]
            events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILED
            sockets.append(self._socket.get_monitor_socket(events, f"inproc://{next(_monitors)}"))
            self._monitor = sockets[1]
            self.bound = self._open(endpoint.side)
        except zmq.ZMQError as error:
            for socket in sockets:
                socket.close()
            raise OSError(f"cannot open {self.address}: {error}") from None
        self._recoverer = None
        if remedies is not None and self.worker.main.sources:
            self._recoverer = Recoverer(self.worker, remedies, self._recovered)
        # The descriptors signal only changes, so each is also read once now.
        for socket, reader in (self._socket, self._read), (self._monitor, self._watch):
            self._loop.add_reader(socket.fileno(), reader)
            reader()

    def describe(self) -> dict[str, object]:
        """What every server's /workers says of a stream."""
        status = self.worker.status()
        return {
            "connected": self.connected.is_set(),
            "last_seq": status.last_seq,
            "view": status.view,
            "reason": status.reason,
            "block_size": status.block_size,
        }

    def close(self) -> None:
        for handle in (self._next_slice, self._redial):
            if handle is not None:
                handle.cancel()
        if self._recoverer is not None:
            self._recoverer.close()
        self._socket.disable_monitor()
        for socket in (self._socket, self._monitor):
            self._loop.remove_reader(socket.fileno())
            socket.close()

    def _open(self, side: Side) -> bool:
        for option, value in _KEEPALIVE.items():
            self._socket.set(option, value)
        self._socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        self._socket.set(zmq.RCVHWM, _QUEUED_MESSAGES)
        self._socket.set(zmq.IPV6, "[" in self.address)
        self._socket.subscribe(b"")
        if side is not Side.CONNECT:
            try:
                self._socket.bind(self.address)
            except zmq.ZMQError:
                if side is Side.BIND:
                    raise
            else:
                return True
        self._socket.connect(self.address)
        return False

    def _read(self) -> None:
        if self._next_slice is None:
            self._read_slice()

    def _read_slice(self) -> None:
        self._next_slice = None
        if not self._feed_until(time.monotonic() + SLICE_SECONDS):
            self._next_slice = self._loop.call_soon(self._read_slice)
        else:
            if self._lost:  # only now has everything that was sent before the loss been applied
                self.worker.disconnected(self._lost)
                self._warn(self.worker.take_news())
                self._lost = None
            if self._publishers == 1:
                self.worker.main.connected()
        if self._recoverer is not None and self.worker.main.hopeful:
            self._recoverer.wake()
        if self._on_batches is not None:
            self._on_batches()

    def _recovered(self) -> None:
        self._warn(self.worker.take_news())

    def _feed_until(self, deadline: float) -> bool:
        """Returns whether the socket ran dry.

        Asking whether a frame ends its message costs more than receiving it. So frames are taken
        in threes, and only when three make no sense do we look for the end of a message.
        """
        receive, now = self._socket.recv, time.monotonic
        feed = self.worker.feed if self._publishers < 2 else _discard
        while now() < deadline:
            frames: list[bytes] = []
            try:
                frames.append(receive(_NOBLOCK))
                frames.append(receive(_NOBLOCK))
                frames.append(receive(_NOBLOCK))
            except zmq.Again:
                if frames:
                    self._warn(feed(frames))
                return True
            if news := feed(frames):
                self._warn(news)
                if self._socket.get(zmq.RCVMORE):
                    self._warn(feed((frames + self._socket.recv_multipart())[-3:]))
        return False

    def _watch(self) -> None:
        while self._monitor.poll(0):
            header, _ = self._monitor.recv_multipart()
            event = int.from_bytes(header[:2], "little")
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._publishers += 1
                if self._publishers > 1:
                    self._lost = f"several engines publish to {self.address}; give each its own"
            elif event != zmq.EVENT_DISCONNECTED:
                self._failed_handshake = True
            else:
                self._disconnected()
        (self.connected.set if self._publishers else self.connected.clear)()
        self._read()  # also lets a bound socket send its subscription to a new publisher

    def _disconnected(self) -> None:
        stranger, self._failed_handshake = self._failed_handshake, False
        if self._publishers and not (stranger and self.bound):  # such as a TCP health probe
            self._publishers -= 1
            self._lost = f"the connection at {self.address} broke, so the engine may have restarted"
        if not self.bound and self._redial is None:
            self._redial = self._loop.call_later(_REDIAL_SECONDS, self._connect_again)

    def _connect_again(self) -> None:
        """ZMQ reconnects by itself, except after a protocol error such as an oversized message."""
        self._redial = None
        if not self._publishers:
            with contextlib.suppress(zmq.ZMQError):
                self._socket.disconnect(self.address)
            self._socket.connect(self.address)
            self._read()

    def _warn(self, news: str | None) -> None:
        if news and (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _WARN_SECONDS
            _log.warning("worker %s: %s", self._name, news)
