"""Finding the worker that has stored a response.

An id that the gateway chose names its worker. For any other id, the workers are asked.
"""

import asyncio
from typing import NamedTuple

from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.coordination.interface import StoredResponse
from kvatlas.gateway.errors import unavailable
from kvatlas.gateway.stored_responses import GATEWAY_ID, RESPONSE_ID, worker_tag


class ResponseHolder(NamedTuple):
    worker: Worker
    target: str
    """The name of the rank that has the response's blocks."""


class ResponseHolders:
    def __init__(self, fleet: Fleet) -> None:
        self._by_tag = {worker_tag(one.base_url): one for one in fleet.workers.values()}
        fleet.on_change.append(self._worker_changed)

    async def find(self, response: StoredResponse) -> ResponseHolder | None:
        """Return where a response is stored, if anywhere. Raise HttpError if it is out of reach."""
        parts = GATEWAY_ID.fullmatch(response.id)
        if parts is not None and parts["worker"] in self._by_tag:
            named = self._by_tag[parts["worker"]]
            if not named.is_up:
                raise unavailable("the worker that holds this response is down")
            return _holder(named, int(parts["rank"], 16))
        if not RESPONSE_ID.fullmatch(response.id):
            return None
        up = [worker for worker in self._by_tag.values() if worker.is_up]
        answers = await asyncio.gather(*(worker.client.has_response(*response) for worker in up))
        holders = (one for one, has in zip(up, answers, strict=True) if has and not one.has_left)
        return next((_holder(worker, 0) for worker in holders), None)

    def _worker_changed(self, worker: Worker) -> None:
        if worker.has_left:
            self._by_tag.pop(worker_tag(worker.base_url), None)
        else:
            self._by_tag[worker_tag(worker.base_url)] = worker


def _holder(worker: Worker, rank: int) -> ResponseHolder:
    targets = worker.target_names()
    of_rank = (name for name, number in targets.items() if number == rank)
    return ResponseHolder(worker, next(of_rank, next(iter(targets))))
