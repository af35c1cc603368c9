"""Who sends a request, and what of it may reach a worker."""

import contextlib
import hmac
import secrets
from collections import Counter
from collections.abc import Iterator
from functools import partial
from urllib.parse import parse_qsl, urlencode

from kvatlas.gateway import proxy
from kvatlas.gateway.fleet import Offer
from kvatlas.gateway.target import RANK_HEADER
from kvatlas.prompts.routes import require_object
from kvatlas.tenants.file import Watched
from kvatlas.tenants.roster import Roster
from kvatlas.tenants.sealing import Sealed, Traits, seal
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


class Visitor:
    """Anyone, at a gateway without tenants."""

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

    def sealed(self) -> Sealed:
        return Sealed(self.request.body, Traits())

    def may_use(self, name: str, offer: Offer) -> bool:
        return True

    def response_token(self, place: str) -> str:
        """The part of a new response's id that cannot be guessed."""
        return secrets.token_hex(_NONCE_DIGITS)

    def may_see(self, token: str, place: str) -> bool:
        """Both are empty for an id that no gateway has made."""
        return True


class TenantVisitor(Visitor):
    def __init__(self, request: Request, request_id: str, roster: Roster, name: str) -> None:
        super().__init__(request, request_id)
        self._tenant, self._derive = roster.tenants[name], partial(roster.derive, name)
        self.headers = {k: v for k, v in self.headers.items() if k in _TENANT_HEADERS}
        self.headers["content-type"] = "application/json"
        self.headers["x-request-id"] = self._derive("request", request_id)[:32]
        self.query = urlencode([pair for pair in parse_qsl(self.query) if pair[0] in _TENANT_QUERY])

    def sealed(self) -> Sealed:
        require_object(body := self.request.body.removeprefix(BOM))
        return seal(body, self._derive)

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
    def __init__(self, tenants: Watched | None) -> None:
        self.tenants = tenants
        self.in_flight, self.admitted = Counter[str](), Counter[str]()
        """By the tenant's name."""

    @contextlib.contextmanager
    def entered(self, request: Request, request_id: str) -> Iterator[Visitor]:
        """Raises HttpError for a stranger, and for a tenant that is at its limit."""
        if self.tenants is None:
            yield Visitor(request, request_id)
            return
        scheme, _, key = request.headers.get("authorization", "").strip().partition(" ")
        key = (key if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")).strip()
        if self.tenants.roster.owner(key) is None:
            self.tenants.refresh()  # it may have been added this moment
        if (name := (roster := self.tenants.roster).owner(key)) is None or not key:
            message = (
                "this API key is not valid"
                if key
                else "send an API key as `Authorization: Bearer KEY`"
            )
            raise HttpError(401, message, "invalid_api_key", [("www-authenticate", "Bearer")])
        limit = roster.tenants[name].max_in_flight
        if limit is not None and self.in_flight[name] >= limit:
            message = f"this tenant may have only {limit} requests in flight"
            raise HttpError(429, message, "too_many_requests", [("retry-after", "1")])
        self.in_flight[name] += 1
        self.admitted[name] += 1
        try:
            yield TenantVisitor(request, request_id, roster, name)
        finally:
            self.in_flight[name] -= 1
