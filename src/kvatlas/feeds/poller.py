"""`PollingSubscription` fetches KV events from TensorRT-LLM's `/kv_cache_events`.

Each call empties the engine's queue, so only one reader can poll an engine. A relay answers the
same call from a buffer, which serves many readers. Its cursor header says where its answer ends.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import ClassVar

import aiohttp

from kvatlas.clients.credentials import Credentials
from kvatlas.clients.session import describe_error, is_out_of_resources, new_session
from kvatlas.clients.timeouts import LagFreeTimeout
from kvatlas.events.model import MalformedError
from kvatlas.events.trtllm import split_events
from kvatlas.feeds.recovery import RecoverySources
from kvatlas.feeds.subscription import Subscription
from kvatlas.feeds.time_slicing import SLICE_SECONDS, wait_for_slice
from kvatlas.index import Index

CURSOR_HEADER = "x-kvatlas-cursor"
MAX_ANSWER_BYTES = 256 << 20

_IDLE_SECONDS = 0.02
_RETRY_SECONDS = 0.5
_LONGEST_IDLE_SECONDS = 0.5
_POLLERS_AT_FULL_SPEED = 8
_ANSWER_SECONDS = 30.0
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=2)


class PollingSubscription(Subscription):
    """This subscription polls a URL, and pauses briefly after an answer without events.

    The pause is longer if there are many such subscriptions. `catch_up` ends it at once.
    """

    _running: ClassVar[int] = 0

    def __init__(
        self,
        index: Index,
        worker: str,
        url: str,
        on_batches: Callable[[], None] | None,
        recovery: RecoverySources | None,
        credentials: Credentials,
    ) -> None:
        super().__init__(index, worker, url, on_batches)
        self.on_event: Callable[[bytes], None] | None = None
        """This is called with the JSON of each event."""
        self.is_polled = True
        self.drains = True
        self._cursor = ""
        self._poll_requested = asyncio.Event()
        self._next_poll_done = asyncio.Event()
        self._start_recovery(recovery)
        self._task = asyncio.create_task(self._run(credentials))

    async def catch_up(self) -> None:
        self._poll_requested.set()
        await _wait_at_most(self._next_poll_done, _IDLE_SECONDS)

    def close(self) -> None:
        self._task.cancel()
        super().close()

    async def _run(self, credentials: Credentials) -> None:
        PollingSubscription._running += 1
        try:
            async with new_session(credentials, _TIMEOUT) as session:
                while True:
                    self._poll_requested.clear()
                    this_poll_done = self._next_poll_done
                    self._next_poll_done = asyncio.Event()
                    pause = await self._poll(session)
                    this_poll_done.set()
                    await _wait_at_most(self._poll_requested, pause)
        finally:
            PollingSubscription._running -= 1

    async def _poll(self, session: aiohttp.ClientSession) -> float:
        """Fetch and apply the new events, and return how long to pause."""
        timeout = LagFreeTimeout(_ANSWER_SECONDS)
        try:
            async with timeout:
                messages = await self._fetch(session)
            await self._feed(messages)
        except (aiohttp.ClientError, OSError, MalformedError) as error:
            # If this process could not connect for reasons of its own, no event has been lost.
            was_too_busy = isinstance(error, aiohttp.ConnectionTimeoutError) and timeout.has_lagged
            lacks_sockets = isinstance(error, aiohttp.ClientConnectorError) and is_out_of_resources(
                error
            )
            if not (was_too_busy or lacks_sockets):
                self._on_poll_failed(error)
            return _RETRY_SECONDS
        if messages:
            return 0
        slowdown = max(self._running / _POLLERS_AT_FULL_SPEED, 1)
        return min(slowdown * _IDLE_SECONDS, _LONGEST_IDLE_SECONDS)

    async def _fetch(self, session: aiohttp.ClientSession) -> list[list[bytes]]:
        """Poll once, and return the events of the answer as separate messages."""
        query = {"after": self._cursor}
        answer = bytearray()
        async with session.post(self.address, params=query, allow_redirects=False) as response:
            if response.status != 200:
                raise OSError(f"it answered {response.status}")
            async for chunk in response.content.iter_any():
                answer += chunk
                if len(answer) > MAX_ANSWER_BYTES:
                    raise OSError(f"its answer has over {MAX_ANSWER_BYTES >> 20} MiB")
            self._cursor = response.headers.get(CURSOR_HEADER, "")
            self.drains = not self._cursor
        return list(split_events(bytes(answer)))

    async def _feed(self, messages: list[list[bytes]]) -> None:
        """Mark the subscription as connected, and feed the messages to the index in slices."""
        deadline = time.monotonic() + SLICE_SECONDS
        was_connected = self.connected.is_set()
        self.connected.set()
        self.worker.on_connect()
        for message in messages:
            self._warnings.warn(self.worker.feed(message))
            if self.on_event is not None:
                self.on_event(message[-1])
            if time.monotonic() > deadline:
                await wait_for_slice()
                deadline = time.monotonic() + SLICE_SECONDS
        if messages or not was_connected:
            self._after_slice()

    def _on_poll_failed(self, error: Exception) -> None:
        """Treat a failed poll as a lost connection, since its answer may have held events."""
        self._cursor = ""
        if self.connected.is_set():
            self.connected.clear()
            self._connection_lost(f"{self.address} failed: {describe_error(error)}")
            self._after_slice()


async def _wait_at_most(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
