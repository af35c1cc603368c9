"""The order in which waiting requests get their turn.

A higher priority goes first. Within a priority, the tenant that has had the least service for its
weight goes first, and within that tenant the member that has had the least. Service is counted in
uncached prompt tokens and output tokens, and only while requests of that priority are waiting.

Requests that may go to the same targets, and that are alike in all the above, form a flow, which
keeps their order of arrival. So a request whose workers are full holds up only its own flow.
"""

import heapq
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from kvatlas.routing.admission.limits import Priority, TenantLimits
from kvatlas.routing.types import RoutingRequest

_IDLE_ACCOUNTS = 1024


@dataclass(slots=True, eq=False)
class QueuedRequest:
    request: RoutingRequest
    tenant: TenantLimits
    since: float
    """When the request first asked for a worker."""
    keys: bytes
    """The routing keys of its prompt, if the prompt is known."""
    tokens: int
    homes: frozenset[str] = frozenset()
    """The targets that hold the conversation, if the request is a follow-up."""

    @property
    def restrictions(self) -> Hashable:
        """A value that is equal for requests that may go to the same targets."""
        request = self.request
        pools = tuple((one.pool, one.may_hand_off) for one in request.variants)
        return pools, request.allowed_targets, request.failed_workers, request.needs_stored_state


class _Accounts:
    """The service that each of some rivals has had since any of them began to wait."""

    def __init__(self) -> None:
        self.service: dict[str | None, float] = {}
        self.waiting = Counter[str | None]()

    def join(self, name: str | None) -> None:
        """Count a waiting request. A rival that has been away gets no credit for that time."""
        if name not in self.waiting:
            if len(self.service) > len(self.waiting) + _IDLE_ACCOUNTS:
                self.service = {one: self.service[one] for one in self.waiting}
            least = min(map(self.service.__getitem__, self.waiting), default=0.0)
            self.service[name] = max(self.service.get(name, 0.0), least)
        self.waiting[name] += 1

    def leave(self, name: str | None) -> None:
        self.waiting[name] -= 1
        if not self.waiting[name]:
            del self.waiting[name]

    def charge(self, name: str | None, service: float) -> None:
        if name in self.service:
            self.service[name] += service


class FairQueue:
    def __init__(self) -> None:
        self.tokens = 0
        """The prompt tokens of all waiting requests."""
        self.by_priority = Counter[Priority]()
        self._requests: dict[int, tuple[Hashable, QueuedRequest]] = {}
        """Each waiting request by its id, with the key of its flow."""
        self._flows: dict[Hashable, OrderedDict[int, QueuedRequest]] = {}
        self._arrivals: list[tuple[float, int]] = []
        """A heap of each request's `since` and id. It may still have requests that have left."""
        self._accounts: defaultdict[Hashable, _Accounts] = defaultdict(_Accounts)
        """The accounts of each priority's tenants, and those of each such tenant's members."""

    def __len__(self) -> int:
        return len(self._requests)

    def get(self, request_id: int) -> QueuedRequest | None:
        return self._requests[request_id][1] if request_id in self._requests else None

    def add(self, queued: QueuedRequest) -> None:
        tenant = queued.tenant
        self._join_flow(queued)
        self.tokens += queued.tokens
        self.by_priority[tenant.priority] += 1
        for rivals, name in _accounts_of(tenant):
            self._accounts[rivals].join(name)
        if len(self._arrivals) > 2 * len(self._requests):
            self._arrivals = [one for one in self._arrivals if one[1] in self._requests]
            heapq.heapify(self._arrivals)
        heapq.heappush(self._arrivals, (queued.since, queued.request.id))

    def replace(self, queued: QueuedRequest, request: RoutingRequest) -> None:
        """Give a waiting request new restrictions."""
        before = queued.restrictions
        queued.request = request
        if queued.restrictions != before:
            self._leave_flow(request.id)
            self._join_flow(queued)

    def remove(self, queued: QueuedRequest) -> None:
        self._leave_flow(queued.request.id)
        self.tokens -= queued.tokens
        self.by_priority[queued.tenant.priority] -= 1
        for rivals, name in _accounts_of(queued.tenant):
            self._accounts[rivals].leave(name)
            if not self._accounts[rivals].waiting:
                del self._accounts[rivals]

    def charge(self, tenant: TenantLimits, tokens: int) -> None:
        for rivals, name in _accounts_of(tenant):
            if rivals in self._accounts:
                self._accounts[rivals].charge(name, tokens / tenant.weight)

    def heads(self) -> list[QueuedRequest]:
        """Return the first request of each flow."""
        return [next(iter(flow.values())) for flow in self._flows.values()]

    def rank(self, tenant: TenantLimits) -> tuple[int, float, float]:
        """Return a value that is lowest for the waiting sender whose turn it is."""
        of_tenant = self._accounts[tenant.priority].service[tenant.name]
        of_member = self._accounts[tenant.priority, tenant.name].service[tenant.member]
        return tenant.priority.rank, of_tenant, of_member

    def oldest(self) -> QueuedRequest | None:
        while self._arrivals and self._arrivals[0][1] not in self._requests:
            heapq.heappop(self._arrivals)
        return self.get(self._arrivals[0][1]) if self._arrivals else None

    def _join_flow(self, queued: QueuedRequest) -> None:
        tenant = queued.tenant
        key = (queued.restrictions, tenant.priority, tenant.name, tenant.member, bool(queued.homes))
        flow = self._flows.setdefault(key, OrderedDict())
        first_since = next((one.since for one in flow.values()), -math.inf)
        flow[queued.request.id] = queued
        if queued.since < first_since:  # The request is back for another attempt.
            flow.move_to_end(queued.request.id, last=False)
        self._requests[queued.request.id] = key, queued

    def _leave_flow(self, request_id: int) -> None:
        key, _ = self._requests.pop(request_id)
        del self._flows[key][request_id]
        if not self._flows[key]:
            del self._flows[key]


def _accounts_of(tenant: TenantLimits) -> Iterator[tuple[Hashable, str | None]]:
    """Yield the key of each set of rivals that a sender is among, with its name in that set."""
    yield tenant.priority, tenant.name
    yield (tenant.priority, tenant.name), tenant.member
