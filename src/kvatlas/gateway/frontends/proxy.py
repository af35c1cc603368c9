"""The HTTP proxy on the public port. It carries requests to workers, and their answers back.

An answer's bytes pass through unchanged. A stream's chunks go from the worker's socket to the
client's without waking a task.
"""

import asyncio

from kvatlas.clients.upstream import UpstreamConnection, UpstreamError
from kvatlas.gateway.errors import worker_failed
from kvatlas.gateway.request_context import Forward, RequestContext
from kvatlas.gateway.response_reader import ResponseReader
from kvatlas.gateway.retries import BUSY_STATUSES
from kvatlas.gateway.transfers.attempt import TransferError
from kvatlas.web.http import (
    Request,
    Response,
    shutting_down,
)


async def relay(context: RequestContext, request: Request) -> Response | None:
    """Try workers until one serves a request. This is the proxy's `Deliver`."""
    await context.prepare()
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
    write = request.start_stream(reader.status, [*reader.client_headers, *request.added_headers])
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
