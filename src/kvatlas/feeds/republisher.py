"""`Republisher` passes an engine's messages on to other subscribers, unchanged and in order."""

import asyncio

import zmq

from kvatlas.events.model import Batch
from kvatlas.feeds.publisher import open_socket
from kvatlas.feeds.sockets import shared_context

_QUEUED_MESSAGES = 100_000
_REOPEN_SECONDS = 0.1


class Republisher:
    """This publishes batches on a ZMQ socket, for a relay.

    `*` in `endpoint` stands for `host`. The constructor raises OSError if it cannot bind.
    """

    def __init__(self, endpoint: str, host: str) -> None:
        self.address = endpoint
        self._host = host
        self._socket = self._open()
        self._engine_connected = False
        self._last_seq = -1
        self._last_timestamp = 0.0
        self._retry: asyncio.TimerHandle | None = None

    def send(self, batch: Batch) -> None:
        """Publish a batch if it has a higher number or a later time than the last batch sent.

        So history that the relay fetches a second time is not published again.
        """
        timestamp = batch.timestamp or 0
        is_new = batch.seq > self._last_seq or timestamp > self._last_timestamp
        if is_new and not self._socket.closed:
            self._last_seq = batch.seq
            self._last_timestamp = timestamp
            self._socket.send_multipart(batch.frames)

    def set_engine_connected(self, connected: bool) -> None:
        """Break the subscribers' connections when the connection to the engine breaks.

        A broken connection is a subscriber's only sign that an engine has died.
        """
        if self._engine_connected and not connected:
            self.close()
            self._last_seq = -1
            self._last_timestamp = 0.0
            self._retry = asyncio.get_running_loop().call_later(_REOPEN_SECONDS, self._reopen)
        self._engine_connected = connected

    def close(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        self._socket.close()

    def _open(self) -> "zmq.Socket[bytes]":
        socket = shared_context().socket(zmq.PUB)
        socket.sndhwm = _QUEUED_MESSAGES
        try:
            self.address = open_socket(socket, self.address, self._host, binds=True)
        except OSError:
            socket.close()
            raise
        return socket

    def _reopen(self) -> None:
        try:
            self._socket = self._open()
        except OSError:  # ZMQ releases the port some time after the socket is closed.
            self._retry = asyncio.get_running_loop().call_later(_REOPEN_SECONDS, self._reopen)
