"""One bound socket to which many engines connect, as with llm-d.

The topic `kv@POD@MODEL` says whose a message is. A broken connection is the only sign of a dead
engine, so each pod is also tied to the connections on which its messages have come.
"""

import logging
import time
from collections.abc import Callable, Collection

import zmq

from kvatlas.feeds.endpoint import Endpoint
from kvatlas.feeds.listener import Listener
from kvatlas.feeds.recovery import RecoverySources
from kvatlas.feeds.subscription import Subscription
from kvatlas.index import Index

_log = logging.getLogger(__name__)
_MAX_TOPIC_BYTES = 1024
_WARN_SECONDS = 10.0
_open: dict[str, "TopicDemux"] = {}


class TopicDemux(Listener):
    """Made by `Switchboard.at`, and closed when it has no line and no `on_stranger` left."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.address = endpoint.address
        self.lines: dict[str, list[PodSubscription]] = {}
        self.on_stranger: Callable[[str, str], None] | None = None
        """May open a line for a pod and a model that have none."""
        self.peers = 0
        self._broken: set[int] = set()
        self._busy: set[PodSubscription] = set()
        self._failed_handshake, self._quiet_until = False, 0.0
        self._listen(endpoint)

    @classmethod
    def at(cls, endpoint: Endpoint) -> "TopicDemux":
        """Raises OSError if the endpoint cannot be bound."""
        if endpoint.address not in _open:
            _open[endpoint.address] = cls(endpoint)
        return _open[endpoint.address]

    def close_if_idle(self) -> None:
        if not self.lines and self.on_stranger is None and _open.get(self.address) is self:
            del _open[self.address]
            self._stop_listening()

    def _feed_until(self, deadline: float) -> bool:
        while time.monotonic() < deadline:
            try:
                first, *rest = self._socket.recv_multipart(zmq.NOBLOCK, copy=False)
            except zmq.Again:
                return True
            if (line := self._line_of(first.bytes, descriptor := _descriptor(first))) is not None:
                line.receive([first.bytes, *(frame.bytes for frame in rest)], descriptor)
                self._busy.add(line)
        return False

    def _line_of(self, topic: bytes, descriptor: int) -> "PodSubscription | None":
        match topic[:_MAX_TOPIC_BYTES].decode(errors="replace").split("@", 2):
            case ["kv", pod, model]:
                if not self._find(pod, model) and self.on_stranger is not None:
                    self.on_stranger(pod, model)
                line = self._find(pod, model)
            case _:  # one engine alone needs no name
                every = [line for lines in self.lines.values() for line in lines]
                alone = len(every) == self.peers == 1 and not self.on_stranger
                line = next((one for one in every if alone or descriptor in one.descriptors), None)
        if line is None:
            self.warn(f"no worker is registered for the topic {topic[:200]!r}")
        return line

    def warn(self, news: str) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _WARN_SECONDS
            _log.warning("%s: %s", self.address, news)

    def _find(self, pod: str, model: str) -> "PodSubscription | None":
        return next((line for line in self.lines.get(pod, ()) if line.takes(model)), None)

    def _sliced(self, *, dry: bool) -> None:
        broken: set[int] = set()
        if dry:  # only now has everything that was sent before a loss been applied
            broken, self._broken = self._broken, broken
        busy, self._busy = self._busy, set()
        lines = [line for lines in self.lines.values() for line in lines] if broken else []
        for line in {*busy, *lines}:
            if line in self.lines.get(line.pod, ()):
                line.settle(broken)

    def _peer_changed(self, event: int, descriptor: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.peers += 1
            self._busy.update(line for lines in self.lines.values() for line in lines)
        elif event != zmq.EVENT_DISCONNECTED:
            self._failed_handshake = True
        else:
            self.peers = max(self.peers - (not self._failed_handshake), 0)
            self._failed_handshake = False
            self._broken.add(descriptor)


def _descriptor(frame: zmq.Frame) -> int:
    try:
        return int(frame.get(zmq.SRCFD))
    except zmq.ZMQError:
        return -1


class PodSubscription(Subscription):
    """One pod's messages for any of `models`, or without those for the first model that it names.

    Raises OSError if the endpoint cannot be bound, or the pod has such a line already.
    """

    bound = True

    def __init__(
        self,
        index: Index,
        worker: str,
        endpoint: Endpoint,
        models: Collection[str],
        on_batches: Callable[[], None] | None,
        recovery: RecoverySources | None,
    ) -> None:
        assert endpoint.pod is not None
        super().__init__(index, worker, f"{endpoint.address}#{endpoint.pod}", on_batches)
        self.pod, self.models = endpoint.pod, set(models)
        self.on_break: Callable[[], None] | None = None
        self._board, self.descriptors = TopicDemux.at(endpoint), set[int]()
        others = self._board.lines.setdefault(self.pod, [])
        if any(not (one.models and models) or one.models & self.models for one in others):
            raise OSError(f"the pod {self.pod} is already followed at {endpoint.address}")
        others.append(self)
        self._recover_from(recovery)
        self.settle(set())

    def takes(self, model: str) -> bool:
        self.models = self.models or {model}
        return model in self.models

    def receive(self, frames: list[bytes], descriptor: int) -> None:
        self._warn(self.worker.feed(frames))
        self.descriptors.add(descriptor)
        if len(self.descriptors) > len(self.worker.streams):  # each rank has one connection
            self.descriptors = {descriptor}
            self._lose(f"another engine has begun to publish as the pod {self.pod}")
            self.worker.feed(frames)

    def settle(self, broken: set[int]) -> None:
        """Until a pod speaks, any connection may be its own."""
        if lost := bool(broken & self.descriptors or (broken and -1 in self.descriptors)):
            self.descriptors.clear()
            self.connected.clear()
            self._lose(f"the connection of the pod {self.pod} broke, so it may have restarted")
        elif self.descriptors or (self._board.peers and not broken):
            self.connected.set()
            self.worker.main.connected()
        elif not self._board.peers:
            self.connected.clear()
        self._after_slice()
        if lost and self.on_break is not None:
            self.on_break()

    def close(self) -> None:
        super().close()
        self._board.lines[self.pod].remove(self)
        if not self._board.lines[self.pod]:
            del self._board.lines[self.pod]
        self._board.close_if_idle()
