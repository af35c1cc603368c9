"""The bearer token that protects management routes.

These routes need protection because a dump of cached blocks can confirm a guessed prompt.
"""

import hmac
import ipaddress
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from kvatlas.web.http import Answer, App, HttpError, Request, Response, json_response
from kvatlas.web.server import StartupError

_ALL_BUT_HEALTH = "/health".__ne__


@dataclass(frozen=True)
class AdminAuth:
    """The operator's choice of how to protect a server's management routes."""

    token: str | None = field(default=None, repr=False)
    waived: bool = False
    """The operator has said that no token is needed, wherever the server listens."""

    def check(self, host: str, what: str) -> None:
        """Raise StartupError if listening on `host` would leave `what` open to the network."""
        if self.token is None and not self.waived and not is_loopback(host):
            raise StartupError(
                f"{what} would be open to anyone who can reach {host or 'this machine'}, "
                "and can confirm a guessed prompt; "
                "set KVATLAS_TOKEN or --token, or pass --insecure-no-token"
            )


def is_loopback(host: str) -> bool:
    address = _parse_ip(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


def bearer_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


class TokenProtectedApp:
    """Wraps an app, and requires the token on the paths for which `is_private` is true.

    Without a token, the private paths still refuse requests from other sites' web pages, unless
    the operator has waived protection.
    """

    def __init__(
        self, app: App, auth: AdminAuth, is_private: Callable[[str], bool] = _ALL_BUT_HEALTH
    ) -> None:
        self.max_body_bytes = app.max_body_bytes
        self._app = app
        self._auth = auth
        self._is_private = is_private

    def handle(self, request: Request) -> Answer:
        token = self._auth.token
        if token is not None:
            given = (bearer_token(request) or "").encode()
            if self._is_private(request.path) and not hmac.compare_digest(given, token.encode()):
                message = "send the server's token as `Authorization: Bearer TOKEN`"
                return json_response({"error": message}, 401, [("www-authenticate", "Bearer")])
        elif not self._auth.waived and _is_cross_site(request) and self._is_private(request.path):
            message = "without a token, a browser must use this server's own address and pages"
            return json_response({"error": message}, 403)
        return self._app.handle(request)

    def refuse(self, error: HttpError) -> Response:
        return self._app.refuse(error)


def _is_cross_site(request: Request) -> bool:
    """Tell whether a browser has sent the request for a page that this server did not serve.

    Any web page can make a browser call a loopback port. With DNS rebinding, the page can even do
    so under its own host name, so only `localhost` and IP addresses are accepted as the host.
    """
    headers = request.headers
    origin = headers.get("origin")
    if origin is None and "Mozilla" not in headers.get("user-agent", ""):
        return False
    host = headers.get("host", "")
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return True
    if origin not in (None, f"http://{host}"):
        return True
    return name != "localhost" and _parse_ip(name) is None


def _parse_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
