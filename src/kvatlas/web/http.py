"""The requests, responses and errors that handlers work with, and the lookup of a route."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec import Struct

Headers = Sequence[tuple[str, str]]

JSON: Headers = (("content-type", "application/json"),)
BOM = b"\xef\xbb\xbf"
"""Some editors begin a JSON file with this byte order mark. Engines accept it, so kvatlas does."""

_T = TypeVar("_T")


class Write(Protocol):
    """Writes the body of a streamed response, piece by piece."""

    async def __call__(self, data: bytes) -> None:
        """Write a piece, and wait while the client is behind in reading."""

    def nowait(self, data: bytes) -> bool:
        """Write a piece without waiting. Return False if the client is behind in reading."""

    def end(self, data: bytes) -> None:
        """Write the last piece. The response is then complete even if its handler is cancelled."""


class Request(Struct):
    """An HTTP request whose body has arrived in full."""

    method: str
    path: str
    query: str
    headers: dict[str, str]
    """Names are in lower case, and the values of a repeated name are joined by commas."""
    body: bytes
    start_stream: Callable[[int, Headers], Write]
    """Begins a streamed response with a status and headers, which go out with the first piece.

    A handler that has called it returns None.
    """
    added_headers: Headers = ()
    """The headers that an outer app wants on a streamed response. Whoever starts one adds them."""


class Response(Struct):
    """An HTTP response that is sent in one piece."""

    status: int = 200
    body: bytes = b""
    headers: Headers = ()


Answer = Response | Coroutine[Any, Any, Response | None]
"""A handler returns this. A coroutine runs as a task, which is cancelled if the client leaves."""


class HttpError(Exception):
    """A request cannot be served. Each app gives the error the shape that its clients expect."""

    def __init__(
        self, status: int, message: str, code: str | None = None, headers: Headers = ()
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.headers = headers

    def __reduce__(self) -> tuple[Any, ...]:
        return HttpError, (self.status, self.message, self.code, self.headers)


def internal_error() -> HttpError:
    return HttpError(500, "kvatlas failed; its log has the cause", "internal_error")


def too_busy(reason: str) -> HttpError:
    return HttpError(429, reason, "too_many_requests", [("retry-after", "1")])


def shutting_down() -> HttpError:
    return HttpError(503, "the server is shutting down", "shutting_down", [("retry-after", "1")])


class App(Protocol):
    """Answers the requests that arrive on one port."""

    max_body_bytes: int

    def handle(self, request: Request) -> Answer: ...

    def refuse(self, error: HttpError) -> Response:
        """Return the response for an error from `handle`, or from reading the request."""


def json_response(value: Any, status: int = 200, headers: Headers = ()) -> Response:
    return Response(status, msgspec.json.encode(value), [*JSON, *headers] if headers else JSON)


def find_route(routes: Mapping[str, tuple[str, _T] | Mapping[str, _T]], request: Request) -> _T:
    """Return the handler for a request, or raise HttpError with the status 404 or 405.

    For each path, `routes` has either a pair of its only method and its handler, or a mapping from
    its methods to their handlers. The handler for GET also serves HEAD.
    """
    route = routes.get(request.path)
    if route is None:
        message = f"no such route; this port serves {', '.join(routes)}"
        raise HttpError(404, message, "unknown_route")
    if isinstance(route, tuple):
        method, handler = route
        if request.method == method:
            return handler
        route = {method: handler}
    if request.method in route:
        return route[request.method]
    if request.method == "HEAD" and "GET" in route:
        return route["GET"]
    message = f"{request.path} takes {' or '.join(route)}, not {request.method}"
    raise HttpError(405, message, "method_not_allowed", [("allow", ", ".join(route))])
