"""The coordinator's side of one transfer: its source, its lease, and the checks after a failure."""

import logging
import time

from kvatlas.api.route import Route
from kvatlas.api.usage import TokenUsage
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.coordination.interface import LeaseState, TransferOrder
from kvatlas.probing.prober import ProbeBudget, ProbeError
from kvatlas.probing.variants import ProbeIdentity, random_text, variants_of
from kvatlas.routing.router import Router
from kvatlas.routing.types import Transfer, TransferKind

_log = logging.getLogger(__name__)
_NO_PARAMETERS = (
    "as a prefiller it returns no kv_transfer_params, so it gets no more prefills until it "
    "restarts; check its --kv-transfer-config"
)


class TrackedTransfer:
    """The transfer of one attempt. `RequestHandle` describes most of the methods."""

    def __init__(
        self, router: Router, number: int, transfer: Transfer, source: Worker, receiver: Worker
    ) -> None:
        """`number` is the request's id in the router."""
        self.source = source
        self.kind = transfer.kind
        self.is_on_first_leg = transfer.kind is TransferKind.PREFILL
        rank = transfer.source.rank
        self.order = TransferOrder(self.kind, source.url, rank, source.rank_header.value_for(rank))
        self._router = router
        self._number = number
        self._receiver = receiver
        self._expired_leases = source.expired_leases
        self._prefiller_usage: TokenUsage | None = None
        if self.is_on_first_leg:
            source.progress.request_sent(number)

    def prefilled(self, usage: TokenUsage | None) -> float | None:
        self._prefiller_usage = usage
        self.source.health.after_success()
        self.source.progress.output_received(self._number)
        if self.is_on_first_leg:
            self.is_on_first_leg = False
            self._receiver.progress.request_sent(self._number)
        ended_at = self._router.hand_off(self._number, usage, time.monotonic())
        tokens = usage and usage.prompt_tokens
        return None if tokens and self._router.is_handoff_faulty(self._number, tokens) else ended_at

    def served(self, usage: TokenUsage | None) -> None:
        """Warn if the legs have seen different prompts, which a stream shows only at its end."""
        self.source.progress.request_ended(self._number)
        counts = [one and one.prompt_tokens for one in (self._prefiller_usage, usage)]
        if all(counts) and counts[0] != counts[1]:
            self._router.transfer_failed(self._number, time.monotonic())
            _log.error(
                "the prefiller %s saw %d tokens of a prompt and the decoder %s saw %d, so the "
                "answer was wrong; give both the same tokenizer and chat template",
                *(self.source.url, counts[0], self._receiver.url, counts[1]),
            )

    async def check_prefiller_parameters(self, route: Route) -> None:
        """Try a handoff of the gateway's own, so that no client can take a prefiller out."""
        source = self.source
        async with source.handoff_check:
            if not source.abilities.hands_off or source.base_model is None:
                return
            pair = source.pair_with(self._receiver, ProbeBudget(10, 100_000))
            body = variants_of(route)[0].body(ProbeIdentity(source.base_model.id), random_text(8))
            try:
                has_parameters = await pair.returns_parameters(route, body)
            except ProbeError:
                return  # The health checks deal with a worker that fails.
            if not has_parameters:
                source.stop_handing_off(_NO_PARAMETERS)

    async def lease_state(self, ends_at: float) -> LeaseState:
        arrived_at = self._router.transfer_arrived_at(self._number)
        if arrived_at is not None and arrived_at < ends_at:
            return LeaseState.READ
        if time.monotonic() < ends_at:
            return LeaseState.PINNED
        await self.source.scrape_load()
        if self.source.expired_leases != self._expired_leases:
            return LeaseState.ENDED
        return LeaseState.PINNED if arrived_at is None else LeaseState.READ
