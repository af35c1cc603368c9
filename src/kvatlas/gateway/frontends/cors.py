"""Cross-origin requests from browsers, with the same settings and defaults as vLLM's."""

from collections.abc import Awaitable
from typing import Any

from kvatlas.gateway.settings import CorsSettings
from kvatlas.web.http import Answer, App, Headers, HttpError, Request, Response

_ANY = "*"
_ALL_METHODS = ("DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT")
_SAFELISTED_HEADERS = ("accept", "accept-language", "content-language", "content-type")
_EXPOSED_HEADERS = (
    "x-kvatlas-worker, x-kvatlas-rank, x-kvatlas-predicted-tokens, x-request-id, retry-after, "
    "x-kvatlas-prefill-worker, x-kvatlas-pulled-from, "
    "x-ratelimit-limit-requests, x-ratelimit-remaining-requests, x-ratelimit-reset-requests, "
    "x-ratelimit-limit-tokens, x-ratelimit-remaining-tokens, x-ratelimit-reset-tokens"
)
_MAX_AGE_SECONDS = 600


class CorsApp:
    """Answers preflights, which need no API key, and marks the answers of another app."""

    def __init__(self, app: App, settings: CorsSettings) -> None:
        self.max_body_bytes = app.max_body_bytes
        self._app = app
        self._allow_credentials = settings.allow_credentials
        self._origins = {origin.lower().rstrip("/") for origin in settings.origins}
        methods = [method.upper() for method in settings.methods]
        self._methods = _ALL_METHODS if _ANY in methods else methods
        self._headers = {*_SAFELISTED_HEADERS, *(name.lower() for name in settings.headers)}

    def handle(self, request: Request) -> Answer:
        origin = request.headers.get("origin")
        if origin is None:
            return self._answer(request)
        if request.method == "OPTIONS" and "access-control-request-method" in request.headers:
            return self._preflight(request, origin)
        added = [("vary", "Origin")]
        if self._allows(origin):
            added += [*self._grant(origin), ("access-control-expose-headers", _EXPOSED_HEADERS)]
        request.added_headers = added
        answer = self._answer(request)
        if isinstance(answer, Response):
            return _with_headers(answer, added)
        return _awaited_with_headers(answer, added)

    def refuse(self, error: HttpError) -> Response:
        """Refuse a request that was not read to its end. Its origin is not known."""
        response = self._app.refuse(error)
        if _ANY in self._origins and not self._allow_credentials:
            return _with_headers(response, self._grant(_ANY))
        return response

    def _answer(self, request: Request) -> Answer:
        try:
            return self._app.handle(request)
        except HttpError as error:
            return self._app.refuse(error)

    def _allows(self, origin: str) -> bool:
        return _ANY in self._origins or origin.lower() in self._origins

    def _grant(self, origin: str) -> list[tuple[str, str]]:
        if self._allow_credentials:  # A browser does not take `*` together with credentials.
            credentials = ("access-control-allow-credentials", "true")
            return [("access-control-allow-origin", origin), credentials]
        return [("access-control-allow-origin", _ANY if _ANY in self._origins else origin)]

    def _preflight(self, request: Request, origin: str) -> Response:
        requested = request.headers.get("access-control-request-headers", "")
        names = {name.strip() for name in requested.lower().split(",")} - {""}
        for flag, is_allowed in (
            ("origins", self._allows(origin)),
            ("methods", request.headers["access-control-request-method"] in self._methods),
            ("headers", _ANY in self._headers or names <= self._headers),
        ):
            if not is_allowed:
                message = f"this cross-origin request is not within --allowed-{flag}"
                return self._app.refuse(HttpError(400, message, "cors_not_allowed"))
        headers = [
            *self._grant(origin),
            ("access-control-allow-methods", ", ".join(self._methods)),
            ("access-control-allow-headers", requested),
            ("access-control-max-age", str(_MAX_AGE_SECONDS)),
            ("vary", "Origin"),
        ]
        return Response(200, b"", headers)


def _with_headers(response: Response, added: Headers) -> Response:
    return Response(response.status, response.body, [*response.headers, *added])


async def _awaited_with_headers(answer: Awaitable[Any], added: Headers) -> Response | None:
    response = await answer
    return None if response is None else _with_headers(response, added)
