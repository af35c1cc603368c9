"""Keeping the fronts' copies of the fleet up to date."""

from collections import Counter

from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.coordination.interface import FrontLink, TokenizerStatus, WorkerState


class Fronts:
    """The fronts that serve the public port. There is one, unless `--processes` asks for more."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._links: list[FrontLink] = []
        self._counts_of_ended_fronts = Counter[tuple[str, str]]()
        fleet.on_change.append(self._worker_changed)
        fleet.on_join.append(self._worker_joined)

    def add(self, front: FrontLink) -> None:
        """Tell a front about every worker, and from now on about each change."""
        self._links.append(front)
        self._fleet.carriers.append(front)
        for worker in self._fleet.workers.values():
            front.update_worker(_state_of(worker))
            if worker.base_model is not None:
                front.worker_joined(worker.url)

    def remove(self, front: FrontLink) -> None:
        self._links.remove(front)
        self._fleet.carriers.remove(front)
        self._counts_of_ended_fronts.update(front.tokenizer_status().counts)

    def tokenizer_status(self) -> TokenizerStatus:
        """Return the status of all fronts together. A tokenizer is in use if all of them use it."""
        statuses = [front.tokenizer_status() for front in self._links]
        counts = self._counts_of_ended_fronts.copy()
        for status in statuses:
            counts.update(status.counts)
        local = [status.local_models for status in statuses] or [frozenset()]
        return TokenizerStatus(counts, frozenset.intersection(*local))

    def _worker_changed(self, worker: Worker) -> None:
        for front in self._links:
            front.update_worker(_state_of(worker))

    def _worker_joined(self, worker: Worker) -> None:
        for front in self._links:
            front.worker_joined(worker.url)


def _state_of(worker: Worker) -> WorkerState:
    return WorkerState(
        worker.spec,
        worker.engine.name,
        worker.info,
        worker.models,
        worker.base_model,
        worker.is_up,
        worker.has_left,
        worker.transfers,
        worker.abilities,
    )
