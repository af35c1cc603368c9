"""Which targets a request is restricted to, before the router weighs them.

A follow-up must go to the worker that stored the previous response. A client may ask for a rank.
With tenants, a worker must have passed the canaries for the request's route.
"""

from collections.abc import Container
from typing import NamedTuple

from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.rank_header import RANK_HEADER
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.canaries import Canaries, RequiredProbe, required_probes
from kvatlas.gateway.preparation import PreparedRequest
from kvatlas.gateway.stored_responses import ResponseHolder, find_holder
from kvatlas.web.http import HttpError


class Restriction(NamedTuple):
    allowed_targets: frozenset[str] | None = None
    """The names of the targets that may have the request, or None if all may."""
    needs_stored_state: bool = False


_UNRESTRICTED = Restriction()


async def restriction_of(
    request: PreparedRequest, fleet: Fleet, canaries: Canaries | None, failed: Container[str]
) -> Restriction:
    """Return the targets that may have a request.

    It waits for canaries that are due, and raises HttpError if no worker passes them.
    """
    wanted_rank = request.caller.worker_headers.get(RANK_HEADER)
    if not request.route.uses_cache:
        canaries = None
    if canaries is None and wanted_rank is None and request.previous_response_id is None:
        return _UNRESTRICTED

    holder = await _holder_of_previous_response(request, fleet)
    probes: dict[Worker, list[RequiredProbe]] = {}
    for pool_request in request.by_pool:
        pool = fleet.models.current(pool_request.pool)
        needed = []
        if canaries is not None:
            needed = required_probes(
                pool.base_model,
                request.route,
                request.isolated.features,
                is_follow_up=request.previous_response_id is not None,
                may_be_split=pool_request.may_be_split,
            )
        for worker in pool.workers_up:
            is_wanted = not worker.is_cordoned if holder is None else worker is holder.worker
            if is_wanted and worker.url not in failed:
                probes[worker] = needed
    workers = list(probes)
    if canaries is not None and probes:
        workers = await canaries.trusted_workers(probes)
    if holder is not None:
        return Restriction(frozenset([holder.target] if workers else []), needs_stored_state=True)
    names = (name for worker in workers for name in _targets_of(worker, wanted_rank))
    return Restriction(frozenset(names))


async def _holder_of_previous_response(
    request: PreparedRequest, fleet: Fleet
) -> ResponseHolder | None:
    if request.previous_response_id is None:
        return None
    holder = await find_holder(request.previous_response_id, fleet.workers.values(), request.caller)
    pools = (fleet.models.current(pool_request.pool) for pool_request in request.by_pool)
    if holder is not None and not any(holder.worker in pool.workers for pool in pools):
        message = "the worker that holds the previous response does not serve this model"
        raise HttpError(400, message, "model_not_found")
    return holder


def _targets_of(worker: Worker, wanted_rank: str | None) -> list[str]:
    """Return the wanted rank, or all of the worker's ranks if it has no such rank."""
    targets = worker.target_names()
    return [name for name, rank in targets.items() if str(rank) == wanted_rank] or list(targets)
