"""Why workers could not have a request, for its record.

Finding that out takes a pass over the fleet, so the result is kept until a worker or a verdict
changes, and the records share it.
"""

from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.models import ModelPool
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.canaries import Canaries
from kvatlas.gateway.coordination.eligibility import Restriction
from kvatlas.gateway.observability.record import LeftOut

_MAX_KEPT = 256
_MAX_REASONS = 8
_MAX_NAMED_WORKERS = 4


class LeftOutWorkers:
    def __init__(self, fleet: Fleet, canaries: Canaries | None) -> None:
        self._fleet = fleet
        self._canaries = canaries
        self._kept: dict[tuple[str, frozenset[str] | None], tuple[LeftOut, ...]] = {}
        fleet.on_change.append(lambda worker: self._kept.clear())
        if canaries is not None:
            canaries.on_verdict.append(self._kept.clear)

    def of(self, pool: ModelPool, restriction: Restriction) -> tuple[LeftOut, ...]:
        key = pool.id, restriction.allowed_targets
        if key not in self._kept:
            if len(self._kept) >= _MAX_KEPT:
                self._kept.clear()
            self._kept[key] = self._work_out(pool, restriction)
        return self._kept[key]

    def _work_out(self, pool: ModelPool, restriction: Restriction) -> tuple[LeftOut, ...]:
        if restriction.needs_stored_state:
            return (LeftOut("only this worker has the previous response", len(pool.workers) - 1),)
        members = {worker.url for worker in pool.workers}
        by_reason: dict[str, list[str]] = {}
        for worker in self._fleet.workers.values():
            # A worker that has never answered may be meant for any model.
            if worker.url in members or not worker.models:
                reason = self._reason(worker, restriction)
                if reason is not None:
                    by_reason.setdefault(reason, []).append(worker.url)
        return tuple(
            LeftOut(reason, len(urls), tuple(urls[:_MAX_NAMED_WORKERS]))
            for reason, urls in list(by_reason.items())[:_MAX_REASONS]
        )

    def _reason(self, worker: Worker, restriction: Restriction) -> str | None:
        if not worker.is_up:
            return f"down: {worker.problem or 'not asked yet'}"
        if worker.is_cordoned:
            return "cordoned"
        allowed = restriction.allowed_targets
        if allowed is None or not allowed.isdisjoint(worker.target_names()):
            return None
        probes = restriction.probes.get(worker)
        if self._canaries is not None and probes and not self._canaries.trusts(worker, probes):
            return "not shown to keep tenants apart on this route"
        return "not among those that the request was limited to"
