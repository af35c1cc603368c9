"""Which targets a request is restricted to, before the router weighs them.

A follow-up must go to the worker that stored the previous response. A client may ask for a rank.
With tenants, a worker must have passed the canaries for the request's route.

Working that out takes a pass over the fleet, so similar requests share the result for a moment. The
result may therefore be stale, and `still_allows` checks the chosen worker's canaries again.
"""

import asyncio
import time
from collections.abc import Container, Hashable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from kvatlas.api.route import Route
from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.models import ModelPool
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.canaries import Canaries, RequiredProbe, required_probes, through_transfer
from kvatlas.gateway.coordination.interface import RequestNeeds
from kvatlas.gateway.coordination.response_holders import ResponseHolder, ResponseHolders
from kvatlas.routing.router import Router
from kvatlas.routing.types import Decision, TokenizedRequest, TransferKind
from kvatlas.web.http import HttpError

_SHARING_SECONDS = 1.0

_Probes = dict[Worker, list[RequiredProbe]]


class Restriction(NamedTuple):
    allowed_targets: frozenset[str] | None = None
    """The names of the targets that may have the request, or None if all may."""
    needs_stored_state: bool = False
    probes: Mapping[Worker, list[RequiredProbe]] = {}
    """The canaries that each allowed worker must have passed."""
    handoff_targets: frozenset[str] | None = None
    pull_targets: frozenset[str] | None = None
    """These two are the targets that may take part in each kind of transfer, or None if all may."""
    transfer_probes: Mapping[TransferKind, _Probes] = {}


_UNRESTRICTED = Restriction()


class Eligibility:
    def __init__(
        self, fleet: Fleet, router: Router, canaries: Canaries | None, holders: ResponseHolders
    ) -> None:
        self._router = router
        self._fleet = fleet
        self._canaries = canaries
        self._holders = holders
        self._shared: dict[Hashable, Restriction] = {}
        self._shared_until = 0.0
        self._pending: dict[Hashable, asyncio.Task[Restriction]] = {}
        fleet.on_change.append(lambda worker: self._shared.clear())
        if canaries is not None:
            canaries.on_verdict.append(self._shared.clear)

    async def restriction_of(
        self, route: Route, needs: RequestNeeds, failed: frozenset[str]
    ) -> Restriction:
        """Return the targets that may have a request.

        It waits for canaries that are due, and raises HttpError if no worker passes them.
        """
        if needs.previous_response is not None:
            holder = await self._holders.find(needs.previous_response)
            return await self._work_out(route, needs, failed, holder)
        if needs.wanted_rank is None and (self._canaries is None or not route.uses_cache):
            return _UNRESTRICTED
        if failed:
            return await self._work_out(route, needs, failed, None)
        if time.monotonic() >= self._shared_until:
            self._shared_until = time.monotonic() + _SHARING_SECONDS
            self._shared.clear()
        pools = [
            (
                one.tokenized.pool,
                one.may_be_split,
                one.tokenized.may_hand_off,
                one.tokenized.may_pull,
            )
            for one in needs.pools
        ]
        key = (route.path, needs.features, needs.wanted_rank, *pools)
        if key in self._shared:
            return self._shared[key]
        if key not in self._pending:
            self._pending[key] = asyncio.create_task(self._work_out(route, needs, (), None))
            self._pending[key].add_done_callback(partial(self._share, key))
        return await asyncio.shield(self._pending[key])

    def within(self, restriction: Restriction, urls: Iterable[str]) -> Restriction:
        """Narrow a restriction to the workers with these URLs."""
        workers = [self._fleet.workers[url] for url in urls if url in self._fleet.workers]
        targets = _targets_of(workers, None)
        if restriction.allowed_targets is not None:
            targets &= restriction.allowed_targets
        return restriction._replace(allowed_targets=targets)

    def fallbacks(self, restriction: Restriction, decision: Decision, count: int) -> list[str]:
        """Return the next best workers that can take the same body and headers as the chosen."""
        chosen = decision.target
        if decision.transfer is not None or chosen.rank is not None:
            return []
        scores = [score for score in decision.scores if score.cost is not None]
        urls = []
        for score in sorted(scores, key=lambda score: score.cost or 0):
            target = self._router.targets.get(score.worker)
            if target is None or target is chosen or target.rank is not None:
                continue
            is_alike = target.pools == chosen.pools and target.abilities == chosen.abilities
            if is_alike and self.still_allows(restriction, replace(decision, target=target)):
                urls.append(target.worker)
        return urls[:count]

    def still_allows(self, restriction: Restriction, decision: Decision) -> bool:
        """Tell whether the canaries for a decision hold now. If not, they are looked at anew."""
        if self._canaries is None or restriction.allowed_targets is None:
            return True
        worker = self._fleet.workers[decision.target.worker]
        needed = [(worker, restriction.probes.get(worker))]
        if decision.transfer is not None:
            probes = restriction.transfer_probes[decision.transfer.kind]
            source = self._fleet.workers[decision.transfer.source.worker]
            needed += [(one, probes.get(one)) for one in (worker, source)]
        trusts = self._canaries.trusts
        if all(canaries is not None and trusts(one, canaries) for one, canaries in needed):
            return True
        self._shared.clear()
        return False

    def _share(self, key: Hashable, task: asyncio.Task[Restriction]) -> None:
        del self._pending[key]
        if not task.cancelled() and task.exception() is None:
            self._shared[key] = task.result()

    async def _work_out(
        self,
        route: Route,
        needs: RequestNeeds,
        failed: Container[str],
        holder: ResponseHolder | None,
    ) -> Restriction:
        probes: _Probes = {}
        transfer_probes: dict[TransferKind, _Probes] = {kind: {} for kind in TransferKind}
        serves_holder = False
        for pool_needs in needs.pools:
            pool = self._fleet.models.by_id(pool_needs.tokenized.pool)
            if pool is None:
                continue
            serves_holder |= holder is not None and holder.worker in pool.workers
            needed = []
            if self._canaries is not None and route.uses_cache:
                needed = required_probes(
                    pool.base_model,
                    route,
                    needs.features,
                    is_follow_up=needs.previous_response is not None,
                    may_be_split=pool_needs.may_be_split,
                )
            wanted = self._wanted_workers(pool, holder)
            probes.update({worker: needed for worker in wanted if worker.url not in failed})
            if needed and pool.senders and holder is None:
                workers = [self._fleet.workers[one.url] for one in pool.workers_up]
                _add_transfer_probes(transfer_probes, workers, pool_needs.tokenized, needed)
        if holder is not None and not serves_holder:
            message = "the worker that holds the previous response does not serve this model"
            raise HttpError(400, message, "model_not_found")
        workers = list(probes)
        if self._canaries is not None and any(transfer_probes.values()):
            return await self._with_transfers(needs, probes, transfer_probes)
        if self._canaries is not None and probes:
            workers = await self._canaries.trusted_workers(_of_generators(probes))
        no_transfers = None if self._canaries is None else frozenset[str]()
        if holder is not None:
            return Restriction(
                frozenset([holder.target] if workers else []),
                True,
                probes,
                frozenset(),
                frozenset(),
            )
        names = _targets_of(workers, needs.wanted_rank)
        return Restriction(names, False, probes, no_transfers, no_transfers)

    async def _with_transfers(
        self, needs: RequestNeeds, probes: _Probes, transfer_probes: dict[TransferKind, _Probes]
    ) -> Restriction:
        """Return the restriction of a tenant's request in a fleet that has transfers."""
        canaries = self._canaries
        assert canaries is not None
        for worker in probes:
            if not worker.abilities.serves_alone:  # It can be tested only through a handoff.
                probes[worker] = transfer_probes[TransferKind.PREFILL].get(worker, probes[worker])
        workers = await canaries.trusted_workers(_of_generators(probes)) if probes else []
        for_handoffs = await canaries.trusted_for_transfers(transfer_probes[TransferKind.PREFILL])
        for_pulls = await canaries.trusted_for_transfers(transfer_probes[TransferKind.PULL])
        workers += [one for one in for_handoffs if one in probes and not one.abilities.generates]
        return Restriction(
            _targets_of(workers, needs.wanted_rank),
            False,
            probes,
            _targets_of(for_handoffs, None),
            _targets_of(for_pulls, None),
            transfer_probes,
        )

    def _wanted_workers(self, pool: ModelPool, holder: ResponseHolder | None) -> list[Worker]:
        if holder is not None:
            return [holder.worker] if holder.worker in pool.workers_up else []
        workers = (self._fleet.workers[one.url] for one in pool.workers_up)
        return [worker for worker in workers if not worker.is_cordoned]


def _of_generators(probes: _Probes) -> _Probes:
    """Leave the prefillers out, unless there are no other workers."""
    return {one: needed for one, needed in probes.items() if one.abilities.generates} or probes


def _add_transfer_probes(
    by_kind: dict[TransferKind, _Probes],
    workers: list[Worker],
    request: TokenizedRequest,
    plain: list[RequiredProbe],
) -> None:
    """Add the canaries that each of a pool's workers needs before it takes part in a transfer."""
    for worker in workers:
        abilities = worker.abilities
        alone = plain if abilities.serves_alone else []
        if request.may_hand_off and (abilities.hands_off or abilities.takes_handoffs):
            handoff = through_transfer(plain, TransferKind.PREFILL)
            by_kind[TransferKind.PREFILL][worker] = alone + handoff
        if request.may_pull and abilities.pulls:
            by_kind[TransferKind.PULL][worker] = alone + through_transfer(plain, TransferKind.PULL)


def _targets_of(workers: list[Worker], wanted_rank: str | None) -> frozenset[str]:
    """Return each worker's wanted rank, or all of its ranks if it has no such rank."""
    names: list[str] = []
    for worker in workers:
        targets = worker.target_names()
        names += [name for name, rank in targets.items() if str(rank) == wanted_rank] or targets
    return frozenset(names)
