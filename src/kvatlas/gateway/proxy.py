"""Passing a request to a worker, and its answer back, with their bytes intact."""

from collections.abc import Callable, Iterable

import aiohttp
import msgspec

from kvatlas.engines.session import describe
from kvatlas.engines.usage import Usage, read_usage
from kvatlas.web.http import HttpError, Request, Response, Write
from kvatlas.web.openai import error_body
from kvatlas.web.sse import EventBuffer, event_data, split_events

_ONE_HOP = {
    "connection",
    "content-length",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
}
_NOT_UPSTREAM = _ONE_HOP | {"accept-encoding", "expect", "host", "http2-settings"}
_NOT_DOWNSTREAM = _ONE_HOP | {
    "x-kvatlas-predicted-tokens",
    "x-kvatlas-rank",
    "x-kvatlas-worker",
    "x-request-id",
}


def upstream_headers(headers: dict[str, str], request_id: str) -> dict[str, str]:
    named = {name.strip() for name in headers.get("connection", "").lower().split(",")}
    kept = {k: v for k, v in headers.items() if k not in _NOT_UPSTREAM and k not in named}
    if "json" not in kept.get("content-type", "").lower():  # curl -d says that it sends a form
        kept["content-type"] = "application/json"
    return {**kept, "x-request-id": request_id}


def downstream_headers(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers if name.lower() not in _NOT_DOWNSTREAM]


def broken(error: Exception) -> HttpError:
    return HttpError(502, f"the worker's connection failed: {describe(error)}", "worker_failed")


async def relay(
    request: Request,
    upstream: aiohttp.ClientResponse,
    ours: list[tuple[str, str]],
    on_data: Callable[[], None] = lambda: None,
    withhold_usage: bool = False,
) -> tuple[Response | None, Usage | None]:
    """A stream is written here, and any other answer returned."""
    headers = [*downstream_headers(upstream.headers.items()), *ours]
    if upstream.content_type != "text/event-stream":
        response = Response(upstream.status, await upstream.read(), headers)
        return response, read_usage(response.body)
    write, named = (
        request.start_stream(upstream.status, headers),
        not request.path.endswith("completions"),
    )
    return None, await _relay_stream(
        upstream, write, on_data, withhold_usage=withhold_usage, named_events=named
    )


async def _relay_stream(
    upstream: aiohttp.ClientResponse,
    write: Write,
    on_data: Callable[[], None],
    *,
    withhold_usage: bool,
    named_events: bool,
) -> Usage | None:
    """Pass whole events on as they come. If the worker breaks off, end with an error event."""
    buffer, usage = EventBuffer(), None
    try:
        while chunk := await upstream.content.readany():
            events = buffer.complete(chunk)
            if b"data:" in events:  # not just a comment that keeps the connection alive
                on_data()
            if b'"usage"' in events:
                kept = []
                for event in split_events(events):
                    found = read_usage(event_data(event))
                    usage = found or usage
                    if not (withhold_usage and found and found.alone):
                        kept.append(event)
                events = b"".join(kept)
            await write(events)
    except aiohttp.ClientError as error:
        name, kind = (b"event: error\n", {"type": "error"}) if named_events else (b"", {})
        await write(name + b"data: %s\n\n" % msgspec.json.encode(kind | error_body(broken(error))))
    else:
        await write(buffer.rest())
    return usage
