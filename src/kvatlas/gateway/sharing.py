"""Telling other replicas of our work in flight, and booking theirs, through Valkey or Redis.

Nothing is stored there. Each replica publishes numbered messages, at least one a second. One that
misses a number asks for the whole of the others' work, and one that falls silent has its work
released. Without the server, the workers' own load metrics stand in, as they do for any stranger.
"""

import asyncio
import contextlib
import itertools
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct
from redis.asyncio import Redis
from redis.asyncio.client import PubSub
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from kvatlas.routing.ledger import Booking, Ledger, Work
from kvatlas.web.server import StartupError

HEARTBEAT_SECONDS = 1.0
_MISSED_BEATS = 4
_SPACING_SECONDS = 0.002
_KEY_BYTES_EACH, _KEY_BYTES_IN_ALL = 64 << 10, 2 << 20  # a server drops a subscriber at 8 MB behind

_log = logging.getLogger(__name__)


class _Message(Struct):
    replica: str
    seq: int = 0
    whole: bool = False
    """It replaces all that this replica has said."""
    asks: bool = False
    began: list[tuple[int, Work]] = []
    prefilled: list[int] = []
    ended: list[int] = []


@dataclass
class _Replica:
    seq: int | None = None
    heard: float = 0.0
    bookings: dict[int, Booking] = field(default_factory=dict)

    def release(self) -> None:
        for booking in self.bookings.values():
            booking.close()
        self.bookings.clear()


class Sharing:
    """`on_end` hears of each request that another replica has finished."""

    def __init__(
        self, url: str, ca_file: str | None, ledger: Ledger, on_end: Callable[[Work], None]
    ) -> None:
        self.connected = False
        self.problem: str | None = None
        self.replicas: dict[str, _Replica] = {}
        self._ledger, self._on_end, self._name = ledger, on_end, secrets.token_hex(8)
        self._ours, self._numbers, self._seqs = (
            dict[Booking, int](),
            itertools.count(),
            itertools.count(),
        )
        self._next, self._due = _Message(self._name), asyncio.Event()
        self._client = _client(url, ca_file)
        # Channels are not kept apart by the database's number, as a user would expect them to be.
        self._channel = (
            f"kvatlas:{self._client.connection_pool.connection_kwargs.get('db', 0)}:work:1"
        )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._ledger.on_change = self._changed
        task = asyncio.create_task(self._run())
        try:
            yield
        finally:
            if self.connected:
                with contextlib.suppress(RedisError, OSError):
                    await self._publish(self._next)
            while not task.done():  # the client can swallow a cancellation
                task.cancel()
                await asyncio.wait([task], timeout=0.1)
            await self._client.aclose()

    def _changed(self, booking: Booking) -> None:
        if booking not in self._ours:
            self._ours[booking] = number = next(self._numbers)
            self._next.began.append((number, booking.work))
        elif booking.open:
            self._next.prefilled.append(self._ours[booking])
        else:
            self._next.ended.append(self._ours.pop(booking))
        if not self.connected:
            self._next = _Message(self._name)
        self._due.set()

    async def _run(self) -> None:
        while True:
            try:
                async with self._client.pubsub() as subscription, asyncio.TaskGroup() as group:
                    await subscription.subscribe(self._channel)
                    group.create_task(self._listen(subscription))
            except* (RedisError, OSError) as errors:
                problem = str(errors.exceptions[0]) or "it does not answer"
                if problem != self.problem:
                    _log.warning("going on without the shared state: %s", problem)
                self.problem = problem
            finally:
                self.connected = False
                while self.replicas:
                    self.replicas.popitem()[1].release()
            await self._client.connection_pool.disconnect()
            await asyncio.sleep(HEARTBEAT_SECONDS / 2)

    async def _listen(self, subscription: PubSub) -> None:
        """Our own heartbeats come back, so silence means that the server is gone."""
        patience = _MISSED_BEATS * HEARTBEAT_SECONDS
        async with asyncio.timeout(patience) as deadline, asyncio.TaskGroup() as group:
            async for item in subscription.listen():
                _heed_cancellation()
                deadline.reschedule(asyncio.get_running_loop().time() + patience)
                if item["type"] == "subscribe" and not self.connected:
                    self.connected, self._next = True, _Message(self._name, whole=True, asks=True)
                    group.create_task(self._speak())
                elif item["type"] == "message":
                    self._hear(item["data"])

    async def _speak(self) -> None:
        while True:
            self._due.clear()
            message, self._next = self._next, _Message(self._name)
            await self._publish(message)
            _heed_cancellation()
            for name, replica in list(self.replicas.items()):
                if time.monotonic() - replica.heard > _MISSED_BEATS * HEARTBEAT_SECONDS:
                    self.replicas.pop(name).release()
            await asyncio.sleep(_SPACING_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._due.wait()

    async def _publish(self, message: _Message) -> None:
        if message.whole:
            message.began = [(number, booking.work) for booking, number in self._ours.items()]
            message.prefilled = [
                n for booking, n in self._ours.items() if not booking.is_prefilling
            ]
        room = _KEY_BYTES_IN_ALL
        for at, (number, work) in reversed([*enumerate(message.began)]):  # the newest matter most
            keys = work.keys[: min(room, _KEY_BYTES_EACH)]
            message.began[at], room = (number, work._replace(keys=keys)), room - len(keys)
        message.seq = next(self._seqs)
        async with asyncio.timeout(2 * HEARTBEAT_SECONDS):
            await self._client.publish(self._channel, msgspec.msgpack.encode(message))

    def _hear(self, data: bytes) -> None:
        try:
            message = msgspec.msgpack.decode(data, type=_Message)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return  # it shows as a gap
        if message.replica == self._name:
            if self.problem is not None or not message.seq:
                _log.info("sharing the work in flight with other replicas")
            self.problem = None
            return
        replica, now = self.replicas.setdefault(message.replica, _Replica()), time.monotonic()
        if message.whole:
            replica.release()
        missed = not message.whole and message.seq - 1 != replica.seq
        if missed or message.asks:
            self._next.asks |= missed
            self._next.whole |= message.asks
            self._due.set()
        replica.seq, replica.heard, bookings = message.seq, now, replica.bookings
        for number, work in message.began:
            if (
                number not in bookings
                and not len(work.keys) % 8
                and 0 <= work.uncached <= work.tokens
            ):
                bookings[number] = self._ledger.adopt(work, now)
        for number in message.prefilled:
            if number in bookings:
                bookings[number].prefilled(now)
        for number in message.ended:
            if (booking := bookings.pop(number, None)) is not None:
                booking.close()
                if booking.work.keys:
                    self._on_end(booking.work)


def _heed_cancellation() -> None:
    """The client swallows one that comes as a call ends, and a task group sends no second."""
    if (task := asyncio.current_task()) is not None and task.cancelling():
        raise asyncio.CancelledError


def _client(url: str, ca_file: str | None) -> Redis:
    url = re.sub("^valkey(?=s?://)", "redis", url.strip(), flags=re.IGNORECASE)
    options: dict[str, Any] = {"ssl_ca_certs": ca_file} if url.startswith("rediss:") else {}
    try:
        client: Redis = Redis.from_url(
            url, socket_connect_timeout=2, retry=Retry(NoBackoff(), 0), **options
        )
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # which refuses unknown options
    except (ValueError, TypeError):  # their text may quote the password
        raise StartupError(
            "--shared-state takes a URL such as valkey://:PASSWORD@HOST:6379"
        ) from None
    return client
