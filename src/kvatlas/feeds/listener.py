"""A ZMQ socket for events, and a watch on who is connected to it.

Sockets are read as the loop finds them ready, a bounded slice at a time, so one busy engine stalls
neither another nor a query.
"""

import asyncio
import itertools
import time
from abc import ABC, abstractmethod

import zmq

from kvatlas.feeds.endpoint import Endpoint, Side
from kvatlas.feeds.sockets import MAX_MESSAGE_BYTES, context
from kvatlas.feeds.time_slicing import SLICE_SECONDS

# A backlog waits in TCP and at the engine, which keeps 100,000 batches, instead of in our memory.
_QUEUED_MESSAGES = 100
_monitors = itertools.count()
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


class Listener(ABC):
    def _listen(self, endpoint: Endpoint) -> bool:
        """Returns whether it has bound the endpoint, or raises OSError."""
        self._loop = asyncio.get_running_loop()
        self._next_slice: asyncio.Handle | None = None
        self._unproven: set[int] = set()
        """Connections that have come since the last handshake."""
        sockets: list[zmq.Socket[bytes]] = []
        try:
            sockets.append(context().socket(zmq.SUB))
            self._socket = sockets[0]
            events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILED
            events |= zmq.EVENT_ACCEPTED
            sockets.append(self._socket.get_monitor_socket(events, f"inproc://{next(_monitors)}"))
            self._monitor = sockets[1]
            bound = self._open(endpoint)
        except zmq.ZMQError as error:
            for socket in sockets:
                socket.close()
            raise OSError(f"cannot open {endpoint.address}: {error}") from None
        # The descriptors signal only changes, so each is also read once at the start.
        for socket, reader in (self._socket, self._read), (self._monitor, self._watch):
            self._loop.add_reader(socket.fileno(), reader)
        self._next_slice = self._loop.call_soon(self._start)
        return bound

    @abstractmethod
    def _feed_until(self, deadline: float) -> bool:
        """Returns whether the socket ran dry."""

    @abstractmethod
    def _sliced(self, *, dry: bool) -> None: ...

    @abstractmethod
    def _peer_changed(self, event: int, descriptor: int) -> None: ...

    def _stop_listening(self) -> None:
        if self._next_slice is not None:
            self._next_slice.cancel()
        self._socket.disable_monitor()
        for socket in (self._socket, self._monitor):
            self._loop.remove_reader(socket.fileno())
            socket.close()

    def _open(self, endpoint: Endpoint) -> bool:
        for option, value in _KEEPALIVE.items():
            self._socket.set(option, value)
        self._socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        self._socket.set(zmq.RCVHWM, _QUEUED_MESSAGES)
        self._socket.set(zmq.IPV6, "[" in endpoint.address)
        self._socket.subscribe(b"")
        if endpoint.side is not Side.CONNECT:
            try:
                self._socket.bind(endpoint.address)
            except zmq.ZMQError:
                if endpoint.side is Side.BIND:
                    raise
            else:
                return True
        self._socket.connect(endpoint.address)
        return False

    def _read(self) -> None:
        if self._next_slice is None:
            self._read_slice()

    def _start(self) -> None:
        self._next_slice = None
        self._watch()

    def _read_slice(self) -> None:
        self._next_slice = None
        if not (dry := self._feed_until(time.monotonic() + SLICE_SECONDS)):
            self._next_slice = self._loop.call_soon(self._read_slice)
        self._sliced(dry=dry)

    def _watch(self) -> None:
        while self._monitor.poll(0):
            header, _ = self._monitor.recv_multipart()
            event, descriptor = (int.from_bytes(one, "little") for one in (header[:2], header[2:]))
            if event == zmq.EVENT_ACCEPTED:
                self._unproven.add(descriptor)
                continue
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._unproven.clear()
            elif event == zmq.EVENT_DISCONNECTED and descriptor in self._unproven:
                self._unproven.remove(descriptor)  # ZMQ reports no failure for another subscriber
                self._peer_changed(zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL, descriptor)
            self._peer_changed(event, descriptor)
        self._read()  # also lets a bound socket send its subscription to a new publisher
