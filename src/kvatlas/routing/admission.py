"""The limits on requests in flight, and fairness between tenants.

A request is admitted in two steps. `offer` applies the gateway's and the tenant's limits before the
body is parsed. `assign_model` applies the workers' capacity once the model is known, and before the
prompt is tokenized. `release` undoes both.

Fairness needs no queue. A tenant that has rivals may hold at most four times what is still free. So
one tenant alone can take four fifths, tenants that ask for too much end up with equal shares, and a
newcomer finds room at once.
"""

from collections import Counter
from dataclasses import dataclass

from msgspec import Struct

from kvatlas.routing.types import Rejection

WORKERS_FULL = Rejection("overloaded", "the workers for this request have too many in flight")

_GATEWAY_FULL = Rejection("overloaded", "the gateway has too many requests in flight")
_FAIR_SHARE_FACTOR = 4


class Limits(Struct, frozen=True):
    """How much may be in flight at once. By default nothing is limited."""

    requests: int = 1 << 40
    body_bytes: int = 1 << 60
    requests_per_target: int = 1 << 40
    """The limit for each target, whoever sent the requests. The router applies it."""


class TenantLimits(Struct, frozen=True):
    """What admission needs to know about the sender of a request."""

    name: str | None = None
    """The tenant's name, or None at a gateway without tenants."""
    max_in_flight: int | None = None
    has_rivals: bool = False
    """There are other tenants, to whom this one must leave room."""


NO_TENANT = TenantLimits()


@dataclass(slots=True)
class _Admitted:
    tenant: TenantLimits
    body_bytes: int
    model: str | None = None


class Admission:
    """Decides whether a request may go on. Each admitted request must be released."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._admitted: dict[int, _Admitted] = {}
        self._body_bytes = 0
        self._tenant_requests = Counter[str | None]()
        self._tenant_bytes = Counter[str | None]()
        self._model_requests = Counter[tuple[str | None, str]]()

    def __len__(self) -> int:
        return len(self._admitted)

    def in_flight(self, tenant: str | None) -> int:
        return self._tenant_requests[tenant]

    def offer(self, request_id: int, tenant: TenantLimits, body_bytes: int) -> Rejection | None:
        """Admit a request and return None, or say why there is no room for it."""
        name = tenant.name
        held = self._tenant_requests[name]
        if tenant.max_in_flight is not None and held >= tenant.max_in_flight:
            message = f"this tenant may have only {tenant.max_in_flight} requests in flight"
            return Rejection("overloaded", message)
        free_requests = self._limits.requests - len(self._admitted)
        free_bytes = self._limits.body_bytes - self._body_bytes - body_bytes
        if not _has_room(tenant, held, free_requests):
            return _GATEWAY_FULL
        if not _has_room(tenant, self._tenant_bytes[name], free_bytes):
            return _GATEWAY_FULL
        self._admitted[request_id] = _Admitted(tenant, body_bytes)
        self._body_bytes += body_bytes
        self._tenant_requests[name] += 1
        self._tenant_bytes[name] += body_bytes
        return None

    def assign_model(self, request_id: int, model: str, free_places: int) -> Rejection | None:
        """Count an admitted request against a model, whose workers have so many free places."""
        admitted = self._admitted[request_id]
        share = (admitted.tenant.name, model)
        if not _has_room(admitted.tenant, self._model_requests[share], free_places):
            return WORKERS_FULL
        admitted.model = model
        self._model_requests[share] += 1
        return None

    def release(self, request_id: int) -> None:
        """Give back all that a request holds. It does nothing for one that was not admitted."""
        admitted = self._admitted.pop(request_id, None)
        if admitted is None:
            return
        name = admitted.tenant.name
        self._body_bytes -= admitted.body_bytes
        self._tenant_requests[name] -= 1
        self._tenant_bytes[name] -= admitted.body_bytes
        if admitted.model is not None:
            self._model_requests[name, admitted.model] -= 1


def _has_room(tenant: TenantLimits, held: int, free: int) -> bool:
    return held < _FAIR_SHARE_FACTOR * free if tenant.has_rivals else free > 0
