"""Keeping strangers from what a server knows: a dump can confirm a guessed prompt."""

import hmac
import ipaddress
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from kvatlas.web.http import Answer, App, HttpError, Request, Response, json_response
from kvatlas.web.server import StartupError


@dataclass(frozen=True)
class AdminAuth:
    token: str | None = field(default=None, repr=False)
    waived: bool = False
    """The operator has said that no token is needed, wherever the server listens."""

    def check(self, host: str, what: str) -> None:
        """Raises StartupError if `what` would be open to the network."""
        if self.token is None and not self.waived and not is_loopback(host):
            raise StartupError(
                f"{what} would be open to anyone who can reach {host or 'this machine'}, "
                "and can confirm a guessed prompt; "
                "set KVATLAS_TOKEN or --token, or say --insecure-no-token"
            )


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


def bearer_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


class TokenProtectedApp:
    """An app whose private paths need the token."""

    def __init__(
        self, app: App, lock: AdminAuth, is_private: Callable[[str], bool] = "/health".__ne__
    ) -> None:
        self.max_body_bytes = app.max_body_bytes
        self._app, self._lock, self._is_private = app, lock, is_private

    def handle(self, request: Request) -> Answer:
        if (token := self._lock.token) is not None:
            given = (bearer_token(request) or "").encode()
            if self._is_private(request.path) and not hmac.compare_digest(given, token.encode()):
                message = "send the server's token as `Authorization: Bearer TOKEN`"
                return json_response({"error": message}, 401, [("www-authenticate", "Bearer")])
        elif not self._lock.waived and _is_foreign_page(request) and self._is_private(request.path):
            message = "without a token, a browser must use this server's own address and pages"
            return json_response({"error": message}, 403)
        return self._app.handle(request)

    def refuse(self, error: HttpError) -> Response:
        return self._app.refuse(error)


def _is_foreign_page(request: Request) -> bool:
    """Any web page can make a browser call loopback, also under a name of its own."""
    headers = request.headers
    if (origin := headers.get("origin")) is None and "Mozilla" not in headers.get("user-agent", ""):
        return False
    host = headers.get("host", "")
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return True
    return origin not in (None, f"http://{host}") or not (name == "localhost" or _address(name))


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
