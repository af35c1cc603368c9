"""The limits that an operator sets, for the gateway and for each tenant."""

from enum import StrEnum

from msgspec import Struct

UNLIMITED = 1 << 40


class Priority(StrEnum):
    """The priorities, from the highest to the lowest."""

    HIGH = "high"
    NORMAL = "normal"
    LOW = "low"

    @property
    def rank(self) -> int:
        """The priority's place in the order of service, which is 0 for the highest."""
        return _RANKS[self]


_RANKS = {priority: rank for rank, priority in enumerate(Priority)}


class Limits(Struct, frozen=True):
    """How much may be in flight at once. By default nothing is limited, and nothing waits."""

    requests: int = UNLIMITED
    body_bytes: int = 1 << 60
    """These two count the requests in the queue too."""
    requests_per_target: int = UNLIMITED
    """The limit for each target.

    Without a queue the router applies it, to the requests of all senders. A queue applies it to the
    gateway's own requests, so that a stale report of the others' cannot stop traffic.
    """
    queue_seconds: float = 0.0
    """How long a request may wait for a worker. There is no queue if it is 0."""


class Quota(Struct, frozen=True):
    """A tenant's allowances. One that is None is unlimited."""

    key: str
    """The name under which all replicas count this tenant's use."""
    requests_per_minute: int | None
    tokens_per_minute: int | None


class TenantLimits(Struct, frozen=True):
    """What admission needs to know about the sender of a request."""

    name: str | None = None
    """The tenant's name, or None at a gateway without tenants."""
    max_in_flight: int | None = None
    has_rivals: bool = False
    """There are other tenants, to whom this one must leave room."""
    priority: Priority = Priority.NORMAL
    """The priority of this request, which may be below the tenant's highest."""
    weight: float = 1.0
    member: str | None = None
    """The user or job within the tenant. The members of a tenant share its service equally."""
    quota: Quota | None = None


NO_TENANT = TenantLimits()
