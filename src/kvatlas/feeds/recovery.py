"""`RecoveryDriver` fetches a stream's lost batches, from ZMQ replay or from `/kv_recover`.

index/recovery/stream.py decides what to fetch, and this file does the I/O.

The driver keeps the stream's clock, and advances it by no more than the pause that it has planned.
So a timeout of the stream does not count the time that this process was too busy to read an answer.
The same clock runs slower for a stream that is in order while there are many streams. All idle
streams together are then checked no more often than a few dozen would be.
"""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import ClassVar, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import zmq
import zmq.asyncio

from kvatlas.clients.credentials import ANONYMOUS, Credentials
from kvatlas.clients.session import describe_error, is_out_of_resources, new_session
from kvatlas.events.model import MalformedError
from kvatlas.feeds.endpoint import Endpoint, Side
from kvatlas.feeds.sockets import END_OF_REPLAY, MAX_MESSAGE_BYTES, shared_context
from kvatlas.feeds.time_slicing import SLICE_SECONDS, WorkBudget, wait_for_slice
from kvatlas.index.recovery.readers import RecoverReader
from kvatlas.index.recovery.sources import Fetch, RecoverySourceKind
from kvatlas.index.worker_index import WorkerIndex

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.2
_POLL_SECONDS_WHILE_RECOVERING = 0.05
_POLL_SECONDS_WHILE_DRAINING = 0.001
_STREAMS_AT_FULL_SPEED = 32
_CHUNK_BYTES = 128 << 10
# An engine drops the replies that do not fit in its socket, so this queue takes a whole replay.
_QUEUED_REPLIES = 20_000
_closing_sessions: set[asyncio.Task[None]] = set()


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

    _open_drivers: ClassVar[int] = 0

    def __init__(
        self, worker: WorkerIndex, recovery: RecoverySources, after_poll: Callable[[], None]
    ) -> None:
        self._worker = worker
        self._stream = worker.main_stream
        self._sources = recovery
        self._after_poll = after_poll
        self._budget = WorkBudget.of_running_loop()
        self._idle_replay_socket: zmq.asyncio.Socket | None = None
        self._session: aiohttp.ClientSession | None = None
        self._tasks: dict[Fetch, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._clock = self._polled_at = time.monotonic()
        self._planned_pause = 0.0
        self._fetches_held_up = 0
        """So many fetches are waiting for this process. The clock stands still meanwhile."""
        self._is_closed = False
        RecoveryDriver._open_drivers += 1
        self.wake()

    def wake(self) -> None:
        """Poll the stream now, instead of after the usual interval."""
        if not self._is_closed:
            self._budget.run_later(self._poll)

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        RecoveryDriver._open_drivers -= 1
        self._budget.cancel(self._poll)
        if self._timer is not None:
            self._timer.cancel()
        for task in self._tasks.values():
            task.cancel()
        if self._idle_replay_socket is not None:
            self._idle_replay_socket.close()
        if self._session is not None:
            closing = asyncio.create_task(self._session.close())
            _closing_sessions.add(closing)
            closing.add_done_callback(_closing_sessions.discard)

    def _poll(self, deadline: float) -> bool:
        """Advance the stream's clock, update the fetches, and plan the next poll."""
        now = time.monotonic()
        if not self._fetches_held_up:
            self._clock += min(now - self._polled_at, self._planned_pause)
        self._polled_at = now
        self._update_fetches(self._stream.poll(self._clock))
        self._after_poll()
        self._planned_pause = pause = self._poll_interval()
        slowdown = self._open_drivers / _STREAMS_AT_FULL_SPEED
        if slowdown > 1 and not (self._tasks or self._stream.recovering or self._stream.draining):
            pause *= slowdown * random.uniform(0.9, 1.1)  # This spreads the streams' checks out.
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(pause, self._budget.run, self._poll)
        return True

    def _update_fetches(self, current: Fetch | None) -> None:
        """Start a task for each fetch that the stream wants, and cancel the other tasks."""
        wanted = {current, self._stream.background_fetch}
        for abandoned in self._tasks.keys() - wanted:
            self._tasks.pop(abandoned).cancel()
        for fetch in wanted:
            if fetch is not None and fetch not in self._tasks:
                self._tasks[fetch] = asyncio.create_task(self._fetch(fetch))

    def _poll_interval(self) -> float:
        if self._stream.draining:
            return _POLL_SECONDS_WHILE_DRAINING
        if self._stream.recovering:
            return _POLL_SECONDS_WHILE_RECOVERING
        return _POLL_SECONDS

    async def _fetch(self, fetch: Fetch) -> None:
        try:
            await self._fetch_once_possible(fetch)
        except aiohttp.ClientError as error:
            self._stream.on_fetch_failed(fetch, describe_error(error))
        except (OSError, zmq.ZMQError, MalformedError) as error:
            self._stream.on_fetch_failed(fetch, str(error) or type(error).__name__)
        except Exception:
            _log.exception("a fetch from %s failed", fetch.source.value)
            self._stream.on_fetch_failed(fetch, "a fault in kvatlas")
        self.wake()

    async def _fetch_once_possible(self, fetch: Fetch) -> None:
        """Carry out a fetch. While the stream is in order, a lack of sockets only delays it."""
        is_replay = fetch.source is RecoverySourceKind.REPLAY
        while True:
            try:
                return await (self._fetch_replay if is_replay else self._fetch_kv_recover)(fetch)
            except (aiohttp.ClientConnectorError, zmq.ZMQError) as error:
                if self._stream.blocked_reason or not is_out_of_resources(error):
                    raise
            await self._held_up_by(asyncio.sleep(_POLL_SECONDS))

    async def _held_up_by(self, wait: Awaitable[None]) -> None:
        self._fetches_held_up += 1
        try:
            await wait
        finally:
            self._fetches_held_up -= 1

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
                    await self._held_up_by(wait_for_slice())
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
            # The stream has a timeout of its own for each fetch.
            self._session = new_session(self._sources.credentials, aiohttp.ClientTimeout())
        query = {} if fetch.start is None else {"start": str(fetch.start)}
        reader = RecoverReader(self._worker, fetch)
        async with self._session.get(url, params=query, allow_redirects=False) as response:
            async for chunk in body_chunks(response):
                await self._held_up_by(wait_for_slice())
                wants_more = reader.feed(chunk)
                if not wants_more and not response.content.at_eof():
                    return
