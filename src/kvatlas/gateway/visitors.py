"""Who sends a request, and what of it may reach a worker."""

import hmac
import secrets
from collections import Counter
from functools import partial
from urllib.parse import parse_qsl, urlencode

from kvatlas.api.request import require_object
from kvatlas.gateway import proxy
from kvatlas.gateway.fleet import Offer
from kvatlas.gateway.settings import GatewaySettings
from kvatlas.gateway.target import RANK_HEADER
from kvatlas.tenants.config import TenantConfig
from kvatlas.tenants.isolation import IsolatedBody, RequestFeatures, isolate_body
from kvatlas.web.admin_auth import bearer_token
from kvatlas.web.http import BOM, HttpError, Request

# Anything else could carry a key, or name something in the engine.
_TENANT_HEADERS = frozenset(
    [
        "accept",
        "anthropic-beta",
        "anthropic-version",
        "content-type",
        "traceparent",
        "user-agent",
        RANK_HEADER,
    ]
)
_TENANT_QUERY = frozenset(["beta", "starting_after", "stream"])
_NONCE_DIGITS = 24
_BODIES_IN_FLIGHT = 32
"""Of the largest size, or as many bytes in smaller ones."""
_FAIRNESS = 4


def has_room(held: int | None, free: int) -> bool:
    """A tenant may hold at most four times what is still free. `held` is None without rivals.

    So one alone can take four fifths, those who ask for too much end up with equal shares, and a
    newcomer finds room at once, all without a queue.
    """
    return (held or 0) < _FAIRNESS * free


def overloaded(why: str) -> HttpError:
    return HttpError(429, why, "too_many_requests", [("retry-after", "1")])


class Visitor:
    """Anyone, at a gateway without tenants."""

    name: str | None = None
    has_rivals = False
    """Whether there are other tenants to be fair to."""

    def __init__(self, request: Request, request_id: str) -> None:
        self.request, self.request_id = request, request_id
        self.headers, self.query = (
            proxy.upstream_headers(request.headers, request_id),
            request.query,
        )

    @property
    def authorization(self) -> str | None:
        """For calls to workers on its behalf."""
        return self.headers.get("authorization")

    def sealed(self) -> IsolatedBody:
        return IsolatedBody(self.request.body, RequestFeatures())

    def may_use(self, name: str, offer: Offer) -> bool:
        return True

    def response_token(self, place: str) -> str:
        """The part of a new response's id that cannot be guessed."""
        return secrets.token_hex(_NONCE_DIGITS)

    def may_see(self, token: str, place: str) -> bool:
        """Both are empty for an id that no gateway has made."""
        return True


class TenantVisitor(Visitor):
    def __init__(self, request: Request, request_id: str, config: TenantConfig, name: str) -> None:
        super().__init__(request, request_id)
        self.name, self.has_rivals = name, len(config.tenants) > 1
        self._tenant, self._derive = config.tenants[name], partial(config.derive, name)
        self.headers = {k: v for k, v in self.headers.items() if k in _TENANT_HEADERS}
        self.headers["content-type"] = "application/json"
        self.headers["x-request-id"] = self._derive("request", request_id)[:32]
        self.query = urlencode([pair for pair in parse_qsl(self.query) if pair[0] in _TENANT_QUERY])

    def sealed(self) -> IsolatedBody:
        require_object(body := self.request.body.removeprefix(BOM))
        return isolate_body(body, self._derive)

    def may_use(self, name: str, offer: Offer) -> bool:
        models, adapters = self._tenant.models, self._tenant.adapters
        if offer.adapter is None:
            return models is None or name in models or offer.base.id in models
        return (models is None or offer.base.id in models) and (
            adapters is None or offer.adapter.name in adapters
        )

    def response_token(self, place: str) -> str:
        return self._signed(secrets.token_hex(_NONCE_DIGITS // 2), place)

    def may_see(self, token: str, place: str) -> bool:
        return hmac.compare_digest(token, self._signed(token[:_NONCE_DIGITS], place))

    def _signed(self, nonce: str, place: str) -> str:
        return nonce + self._derive("response", f"{nonce} {place}")[:_NONCE_DIGITS]


class Door:
    def __init__(self, settings: GatewaySettings) -> None:
        self.tenants = settings.tenants
        self.in_flight, self._bytes = Counter[str | None](), Counter[str | None]()
        """By the tenant's name."""
        self._free = settings.max_in_flight
        self._free_bytes = max(_BODIES_IN_FLIGHT * settings.max_body_bytes, 1 << 30)

    def identify(self, request: Request, request_id: str) -> Visitor:
        """Raises HttpError for a stranger."""
        if self.tenants is None:
            return Visitor(request, request_id)
        key = bearer_token(request)
        key = request.headers.get("x-api-key", "").strip() if key is None else key
        if self.tenants.config.owner(key) is None:
            self.tenants.refresh()  # it may have been added this moment
        if (name := (config := self.tenants.config).owner(key)) is None or not key:
            message = (
                "this API key is not valid"
                if key
                else "send an API key as `Authorization: Bearer KEY`"
            )
            raise HttpError(401, message, "invalid_api_key", [("www-authenticate", "Bearer")])
        return TenantVisitor(request, request_id, config, name)

    def enter(self, visitor: Visitor) -> None:
        """Raises HttpError if there is no room for it; otherwise it must `leave`."""
        name, size = visitor.name, len(visitor.request.body)
        limit = self.tenants.config.tenants[name].max_in_flight if self.tenants and name else None
        if limit is not None and self.in_flight[name] >= limit:
            raise overloaded(f"this tenant may have only {limit} requests in flight")
        held = (self.in_flight[name], self._bytes[name]) if visitor.has_rivals else (None, None)
        if not (has_room(held[0], self._free) and has_room(held[1], self._free_bytes - size)):
            raise overloaded("the gateway has too many requests in flight")
        self._count(name, 1, size)

    def leave(self, visitor: Visitor) -> None:
        self._count(visitor.name, -1, -len(visitor.request.body))

    def _count(self, name: str | None, requests: int, size: int) -> None:
        self.in_flight[name] += requests
        self._bytes[name] += size
        self._free, self._free_bytes = self._free - requests, self._free_bytes - size
