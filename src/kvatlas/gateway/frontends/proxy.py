"""The HTTP proxy on the public port. It carries requests to workers, and their answers back.

An answer's bytes pass through unchanged. A stream's chunks go from the worker's socket to the
client's without waking a task.
"""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from urllib.parse import unquote

from kvatlas.api import ROUTES
from kvatlas.api.route import Route
from kvatlas.clients.upstream import UpstreamConnection, UpstreamError
from kvatlas.gateway.errors import unavailable, worker_failed
from kvatlas.gateway.pipeline import Pipeline
from kvatlas.gateway.request_context import Forward, RequestContext
from kvatlas.gateway.response_reader import ResponseReader
from kvatlas.gateway.retries import BUSY_STATUSES
from kvatlas.gateway.stored_responses import RESPONSE_ID
from kvatlas.gateway.transfers.attempt import TransferError
from kvatlas.web.http import (
    Answer,
    HttpError,
    Request,
    Response,
    find_route,
    json_response,
    shutting_down,
)
from kvatlas.web.openai import error_response, request_id_of

_Handler = Callable[[Request], Answer]
_ONE_MODEL = re.compile("/v1/models/(.+)")


class Proxy:
    """The app of the public port. Every route but `/health` and `/ready` needs the API key."""

    def __init__(self, pipeline: Pipeline, max_body_bytes: int) -> None:
        self.max_body_bytes = max_body_bytes
        self._pipeline = pipeline
        self.handlers: dict[str, dict[str, _Handler]] = {}
        self._routes_with_id: list[tuple[re.Pattern[str], Route]] = []
        for route in ROUTES.values():
            if route.kind == "stored":
                pattern = route.path.format(id=f"({RESPONSE_ID.pattern})")
                self._routes_with_id.append((re.compile(pattern, re.ASCII), route))
            else:
                self.handlers[route.path] = self._handlers_of(route, None)
        self.handlers["/v1/models"] = {"GET": partial(self._list_models, None)}
        self.handlers["/health"] = {"GET": lambda request: Response()}
        self.handlers["/ready"] = {"GET": self._ready}

    def handle(self, request: Request) -> Answer:
        handlers = self.handlers
        if request.path not in handlers:
            handlers = self._match_path_with_id(request.path) or handlers
        return find_route(handlers, request)(request)

    def refuse(self, error: HttpError, request_id: str | None = None) -> Response:
        self._pipeline.coordinator.count_refusal(error.code)
        return error_response(error, request_id)

    def _handlers_of(self, route: Route, response_id: str | None) -> dict[str, _Handler]:
        handler = partial(self._serve, route, response_id)
        return dict.fromkeys((route.method, *route.other_methods), handler)

    def _match_path_with_id(self, path: str) -> dict[str, dict[str, _Handler]] | None:
        for pattern, route in self._routes_with_id:
            if found := pattern.fullmatch(path):
                return {path: self._handlers_of(route, found[1])}
        if found := _ONE_MODEL.fullmatch(path):
            return {path: {"GET": partial(self._list_models, unquote(found[1]))}}
        return None

    def _ready(self, request: Request) -> Response:
        if self._pipeline.fleet.has_worker_up():
            return Response()
        return error_response(unavailable("no worker is up"), None)

    def _list_models(self, wanted: str | None, request: Request) -> Response:
        """Answer with the caller's models, or with the `wanted` one alone."""
        request_id = request_id_of(request)
        try:
            entries = self._pipeline.list_models(request, request_id)
            answer = (
                {"object": "list", "data": entries} if wanted is None else _entry(entries, wanted)
            )
        except HttpError as error:
            return self.refuse(error, request_id)
        return json_response(answer, 200, [("x-request-id", request_id)])

    async def _serve(
        self, route: Route, response_id: str | None, request: Request
    ) -> Response | None:
        """Serve one request. If the client leaves, this is cancelled, which ends the attempt."""
        request_id = request_id_of(request)
        try:
            with self._pipeline.begin(route, request, request_id, response_id) as context:
                await context.prepare()
                return await _try_workers(context, request)
        except HttpError as error:
            return self.refuse(error, request_id)


def _entry(entries: list[dict[str, object]], name: str) -> dict[str, object]:
    for entry in entries:
        if entry["id"] == name:
            return entry
    raise HttpError(404, f"the model {name[:200]!a} does not exist", "model_not_found")


async def _try_workers(context: RequestContext, request: Request) -> Response | None:
    response = None
    while forward := await context.next_attempt():
        try:
            if forward.transfer is None:
                response = await _attempt(context, forward, request)
            else:
                async with forward.transfer.guarding():
                    response = await _attempt(context, forward, request)
        except UpstreamError as error:
            context.on_failure(error)
            continue
        except TransferError as error:
            context.on_failed_transfer(error)
            continue
        if not await context.end_attempt():
            return response
    # No worker is left to try, so the client gets the last one's answer.
    assert response is not None
    has_advice = any(name == "retry-after" for name, _ in response.headers)
    if response.status in BUSY_STATUSES and not has_advice:
        response.headers = [*response.headers, ("retry-after", "1")]
    return response


async def _attempt(context: RequestContext, forward: Forward, request: Request) -> Response | None:
    """Send a request to one worker, and return its answer, or None once a stream is delivered.

    UpstreamError and TransferError are raised only while the client has been sent nothing.
    """
    with await forward.worker.connections.send(
        forward.method, forward.path_and_query, forward.headers, forward.body
    ) as upstream:
        reader = context.on_response(upstream.status, upstream.headers)
        if reader.is_stream:
            first_bytes = b""
            while not first_bytes and (chunk := await upstream.read_some()):
                first_bytes = reader.on_chunk(chunk)
            while (
                forward.transfer and reader.awaits_token and (chunk := await upstream.read_some())
            ):
                first_bytes += reader.on_chunk(chunk)
        else:
            first_bytes = await upstream.read()
            reader.on_body(first_bytes)
        if reader.is_error:
            await context.check_worker()
        if forward.transfer is not None:
            await forward.transfer.confirm(reader)
        if reader.opens_as_busy:  # The stream is held back whole, so that another worker is tried.
            first_bytes += reader.on_last_chunk(await upstream.read())
        if reader.opens_as_busy or not reader.is_stream:
            return Response(reader.status, first_bytes, reader.client_headers)
        context.drop_body()
        await _relay_stream(upstream, reader, request, first_bytes)
    return None


async def _relay_stream(
    upstream: UpstreamConnection, reader: ResponseReader, request: Request, first_events: bytes
) -> None:
    """Write a stream to the client in whole events. If it breaks, its last event is an error."""
    write = request.start_stream(reader.status, reader.client_headers)
    send = write.nowait
    read = reader.on_chunk
    try:
        if upstream.has_ended:  # The whole of a short stream then takes one write.
            write.end(first_events + reader.on_last_chunk(await upstream.read()))
            return
        send(first_events)
        while not await upstream.stream_to(lambda chunk: send(read(chunk))):
            await write(b"")  # The client is behind, so wait for it.
        write.end(reader.on_last_chunk(await upstream.read()))
    except UpstreamError as error:
        if not reader.has_ended:
            write.end(reader.interrupt(worker_failed(error)))
    except asyncio.CancelledError:
        # A client may leave at the last event. A client that is still there has met a shutdown.
        if not reader.has_ended:
            write.end(reader.interrupt(shutting_down()))
            raise
