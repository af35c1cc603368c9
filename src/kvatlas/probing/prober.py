"""Sends probe requests to one server, and measures how much of each prompt was cached."""

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
import msgspec

from kvatlas.api import embeddings
from kvatlas.api.route import Route
from kvatlas.api.sse import event_data, split_events
from kvatlas.api.usage import read_usage
from kvatlas.clients.session import as_payload, describe_error
from kvatlas.probing.counters import HitCounterReader
from kvatlas.probing.variants import Body, ProbeIdentity, ProbeVariant

_POST_TIMEOUT = aiohttp.ClientTimeout(total=300, sock_connect=5)
_GET_TIMEOUT = aiohttp.ClientTimeout(total=5)
_MAX_RESPONSE_BYTES = 32 << 20
_MAX_ERROR_CHARACTERS = 240
_BUSY_STATUSES = (429, 503)
_BUSY_RETRIES = 3
_PROBE_CONTENT = re.compile(r"audit-\w+|(?:\b[a-zA-Z] ){8,}|resp_\w+")
"""Matches the salts, random texts and response ids of probes, which an engine's error may quote."""


class ProbeError(Exception):
    """A probe request has failed. `status` is the HTTP status, if the server answered."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def declined(self) -> bool:
        """Whether the server does not accept such requests, as opposed to having failed."""
        return self.status in (400, 403, 404, 405, 413, 415, 422, 501)


@dataclass
class ProbeBudget:
    """The requests and prompt tokens that probes may send, and how many they have sent.

    A request's tokens are estimated before it is sent, and corrected from its response.
    """

    max_requests: int
    max_tokens: int
    requests: int = 0
    tokens: int = 0

    def spend(self, tokens: int) -> None:
        """Count one request, or raise ProbeError if it would exceed the budget."""
        if self.requests >= self.max_requests or self.tokens + tokens > self.max_tokens:
            raise ProbeError("the budget of requests or tokens is spent")
        self.requests += 1
        self.tokens += tokens


class ProbeResult(NamedTuple):
    """What was measured of one probe request."""

    tokens: int | None
    """The prompt's length, if it is known."""
    cached: int | None
    """The cached tokens, from the response's usage or from the counters, if they are known."""
    seconds: float
    worker: str
    """The worker and rank that answered. Only a kvatlas gateway names them."""
    reported: bool
    """Whether `cached` comes from the response's usage."""


class Prober:
    """An HTTP client for probes of one server. A request that fails raises ProbeError.

    `metrics_urls` are the Prometheus pages of the engines behind the server. A request chooses one
    of the API `keys` by its index, and `headers` go with every request to the server.
    """

    def __init__(
        self,
        session: aiohttp.ClientSession,
        base_url: str,
        budget: ProbeBudget,
        metrics_urls: Sequence[str],
        keys: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.base_url = base_url
        self.budget = budget
        self.counters = HitCounterReader(self._scrape)
        self._session = session
        self._metrics_urls = metrics_urls
        self._keys = keys
        self._headers = dict(headers or {})

    async def measure(
        self,
        variant: ProbeVariant,
        caller: ProbeIdentity,
        text: str,
        *,
        counters: bool = False,
        ignore_usage: bool = False,
    ) -> ProbeResult:
        """Send `text` as `caller`, and measure the hit.

        With `counters`, the engine's counters give the hit if the response does not report it.
        With `ignore_usage` as well, the counters are used even if the response does report it.
        """
        previous_id = None
        if variant.is_follow_up:
            previous_id = await self.open_response(variant, caller, counters=counters)
        body = variant.body(caller, text, previous_id)

        async def send() -> ProbeResult:
            return (await self.post(variant.route, body, caller.key))[0]

        return await (self.counted(send, ignore_usage=ignore_usage) if counters else send())

    async def counted(
        self, send: Callable[[], Awaitable[ProbeResult]], *, ignore_usage: bool = False
    ) -> ProbeResult:
        """Send one request to this server. If it reports no hit, take that from the counters."""
        before = await self.counters.totals()
        result = await send()
        if before is None or (result.reported and not ignore_usage):
            return result
        rise = await self.counters.rise(before, result.tokens)
        if rise is None:
            return result._replace(cached=None, reported=False)
        return result._replace(tokens=rise.queried, cached=rise.hit, reported=False)

    async def embeds(self, model: str) -> bool:
        """Tell whether a model embeds. Raise ProbeError if the answer leaves that open."""
        try:
            await self.post(embeddings.ROUTE, {"model": model, "input": "Hi"}, 0)
        except ProbeError as error:
            if not error.declined:
                raise
            return error.status == 403  # A gateway has found that the model's embeddings leak.
        return True

    async def open_response(
        self, variant: ProbeVariant, caller: ProbeIdentity, *, counters: bool = False
    ) -> str:
        """Create a stored response for a follow-up to continue, and return its id."""
        before = await self.counters.totals() if counters else None
        result, response = await self.post(variant.route, variant.opening(caller), caller.key)
        if before is not None and not result.reported:
            # This request must be counted now, or its tokens would be added to the follow-up's.
            await self.counters.rise(before, result.tokens)
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return msgspec.json.decode(response, type=_StoredResponse).id
        raise ProbeError("the server's response has no id", 400)

    async def post(self, route: Route, body: Body, key: int) -> tuple[ProbeResult, bytes]:
        """Send a request within the budget, and return the measurement and the response's body.

        The request is repeated a few times while the server says that it is busy.
        """
        data = msgspec.json.encode(body)
        estimate = len(data)  # No tokenizer needs more than one token for each byte.
        for attempt in range(_BUSY_RETRIES + 1):
            self.budget.spend(estimate)
            started = time.perf_counter()
            status, response, headers = await self.call(route.path, data, key, route.sample_headers)
            seconds = time.perf_counter() - started
            if status == 200:
                break
            self.budget.tokens -= estimate
            if status not in _BUSY_STATUSES or attempt == _BUSY_RETRIES:
                message = f"{route.path} answered {status}"
                explanation = self._redacted_error(response)
                raise ProbeError(f"{message}: {explanation}" if explanation else message, status)
            await asyncio.sleep(0.25 * 2**attempt)
        result = _measure(route, response, headers, seconds)
        if result.tokens is not None:
            self.budget.tokens += result.tokens - estimate
        return result, response

    async def call(
        self,
        path: str,
        data: bytes | None,
        key: int,
        extra_headers: Mapping[str, str] | None = None,
    ) -> tuple[int, bytes, Mapping[str, str]]:
        """POST `data`, or GET if it is None. Return the response's status, body and headers."""
        headers = {"content-type": "application/json", **self._headers}
        if self._keys:
            headers["authorization"] = f"Bearer {self._keys[key]}"
        headers.update(extra_headers or {})
        try:
            async with self._session.request(
                "GET" if data is None else "POST",
                self.base_url + path,
                data=None if data is None else as_payload(data),
                headers=headers,
                allow_redirects=False,
                timeout=_GET_TIMEOUT if data is None else _POST_TIMEOUT,
            ) as response:
                return response.status, await _read_body(response), response.headers
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ProbeError(describe_error(error)) from None

    async def _scrape(self) -> bytes:
        """Return all metrics pages as one text, which is empty if any page is unreachable.

        No key is sent, since the pages may be on other servers than the one that the keys are for.
        """
        pages = []
        for url in self._metrics_urls:
            try:
                async with self._session.get(
                    url, timeout=_GET_TIMEOUT, allow_redirects=False
                ) as response:
                    pages.append(await _read_body(response) if response.status == 200 else b"")
            except (aiohttp.ClientError, TimeoutError):
                return b""
        return b"\n".join(pages)

    def _redacted_error(self, response: bytes) -> str:
        """Return a response's error message without secrets, prompts or control characters."""
        message = _error_message(response) or ""
        # A very short header value, such as a rank, is no secret and would match all over the text.
        header_values = [value for value in self._headers.values() if len(value) > 3]
        for secret in (*self._keys, *header_values):
            message = message.replace(secret, "KEY")
        message = _PROBE_CONTENT.sub("...", message)[:_MAX_ERROR_CHARACTERS]
        return "".join(char if char.isprintable() else " " for char in message)


class _StoredResponse(msgspec.Struct):
    id: str


def _measure(
    route: Route, response: bytes, headers: Mapping[str, str], seconds: float
) -> ProbeResult:
    """Read a response with status 200, streamed or not. Raise ProbeError if it ends in an error."""
    is_stream = "event-stream" in headers.get("content-type", "")
    chunks = [event_data(event) for event in split_events(response)] if is_stream else [response]
    # A stream may send `[DONE]` after its error.
    if any(_error_message(chunk) for chunk in chunks[-2:]):
        raise ProbeError(f"{route.path} failed after its answer had begun", 500)
    usages = [usage for usage in map(read_usage, chunks) if usage is not None]
    lengths = [usage.prompt_tokens or 0 for usage in usages]
    hits = [usage.cached_tokens for usage in usages if usage.cached_tokens is not None]
    return ProbeResult(
        tokens=max(lengths, default=0) or None,
        cached=max(hits, default=None),
        seconds=seconds,
        worker=headers.get("x-kvatlas-worker", "") + " " + headers.get("x-kvatlas-rank", ""),
        reported=bool(hits),
    )


def _error_message(response: bytes) -> str | None:
    """Return the message of a JSON error, in any of the shapes that the engines use."""
    if b'"error"' not in response and b'"detail"' not in response:
        return None
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        match msgspec.json.decode(response):
            case {"error": {"message": str(text)} | str(text)} | {"detail": str(text)}:
                return text
            case {"object": "error", "message": str(text)}:
                return text
    return None


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        if len(data) > _MAX_RESPONSE_BYTES:
            limit = _MAX_RESPONSE_BYTES >> 20
            raise aiohttp.ClientPayloadError(f"the server's response is larger than {limit} MiB")
    return bytes(data)
