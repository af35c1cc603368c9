"""The legs of a request whose blocks move between two targets.

A handoff reserves the prefiller and the decoder together, and releases each when its leg ends. A
pull has one leg, since the source runs no request.
"""

from kvatlas.api.usage import TokenUsage
from kvatlas.routing.ledger import Ledger, Reservation
from kvatlas.routing.transfers.links import Links
from kvatlas.routing.transfers.planner import Plan
from kvatlas.routing.types import TransferKind


class TransferLegs:
    """Keeps the ledger and the links up to date while one transfer goes on."""

    def __init__(
        self, plan: Plan, prefill: Reservation, ledger: Ledger, links: Links, now: float
    ) -> None:
        """`prefill` is the reservation on the target that computes the prompt."""
        assert plan.transfer is not None
        assert plan.booking is not None
        self.is_handoff = plan.transfer.kind is TransferKind.PREFILL
        self.arrived_at: float | None = None
        """When the target that generates showed that it had the prompt."""
        self.has_failed = False
        self.prefiller_usage: TokenUsage | None = None
        self.prefill_seen_at: float | None = None
        """When the prefiller's events showed the whole prompt."""
        self._booking = plan.booking
        self._prefill = prefill
        self._ledger = ledger
        self._links = links
        links.book(self._booking, plan.ready_at)
        if self.is_handoff:
            work = prefill.work._replace(target=plan.target.name)
            self.generation = ledger.reserve_decode(work, now)
            links.awaited.add(self._booking.receiver, prefill.sampled_keys, 0)
        else:
            self.generation = prefill
            prefill.shows_rate = False
            self._start(now)

    @property
    def is_on_first_leg(self) -> bool:
        return self.is_handoff and self._prefill.is_open

    def hand_off(self, now: float) -> None:
        """End the first leg, if that is still going on."""
        if self.is_on_first_leg:
            self._ledger.end_prefill(self._prefill, now)
            self._ledger.release(self._prefill)
            self._start(now)

    def arrived(self, now: float) -> None:
        self.hand_off(now)
        if self.arrived_at is None:
            self.arrived_at = now
            self._links.arrived(self._booking, now)

    def release(self) -> None:
        """Release the leg that generates. Call this once."""
        self._ledger.release(self.generation)
        self._booking.speed.under_way.pop(self._booking, None)
        if self.is_handoff:
            self._links.awaited.remove(self._booking.receiver, self._prefill.sampled_keys, 0)

    def succeeded(self) -> None:
        if not self.has_failed:
            self._links.succeeded(self._booking)

    def failed(self, now: float) -> None:
        self.has_failed = True
        self._links.failed(self._booking, now)

    def _start(self, now: float) -> None:
        self._links.start(self._booking, self._ledger.backlog(self.generation.load, now), now)
