"""Taking over a peer's workers and blocks at the start."""

import logging
from collections.abc import Sequence

import aiohttp
import msgspec
from msgspec import Struct

from kvatlas.clients.session import new_session
from kvatlas.feeds.peers import TIMEOUT, copy_from_peers
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.indexer.registry import Registry
from kvatlas.indexer.schema import Register
from kvatlas.web.http import HttpError

_log = logging.getLogger(__name__)


class _Listener(Struct):
    endpoint: str
    replay_endpoint: str | None = None
    recover_endpoint: str | None = None
    engine: str | None = None
    match_unit: int | None = None
    bound: bool = False
    drained: bool = False


class _Instance(Struct):
    instance_id: int
    model_name: str
    block_size: int
    listeners: dict[int, _Listener]
    routing_group: str | None = None
    pod_name: str | None = None


async def start_from_peers(registry: Registry, peers: Sequence[str]) -> None:
    async with new_session(registry.credentials, TIMEOUT) as session:
        for peer in peers:
            try:
                url = f"{peer.rstrip('/')}/workers"
                async with session.get(
                    url, allow_redirects=False, raise_for_status=True
                ) as response:
                    instances = msgspec.json.decode(await response.read(), type=list[_Instance])
            except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
                _log.warning("cannot list the workers of the peer %s: %s", peer, error)
            else:
                for instance in instances:
                    _inherit(registry, instance)

    by_id: dict[tuple[str, int], dict[int, WorkerIndex]] = {}
    listeners = [(group, listener) for group in registry for listener in group.listeners.values()]
    for group, listener in listeners:
        ranks = by_id.setdefault((group.title, listener.instance_id), {})
        ranks[listener.rank] = listener.subscriber.worker

    def find(title: str, worker_id: int, rank: int) -> WorkerIndex | None:
        """A dump has the rank that the engine states, which may not be the registered one."""
        ranks = by_id.get((title, worker_id), {})
        return next(iter(ranks.values())) if len(ranks) == 1 else ranks.get(rank)

    await copy_from_peers(
        peers, registry.credentials, [listener.subscriber for _, listener in listeners], find
    )


def _inherit(registry: Registry, instance: _Instance) -> None:
    for rank, listener in instance.listeners.items():
        if listener.drained:
            _log.warning("only one indexer can poll %s; put a relay before it", listener.endpoint)
            continue
        if listener.bound:
            continue  # the engine connects to the peer, and will not to us
        fields = {**msgspec.structs.asdict(instance), **msgspec.structs.asdict(listener)}
        try:
            registry.inherit(msgspec.convert({**fields, "dp_rank": rank}, Register))
        except (HttpError, msgspec.ValidationError) as error:
            _log.warning("cannot follow the peer's worker %s: %s", instance.instance_id, error)
