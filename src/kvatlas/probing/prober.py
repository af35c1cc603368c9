"""Sending one request, and seeing how much of it was cached."""

import asyncio
import contextlib
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
import msgspec

from kvatlas.api.route import Route
from kvatlas.api.sse import event_data, split_events
from kvatlas.api.usage import read_usage
from kvatlas.clients.session import as_payload, describe_error
from kvatlas.probing.counters import Counters
from kvatlas.probing.variants import Body, ProbeIdentity, ProbeVariant

_TIMEOUT = aiohttp.ClientTimeout(total=300, sock_connect=5)
_SCRAPE_TIMEOUT = aiohttp.ClientTimeout(total=5)
_MAX_ANSWER_BYTES = 32 << 20
_BUSY_RETRIES = 3
_OURS = re.compile(r"audit-\w+|(?:\b[a-zA-Z] ){8,}|resp_\w+")


class ProbeError(Exception):
    """`status` is the server's answer, if it gave one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def declined(self) -> bool:
        """Whether the server does not take such a request, as against having failed."""
        return self.status in (400, 403, 404, 405, 413, 415, 422, 501)


@dataclass
class Budget:
    """Tokens are estimated before a request, and corrected by its answer."""

    max_requests: int
    max_tokens: int
    requests: int = 0
    tokens: int = 0

    def spend(self, tokens: int) -> None:
        if self.requests >= self.max_requests or self.tokens + tokens > self.max_tokens:
            raise ProbeError("the budget of requests or tokens is spent")
        self.requests, self.tokens = self.requests + 1, self.tokens + tokens


class Sample(NamedTuple):
    tokens: int | None
    cached: int | None
    """By the answer's usage, or by the counters if those were asked for."""
    seconds: float
    worker: str
    """With its rank, as far as a kvatlas gateway has said."""
    reported: bool
    """Whether the answer itself had `cached`."""


class Prober:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        base_url: str,
        budget: Budget,
        metrics_urls: Sequence[str],
        keys: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.base_url, self.budget, self.counters = base_url, budget, Counters(self._scrape)
        self._session, self._metrics_urls = session, metrics_urls
        self._keys, self._headers = keys, dict(headers or {})

    async def sample(
        self,
        entry: ProbeVariant,
        caller: ProbeIdentity,
        text: str,
        *,
        counters: bool = False,
        despite_usage: bool = False,
    ) -> Sample:
        """Raises ProbeError."""
        previous = (
            await self.open_response(entry, caller, counters=counters)
            if entry.is_follow_up
            else None
        )
        before = await self.counters.totals() if counters else None
        sample, _ = await self.post(entry.route, entry.body(caller, text, previous), caller.key)
        if before is None or (sample.cached is not None and not despite_usage):
            return sample
        rise = await self.counters.rise(before, sample.tokens)
        if rise is None:
            return sample._replace(cached=None, reported=False)
        return sample._replace(tokens=rise.queried, cached=rise.hit, reported=False)

    async def open_response(
        self, entry: ProbeVariant, caller: ProbeIdentity, *, counters: bool = False
    ) -> str:
        """The id of a new stored response."""
        before = await self.counters.totals() if counters else None
        sample, answer = await self.post(entry.route, entry.opening(caller), caller.key)
        if before is not None and sample.cached is None:
            await self.counters.rise(before, sample.tokens)  # or it would blur the follow-up's
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return msgspec.json.decode(answer, type=_Stored).id
        raise ProbeError("its response has no id", 400)

    async def post(self, route: Route, body: Body, key: int) -> tuple[Sample, bytes]:
        data = msgspec.json.encode(body)
        for attempt in range(_BUSY_RETRIES + 1):
            self.budget.spend(len(data))  # no tokenizer needs more than one for each byte
            began = time.perf_counter()
            status, answer, headers = await self.call(route.path, data, key, route.sample_headers)
            seconds = time.perf_counter() - began
            if status != 200:
                self.budget.tokens -= len(data)
            if status not in (429, 503) or attempt == _BUSY_RETRIES:
                break
            await asyncio.sleep(0.25 * 2**attempt)
        if status != 200:
            raise ProbeError(f"{route.path} answered {status}{self._explanation(answer)}", status)
        is_stream = "event-stream" in headers.get("content-type", "")
        chunks = [*map(event_data, split_events(answer))] if is_stream else [answer]
        if any(_error_of(chunk) for chunk in chunks[-2:]):
            raise ProbeError(f"{route.path} failed after its answer had begun", 500)
        usages = [usage for chunk in chunks if (usage := read_usage(chunk))]
        tokens = max((usage.prompt_tokens or 0 for usage in usages), default=0) or None
        cached = max((u.cached_tokens for u in usages if u.cached_tokens is not None), default=None)
        where = headers.get("x-kvatlas-worker", "") + " " + headers.get("x-kvatlas-rank", "")
        self.budget.tokens += (tokens or len(data)) - len(data)
        return Sample(tokens, cached, seconds, where, cached is not None), answer

    async def call(
        self,
        path: str,
        data: bytes | None,
        key: int,
        extra_headers: Mapping[str, str] | None = None,
    ) -> tuple[int, bytes, Mapping[str, str]]:
        headers = {"content-type": "application/json", **self._headers}
        if self._keys:
            headers["authorization"] = f"Bearer {self._keys[key]}"
        headers.update(extra_headers or {})
        method, payload = ("GET", None) if data is None else ("POST", as_payload(data))
        try:
            async with self._session.request(
                method,
                self.base_url + path,
                data=payload,
                headers=headers,
                allow_redirects=False,
                timeout=_SCRAPE_TIMEOUT if data is None else _TIMEOUT,
            ) as response:
                return response.status, await _read(response), response.headers
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ProbeError(describe_error(error)) from None

    async def _scrape(self) -> bytes:
        """Keys are sent only to the server that they are for."""
        pages = []
        for url in self._metrics_urls:
            try:
                async with self._session.get(
                    url, timeout=_SCRAPE_TIMEOUT, allow_redirects=False
                ) as response:
                    pages.append(await _read(response) if response.status == 200 else b"")
            except (aiohttp.ClientError, TimeoutError):
                return b""
        return b"\n".join(pages)

    def _explanation(self, answer: bytes) -> str:
        text = _error_of(answer) or ""
        for key in (*self._keys, *(one for one in self._headers.values() if len(one) > 3)):
            text = text.replace(key, "KEY")
        text = _OURS.sub("...", text)  # an engine may quote the request
        text = "".join(c if c.isprintable() else " " for c in text[:240])
        return text and f": {text}"


class _Stored(msgspec.Struct):
    id: str


def _error_of(answer: bytes) -> str | None:
    if b'"error"' not in answer and b'"detail"' not in answer:
        return None
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        match msgspec.json.decode(answer):
            case {"error": {"message": str(text)} | str(text)} | {"detail": str(text)}:
                return text
            case {"object": "error", "message": str(text)}:
                return text
    return None


async def _read(response: aiohttp.ClientResponse) -> bytes:
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        if len(data) > _MAX_ANSWER_BYTES:
            raise aiohttp.ClientPayloadError(f"its answer has over {_MAX_ANSWER_BYTES >> 20} MiB")
    return bytes(data)
