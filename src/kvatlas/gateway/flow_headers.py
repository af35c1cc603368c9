"""The headers with which a client lowers its priority, or names a member of its tenant."""

from collections.abc import Mapping

from msgspec.structs import replace

from kvatlas.routing.admission.limits import Priority, TenantLimits
from kvatlas.web.http import HttpError

PRIORITY_HEADER = "x-kvatlas-priority"
MAX_NAME_LENGTH = 256

# llm-d's headers come first under their present names, and then under their former ones.
_OBJECTIVE_HEADERS = ("x-llm-d-inference-objective", "x-gateway-inference-objective")
_FAIRNESS_HEADERS = ("x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")
_ALL_HEADERS = frozenset([PRIORITY_HEADER, *_OBJECTIVE_HEADERS, *_FAIRNESS_HEADERS])
_OBJECTIVES = {
    **{str(priority): priority for priority in Priority},
    **{f"{priority}-priority": priority for priority in Priority},
    "critical": Priority.HIGH,
    "standard": Priority.NORMAL,
    "sheddable": Priority.LOW,
}


def with_flow_headers(tenant: TenantLimits, headers: Mapping[str, str]) -> TenantLimits:
    """Return a tenant's limits for one request, or raise HttpError.

    Any client may be believed, since neither header can take anything from another tenant.
    """
    if _ALL_HEADERS.isdisjoint(headers):
        return tenant
    wanted = [tenant.priority]
    if name := headers.get(PRIORITY_HEADER, "").lower():
        try:
            wanted.append(Priority(name))
        except ValueError:
            message = f"{PRIORITY_HEADER} must be low, normal or high, not {name[:80]!a}"
            raise HttpError(400, message, "invalid_header") from None
    # Operators name their own objectives, so an unknown one is no error.
    objective = _first_of(headers, _OBJECTIVE_HEADERS).lower()
    wanted.append(_OBJECTIVES.get(objective, tenant.priority))
    member = tenant.member or _first_of(headers, _FAIRNESS_HEADERS)[:MAX_NAME_LENGTH] or None
    return replace(tenant, priority=max(wanted, key=lambda one: one.rank), member=member)


def _first_of(headers: Mapping[str, str], names: tuple[str, ...]) -> str:
    return next(filter(None, map(headers.get, names)), "")
