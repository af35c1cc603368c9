"""Sharing the work in flight between replicas, through a Valkey or Redis channel.

No work is stored on the server. Each replica publishes numbered messages, at least one a second,
and reserves the others' requests in its own ledger. A replica that misses a number asks the others
for all their work. The work of a replica that falls silent is released. Without the server, the
workers' own load metrics stand in, as they do for requests from any other sender.
"""

import asyncio
import contextlib
import itertools
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct
from redis.asyncio import Redis
from redis.asyncio.client import PubSub
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from kvatlas.gateway.replicas.shared_quotas import SharedQuotas
from kvatlas.routing.in_flight import KEY_BYTES
from kvatlas.routing.ledger import Reservation, Work
from kvatlas.routing.router import Router
from kvatlas.warn_once import WarnOnce
from kvatlas.web.server import StartupError

HEARTBEAT_SECONDS = 1.0
_MISSED_HEARTBEATS = 4
_MESSAGE_SPACING_SECONDS = 0.002
# A server drops a subscriber that is 8 MB behind, so a message's keys are limited.
_MAX_KEY_BYTES_PER_REQUEST = 64 << 10
_MAX_KEY_BYTES_PER_MESSAGE = 2 << 20

_log = logging.getLogger(__name__)


class _Message(Struct):
    """What has changed at one replica. Each request is known by a number of that replica's."""

    replica: str
    seq: int = 0
    whole: bool = False
    """The message replaces everything that the replica has said before."""
    asks: bool = False
    """The replica asks the others for a whole message."""
    began: list[tuple[int, Work]] = []
    prefilled: list[int] = []
    ended: list[int] = []


@dataclass
class _Replica:
    seq: int | None = None
    heard_at: float = 0.0
    reservations: dict[int, Reservation] = field(default_factory=dict)


class ReplicaSync:
    """Publishes this gateway's reservations, and makes those of its replicas."""

    def __init__(self, url: str, ca_file: str | None, router: Router) -> None:
        self.connected = False
        self.replicas: dict[str, _Replica] = {}
        self._router = router
        self._ledger = router.ledger
        self._name = secrets.token_hex(8)
        self._warnings = WarnOnce(_log, "going on without the shared state: %s")
        self._local_numbers: dict[Reservation, int] = {}
        self._numbers = itertools.count()
        self._seqs = itertools.count()
        self._unsent = _Message(self._name)
        self._has_news = asyncio.Event()
        self._client = _new_client(url, ca_file)
        self.quotas = SharedQuotas(self._client, lambda: self.connected)
        # The server does not keep the channels of its databases apart, as a user would expect.
        database = self._client.connection_pool.connection_kwargs.get("db", 0)
        self._channel = f"kvatlas:{database}:work:1"

    @property
    def problem(self) -> str | None:
        """Why the server cannot be used just now."""
        return self._warnings.problem

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._ledger.on_change = self._on_local_change
        task = asyncio.create_task(self._stay_connected())
        try:
            yield
        finally:
            await self.quotas.close()
            if self.connected:
                with contextlib.suppress(RedisError, OSError):
                    await self._publish(self._unsent)
            while not task.done():  # The client can swallow a cancellation.
                task.cancel()
                await asyncio.wait([task], timeout=0.1)
            await self._client.aclose()

    def _on_local_change(self, reservation: Reservation) -> None:
        if reservation not in self._local_numbers:
            number = self._local_numbers[reservation] = next(self._numbers)
            self._unsent.began.append((number, reservation.work))
        elif reservation.is_open:
            self._unsent.prefilled.append(self._local_numbers[reservation])
        else:
            self._unsent.ended.append(self._local_numbers.pop(reservation))
        if not self.connected:
            self._unsent = _Message(self._name)
        self._has_news.set()

    async def _stay_connected(self) -> None:
        while True:
            try:
                async with self._client.pubsub() as subscription, asyncio.TaskGroup() as group:
                    await subscription.subscribe(self._channel)
                    group.create_task(self._listen(subscription))
            except* (RedisError, OSError) as errors:
                self._warnings.warn(str(_first_cause(errors)) or "it does not answer")
            finally:
                self.connected = False
                while self.replicas:
                    self._release_all(self.replicas.popitem()[1])
            await self._client.connection_pool.disconnect()
            await asyncio.sleep(HEARTBEAT_SECONDS / 2)

    async def _listen(self, subscription: PubSub) -> None:
        """Receive messages. This replica's heartbeats come back, so silence means a dead server."""
        max_silence = _MISSED_HEARTBEATS * HEARTBEAT_SECONDS
        async with asyncio.timeout(max_silence) as deadline, asyncio.TaskGroup() as group:
            async for item in subscription.listen():
                _raise_if_cancelled()
                deadline.reschedule(asyncio.get_running_loop().time() + max_silence)
                if item["type"] == "subscribe" and not self.connected:
                    self.connected = True
                    self._unsent = _Message(self._name, whole=True, asks=True)
                    group.create_task(self._publish_forever())
                elif item["type"] == "message":
                    self._receive(item["data"])

    async def _publish_forever(self) -> None:
        while True:
            self._has_news.clear()
            message = self._unsent
            self._unsent = _Message(self._name)
            await self._publish(message)
            _raise_if_cancelled()
            for name, replica in list(self.replicas.items()):
                if time.monotonic() - replica.heard_at > _MISSED_HEARTBEATS * HEARTBEAT_SECONDS:
                    self._release_all(self.replicas.pop(name))
            await asyncio.sleep(_MESSAGE_SPACING_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._has_news.wait()

    async def _publish(self, message: _Message) -> None:
        if message.whole:
            local = self._local_numbers.items()
            message.began = [(number, reservation.work) for reservation, number in local]
            message.prefilled = [number for one, number in local if not one.is_prefilling]
        # The newest requests matter most, so they are the first to get room for their keys.
        room = _MAX_KEY_BYTES_PER_MESSAGE
        for position in reversed(range(len(message.began))):
            number, work = message.began[position]
            keys = work.keys[: min(room, _MAX_KEY_BYTES_PER_REQUEST)]
            message.began[position] = (number, work._replace(keys=keys))
            room -= len(keys)
        message.seq = next(self._seqs)
        async with asyncio.timeout(2 * HEARTBEAT_SECONDS):
            await self._client.publish(self._channel, msgspec.msgpack.encode(message))

    def _receive(self, data: bytes) -> None:
        try:
            message = msgspec.msgpack.decode(data, type=_Message)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return  # The sender's next message will show a gap.
        if message.replica == self._name:
            if self.problem is not None or message.seq == 0:
                _log.info("sharing the work in flight with other replicas")
            self._warnings.reset()
            return
        replica = self.replicas.setdefault(message.replica, _Replica())
        if message.whole:
            self._release_all(replica)
        has_gap = not message.whole and message.seq - 1 != replica.seq
        if has_gap or message.asks:
            self._unsent.asks |= has_gap
            self._unsent.whole |= message.asks
            self._has_news.set()
        replica.seq = message.seq
        replica.heard_at = time.monotonic()
        self._apply(message, replica.reservations, replica.heard_at)

    def _apply(self, message: _Message, reservations: dict[int, Reservation], now: float) -> None:
        for number, work in message.began:
            is_sound = len(work.keys) % KEY_BYTES == 0 and 0 <= work.uncached_tokens <= work.tokens
            if is_sound and number not in reservations:
                reservations[number] = self._ledger.reserve(work, now, is_local=False)
        for number in message.prefilled:
            if number in reservations:
                self._ledger.end_prefill(reservations[number], now)
        for number in message.ended:
            if number in reservations:
                reservation = reservations.pop(number)
                self._ledger.release(reservation)
                if reservation.work.keys:
                    self._router.served_by_replica(reservation.work, now)

    def _release_all(self, replica: _Replica) -> None:
        while replica.reservations:
            self._ledger.release(replica.reservations.popitem()[1])


def _first_cause(error: BaseException) -> BaseException:
    """Return the error inside any nested task groups, whose own text says nothing."""
    return _first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _raise_if_cancelled() -> None:
    """Repeat a cancellation that the client has swallowed, since a task group sends no second."""
    task = asyncio.current_task()
    if task is not None and task.cancelling():
        raise asyncio.CancelledError


def _new_client(url: str, ca_file: str | None) -> Redis:
    url = re.sub("^valkey(?=s?://)", "redis", url.strip(), flags=re.IGNORECASE)
    options: dict[str, Any] = {"ssl_ca_certs": ca_file} if url.startswith("rediss:") else {}
    try:
        client: Redis = Redis.from_url(
            url, socket_connect_timeout=2, retry=Retry(NoBackoff(), 0), **options
        )
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # This refuses unknown options.
    except (ValueError, TypeError):  # Their text is left out, since it may quote the password.
        raise StartupError(
            "--shared-state takes a URL such as valkey://:PASSWORD@HOST:6379"
        ) from None
    return client
