"""`ZmqReceiver` reads a ZMQ SUB socket on the event loop, and monitors its connections.

A socket is read when the loop finds it ready, and all sockets share one budget of time. So busy
engines, however many, delay neither the other engines nor a query for long.
"""

import asyncio
import itertools
from abc import ABC, abstractmethod

import zmq

from kvatlas.feeds.endpoint import Endpoint, Side
from kvatlas.feeds.sockets import MAX_MESSAGE_BYTES, shared_context
from kvatlas.feeds.time_slicing import WorkBudget

# A longer backlog waits in TCP and at the engine, which keeps 100,000 batches.
_QUEUED_MESSAGES = 100
_MONITORED_EVENTS = (
    zmq.EVENT_ACCEPTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_DISCONNECTED
)
# A host that vanishes sends no FIN. With these options, TCP notices that in about five seconds.
_KEEPALIVE = {
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 2,
    zmq.TCP_KEEPALIVE_INTVL: 1,
    zmq.TCP_KEEPALIVE_CNT: 3,
}
_monitor_ids = itertools.count()


class ZmqReceiver(ABC):
    """This base class owns the socket. A subclass receives the messages and tracks the peers."""

    @abstractmethod
    def _receive_until(self, deadline: float) -> bool:
        """Receive messages until the deadline, and return whether the socket's queue is empty."""

    @abstractmethod
    def _on_slice_end(self, *, drained: bool) -> None:
        """Act on a finished slice. `drained` is true if no message is waiting."""

    @abstractmethod
    def _on_connection_event(self, event: int, descriptor: int) -> None:
        """Act on a handshake that succeeded or failed, or on a disconnect."""

    def _start_receiving(self, endpoint: Endpoint) -> bool:
        """Open the socket, and return whether it bound the endpoint. A failure raises OSError."""
        self._loop = asyncio.get_running_loop()
        self._budget = WorkBudget.of_running_loop()
        self._is_receiving = True
        self._awaiting_handshake: set[int] = set()
        """These connections have been accepted since the last successful handshake."""
        opened: list[zmq.Socket[bytes]] = []
        try:
            self._socket = shared_context().socket(zmq.SUB)
            opened.append(self._socket)
            monitor_address = f"inproc://{next(_monitor_ids)}"
            self._monitor = self._socket.get_monitor_socket(_MONITORED_EVENTS, monitor_address)
            opened.append(self._monitor)
            bound = self._bind_or_connect(endpoint)
        except zmq.ZMQError as error:
            for socket in opened:
                socket.close()
            raise OSError(f"cannot open {endpoint.address}: {error}") from None
        self._loop.add_reader(self._socket.fileno(), self._read_socket)
        self._loop.add_reader(self._monitor.fileno(), self._read_monitor)
        # ZMQ's descriptors signal only changes, so both sockets are also read once at the start.
        self._first_read = self._loop.call_soon(self._read_monitor)
        return bound

    def _stop_receiving(self) -> None:
        self._is_receiving = False
        self._first_read.cancel()
        self._budget.cancel(self._read_slice)
        self._socket.disable_monitor()
        for socket in (self._socket, self._monitor):
            self._loop.remove_reader(socket.fileno())
            socket.close()

    def _bind_or_connect(self, endpoint: Endpoint) -> bool:
        """Configure the socket and attach it to the endpoint, and return whether it is bound."""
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

    def _read_socket(self) -> None:
        self._budget.run(self._read_slice)

    def _read_slice(self, deadline: float) -> bool:
        drained = self._receive_until(deadline)
        self._on_slice_end(drained=drained)
        return drained or not self._is_receiving  # A callback may have closed the socket.

    def _read_monitor(self) -> None:
        while self._monitor.poll(0):
            header, _ = self._monitor.recv_multipart()
            event = int.from_bytes(header[:2], "little")
            descriptor = int.from_bytes(header[2:], "little")
            if event == zmq.EVENT_ACCEPTED:
                self._awaiting_handshake.add(descriptor)
                continue
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._awaiting_handshake.clear()
            elif event == zmq.EVENT_DISCONNECTED and descriptor in self._awaiting_handshake:
                # If the peer was another SUB socket, ZMQ does not report the failed handshake.
                self._awaiting_handshake.remove(descriptor)
                self._on_connection_event(zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL, descriptor)
            self._on_connection_event(event, descriptor)
        # Reading also makes a bound socket send its subscription to a new publisher.
        self._read_socket()
