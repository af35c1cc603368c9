"""Requests, responses and errors, as handlers see them."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec import Struct

Headers = Sequence[tuple[str, str]]

JSON: Headers = (("content-type", "application/json"),)
BOM = b"\xef\xbb\xbf"
"""Some editors put it before a file's JSON. Engines accept it, so we do."""

_T = TypeVar("_T")


class Write(Protocol):
    """Takes the pieces of an answer's body."""

    async def __call__(self, data: bytes) -> None:
        """Waits while the client is behind."""

    def nowait(self, data: bytes) -> bool:
        """Returns whether the client keeps up."""

    def end(self, data: bytes) -> None:
        """The last piece. The answer is then whole, even if its handler is cancelled."""


class Request(Struct):
    method: str
    path: str
    query: str
    headers: dict[str, str]
    """Names are in lower case, and the values of a repeated name are joined."""
    body: bytes
    start_stream: Callable[[int, Headers], Write]
    """Send a status and headers with the first piece of the body. The handler returns None."""


class Response(Struct):
    status: int = 200
    body: bytes = b""
    headers: Headers = ()


Answer = Response | Coroutine[Any, Any, Response | None]
"""A coroutine runs as a task, which is cancelled if the client leaves."""


class HttpError(Exception):
    """A request that cannot be served. Each server gives it the shape that its clients expect."""

    def __init__(
        self, status: int, message: str, code: str | None = None, headers: Headers = ()
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.headers = status, message, code, headers


def shutting_down() -> HttpError:
    return HttpError(503, "the server is shutting down", "shutting_down", [("retry-after", "1")])


class App(Protocol):
    max_body_bytes: int

    def handle(self, request: Request) -> Answer: ...

    def refuse(self, error: HttpError) -> Response:
        """The answer to an HttpError, from `handle` or from reading the request."""


def json_response(value: Any, status: int = 200, headers: Headers = ()) -> Response:
    return Response(status, msgspec.json.encode(value), [*JSON, *headers] if headers else JSON)


def find_route(routes: Mapping[str, tuple[str, _T]], request: Request) -> _T:
    """`routes` gives each path's method and what serves it."""
    if (route := routes.get(request.path)) is None:
        raise HttpError(
            404, f"no such route; this port serves {', '.join(routes)}", "unknown_route"
        )
    method, target = route
    if request.method != method and (request.method, method) != ("HEAD", "GET"):
        message = f"{request.path} takes {method}, not {request.method}"
        raise HttpError(405, message, "method_not_allowed", [("allow", method)])
    return target
