"""The bytes of one connection to whole requests, within limits. llhttp does the parsing."""

from collections import deque
from collections.abc import Callable

import httptools
from msgspec import Struct

from kvatlas.web.http import Headers, HttpError, Request, Write

MAX_HEAD_BYTES = 64 << 10
_SMALL_BYTES = 256 << 10


class Uploads:
    """Room for all of a server's unfinished bodies. Small ones need none, and so always get in."""

    def __init__(self, max_body_bytes: int) -> None:
        self.free = max(16 * max_body_bytes, 1 << 28)


class Incoming(Struct):
    request: Request
    keep_alive: bool
    chunked: bool
    """Whether the client can take a chunked answer."""


class RequestReader:
    """Fills `ready`. After an error there, the rest of the input means nothing and is dropped."""

    def __init__(
        self, max_body_bytes: int, uploads: Uploads, start_stream: Callable[[int, Headers], Write]
    ) -> None:
        self.ready: deque[Incoming | HttpError] = deque()
        self.awaits_continue = False
        """The client will send its body only once it is told to."""
        self.failed = False
        self._limit, self._start_stream = max_body_bytes, start_stream
        self._parser = httptools.HttpRequestParser(self)
        self._uploads, self._charged = uploads, 0
        self._reset()

    def _reset(self) -> None:
        self._uploads.free, self._charged = self._uploads.free + self._charged, 0
        self.midway = False
        """A request has begun to arrive."""
        self._target = b""
        self._headers: dict[str, str] = {}
        self._chunks: list[bytes] = []
        self._size = self._head_size = self._unparsed = 0

    def feed(self, data: bytes) -> None:
        if self.failed:
            return
        # The parser holds on to an unfinished header, so what yields no callback is bounded too.
        self._unparsed += len(data)
        try:
            self._parser.feed_data(data)
            if self._unparsed > MAX_HEAD_BYTES:
                raise _head_too_large()
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._fail(cause if isinstance(cause, HttpError) else _bad_request(str(error)))
        except HttpError as error:
            self._fail(error)

    def close(self) -> None:
        """Drop what has been read, and all further input."""
        self.failed = True
        self.ready.clear()
        self._reset()

    def _fail(self, error: HttpError) -> None:
        self.ready.append(error)
        self.failed, self.awaits_continue = True, False
        self._reset()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers h2c on every request, and the parser then stops before the body."""
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        if self._headers.pop("upgrade", None) is None or method == b"CONNECT":
            self._fail(_bad_request("this is not a proxy"))
            return
        fields = "".join(f"{name}: {value}\r\n" for name, value in self._headers.items())
        head = b"%s %s HTTP/%s\r\n%s\r\n" % (method, self._target, version, fields.encode())
        self._parser = httptools.HttpRequestParser(self)
        self._reset()
        self.feed(head + rest)

    def on_message_begin(self) -> None:
        self.midway = True

    def on_url(self, piece: bytes) -> None:
        self._target += piece
        self._head_size += len(piece)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_size += len(name) + len(value) + 4
        if self._head_size > MAX_HEAD_BYTES:
            raise _head_too_large()
        key, text = name.decode().lower(), value.decode("utf-8", "replace").rstrip()
        self._headers[key] = f"{self._headers[key]}, {text}" if key in self._headers else text

    def on_headers_complete(self) -> None:
        self._unparsed = 0
        if int(self._headers.get("content-length", 0)) > self._limit:
            raise self._body_too_large()
        self.awaits_continue = self._headers.get("expect", "").lower() == "100-continue"

    def on_body(self, chunk: bytes) -> None:
        self._unparsed = 0
        self._size += len(chunk)
        if self._size > self._limit:
            raise self._body_too_large()
        if self._size > _SMALL_BYTES:
            self._uploads.free -= len(chunk)
            self._charged += len(chunk)
            if self._uploads.free < 0:
                message = "too many large requests are arriving at once"
                raise HttpError(429, message, "too_many_requests", [("retry-after", "1")])
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        path, _, query = self._target.decode("utf-8", "replace").partition("?")
        method, body = parser.get_method().decode(), b"".join(self._chunks)
        request = Request(method, path, query, self._headers, body, self._start_stream)
        modern = parser.get_http_version() == "1.1"
        self.ready.append(Incoming(request, modern and parser.should_keep_alive(), modern))
        self.awaits_continue = False
        self._reset()

    def _body_too_large(self) -> HttpError:
        message = f"the request body is over the limit of {self._limit} bytes"
        return HttpError(413, message, "body_too_large")


def _head_too_large() -> HttpError:
    return HttpError(
        431, f"the headers are over the limit of {MAX_HEAD_BYTES} bytes", "bad_request"
    )


def _bad_request(why: str) -> HttpError:
    return HttpError(400, f"the request is not valid HTTP/1.1: {why}", "bad_request")
