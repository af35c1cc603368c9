"""Following one engine's ZMQ event stream into an index."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import zmq

from kvatlas.feeds.endpoint import Endpoint
from kvatlas.feeds.listener import Listener
from kvatlas.feeds.recovery import RecoverySources
from kvatlas.feeds.subscription import Subscription
from kvatlas.index import Index

_REDIAL_SECONDS = 2.0
_NOBLOCK = int(zmq.NOBLOCK)


def _discard(frames: list[bytes]) -> None:
    """Nothing tells the messages of two engines on one socket apart."""


class ZmqSubscription(Subscription, Listener):
    """Raises OSError if the endpoint cannot be opened."""

    def __init__(
        self,
        index: Index,
        worker: str,
        endpoint: Endpoint,
        on_batches: Callable[[], None] | None = None,
        recovery: RecoverySources | None = None,
    ) -> None:
        super().__init__(index, worker, endpoint.address, on_batches)
        self._publishers = 0
        self._failed_handshake = False
        self._lost: str | None = None
        self._redial: asyncio.Handle | None = None
        self.bound = self._listen(endpoint)
        self._recover_from(recovery)

    def close(self) -> None:
        if self._redial is not None:
            self._redial.cancel()
        super().close()
        self._stop_listening()

    def _sliced(self, *, dry: bool) -> None:
        if dry and self._lost:  # only now has everything that was sent before the loss been applied
            self._lose(self._lost)
            self._lost = None
        if dry and self._publishers == 1:
            self.worker.main.connected()
        self._after_slice()

    def _feed_until(self, deadline: float) -> bool:
        """Asking whether a frame ends its message costs more than receiving it.

        So frames are taken in threes, and only when three make no sense do we look for the end.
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

    def _peer_changed(self, event: int, descriptor: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._publishers += 1
            if self._publishers > 1:
                self._lost = (
                    f"several engines publish to {self.address}; give each its own, or a pod"
                )
        elif event != zmq.EVENT_DISCONNECTED:
            self._failed_handshake = True
        else:
            self._disconnected()
        (self.connected.set if self._publishers else self.connected.clear)()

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
