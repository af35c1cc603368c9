"""Carrying out a stream's fetches: ZMQ replay, and `/kv_recover`."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import zmq
import zmq.asyncio

from kvatlas.clients.credentials import ANONYMOUS, Credentials
from kvatlas.clients.session import describe_error, new_session
from kvatlas.events.model import MalformedError
from kvatlas.feeds.endpoint import Endpoint, Side
from kvatlas.feeds.sockets import MAX_MESSAGE_BYTES, context
from kvatlas.feeds.time_slicing import SLICE_SECONDS, turn
from kvatlas.index.recovery.readers import RecoverReader
from kvatlas.index.recovery.sources import Fetch, Source
from kvatlas.index.worker_index import WorkerIndex

_log = logging.getLogger(__name__)
_TICK_SECONDS = 0.2
_CHUNK_BYTES = 128 << 10
_END = b"\xff" * 8
# An engine drops the replies that do not fit in its socket, so ours takes a whole buffer.
_QUEUED_REPLIES = 20_000


class RecoverySources(NamedTuple):
    """Where a stream's lost batches can be had."""

    replay: Endpoint | None = None
    recover: str | None = None
    credentials: Credentials = ANONYMOUS
    """For `recover`."""

    @property
    def sources(self) -> list[Source]:
        return [Source.REPLAY] * bool(self.replay) + [Source.RECOVER] * bool(self.recover)


class Feed(NamedTuple):
    endpoint: Endpoint
    recovery: RecoverySources
    credentials: Credentials = ANONYMOUS
    """For an endpoint that is polled."""

    @classmethod
    def parse(cls, endpoint: str, listens: bool, replay: str | None, recover: str | None) -> "Feed":
        """From what an engine says of itself. Raises ValueError."""
        live = Endpoint.of_events(endpoint, Side.EITHER)
        recovery = RecoverySources(
            Endpoint.parse(replay, Side.CONNECT) if replay else None, recover
        )
        connects = listens and live.side is not Side.POLL
        return cls(Endpoint(live.address, Side.CONNECT) if connects else live, recovery)


def recover_url(base: str, rank: int = 0) -> str:
    """Further ranks serve on the next ports."""
    parts = urlsplit(base.rstrip("/").removesuffix("/kv_recover"))
    if rank:
        host = parts.netloc.rpartition(":")[0] if parts.port else parts.netloc
        port = parts.port or (443 if parts.scheme == "https" else 80)
        parts = parts._replace(netloc=f"{host}:{port + rank}")
    return f"{parts.geturl()}/kv_recover"


async def chunks(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """The body, and then an empty chunk."""
    if response.status != 200:
        raise OSError(
            f"it answered {response.status}" + "; it needs its --token" * (response.status == 401)
        )
    while chunk := await response.content.read(_CHUNK_BYTES):
        yield chunk
    yield b""


class Recoverer:
    """Drives a worker's main stream until closed. `on_news` follows each turn."""

    def __init__(
        self, worker: WorkerIndex, recovery: RecoverySources, on_news: Callable[[], None]
    ) -> None:
        self._worker, self._remedies, self._on_news = worker, recovery, on_news
        self._wanted = asyncio.Event()
        self._dealer: zmq.asyncio.Socket | None = None
        self._session: aiohttp.ClientSession | None = None
        self._task = asyncio.create_task(self._run())

    def wake(self) -> None:
        self._wanted.set()

    def close(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        stream, tasks = self._worker.main, dict[Fetch, asyncio.Task[None]]()
        try:
            while True:
                self._wanted.clear()
                wanted = {stream.poll(time.monotonic()), stream.background}
                for fetch in tasks.keys() - wanted:
                    tasks.pop(fetch).cancel()
                for new in wanted:
                    if new is not None and new not in tasks:
                        tasks[new] = asyncio.create_task(self._fetch(new))
                self._on_news()
                pause = _TICK_SECONDS / (200 if stream.draining else 4 if stream.hopeful else 1)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._wanted.wait()
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)
            if self._dealer is not None:
                self._dealer.close()
            if self._session is not None:
                await self._session.close()

    async def _fetch(self, fetch: Fetch) -> None:
        try:
            await (self._replay if fetch.source is Source.REPLAY else self._recover)(fetch)
        except (OSError, zmq.ZMQError, MalformedError) as error:
            self._worker.main.failed(fetch, str(error) or type(error).__name__)
        except Exception:
            _log.exception("a fetch from %s failed", fetch.source.value)
            self._worker.main.failed(fetch, "a fault in kvatlas")
        self.wake()

    async def _replay(self, fetch: Fetch) -> None:
        """A socket is used again only after a complete answer, so that no old reply can arrive."""
        stream = self._worker.main
        dealer, self._dealer = self._dealer or self._dial(), None
        try:
            await dealer.send_multipart([b"", (fetch.start or 0).to_bytes(8)])
            deadline = 0.0
            while True:
                frames = await dealer.recv_multipart()
                if time.monotonic() > deadline:
                    await turn()
                    deadline = time.monotonic() + SLICE_SECONDS
                if len(frames) < 2 or len(frames[-2]) != 8:
                    raise MalformedError("a reply has no sequence number")
                if frames[-2] == _END or not frames[-1]:
                    break
                topic = frames[1] if len(frames) > 3 else b""
                stream.replayed(fetch, self._worker.decode_replayed([topic, *frames[-2:]]))
                if not stream.heard(fetch):
                    return
            self._dealer = self._dealer or dealer
            stream.ended(fetch)
        finally:
            if self._dealer is not dealer:
                dealer.close()

    def _dial(self) -> zmq.asyncio.Socket:
        assert self._remedies.replay is not None
        dealer = zmq.asyncio.Context.shadow(context().underlying).socket(zmq.DEALER)
        dealer.linger, dealer.rcvhwm, dealer.maxmsgsize = 0, _QUEUED_REPLIES, MAX_MESSAGE_BYTES
        dealer.ipv6 = "[" in self._remedies.replay.address
        dealer.connect(self._remedies.replay.address)
        return dealer

    async def _recover(self, fetch: Fetch) -> None:
        assert self._remedies.recover is not None
        self._session = self._session or new_session(self._remedies.credentials)
        query = {} if fetch.start is None else {"start": str(fetch.start)}
        reader = RecoverReader(self._worker, fetch)
        try:
            request = self._session.get(self._remedies.recover, params=query, allow_redirects=False)
            async with request as response:
                async for chunk in chunks(response):
                    await turn()
                    if not reader.feed(chunk) and not response.content.at_eof():
                        return
        except aiohttp.ClientError as error:
            raise OSError(describe_error(error)) from None
