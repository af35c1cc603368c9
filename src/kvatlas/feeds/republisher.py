"""Passing an engine's messages on, as they are and in order."""

import asyncio

import zmq

from kvatlas.events.model import Batch
from kvatlas.feeds.publisher import open_socket
from kvatlas.feeds.sockets import context

_QUEUED_MESSAGES = 100_000
_REOPEN_SECONDS = 0.1


class Republisher:
    """`*` in `endpoint` stands for `host`. Raises OSError if that cannot be bound."""

    def __init__(self, endpoint: str, host: str) -> None:
        self.address, self._host = endpoint, host
        self._socket = self._open()
        self._connected = False
        self._newest = -1, 0.0
        self._retry: asyncio.TimerHandle | None = None

    def send(self, batch: Batch) -> None:
        """History that is replayed a second time stays here: it is neither later nor higher."""
        seq, timestamp = batch.seq, batch.timestamp or 0
        if (seq > self._newest[0] or timestamp > self._newest[1]) and not self._socket.closed:
            self._newest = seq, timestamp
            self._socket.send_multipart(batch.frames)

    def mirror(self, connected: bool) -> None:
        """A broken connection is a subscriber's only sign of a dead engine, so pass that on too."""
        if self._connected and not connected:
            self.close()
            self._newest = -1, 0.0
            self._retry = asyncio.get_running_loop().call_later(_REOPEN_SECONDS, self._reopen)
        self._connected = connected

    def close(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        self._socket.close()

    def _open(self) -> "zmq.Socket[bytes]":
        socket = context().socket(zmq.PUB)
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
        except OSError:  # ZMQ lets go of the port in its own time
            self._retry = asyncio.get_running_loop().call_later(_REOPEN_SECONDS, self._reopen)
