"""`TopicDemux` shares one bound socket among many engines that connect to it, as llm-d does.

The topic `kv@POD@MODEL` says which engine sent a message. A broken connection is the only sign of a
dead engine, so each pod also remembers the connections on which its messages have arrived.
"""

import logging
import time
from collections.abc import Callable, Collection

import zmq

from kvatlas.feeds.endpoint import Endpoint
from kvatlas.feeds.recovery import RecoverySources
from kvatlas.feeds.subscription import Subscription
from kvatlas.feeds.throttled_log import ThrottledLog
from kvatlas.feeds.zmq_receiver import ZmqReceiver
from kvatlas.index import Index

_log = logging.getLogger(__name__)
_MAX_TOPIC_BYTES = 1024
_UNKNOWN_DESCRIPTOR = -1
_by_address: dict[str, "TopicDemux"] = {}


class TopicDemux(ZmqReceiver):
    """This passes each message on a shared socket to the subscription that its topic names.

    `TopicDemux.at` returns the only instance for an address.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.address = endpoint.address
        self.subscriptions: dict[str, list[PodSubscription]] = {}
        """This has the subscriptions of each pod."""
        self.on_unknown_pod: Callable[[str, str], None] | None = None
        """This is called with a pod and a model that have no subscription, and may create one."""
        self.publishers = 0
        """This many engines are connected."""
        self.unconnected: set[PodSubscription] = set()
        """A new connection on the socket may be that of any of these subscriptions."""
        self._broken_descriptors: set[int] = set()
        self._changed: set[PodSubscription] = set()
        """These subscriptions have had a message or a new connection during the current slice."""
        self._handshake_failed = False
        self._warnings = ThrottledLog(_log, self.address)
        self._start_receiving(endpoint)

    @classmethod
    def at(cls, endpoint: Endpoint) -> "TopicDemux":
        """Return the demultiplexer for an endpoint, or raise OSError if it cannot be bound."""
        if endpoint.address not in _by_address:
            _by_address[endpoint.address] = cls(endpoint)
        return _by_address[endpoint.address]

    def close_if_idle(self) -> None:
        """Close the socket if it has no subscription, and nobody waits for new pods."""
        if (
            not self.subscriptions
            and self.on_unknown_pod is None
            and _by_address.get(self.address) is self
        ):
            del _by_address[self.address]
            self._stop_receiving()

    def warn(self, warning: str) -> None:
        self._warnings.warn(warning)

    def _receive_until(self, deadline: float) -> bool:
        while time.monotonic() < deadline:
            try:
                topic, *rest = self._socket.recv_multipart(zmq.NOBLOCK, copy=False)
            except zmq.Again:
                return True
            descriptor = _source_descriptor(topic)
            subscription = self._subscription_for(topic.bytes, descriptor)
            if subscription is not None:
                subscription.receive([topic.bytes, *(frame.bytes for frame in rest)], descriptor)
                self._changed.add(subscription)
        return False

    def _subscription_for(self, topic: bytes, descriptor: int) -> "PodSubscription | None":
        match topic[:_MAX_TOPIC_BYTES].decode(errors="replace").split("@", 2):
            case ["kv", pod, model]:
                subscription = self._find_by_name(pod, model)
                if subscription is None and self.on_unknown_pod is not None:
                    self.on_unknown_pod(pod, model)
                    subscription = self._find_by_name(pod, model)
            case _:
                subscription = self._find_by_connection(descriptor)
        if subscription is None:
            self.warn(f"no worker is registered for the topic {topic[:200]!r}")
        return subscription

    def _find_by_name(self, pod: str, model: str) -> "PodSubscription | None":
        for subscription in self.subscriptions.get(pod, ()):
            if subscription.claim_model(model):
                return subscription
        return None

    def _find_by_connection(self, descriptor: int) -> "PodSubscription | None":
        """Find the subscription for a topic that names no pod. A sole engine needs no name."""
        subscriptions = self._all_subscriptions()
        if len(subscriptions) == self.publishers == 1 and self.on_unknown_pod is None:
            return subscriptions[0]
        for subscription in subscriptions:
            if descriptor in subscription.descriptors:
                return subscription
        return None

    def _all_subscriptions(self) -> list["PodSubscription"]:
        return [subscription for of_pod in self.subscriptions.values() for subscription in of_pod]

    def _on_slice_end(self, *, drained: bool) -> None:
        broken: set[int] = set()
        # The index hears of a loss only when all that was sent before the loss has been applied.
        if drained:
            broken = self._broken_descriptors
            self._broken_descriptors = set()
        changed = self._changed
        self._changed = set()
        if broken:
            changed.update(self._all_subscriptions())
        for subscription in changed:
            # A callback may have closed the subscription in the meantime.
            if subscription in self.subscriptions.get(subscription.pod, ()):
                subscription.update_connection(broken)

    def _on_connection_event(self, event: int, descriptor: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.publishers += 1
            self._changed.update(self.unconnected)
        elif event == zmq.EVENT_DISCONNECTED:
            if self.publishers and not self._handshake_failed:
                self.publishers -= 1
            self._handshake_failed = False
            self._broken_descriptors.add(descriptor)
        else:
            self._handshake_failed = True


def _source_descriptor(frame: zmq.Frame) -> int:
    """Return the file descriptor of the connection on which a frame arrived."""
    try:
        return int(frame.get(zmq.SRCFD))
    except zmq.ZMQError:
        return _UNKNOWN_DESCRIPTOR


class PodSubscription(Subscription):
    """This subscription takes the messages of one pod from a shared socket.

    It takes topics that name any of `models`. If that is empty, it keeps to the first model that
    the pod names. The constructor raises OSError if the endpoint cannot be bound, or if another
    subscription could take the same topics.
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
        self.pod = endpoint.pod
        self.models = set(models)
        self.on_break: Callable[[], None] | None = None
        """This is called after a connection of the pod has broken."""
        self.descriptors: set[int] = set()
        """The pod's messages have arrived on these connections."""
        self._demux = TopicDemux.at(endpoint)
        same_pod = self._demux.subscriptions.setdefault(self.pod, [])
        for other in same_pod:
            if not other.models or not self.models or other.models & self.models:
                raise OSError(f"the pod {self.pod} is already followed at {endpoint.address}")
        same_pod.append(self)
        self._start_recovery(recovery)
        self.update_connection(set())

    def claim_model(self, model: str) -> bool:
        """Tell whether this subscription takes a model. If it has no model yet, it adopts this."""
        if not self.models:
            self.models = {model}
        return model in self.models

    def receive(self, frames: list[bytes], descriptor: int) -> None:
        self._warnings.warn(self.worker.feed(frames))
        self.descriptors.add(descriptor)
        if len(self.descriptors) > self.worker.rank_count:  # Each rank has one connection.
            self.descriptors = {descriptor}
            self._connection_lost(f"another engine has begun to publish as the pod {self.pod}")
            self.worker.feed(frames)

    def update_connection(self, broken: set[int]) -> None:
        """Update `connected`, given the descriptors of the connections that have just broken.

        Until the pod has sent a message, any connection on the socket may be the pod's.
        """
        if _UNKNOWN_DESCRIPTOR in self.descriptors:
            lost = bool(broken)
        else:
            lost = not broken.isdisjoint(self.descriptors)
        if lost:
            self.descriptors.clear()
            self.connected.clear()
            self._connection_lost(
                f"the connection of the pod {self.pod} broke, so it may have restarted"
            )
        elif self.descriptors or (self._demux.publishers and not broken):
            self.connected.set()
            self.worker.on_connect()
        elif not self._demux.publishers:
            self.connected.clear()
        if self.connected.is_set():
            self._demux.unconnected.discard(self)
        else:
            self._demux.unconnected.add(self)
        self._after_slice()
        if lost and self.on_break is not None:
            self.on_break()

    def close(self) -> None:
        super().close()
        same_pod = self._demux.subscriptions[self.pod]
        same_pod.remove(self)
        self._demux.unconnected.discard(self)
        if not same_pod:
            del self._demux.subscriptions[self.pod]
        self._demux.close_if_idle()
