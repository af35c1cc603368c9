"""From an endpoint to whatever follows it."""

from collections.abc import Callable, Collection

from kvatlas.engines.facts import Facts
from kvatlas.feeds.endpoint import Side
from kvatlas.feeds.follower import Follower
from kvatlas.feeds.poller import Poller
from kvatlas.feeds.recovery import Feed
from kvatlas.feeds.subscriber import Subscriber
from kvatlas.feeds.switchboard import Line
from kvatlas.index import Index


def follow(
    index: Index,
    name: str,
    feed: Feed,
    facts: Facts,
    *,
    model: str,
    rank: int,
    topics: Collection[str] = (),
    on_batches: Callable[[], None] | None = None,
) -> Follower:
    """Add a worker to the index, and feed it. `topics` are the models that a pod's topic may name.

    Raises ValueError or OSError, and then leaves the index as it was. Nothing is fed before the
    caller next waits.
    """
    endpoint, remedies, credentials = feed
    if endpoint.side is Side.POLL and facts.engine != "trtllm":
        raise ValueError("only the engine trtllm has its events at a URL")
    index.add_worker(
        name,
        model=model,
        block_size=facts.block_size,
        engine=facts.engine,
        match_unit=facts.match_unit,
        rank=rank,
        sources=remedies.sources,
    )
    try:
        if endpoint.side is Side.POLL:
            return Poller(index, name, endpoint.address, on_batches, remedies, credentials)
        if endpoint.pod is not None:
            return Line(index, name, endpoint, topics, on_batches, remedies)
        return Subscriber(index, name, endpoint, on_batches, remedies)
    except OSError:
        index.remove_worker(name)
        raise
