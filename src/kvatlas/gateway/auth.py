"""Checking a request's API key, and what its sender may then do."""

import hmac
import secrets
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlencode

from kvatlas.api.request import require_object
from kvatlas.api.route import Route
from kvatlas.fleet.models import ModelPool
from kvatlas.gateway.flow_headers import MAX_NAME_LENGTH, with_flow_headers
from kvatlas.gateway.headers import TENANT_HEADERS, headers_for_worker
from kvatlas.routing.admission.limits import NO_TENANT, Quota, TenantLimits
from kvatlas.tenants.config import TenantConfig
from kvatlas.tenants.file import TenantFile
from kvatlas.tenants.isolation import IsolatedBody, RequestFeatures, isolate_body
from kvatlas.web.admin_auth import bearer_token
from kvatlas.web.http import BOM, HttpError, Request

_TENANT_QUERY = frozenset(["beta", "starting_after", "stream"])
_TENANT_MODEL_FIELDS = ("id", "object", "created", "owned_by", "parent", "max_model_len")
_NONCE_DIGITS = 24


class Caller:
    """The sender of a request. At a gateway without tenants, anyone may do anything."""

    tenant: str | None = None
    """The name in records and metrics. It is `PROXY/NAME` for a tenant that a proxy has named."""

    def __init__(
        self,
        request: Request,
        request_id: str,
        takes_form: bool = False,
        limits: TenantLimits = NO_TENANT,
    ) -> None:
        self.limits = with_flow_headers(limits, request.headers)
        self.request_id = request_id
        self.worker_headers = headers_for_worker(request.headers, request_id, takes_form)
        self.worker_query = request.query

    @property
    def authorization(self) -> str | None:
        """The header for calls that the gateway makes to workers on the caller's behalf."""
        return self.worker_headers.get("authorization")

    def isolate(self, body: bytes) -> IsolatedBody:
        """Return the body that workers may be sent. Raise BodyError if there is none."""
        return IsolatedBody(body, RequestFeatures())

    def require_route(self, route: Route) -> None:
        """Raise HttpError if the caller may not use a route."""

    def may_use(self, name: str, pool: ModelPool) -> bool:
        return True

    def model_entry(self, entry: dict[str, Any]) -> dict[str, Any]:
        """Return what the caller may see of an entry in `/v1/models`."""
        return entry

    def new_response_token(self, location: str) -> str:
        """Return the unguessable part of the id for a response that is stored at `location`."""
        return secrets.token_hex(_NONCE_DIGITS)

    def may_read_response(self, token: str, location: str) -> bool:
        """Check the parts of a response's id. Both are empty for an id that no gateway made."""
        return True


class TenantCaller(Caller):
    """A tenant. Everything that names something in an engine is derived from its identity."""

    def __init__(self, request: Request, request_id: str, config: TenantConfig, name: str) -> None:
        self._entry = config.tenants[name]
        named = _named_tenant(request, self._entry.tenant_header)
        super().__init__(request, request_id, limits=_limits_of(config, name, named))
        self.tenant = name if named is None else f"{name}/{named}"
        self._derive = partial(config.derive, name, named=named)
        headers = self.worker_headers
        self.worker_headers = {key: headers[key] for key in headers if key in TENANT_HEADERS}
        self.worker_headers["content-type"] = "application/json"
        self.worker_headers["x-request-id"] = self._derive("request", request_id)[:32]
        pairs = parse_qsl(request.query)
        self.worker_query = urlencode([pair for pair in pairs if pair[0] in _TENANT_QUERY])

    def isolate(self, body: bytes) -> IsolatedBody:
        body = body.removeprefix(BOM)
        require_object(body)
        return isolate_body(body, self._derive)

    def require_route(self, route: Route) -> None:
        if not route.is_open_to_tenants:
            message = f"{route.path} is closed to tenants, since it cannot keep them apart"
            raise HttpError(403, message, "route_not_isolated")

    def model_entry(self, entry: dict[str, Any]) -> dict[str, Any]:
        """Hide `root`, which is often a path on the worker, and any field that is not known."""
        visible = {name: value for name, value in entry.items() if name in _TENANT_MODEL_FIELDS}
        return {**visible, "root": entry["id"]}

    def may_use(self, name: str, pool: ModelPool) -> bool:
        models = self._entry.models
        may_use_base = models is None or pool.base_model.id in models
        if pool.adapter is None:
            return may_use_base or name in (models or ())
        adapters = self._entry.adapters
        return may_use_base and (adapters is None or pool.adapter.name in adapters)

    def new_response_token(self, location: str) -> str:
        return self._signed(secrets.token_hex(_NONCE_DIGITS // 2), location)

    def may_read_response(self, token: str, location: str) -> bool:
        return hmac.compare_digest(token, self._signed(token[:_NONCE_DIGITS], location))

    def _signed(self, nonce: str, location: str) -> str:
        return nonce + self._derive("response", f"{nonce} {location}")[:_NONCE_DIGITS]


class Authenticator:
    """Finds the tenant that a request's API key belongs to."""

    def __init__(self, tenants: TenantFile | None) -> None:
        self._tenants = tenants

    def authenticate(self, request: Request, request_id: str, takes_form: bool = False) -> Caller:
        """Return the caller, or raise HttpError if a key is needed and the request lacks one."""
        if self._tenants is None:
            return Caller(request, request_id, takes_form)
        key = bearer_token(request)
        if key is None:
            key = request.headers.get("x-api-key", "").strip()
        if not key:
            raise _unauthorized("send an API key as `Authorization: Bearer KEY`")
        name = self._tenants.config.tenant_of_key(key)
        if name is None:
            self._tenants.refresh()  # The key may have been added this very moment.
            name = self._tenants.config.tenant_of_key(key)
        if name is None:
            raise _unauthorized("this API key is not valid")
        return TenantCaller(request, request_id, self._tenants.config, name)


def _named_tenant(request: Request, header: str | None) -> str | None:
    """Return the tenant that a trusted proxy has named in its header, if it has named any."""
    name = request.headers.get(header, "") if header else ""
    if not name:
        return None
    # A repeated header has commas, and one of its values may be the end user's own. Bytes that are
    # not UTF-8 have been replaced, so two such names could have become one.
    is_plain = name.isprintable() and "," not in name and "\ufffd" not in name
    if len(name) > MAX_NAME_LENGTH or not is_plain:
        message = (
            f"{header} must be sent once, with at most {MAX_NAME_LENGTH} printable characters of "
            "UTF-8 and no comma"
        )
        raise HttpError(400, message, "invalid_header")
    return name


def _limits_of(config: TenantConfig, name: str, named: str | None) -> TenantLimits:
    """Return a tenant's limits, which all the tenants that it names have together."""
    tenant = config.tenants[name]
    quota = None
    if tenant.requests_per_minute or tenant.tokens_per_minute:
        key = config.derive(name, "quota", None)[:32]
        quota = Quota(key, tenant.requests_per_minute, tenant.tokens_per_minute)
    has_rivals = len(config.tenants) > 1
    return TenantLimits(
        name, tenant.max_in_flight, has_rivals, tenant.priority, tenant.weight, named, quota
    )


def _unauthorized(message: str) -> HttpError:
    return HttpError(401, message, "invalid_api_key", [("www-authenticate", "Bearer")])
