"""One ext_proc stream, in terms of the HTTP request and the response that it stands for."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from grpc import aio

from kvatlas.gateway.frontends.picker import messages
from kvatlas.web.http import Headers, HttpError, Request, Response
from kvatlas.web.reader import UploadBudget, body_too_large

DESTINATION = "x-gateway-destination-endpoint"
PIECE_BYTES = 62_000
"""Some proxies refuse a piece of over 64 KB."""

_LOAD_BALANCER = "envoy.lb"
_SUBSET_HINT = "envoy.lb.subset_hint"
_WRONG_MODES = (
    "Envoy's ext_proc filter needs request_header_mode SEND, request_body_mode "
    "FULL_DUPLEX_STREAMED, response_body_mode FULL_DUPLEX_STREAMED or NONE, and no "
    "observability_mode"
)


class StreamClosedError(Exception):
    """Envoy has closed the stream, because the answer has ended or the client has left."""


class PickerRequest(Request, kw_only=True):
    stream: "ProcessingStream"
    subset: list[str] | None
    """The addresses to which Envoy limits the choice, with or without ports."""


class ResponseHead(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    served_by: str | None
    """The address of the worker that has answered, if Envoy says so."""


class ProcessingStream:
    """Any method that reads raises StreamClosedError once Envoy has closed the stream."""

    def __init__(self, call: aio.ServicerContext[Any, Any]) -> None:
        self.has_response_bodies = True
        """Envoy sends the response's body here, and passes on only what it gets back."""
        self.has_response_ended = False
        self.has_answered = False
        """The client has been sent a status, so no other can follow."""
        self._call = call
        self._has_request_body = False
        self._has_trailers = False
        self._has_response_body = False
        self._reading_ahead: asyncio.Task[Any] | None = None

    async def read_request(self, max_body_bytes: int, budget: UploadBudget) -> PickerRequest:
        """Return the whole request, or raise HttpError."""
        first = await self._read()
        self._check_modes(first)
        headers: dict[str, str] = {}
        for name, value in _headers_of(first.request_headers):
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        path, _, query = headers.get(":path", "").partition("?")
        method = headers.get(":method", "")
        body = b""
        if not first.request_headers.end_of_stream:
            self._has_request_body = True
            body = await self._read_body(max_body_bytes, budget)
        return PickerRequest(
            method,
            path,
            query,
            {name: value for name, value in headers.items() if not name.startswith(":")},
            body,
            _no_stream_of_our_own,
            stream=self,
            subset=_addresses(_metadata(first, _SUBSET_HINT, f"{DESTINATION}-subset")),
        )

    def read_ahead(self) -> asyncio.Task[Any]:
        """Return a task that ends when Envoy next has something to say, or closes the stream."""
        self._reading_ahead = asyncio.create_task(self._read_after_request())
        return self._reading_ahead

    async def send_request(
        self,
        destinations: list[str],
        changed: Mapping[str, str],
        removed: Iterable[str],
        body: bytes,
    ) -> None:
        """Tell Envoy where the request goes, how its headers change, and what its body is."""
        destination = ",".join(destinations)
        message = messages.ProcessingResponse()
        mutation = message.request_headers.response.header_mutation
        _mutate(mutation, [*changed.items(), (DESTINATION, destination)], removed)
        namespace = message.dynamic_metadata.fields[_LOAD_BALANCER].struct_value
        namespace.fields[DESTINATION].string_value = destination
        await self._call.write(message)
        if self._has_request_body:
            await self._send_body("request", body, is_last=True)

    async def read_response_head(self) -> ResponseHead:
        message = await self._next()
        self._has_response_body = not message.response_headers.end_of_stream
        self.has_response_ended = not self._has_response_body
        headers = list(_headers_of(message.response_headers))
        served_by = _addresses(_metadata(message, _LOAD_BALANCER, f"{DESTINATION}-served"))
        return ResponseHead(
            int(dict(headers)[":status"]),
            [header for header in headers if not header[0].startswith(":")],
            served_by[-1] if served_by else None,
        )

    async def read_response_piece(self) -> bytes:
        """Return the next piece of the response's body, and set `has_response_ended`."""
        message = await self._read_after_request()
        self._has_trailers = message.HasField("response_trailers")
        self.has_response_ended = self._has_trailers or message.response_body.end_of_stream
        body: bytes = message.response_body.body
        return body

    async def send_response_head(self, added: Headers, removed: Iterable[str]) -> None:
        message = messages.ProcessingResponse()
        _mutate(message.response_headers.response.header_mutation, added, removed)
        self.has_answered = True
        await self._call.write(message)

    async def send_response_piece(self, data: bytes) -> None:
        """Return a piece of the response's body. After its end, this piece must be the last."""
        if self._has_response_body and (data or self.has_response_ended):
            await self._send_body("response", data, is_last=self.has_response_ended)

    async def answer(self, response: Response) -> None:
        """Have Envoy answer the client itself, in place of any worker."""
        message = messages.ProcessingResponse()
        message.immediate_response.status.code = response.status
        message.immediate_response.body = response.body
        _mutate(message.immediate_response.headers, response.headers, ())
        self.has_answered = True
        await self._call.write(message)

    async def wait_until_closed(self) -> None:
        """Wait for Envoy to close the stream. Trailers are all that still needs an answer."""
        try:
            while True:
                if (await self._next()).HasField("response_trailers"):
                    await self._call.write(messages.ProcessingResponse(response_trailers={}))
        except StreamClosedError:
            return

    def close(self) -> None:
        task = self._reading_ahead
        if task is not None and not task.cancel() and not task.cancelled():
            task.exception()  # Nobody else will look at it.

    def _check_modes(self, first: Any) -> None:
        is_usable = first.HasField("request_headers") and not first.observability_mode
        if first.HasField("protocol_config"):  # Envoy before 1.34 does not send it.
            response_mode = first.protocol_config.response_body_mode
            self.has_response_bodies = response_mode == messages.FULL_DUPLEX_STREAMED
            is_usable &= first.protocol_config.request_body_mode == messages.FULL_DUPLEX_STREAMED
            is_usable &= self.has_response_bodies or response_mode == messages.NO_BODY
        if not is_usable:
            raise HttpError(500, _WRONG_MODES, "picker_misconfigured")

    async def _read_body(self, max_body_bytes: int, budget: UploadBudget) -> bytes:
        pieces = []
        size = charged = 0
        try:
            while True:
                message = await self._read()
                if message.HasField("response_headers"):  # Envoy has given up on the client.
                    raise HttpError(
                        408, "the request's body has not arrived in full", "bad_request"
                    )
                pieces.append(message.request_body.body)
                size += len(pieces[-1])
                if size > max_body_bytes:
                    raise body_too_large(max_body_bytes)
                charged += budget.charge(len(pieces[-1]), size)
                self._has_trailers = message.HasField("request_trailers")
                if self._has_trailers or message.request_body.end_of_stream:
                    return b"".join(pieces)
        finally:
            budget.free_bytes += charged

    async def _send_body(self, side: str, data: bytes, *, is_last: bool) -> None:
        """Send a body's bytes in pieces. If trailers have ended the body, they end it here too."""
        has_trailers = is_last and self._has_trailers
        for start in range(0, max(len(data), 1), PIECE_BYTES):
            message = messages.ProcessingResponse()
            piece = getattr(message, f"{side}_body").response.body_mutation.streamed_response
            piece.body = data[start : start + PIECE_BYTES]
            piece.end_of_stream = is_last and not has_trailers and start + PIECE_BYTES >= len(data)
            await self._call.write(message)
        if has_trailers:
            self._has_trailers = False
            await self._call.write(messages.ProcessingResponse(**{f"{side}_trailers": {}}))

    async def _next(self) -> Any:
        if self._reading_ahead is None:
            return await self._read_after_request()
        try:
            return await self._reading_ahead
        finally:
            self._reading_ahead = None

    async def _read_after_request(self) -> Any:
        """Skip the pieces of the request that some versions of Envoy repeat after its end."""
        while (message := await self._read()).WhichOneof("kind").startswith("request"):
            pass
        return message

    async def _read(self) -> Any:
        message = await self._call.read()
        if message is aio.EOF:
            raise StreamClosedError
        return message


def _no_stream_of_our_own(status: int, headers: Headers) -> NoReturn:
    raise RuntimeError("Envoy carries the streams, and the picker cannot start one")


def _headers_of(message: Any) -> Iterable[tuple[str, str]]:
    for header in message.headers.headers:
        yield header.key.lower(), (header.raw_value or header.value).decode("utf-8", "replace")


def _mutate(mutation: Any, changed: Headers, removed: Iterable[str]) -> None:
    mutation.remove_headers.extend(removed)
    for name, value in changed:
        option = mutation.set_headers.add(append_action=messages.OVERWRITE_IF_EXISTS_OR_ADD)
        option.header.key = name
        option.header.raw_value = value.encode("utf-8", "surrogateescape")
    mutation.SetInParent()


def _metadata(message: Any, namespace: str, key: str) -> Any:
    for entry in message.metadata_context.filter_metadata:
        if entry.key == namespace and key in entry.value.fields:
            return entry.value.fields[key]
    return None


def _addresses(value: Any) -> list[str] | None:
    """Read a list of addresses, which may also be one string with commas."""
    if value is None:
        return None
    texts = [value.string_value, *(item.string_value for item in value.list_value.values)]
    return [address.strip() for address in ",".join(texts).split(",") if address.strip()]
