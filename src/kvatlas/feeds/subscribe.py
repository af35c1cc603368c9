"""`subscribe` adds a worker to an index, with the kind of subscription that its feed needs."""

from collections.abc import Callable, Collection

from kvatlas.engines import POLLED_ENGINE
from kvatlas.engines.adapter import EngineAdapter, EngineInfo
from kvatlas.feeds.endpoint import Side
from kvatlas.feeds.poller import PollingSubscription
from kvatlas.feeds.recovery import Feed
from kvatlas.feeds.subscription import Subscription
from kvatlas.feeds.topic_demux import PodSubscription
from kvatlas.feeds.zmq_subscription import ZmqSubscription
from kvatlas.index import Index


def subscribe(
    index: Index,
    name: str,
    feed: Feed,
    engine: EngineAdapter,
    info: EngineInfo,
    *,
    model: str,
    rank: int,
    topics: Collection[str] = (),
    on_batches: Callable[[], None] | None = None,
) -> Subscription:
    """Add a worker to the index, and start to feed it that worker's events.

    `topics` has the models that a pod's topic may name. No event is fed before the caller next
    awaits. A failure raises ValueError or OSError, and leaves the index as it was.
    """
    endpoint, recovery, credentials = feed
    if endpoint.side is Side.POLL and engine.split_polled_events is None:
        raise ValueError(f"only the engine {POLLED_ENGINE.name} has its events at a URL")
    index.add_worker(
        name,
        model=model,
        block_size=info.block_size,
        engine=engine.name,
        match_unit=info.match_unit,
        rank=rank,
        sources=recovery.sources,
    )
    try:
        if endpoint.side is Side.POLL:
            return PollingSubscription(
                index, name, endpoint.address, on_batches, recovery, credentials
            )
        if endpoint.pod is not None:
            return PodSubscription(index, name, endpoint, topics, on_batches, recovery)
        return ZmqSubscription(index, name, endpoint, on_batches, recovery)
    except OSError:
        index.remove_worker(name)
        raise
