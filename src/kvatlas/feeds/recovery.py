"""`RecoveryDriver` fetches a stream's lost batches, from ZMQ replay or from `/kv_recover`.

index/recovery/stream.py decides what to fetch, and this file does the I/O.
"""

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
from kvatlas.feeds.sockets import END_OF_REPLAY, MAX_MESSAGE_BYTES, shared_context
from kvatlas.feeds.time_slicing import SLICE_SECONDS, wait_for_slice
from kvatlas.index.recovery.readers import RecoverReader
from kvatlas.index.recovery.sources import Fetch, RecoverySourceKind
from kvatlas.index.worker_index import WorkerIndex

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.2
_POLL_SECONDS_WHILE_RECOVERING = 0.05
_POLL_SECONDS_WHILE_DRAINING = 0.001
_CHUNK_BYTES = 128 << 10
# An engine drops the replies that do not fit in its socket, so this queue takes a whole replay.
_QUEUED_REPLIES = 20_000


class RecoverySources(NamedTuple):
    """These are the addresses from which a stream's lost batches can be fetched."""

    replay: Endpoint | None = None
    """This is the engine's ZMQ replay endpoint."""
    recover: str | None = None
    """This is the URL of a `/kv_recover` route."""
    credentials: Credentials = ANONYMOUS
    """These credentials are sent to `recover`."""

    @property
    def sources(self) -> list[RecoverySourceKind]:
        """Return the kinds of sources that have an address."""
        kinds = []
        if self.replay:
            kinds.append(RecoverySourceKind.REPLAY)
        if self.recover:
            kinds.append(RecoverySourceKind.RECOVER)
        return kinds


class Feed(NamedTuple):
    """A feed says where one stream's live events are, and where its lost batches are."""

    endpoint: Endpoint
    recovery: RecoverySources
    credentials: Credentials = ANONYMOUS
    """These credentials are sent to an endpoint that is polled over HTTP."""

    @classmethod
    def parse(cls, endpoint: str, listens: bool, replay: str | None, recover: str | None) -> "Feed":
        """Make a feed from the addresses that an engine reports, or raise ValueError.

        `listens` says that the engine is sure to have bound `endpoint`.
        """
        live = Endpoint.of_events(endpoint, Side.EITHER)
        if listens and live.side is not Side.POLL:
            live = Endpoint(live.address, Side.CONNECT)
        replay_endpoint = Endpoint.parse(replay, Side.CONNECT) if replay else None
        return cls(live, RecoverySources(replay_endpoint, recover))


def recover_url(base: str, rank: int = 0) -> str:
    """Return the `/kv_recover` URL of a rank. Rank N serves on the port of `base` plus N."""
    parts = urlsplit(base.rstrip("/").removesuffix("/kv_recover"))
    if rank:
        host = parts.netloc.rpartition(":")[0] if parts.port else parts.netloc
        default_port = 443 if parts.scheme == "https" else 80
        port = parts.port or default_port
        parts = parts._replace(netloc=f"{host}:{port + rank}")
    return f"{parts.geturl()}/kv_recover"


async def body_chunks(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yield a response's body and then an empty chunk. A status other than 200 raises OSError."""
    if response.status == 401:
        raise OSError("it answered 401; it needs its --token")
    if response.status != 200:
        raise OSError(f"it answered {response.status}")
    while chunk := await response.content.read(_CHUNK_BYTES):
        yield chunk
    yield b""


class RecoveryDriver:
    """This polls a worker's main stream and carries out its fetches, until it is closed.

    It calls `after_poll` after each poll, so that the caller can log the worker's warnings.
    """

    def __init__(
        self, worker: WorkerIndex, recovery: RecoverySources, after_poll: Callable[[], None]
    ) -> None:
        self._worker = worker
        self._stream = worker.main_stream
        self._sources = recovery
        self._after_poll = after_poll
        self._wakeup = asyncio.Event()
        self._idle_replay_socket: zmq.asyncio.Socket | None = None
        self._session: aiohttp.ClientSession | None = None
        self._task = asyncio.create_task(self._run())

    def wake(self) -> None:
        """Poll the stream now, instead of after the usual interval."""
        self._wakeup.set()

    def close(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        tasks: dict[Fetch, asyncio.Task[None]] = {}
        try:
            while True:
                self._wakeup.clear()
                self._poll(tasks)
                self._after_poll()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._poll_interval()):
                        await self._wakeup.wait()
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)
            if self._idle_replay_socket is not None:
                self._idle_replay_socket.close()
            if self._session is not None:
                await self._session.close()

    def _poll(self, tasks: dict[Fetch, asyncio.Task[None]]) -> None:
        """Start a task for each fetch that the stream wants, and cancel the other tasks."""
        current = self._stream.poll(time.monotonic())
        wanted = {current, self._stream.background_fetch}
        for abandoned in tasks.keys() - wanted:
            tasks.pop(abandoned).cancel()
        for fetch in wanted:
            if fetch is not None and fetch not in tasks:
                tasks[fetch] = asyncio.create_task(self._fetch(fetch))

    def _poll_interval(self) -> float:
        if self._stream.draining:
            return _POLL_SECONDS_WHILE_DRAINING
        if self._stream.recovering:
            return _POLL_SECONDS_WHILE_RECOVERING
        return _POLL_SECONDS

    async def _fetch(self, fetch: Fetch) -> None:
        try:
            if fetch.source is RecoverySourceKind.REPLAY:
                await self._fetch_replay(fetch)
            else:
                await self._fetch_kv_recover(fetch)
        except (OSError, zmq.ZMQError, MalformedError) as error:
            self._stream.on_fetch_failed(fetch, str(error) or type(error).__name__)
        except Exception:
            _log.exception("a fetch from %s failed", fetch.source.value)
            self._stream.on_fetch_failed(fetch, "a fault in kvatlas")
        self.wake()

    async def _fetch_replay(self, fetch: Fetch) -> None:
        """Ask the engine's replay endpoint, and pass each batch to the stream.

        A socket is reused only after a complete answer, so that no old reply can arrive on it.
        """
        stream = self._stream
        socket = self._idle_replay_socket or self._connect_to_replay()
        self._idle_replay_socket = None
        try:
            await socket.send_multipart([b"", (fetch.start or 0).to_bytes(8)])
            deadline = 0.0
            while True:
                frames = await socket.recv_multipart()
                if time.monotonic() > deadline:
                    await wait_for_slice()
                    deadline = time.monotonic() + SLICE_SECONDS
                if len(frames) < 2 or len(frames[-2]) != 8:
                    raise MalformedError("a reply has no sequence number")
                seq, payload = frames[-2:]
                if seq == END_OF_REPLAY or not payload:
                    break
                topic = frames[1] if len(frames) > 3 else b""
                stream.on_replayed_batch(fetch, self._worker.decode_replayed([topic, seq, payload]))
                if not stream.on_fetch_progress(fetch):
                    return
            if self._idle_replay_socket is None:
                self._idle_replay_socket = socket
            stream.on_replay_end(fetch)
        finally:
            if self._idle_replay_socket is not socket:
                socket.close()

    def _connect_to_replay(self) -> zmq.asyncio.Socket:
        assert self._sources.replay is not None
        address = self._sources.replay.address
        socket = zmq.asyncio.Context.shadow(shared_context().underlying).socket(zmq.DEALER)
        socket.linger = 0
        socket.rcvhwm = _QUEUED_REPLIES
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        socket.ipv6 = "[" in address
        socket.connect(address)
        return socket

    async def _fetch_kv_recover(self, fetch: Fetch) -> None:
        url = self._sources.recover
        assert url is not None
        if self._session is None:
            self._session = new_session(self._sources.credentials)
        query = {} if fetch.start is None else {"start": str(fetch.start)}
        reader = RecoverReader(self._worker, fetch)
        try:
            async with self._session.get(url, params=query, allow_redirects=False) as response:
                async for chunk in body_chunks(response):
                    await wait_for_slice()
                    wants_more = reader.feed(chunk)
                    if not wants_more and not response.content.at_eof():
                        return
        except aiohttp.ClientError as error:
            raise OSError(describe_error(error)) from None
