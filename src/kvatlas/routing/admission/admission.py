"""The way of a request to the router, and the limits on requests in flight.

A request passes three steps. `offer` applies the gateway's and the tenant's limits before the body
is parsed. `assign_model` applies the workers' capacity once the model is known, and before the
prompt is tokenized. `route` asks the router for a worker, or queues the request. `release` undoes
all three.

A tenant that has rivals may hold at most four times what is still free. So one tenant alone can
take four fifths of each limit, tenants that ask for too much end up with equal shares, and a
newcomer finds a place at once. That holds with and without a queue.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from kvatlas.api.usage import TokenUsage
from kvatlas.routing.admission.dispatcher import Dispatcher
from kvatlas.routing.admission.limits import Limits, Priority, TenantLimits
from kvatlas.routing.router import Router
from kvatlas.routing.types import WORKERS_FULL, Decision, Rejection, RoutingRequest

_GATEWAY_FULL = Rejection("overloaded", "the gateway has too many requests in flight")
_FAIR_SHARE_FACTOR = 4
_RESERVED_PART = 20
"""With a queue, one part in so many of the gateway's limits is kept for the highest priority."""

_Key = TypeVar("_Key")


@dataclass(slots=True)
class _Admitted:
    tenant: TenantLimits
    body_bytes: int
    model: str | None = None


class Admission:
    """Decides whether a request may go on. Each admitted request must be released."""

    def __init__(self, limits: Limits, router: Router) -> None:
        self.queue = Dispatcher(limits, router) if limits.queue_seconds else None
        """The queue. Its owner must call `dispatch` after every change, and when that says so."""
        self._limits = limits
        self._router = router
        self._admitted: dict[int, _Admitted] = {}
        self._body_bytes = 0
        self._tenant_requests = Counter[str | None]()
        self._tenant_bytes = Counter[str | None]()
        self._member_requests = Counter[tuple[str | None, str]]()
        self._model_requests = Counter[tuple[str | None, str]]()

    def __len__(self) -> int:
        return len(self._admitted)

    def in_flight(self, tenant: str | None, member: str | None = None) -> int:
        """Return the admitted requests of a tenant, or of one member of it."""
        if member is None:
            return self._tenant_requests[tenant]
        return self._member_requests[tenant, member]

    def tenants_in_flight(self) -> dict[str, int]:
        """Return the admitted requests of each tenant, and of each member as `TENANT/MEMBER`."""
        members = {f"{tenant}/{member}": n for (tenant, member), n in self._member_requests.items()}
        return {name: n for name, n in self._tenant_requests.items() if name is not None} | members

    def offer(self, request_id: int, tenant: TenantLimits, body_bytes: int) -> Rejection | None:
        """Admit a request and return None, or say why there is no room for it."""
        name = tenant.name
        limits = self._limits
        held = self._tenant_requests[name]
        if tenant.max_in_flight is not None and held >= tenant.max_in_flight:
            message = f"this tenant may have only {tenant.max_in_flight} requests in flight"
            return Rejection("overloaded", message)
        free_requests = limits.requests - len(self._admitted)
        free_bytes = limits.body_bytes - self._body_bytes - body_bytes
        if self.queue is not None and tenant.priority is not Priority.HIGH:
            free_requests -= limits.requests // _RESERVED_PART
            free_bytes -= limits.body_bytes // _RESERVED_PART
        if not _has_room(tenant, held, free_requests):
            return _GATEWAY_FULL
        if not _has_room(tenant, self._tenant_bytes[name], free_bytes):
            return _GATEWAY_FULL
        self._admitted[request_id] = _Admitted(tenant, body_bytes)
        self._body_bytes += body_bytes
        self._tenant_requests[name] += 1
        self._tenant_bytes[name] += body_bytes
        if tenant.member is not None:
            self._member_requests[name, tenant.member] += 1
        return None

    def assign_model(
        self, request_id: int, model: str, pools: Sequence[str], now: float
    ) -> Rejection | None:
        """Count an admitted request against a model, which the workers of these pools serve."""
        if self.queue is not None:
            return None  # The request will wait if the workers are full.
        admitted = self._admitted[request_id]
        share = (admitted.tenant.name, model)
        free_places = self._router.free_places(pools, now)
        if not _has_room(admitted.tenant, self._model_requests[share], free_places):
            return WORKERS_FULL
        admitted.model = model
        self._model_requests[share] += 1
        return None

    def route(self, request: RoutingRequest, now: float) -> Decision | Rejection | None:
        """Begin an attempt of an admitted request. Return None if the request has to wait.

        A request that is waiting already keeps its place, and takes on the new restrictions.
        """
        if self.queue is None:
            return self._router.decide(request, now)
        return self.queue.route(request, self._admitted[request.id].tenant, now)

    def end_attempt(self, request_id: int, usage: TokenUsage | None, now: float) -> None:
        """Note that the router has finished or released an attempt, which has used these tokens."""
        if self.queue is not None:
            self.queue.end_attempt(request_id, usage, now)

    def release(self, request_id: int, now: float) -> None:
        """Give back all that a request holds. It does nothing for one that was not admitted."""
        admitted = self._admitted.pop(request_id, None)
        if admitted is None:
            return
        if self.queue is not None:
            self.queue.release(request_id, now)
        name = admitted.tenant.name
        self._body_bytes -= admitted.body_bytes
        self._tenant_requests[name] -= 1
        self._tenant_bytes[name] -= admitted.body_bytes
        if admitted.tenant.member is not None:
            _count_down(self._member_requests, (name, admitted.tenant.member))
        if admitted.model is not None:
            self._model_requests[name, admitted.model] -= 1


def _has_room(tenant: TenantLimits, held: int, free: int) -> bool:
    return held < _FAIR_SHARE_FACTOR * free if tenant.has_rivals else free > 0


def _count_down(counts: Counter[_Key], key: _Key) -> None:
    """Take one off a count, and drop its key at 0, since clients choose such keys."""
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
