"""The dump by which one replica of the gateway starts another warm."""

from collections.abc import Iterator
from functools import partial

from kvatlas._native import xxh3
from kvatlas.feeds.peers import copy_from_peers
from kvatlas.gateway.fleet import Fleet
from kvatlas.gateway.settings import GatewaySettings
from kvatlas.gateway.worker import Worker
from kvatlas.index.journal.dump import Section
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.keys import SaltScheme


def _id(name: str) -> int:
    """Replicas know a stream by its name, which has the worker's URL in it."""
    return xxh3(name.encode(), 0) >> 1


def _current(worker: Worker, name: str) -> WorkerIndex | None:
    found = worker.streams().get(name)
    return found[0].worker if found and not worker.shares_events else None


def dump_sections(fleet: Fleet) -> Iterator[Section]:
    by_model: dict[str, list[tuple[Worker, str, int]]] = {}
    for worker in fleet.workers:
        for name, (subscriber, status) in worker.streams().items():
            by_model.setdefault(subscriber.worker.model, []).append(
                (worker, name, status.block_size)
            )
    for model, streams in by_model.items():
        workers = [(_id(name), partial(_current, worker, name)) for worker, name, _ in streams]
        yield Section(f"{model}:default", streams[0][2], SaltScheme.DEEPINFRA, workers)


async def start_from_peers(fleet: Fleet, settings: GatewaySettings) -> None:
    subscribers = {
        (f"{subscriber.worker.model}:default", _id(name)): subscriber
        for worker in fleet.workers
        for name, (subscriber, _) in worker.streams().items()
    }

    def find(title: str, worker_id: int, _: int) -> WorkerIndex | None:
        subscriber = subscribers.get((title, worker_id))
        return subscriber.worker if subscriber else None

    await copy_from_peers(settings.peers, settings.credentials, subscribers.values(), find)
