"""This module starts an indexer warm, with the workers and the blocks of its peers."""

import logging
from collections.abc import Sequence

import aiohttp
import msgspec
from msgspec import Struct

from kvatlas.clients.session import new_session
from kvatlas.feeds.peers import TIMEOUT, copy_from_peers
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.indexer.registry import WorkerRegistry
from kvatlas.indexer.schema import Register
from kvatlas.web.http import HttpError

_log = logging.getLogger(__name__)


class _PeerListener(Struct):
    endpoint: str
    replay_endpoint: str | None = None
    recover_endpoint: str | None = None
    engine: str | None = None
    match_unit: int | None = None
    bound: bool = False
    drained: bool = False


class _PeerInstance(Struct):
    """This is one entry in a peer's `/workers`."""

    instance_id: int
    model_name: str
    block_size: int
    listeners: dict[int, _PeerListener]
    routing_group: str | None = None
    pod_name: str | None = None


async def start_from_peers(registry: WorkerRegistry, peers: Sequence[str]) -> None:
    """Register every peer's workers, and then copy their blocks from the peers' dumps."""
    async with new_session(registry.credentials, TIMEOUT) as session:
        for peer in peers:
            for instance in await _fetch_instances(session, peer):
                _inherit(registry, instance)

    by_id: dict[tuple[str, int], dict[int, WorkerIndex]] = {}
    listeners = [(group, listener) for group in registry for listener in group.listeners.values()]
    for group, listener in listeners:
        ranks = by_id.setdefault((group.section_name, listener.instance_id), {})
        ranks[listener.rank] = listener.subscription.worker

    def find(section_name: str, worker_id: int, rank: int) -> WorkerIndex | None:
        """Return the worker that a dumped stream belongs to.

        A dump has the rank that the engine states, which may differ from the registered rank. The
        rank is therefore ignored for an instance that has only one listener.
        """
        ranks = by_id.get((section_name, worker_id), {})
        return next(iter(ranks.values())) if len(ranks) == 1 else ranks.get(rank)

    subscriptions = [listener.subscription for _, listener in listeners]
    await copy_from_peers(peers, registry.credentials, subscriptions, find)


async def _fetch_instances(session: aiohttp.ClientSession, peer: str) -> list[_PeerInstance]:
    """Return a peer's instances. If the request fails, log that and return none."""
    url = f"{peer.rstrip('/')}/workers"
    try:
        async with session.get(url, allow_redirects=False, raise_for_status=True) as response:
            return msgspec.json.decode(await response.read(), type=list[_PeerInstance])
    except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
        _log.warning("cannot list the workers of the peer %s: %s", peer, error)
        return []


def _inherit(registry: WorkerRegistry, instance: _PeerInstance) -> None:
    """Register those ranks of a peer's instance that a second indexer is able to follow."""
    for rank, listener in instance.listeners.items():
        if listener.drained:
            _log.warning(
                "only one indexer can poll %s; put a relay in front of it", listener.endpoint
            )
            continue
        if listener.bound:
            continue  # The engine connects to the peer's socket, and will not connect to this one.
        fields = {**msgspec.structs.asdict(instance), **msgspec.structs.asdict(listener)}
        try:
            registry.inherit(msgspec.convert({**fields, "dp_rank": rank}, Register))
        except (HttpError, msgspec.ValidationError) as error:
            _log.warning("cannot follow the peer's worker %s: %s", instance.instance_id, error)
