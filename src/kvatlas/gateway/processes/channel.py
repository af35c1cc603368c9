"""An ordered stream of messages between two of the gateway's processes.

Messages are pickled. That is safe because the socket is one of an unnamed pair, which only these
two processes hold. All messages of one turn of the event loop go out in one write, so the cost of
a message falls as the load rises.
"""

import asyncio
import logging
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

_log = logging.getLogger(__name__)
_LENGTH = struct.Struct("<Q")


class Channel(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, receive: Callable[..., None]) -> None:
        """`receive` is called with the arguments of each `send` at the other end."""
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._receive = receive
        self._outgoing: list[tuple[Any, ...]] = []
        self._incoming = bytearray()

    async def connect(self, end: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=end)

    def send(self, *message: object) -> None:
        """Queue a message. It is dropped if the channel has closed."""
        if not self._outgoing:
            self._loop.call_soon(self.flush)
        self._outgoing.append(message)

    def flush(self) -> None:
        messages, self._outgoing = self._outgoing, []
        if messages and not self._transport.is_closing():
            data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._transport.write(_LENGTH.pack(len(data)) + data)

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        incoming = self._incoming
        incoming += data
        while len(incoming) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(incoming)[0]
            if len(incoming) < end:
                return
            messages = pickle.loads(incoming[_LENGTH.size : end])
            del incoming[:end]
            for message in messages:
                try:
                    self._receive(*message)
                except Exception:  # One request's fault must not cost all the others.
                    _log.exception("a message from another process could not be handled")
