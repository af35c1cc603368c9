"""The coordinator, which admits requests, chooses their workers, and learns from their answers."""

import itertools
import time
from dataclasses import dataclass

from msgspec.structs import replace

from kvatlas.api import ROUTES
from kvatlas.api.route import Route
from kvatlas.api.usage import TokenUsage
from kvatlas.clients.upstream import UpstreamFault
from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.models import ModelPool
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.canaries import Canaries
from kvatlas.gateway.coordination import refusals
from kvatlas.gateway.coordination.eligibility import Eligibility, Restriction
from kvatlas.gateway.coordination.fronts import Fronts
from kvatlas.gateway.coordination.interface import (
    Assignment,
    Ending,
    LeaseState,
    RequestNeeds,
    StoredResponse,
)
from kvatlas.gateway.coordination.left_out import LeftOutWorkers
from kvatlas.gateway.coordination.quotas import QuotaKeeper, QuotaReservation
from kvatlas.gateway.coordination.response_holders import ResponseHolders
from kvatlas.gateway.coordination.transfers import TrackedTransfer
from kvatlas.gateway.coordination.waiting import WaitingRequests
from kvatlas.gateway.errors import rejected
from kvatlas.gateway.observability.record import FailedAttempt, RequestRecord
from kvatlas.gateway.observability.recorder import Recorder
from kvatlas.routing.admission.admission import Admission
from kvatlas.routing.admission.limits import Quota, TenantLimits
from kvatlas.routing.admission.quotas import QuotaUse
from kvatlas.routing.router import Router
from kvatlas.routing.types import Decision, Rejection, RoutingRequest


@dataclass
class Coordinator:
    """The state that all requests share. It implements `CoordinatorLink`."""

    fleet: Fleet
    fronts: Fronts
    admission: Admission
    router: Router
    canaries: Canaries | None
    recorder: Recorder
    quotas: QuotaKeeper
    waiting: WaitingRequests | None
    """The requests in the queue, or None if there is no queue."""

    def __post_init__(self) -> None:
        self.holders = ResponseHolders(self.fleet)
        self.eligibility = Eligibility(self.fleet, self.router, self.canaries, self.holders)
        self.left_out = LeftOutWorkers(self.fleet, self.canaries)
        self._numbers = itertools.count()
        if self.waiting is not None and self.canaries is not None:
            self.canaries.on_verdict.append(self.waiting.refresh_restrictions)

    def open(self, request_id: str, path: str, tenant: str | None, at: float) -> "TrackedRequest":
        record = RequestRecord(request_id, at, path, tenant)
        return TrackedRequest(self, next(self._numbers), ROUTES[path], record)

    def count_refusal(self, code: str | None) -> None:
        self.recorder.metrics.count_refusal(code)

    async def look_for_new_models(self) -> None:
        await self.fleet.poll_now(list(self.fleet.workers.values()))


class TrackedRequest:
    """One request from its arrival to its end. `RequestHandle` describes the methods."""

    _needs: RequestNeeds
    _restriction: Restriction
    # These four describe the current attempt.
    _worker: Worker
    _pool: ModelPool
    _assignment: Assignment
    _rank_offset: int | None
    _decision: Decision | None = None
    """The router's last decision. A request about a stored response never has one."""
    _is_reserved = False
    _transfer: TrackedTransfer | None = None
    """The current attempt's transfer, while that attempt is reserved."""
    _quota: Quota | None = None
    _quota_reservation: QuotaReservation | None = None
    _has_asked_queue = False
    _was_computed = False
    """A worker has run the model for the request, so that its tokens count."""
    _is_output_unseen = False

    def __init__(
        self, coordinator: Coordinator, number: int, route: Route, record: RequestRecord
    ) -> None:
        self._coordinator = coordinator
        self._number = number
        """The request's id in `Admission` and `Router`. Clients can repeat an `x-request-id`."""
        self._route = route
        self._record = record

    def admit(self, tenant: TenantLimits, body_bytes: int) -> None:
        coordinator = self._coordinator
        self._record.priority = tenant.priority
        if tenant.quota is not None and self._route.uses_cache:
            self._quota = tenant.quota
            coordinator.quotas.refuse_if_used_up(tenant.quota)
        rejection = coordinator.admission.offer(self._number, tenant, body_bytes)
        if rejection is not None:
            raise rejected(rejection)
        coordinator.recorder.metrics.count_admitted(self._record.tenant)

    def assign_model(self, pools: list[str], model: str) -> None:
        admission = self._coordinator.admission
        rejection = admission.assign_model(self._number, model, pools, time.monotonic())
        if rejection is not None:
            raise rejected(rejection)

    async def confirm_admission(self) -> None:
        """Do nothing, since a refusal has already been raised."""

    async def choose_worker(
        self, needs: RequestNeeds, failed: frozenset[str], busy: frozenset[str]
    ) -> Assignment | Rejection:
        coordinator = self._coordinator
        self._needs = needs
        if self._quota is not None and self._quota_reservation is None:
            self._quota_reservation = await coordinator.quotas.reserve(self._quota, needs)
        waited_before = self._record.queue_seconds
        while True:
            restriction = await coordinator.eligibility.restriction_of(self._route, needs, failed)
            if needs.allowed_workers is not None:
                restriction = coordinator.eligibility.within(restriction, needs.allowed_workers)
            self._restriction = restriction
            # A follow-up has only one worker to go to, whether or not it fits there.
            is_pinned = restriction.needs_stored_state
            pools = [one for one in needs.pools if one.is_candidate or is_pinned]
            request = RoutingRequest(
                self._number,
                [one.tokenized for one in pools],
                restriction.allowed_targets,
                failed,
                busy,
                is_pinned,
                needs.shows_first_token,
                restriction.handoff_targets,
                restriction.pull_targets,
            )
            if coordinator.waiting is None:
                decision = coordinator.admission.route(request, time.monotonic())
            else:
                decision = await self._wait_in_queue(coordinator.waiting, request)
            if decision is None:
                continue
            if isinstance(decision, Rejection):
                return decision
            if coordinator.eligibility.still_allows(restriction, decision):
                assignment = self._assign(decision, needs.pools.index(pools[decision.variant]))
                if coordinator.waiting is not None:
                    assignment.queue_seconds = self._record.queue_seconds - waited_before
                # A response's id names its worker, so such a request has no fallbacks.
                if needs.fallbacks and not self._route.stores_responses:
                    assignment.fallbacks = coordinator.eligibility.fallbacks(
                        restriction, decision, needs.fallbacks
                    )
                return assignment
            coordinator.router.release(self._number, time.monotonic())
            self._end_attempt(None)

    async def _wait_in_queue(
        self, waiting: WaitingRequests, request: RoutingRequest
    ) -> Decision | Rejection | None:
        began = time.monotonic()
        self._has_asked_queue = True
        try:
            return await waiting.route(request)
        finally:
            waited = self._record.queue_seconds + time.monotonic() - began
            self._record.queue_seconds = round(waited, 3)

    async def locate(self, response: StoredResponse) -> Assignment | None:
        holder = await self._coordinator.holders.find(response)
        if holder is None:
            return None
        self._worker = holder.worker
        return Assignment(holder.worker.url)

    async def served_by(self, url: str | None) -> bool:
        coordinator = self._coordinator
        self.retrying(f"Envoy sent the request to {url or 'an unknown worker'} instead")
        self._release()
        allowed = coordinator.eligibility.within(self._restriction, filter(None, [url]))
        # The worker's events may show this very prompt by now, so no hit is predicted.
        position = self._assignment.pool
        variant = replace(
            self._needs.pools[position].tokenized,
            predictable=False,
            may_hand_off=False,
            may_pull=False,
        )
        request = RoutingRequest(self._number, [variant], allowed.allowed_targets)
        decision = coordinator.router.decide(request, time.monotonic())
        if isinstance(decision, Rejection):
            return False
        self._assign(decision, position)
        return coordinator.eligibility.still_allows(allowed, decision)

    def first_token(self) -> None:
        self._record.first_token_seconds = self._record.elapsed()
        self._worker.progress.output_received(self._number)
        self._coordinator.router.first_token(self._number, time.monotonic())
        self._wake_queue()

    async def check_worker(self) -> str | None:
        return await self._worker.check_after_error()

    def unanswered(self, fault: UpstreamFault, message: str) -> None:
        self._release()
        if fault is UpstreamFault.EXHAUSTED:  # That is the gateway's own failure.
            return
        if self._decision is not None:
            self.retrying(message)
            self._coordinator.recorder.metrics.count_worker_failure(self._worker.url)
        self._worker.after_unanswered(fault, message)

    def served(self, usage: TokenUsage | None, output_events: int | None) -> None:
        coordinator = self._coordinator
        worker = self._worker
        self._is_reserved = False
        worker.health.after_success()
        worker.progress.output_received(self._number)
        # A missing count can also mean that this route never has one. So it is read as a miss only
        # if a miss was predicted, and never disproves a hit.
        may_omit_miss = worker.info.omits_zero_hits and self._route.kind == "generate"
        if usage is not None and may_omit_miss and not self._assignment.predicted_tokens:
            usage = usage._replace(cached_tokens=usage.cached_tokens or 0)
        if self._transfer is not None:
            self._transfer.served(usage)
            self._transfer = None
        explanation = coordinator.router.finish(self._number, usage, time.monotonic())
        self._end_attempt(usage)
        self._was_computed = True
        self._is_output_unseen = output_events is None
        if usage is None:
            coordinator.recorder.unreported(self._record, output_events)
        elif self._record.first_token_seconds is None and (usage.output_tokens or 0) <= 1:
            self._record.first_token_seconds = self._record.elapsed()
        tokenized = self._needs.pools[self._assignment.pool].tokenized
        coordinator.recorder.served(self._record, worker.url, explanation, usage, tokenized)

    def answered(self, status: int, error: str | None, is_error: bool) -> None:
        self._record.status = status
        self._record.error = error
        self._coordinator.recorder.metrics.count_answer(self._worker.url, self._record)
        self._release()
        if is_error:
            self._worker.progress.request_failed()

    async def workers_to_avoid(self, status: int, text: bytes) -> frozenset[str] | None:
        was_expected_to_fit = self._needs.pools[self._assignment.pool].is_known_to_fit
        refusal = refusals.Refusal(
            status, text, self._worker, self._pool, self._rank_offset, was_expected_to_fit
        )
        pools = [one.tokenized.pool for one in self._needs.pools]
        return await refusals.workers_to_avoid(refusal, pools, self._coordinator.fleet)

    def retrying(self, reason: str) -> None:
        assert self._decision is not None
        self._record.failed_attempts.append(FailedAttempt(self._decision.target.name, reason))

    async def catch_up_on_events(self) -> None:
        assert self._decision is not None
        for name, _, subscription in self._worker.subscriptions.ranks:
            if name == self._decision.target.name:
                await subscription.catch_up()

    # A front's checks run beside its request, so these calls may come after the attempt's end.

    async def prefilled(self, usage: TokenUsage | None) -> float | None:
        if self._transfer is None:
            return None
        self._record.prefill_seconds = self._record.elapsed()
        self._wake_queue()
        return self._transfer.prefilled(usage)

    def prefiller_unanswered(self, fault: UpstreamFault, message: str) -> None:
        if self._transfer is not None and fault is not UpstreamFault.EXHAUSTED:
            self._coordinator.recorder.metrics.count_worker_failure(self._transfer.source.url)
            self._transfer.source.after_unanswered(fault, message)

    async def check_prefiller(self) -> None:
        if self._transfer is not None:
            self._transfer.source.progress.request_failed()
            await self._transfer.source.check_after_error()

    async def check_prefiller_parameters(self) -> None:
        if self._transfer is not None:
            await self._transfer.check_prefiller_parameters(self._route)

    async def lease_state(self, ends_at: float) -> LeaseState:
        if self._transfer is None:
            return LeaseState.PINNED
        return await self._transfer.lease_state(ends_at)

    def transfer_failed(self) -> None:
        if self._transfer is not None:
            self._coordinator.router.transfer_failed(self._number, time.monotonic())

    def transfer_dropped(self, reason: str) -> None:
        if self._transfer is not None:
            self._coordinator.recorder.transfer_dropped(self._record, reason)
        self._release()

    def close(self, ending: Ending) -> None:
        coordinator = self._coordinator
        record = self._record
        status, error, is_cancelled, output_events = ending
        client_gave_up = is_cancelled and error is None
        usage = None
        if client_gave_up and self._is_reserved and self._route.uses_cache:
            self._was_computed = True
            coordinator.recorder.unreported(record, output_events)
            usage = TokenUsage(None, None, False, output_events)
        self._release(usage, client_gave_up=client_gave_up)
        coordinator.admission.release(self._number, time.monotonic())
        if coordinator.waiting is not None and self._has_asked_queue:
            coordinator.waiting.forget(self._number)
            coordinator.recorder.metrics.count_wait(record)
        if self._quota_reservation is not None:
            coordinator.quotas.settle(self._quota_reservation, self._quota_use())
        if self._route.kind == "stored":
            return
        if is_cancelled and error is not None:
            status = 200 if record.first_token_seconds or self._was_computed else 503
        if status is not None:
            record.status = status
            record.error = error
        coordinator.recorder.end(record)

    def _quota_use(self) -> QuotaUse:
        """Return what the request has used. One that no worker has seen has used nothing."""
        record = self._record
        tokens = 0.0
        if self._is_output_unseen and self._quota_reservation is not None:
            tokens = self._quota_reservation.amount.tokens
        elif self._was_computed:
            prompt_tokens = record.prompt_tokens or self._needs.pools[0].tokenized.tokens
            tokens = max(prompt_tokens, 0) + max(record.output_tokens or 0, 0)
        return QuotaUse(self._decision is not None, tokens)

    def _assign(self, decision: Decision, position: int) -> Assignment:
        """Begin the attempt that the router has decided on, in the pool at this position."""
        worker = self._coordinator.fleet.workers[decision.target.worker]
        tokenized = self._needs.pools[position].tokenized
        pool = self._coordinator.fleet.models.by_id(tokenized.pool)
        assert pool is not None
        self._is_reserved = True
        self._decision = decision
        self._worker = worker
        self._pool = pool
        self._coordinator.recorder.decided(self._record, decision, pool.display_name, tokenized)
        self._record.left_out = self._coordinator.left_out.of(pool, self._restriction)
        transfer = None
        if decision.transfer is not None:
            source = self._coordinator.fleet.workers[decision.transfer.source.worker]
            router = self._coordinator.router
            transfer = TrackedTransfer(router, self._number, decision.transfer, source, worker)
        self._transfer = transfer
        if self._route.uses_cache and not (transfer and transfer.is_on_first_leg):
            worker.progress.request_sent(self._number)
        rank = decision.target.rank
        rank_header = worker.rank_header.value_for(rank if self._route.kind == "generate" else None)
        self._rank_offset = None if rank_header is None else worker.rank_header.offset
        self._assignment = Assignment(
            worker.url,
            position,
            decision.predicted_tokens,
            rank,
            rank_header,
            worker.subscriptions.are_polled,
            None if transfer is None else transfer.order,
            () if self._quota_reservation is None else self._quota_reservation.headers,
        )
        return self._assignment

    def _release(self, usage: TokenUsage | None = None, *, client_gave_up: bool = False) -> None:
        """End the current attempt's load. It does nothing if that has ended."""
        if self._is_reserved:
            self._is_reserved = False
            self._coordinator.router.release(self._number, time.monotonic())
            self._end_attempt(usage)
            self._worker.progress.request_ended(self._number, client_gave_up=client_gave_up)
            if self._transfer is not None:
                source = self._transfer.source
                source.progress.request_ended(self._number, client_gave_up=client_gave_up)
                self._transfer = None

    def _end_attempt(self, usage: TokenUsage | None) -> None:
        self._coordinator.admission.end_attempt(self._number, usage, time.monotonic())
        self._wake_queue()

    def _wake_queue(self) -> None:
        if self._coordinator.waiting is not None:
            self._coordinator.waiting.wake()
