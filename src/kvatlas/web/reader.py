"""Turns the bytes of one connection into whole requests, within limits. llhttp does the parsing."""

import logging
from collections import deque
from collections.abc import Callable

import httptools
from msgspec import Struct

from kvatlas.web.http import Headers, HttpError, Request, Write, too_busy

_log = logging.getLogger(__name__)
MAX_HEAD_BYTES = 64 << 10
_SMALL_BODY_BYTES = 256 << 10


class UploadBudget:
    """The memory that the unfinished request bodies of a whole server may take.

    Small bodies are not charged, so large uploads cannot keep ordinary requests out.
    """

    def __init__(self, max_body_bytes: int) -> None:
        self.free_bytes = max(16 * max_body_bytes, 1 << 28)

    def charge(self, piece_bytes: int, body_bytes: int) -> int:
        """Take in a piece that brings a body to this size. Return the bytes to give back later.

        HttpError is raised if there is no room.
        """
        if body_bytes <= _SMALL_BODY_BYTES:
            return 0
        if piece_bytes > self.free_bytes:
            raise too_busy("too many large requests are arriving at once")
        self.free_bytes -= piece_bytes
        return piece_bytes


class ReceivedRequest(Struct):
    """A whole request, with what the connection must know to frame the response."""

    request: Request
    keep_alive: bool
    accepts_chunked: bool


class RequestReader:
    """Parses a connection's input, and appends each request or error to `ready`.

    After an error, the start of the next request is unknown, so all further input is dropped.
    The parser calls the methods whose names begin with `on_`.
    """

    # The parser looks these up for each connection, and a missing one would cost an exception.
    on_status = on_chunk_header = on_chunk_complete = None

    def __init__(
        self,
        max_body_bytes: int,
        upload_budget: UploadBudget,
        start_stream: Callable[[int, Headers], Write],
    ) -> None:
        self.ready: deque[ReceivedRequest | HttpError] = deque()
        self.awaits_continue = False
        """The client will not send its body until it gets `100 Continue`."""
        self._closed = False
        self._max_body_bytes = max_body_bytes
        self._start_stream = start_stream
        self._parser = httptools.HttpRequestParser(self)
        self._upload_budget = upload_budget
        self._charged_bytes = 0
        self._reset()

    def _reset(self) -> None:
        """Forget the current request, and give back its share of the upload budget."""
        self._upload_budget.free_bytes += self._charged_bytes
        self._charged_bytes = 0
        self.in_request = False
        """A request has begun to arrive, and is not complete yet."""
        self._target = b""
        self._headers: dict[str, str] = {}
        self._chunks: list[bytes] = []
        self._body_bytes = 0
        self._head_bytes = 0
        self._unparsed_bytes = 0

    def feed(self, data: bytes) -> None:
        while not self._closed:
            # The parser buffers an unfinished header without a callback, so input is counted here.
            self._unparsed_bytes += len(data)
            try:
                self._parser.feed_data(data)
                if self._unparsed_bytes > MAX_HEAD_BYTES:
                    raise _head_too_large()
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                cause = error.__context__  # The parser wraps what a callback raises.
                if isinstance(cause, MemoryError):
                    cause = out_of_memory()
                self.refuse(cause if isinstance(cause, HttpError) else _bad_request(str(error)))
            except HttpError as error:
                self.refuse(error)

    def close(self) -> None:
        """Drop what has been read, and all further input."""
        self._closed = True
        self.awaits_continue = False
        self.ready.clear()
        self._reset()

    def detach(self) -> None:
        """Close the reader, and break its reference cycles so that its memory is reused at once."""
        self.close()
        del self._parser, self._start_stream

    def refuse(self, error: HttpError) -> None:
        """Answer with this error after the requests that are ready, and drop all further input."""
        self.ready.append(error)
        self._closed = True
        self.awaits_continue = False
        self._reset()

    def _decline_upgrade(self) -> bytes:
        """Start a new parser, and return the current head without `Upgrade` to be parsed again.

        Java's client offers h2c on every request, and the parser then stops before the body.
        """
        method = self._parser.get_method()
        version = self._parser.get_http_version().encode()
        offer = self._headers.pop("upgrade", None)
        if offer is None or method == b"CONNECT":
            self.refuse(_bad_request("this server is not a proxy"))
            return b""
        fields = "".join(f"{name}: {value}\r\n" for name, value in self._headers.items())
        head = b"%s %s HTTP/%s\r\n%s\r\n" % (method, self._target, version, fields.encode())
        self._parser = httptools.HttpRequestParser(self)
        self._reset()
        return head

    def on_message_begin(self) -> None:
        self.in_request = True

    def on_url(self, piece: bytes) -> None:
        self._target += piece
        self._head_bytes += len(piece)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + 4
        if self._head_bytes > MAX_HEAD_BYTES:
            raise _head_too_large()
        key = name.decode().lower()
        text = value.decode("utf-8", "replace").rstrip()
        self._headers[key] = f"{self._headers[key]}, {text}" if key in self._headers else text

    def on_headers_complete(self) -> None:
        self._unparsed_bytes = 0
        if int(self._headers.get("content-length", 0)) > self._max_body_bytes:
            raise body_too_large(self._max_body_bytes)
        self.awaits_continue = self._headers.get("expect", "").lower() == "100-continue"

    def on_body(self, chunk: bytes) -> None:
        self._unparsed_bytes = 0
        self._body_bytes += len(chunk)
        if self._body_bytes > self._max_body_bytes:
            raise body_too_large(self._max_body_bytes)
        self._charged_bytes += self._upload_budget.charge(len(chunk), self._body_bytes)
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return  # `_decline_upgrade` takes the request from here.
        path, _, query = self._target.decode("utf-8", "replace").partition("?")
        method = parser.get_method().decode()
        body = b"".join(self._chunks)
        request = Request(method, path, query, self._headers, body, self._start_stream)
        is_http_11 = parser.get_http_version() == "1.1"
        keep_alive = parser.should_keep_alive() if is_http_11 else False
        self.ready.append(ReceivedRequest(request, keep_alive, is_http_11))
        self.awaits_continue = False
        self._reset()


def out_of_memory() -> HttpError:
    """Log that a request is refused for lack of memory, and return the error for its client."""
    _log.error("a request is refused, because the process has run out of memory")
    return too_busy("kvatlas has run out of memory")


def _head_too_large() -> HttpError:
    message = f"the headers are over the limit of {MAX_HEAD_BYTES} bytes"
    return HttpError(431, message, "bad_request")


def _bad_request(reason: str) -> HttpError:
    return HttpError(400, f"the request is not valid HTTP/1.1: {reason}", "bad_request")


def body_too_large(max_body_bytes: int) -> HttpError:
    message = f"the request body is over the limit of {max_body_bytes} bytes"
    return HttpError(413, message, "body_too_large")
