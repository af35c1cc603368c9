"""`ZmqSubscription` feeds the ZMQ event stream of one engine into an index."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import zmq

from kvatlas.feeds.endpoint import Endpoint
from kvatlas.feeds.recovery import RecoverySources
from kvatlas.feeds.subscription import Subscription
from kvatlas.feeds.zmq_receiver import ZmqReceiver
from kvatlas.index import Index

_RECONNECT_SECONDS = 2.0
_NOBLOCK = int(zmq.NOBLOCK)


def _discard(frames: list[bytes]) -> None:
    """Drop a message, because the messages of two engines on one socket cannot be told apart."""


class ZmqSubscription(Subscription, ZmqReceiver):
    """This subscription has a socket of its own. It raises OSError if that cannot be opened."""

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
        self._handshake_failed = False
        self._pending_loss: str | None = None
        """This is the reason for a lost connection of which the index has not been told yet."""
        self._reconnect_timer: asyncio.Handle | None = None
        self.bound = self._start_receiving(endpoint)
        self._start_recovery(recovery)

    def close(self) -> None:
        if self._reconnect_timer is not None:
            self._reconnect_timer.cancel()
        super().close()
        self._stop_receiving()

    def _receive_until(self, deadline: float) -> bool:
        """Feed messages to the index until the deadline, and return whether none are left.

        Asking whether a frame ends its message costs more than receiving the frame. So frames are
        taken in threes, and the end of a message is looked for only after a warning.
        """
        receive = self._socket.recv
        now = time.monotonic
        feed = self.worker.feed if self._publishers < 2 else _discard
        while now() < deadline:
            frames: list[bytes] = []
            try:
                frames.append(receive(_NOBLOCK))
                frames.append(receive(_NOBLOCK))
                frames.append(receive(_NOBLOCK))
            except zmq.Again:
                if frames:
                    self._warnings.warn(feed(frames))
                return True
            warning = feed(frames)
            if warning:
                self._warnings.warn(warning)
                if self._socket.get(zmq.RCVMORE):
                    # The last three frames up to the end of the message may be a valid batch.
                    frames = frames + self._socket.recv_multipart()
                    self._warnings.warn(feed(frames[-3:]))
        return False

    def _on_slice_end(self, *, drained: bool) -> None:
        # The index hears of a loss only when all that was sent before the loss has been applied.
        if drained and self._pending_loss:
            self._connection_lost(self._pending_loss)
            self._pending_loss = None
        if drained and self._publishers == 1:
            self.worker.on_connect()
        self._after_slice()

    def _on_connection_event(self, event: int, descriptor: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._publishers += 1
            if self._publishers > 1:
                self._pending_loss = (
                    f"several engines publish to {self.address}; "
                    "give each its own address, or a pod name"
                )
        elif event == zmq.EVENT_DISCONNECTED:
            self._on_peer_disconnected()
        else:
            self._handshake_failed = True
        if self._publishers:
            self.connected.set()
        else:
            self.connected.clear()

    def _on_peer_disconnected(self) -> None:
        # Other clients, such as TCP health probes, reach a bound socket and fail the handshake.
        was_other_client = self._handshake_failed and self.bound
        self._handshake_failed = False
        if self._publishers and not was_other_client:
            self._publishers -= 1
            self._pending_loss = (
                f"the connection at {self.address} broke, so the engine may have restarted"
            )
        if not self.bound and self._reconnect_timer is None:
            self._reconnect_timer = self._loop.call_later(_RECONNECT_SECONDS, self._reconnect)

    def _reconnect(self) -> None:
        """Connect again if ZMQ has not done so itself.

        ZMQ does not reconnect after a protocol error, such as an oversized message.
        """
        self._reconnect_timer = None
        if not self._publishers:
            with contextlib.suppress(zmq.ZMQError):
                self._socket.disconnect(self.address)
            self._socket.connect(self.address)
            self._read_socket()
