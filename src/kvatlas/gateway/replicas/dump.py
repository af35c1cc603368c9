"""The dump of the index, with which one replica of the gateway starts another warm."""

from collections.abc import Callable, Iterator
from functools import partial

from kvatlas._native import xxh3
from kvatlas.feeds.peers import copy_from_peers
from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.settings import GatewaySettings
from kvatlas.index.journal.dump import DumpSection
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.keys import SaltScheme


def dump_sections(fleet: Fleet) -> Iterator[DumpSection]:
    """Return a section of the dump for each model."""
    block_sizes: dict[str, int] = {}
    ranks: dict[str, list[tuple[int, Callable[[], WorkerIndex | None]]]] = {}
    for worker in fleet.workers.values():
        for name, _, subscription in worker.subscriptions.ranks:
            title = _title(subscription.worker)
            block_sizes.setdefault(title, subscription.worker.block_size)
            look_up = partial(_current_index, worker, name)
            ranks.setdefault(title, []).append((_instance_id(name), look_up))
    for title, block_size in block_sizes.items():
        yield DumpSection(title, block_size, SaltScheme.DEEPINFRA, ranks[title])


async def start_from_peers(fleet: Fleet, settings: GatewaySettings) -> None:
    """Copy the blocks of the workers whose caches this replica does not know yet."""
    subscriptions = {
        (_title(subscription.worker), _instance_id(name)): subscription
        for worker in fleet.workers.values()
        for name, _, subscription in worker.subscriptions.ranks
    }

    def find(title: str, instance_id: int, rank: int) -> WorkerIndex | None:
        subscription = subscriptions.get((title, instance_id))
        return None if subscription is None else subscription.worker

    await copy_from_peers(settings.peers, settings.own_credentials, subscriptions.values(), find)


def _title(worker_index: WorkerIndex) -> str:
    return f"{worker_index.model}:default"


def _instance_id(rank_name: str) -> int:
    """Return the number under which all replicas know a rank, whose name has its worker's URL."""
    return xxh3(rank_name.encode(), 0) >> 1


def _current_index(worker: Worker, rank_name: str) -> WorkerIndex | None:
    """Look a rank up when its turn in the dump comes, since it may have left by then."""
    for name, _, subscription in worker.subscriptions.ranks:
        if name == rank_name and not worker.shares_events:
            return subscription.worker
    return None
