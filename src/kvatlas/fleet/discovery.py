"""Discovering a worker's data-parallel ranks, and where each publishes its KV events.

The worker is asked, and the options in its `WorkerSpec` override what it says.
"""

from dataclasses import replace
from typing import NamedTuple

from kvatlas.clients.credentials import Credentials
from kvatlas.clients.describe import describe_server
from kvatlas.clients.engine import EngineClient
from kvatlas.engines.adapter import EngineAdapter, EngineInfo
from kvatlas.feeds.endpoint import Side
from kvatlas.feeds.recovery import Feed, RecoverySources, recover_url
from kvatlas.fleet.settings import WorkerSpec


class DiscoveredRanks(NamedTuple):
    engine: EngineAdapter
    info: EngineInfo
    feeds: dict[int, Feed]
    """The feed of each rank. It is empty if the worker has no events, or they are not known yet."""
    problem: str | None
    """Why the discovery is incomplete, and must be repeated."""


async def discover_ranks(
    client: EngineClient,
    spec: WorkerSpec,
    engine: EngineAdapter | None,
    *,
    worker_credentials: Credentials,
    own_credentials: Credentials,
) -> DiscoveredRanks:
    """Ask a worker for its ranks. `engine` is given if it is already known."""
    engine, info, failure = await describe_server(client, engine)
    problem = None if failure is None else str(failure)
    if problem is not None and info.ranks is None:
        # Following one rank of several would promise hits to requests that run on the others.
        return DiscoveredRanks(engine, info, {}, problem)
    try:
        stated = _stated_feeds(spec, info)
    except ValueError as error:
        return DiscoveredRanks(engine, info, {}, f"it names an {error}")
    own_credentials = replace(own_credentials, server_name=spec.server_name)
    feeds = {}
    for rank, feed in stated.items():
        replay = spec.replay.of_rank(rank) if spec.replay else feed.recovery.replay
        recover = recover_url(spec.recover, rank) if spec.recover else feed.recovery.recover
        # The worker's key goes only to the worker itself.
        is_at_worker = feed.endpoint.address.startswith(f"{spec.base_url}/")
        needs_key = is_at_worker and worker_credentials.bearer is not None
        feeds[rank] = Feed(
            feed.endpoint,
            RecoverySources(replay, recover, own_credentials),
            worker_credentials if needs_key else own_credentials,
        )
    return DiscoveredRanks(engine, info, feeds, problem)


def _stated_feeds(spec: WorkerSpec, info: EngineInfo) -> dict[int, Feed]:
    """Return the feeds that the operator or else the worker names, or raise ValueError."""
    if spec.events is None:
        return {
            source.rank: Feed.parse(source.endpoint, source.listens, source.replay, source.recover)
            for source in info.sources
        }
    ranks = 1 if spec.events.side is Side.POLL else info.ranks or 1
    return {rank: Feed(spec.events.of_rank(rank), RecoverySources()) for rank in range(ranks)}
