"""Following TensorRT-LLM's `/kv_cache_events`.

Each call empties the engine's queue, so an engine can have only one such follower. A relay answers
the same call from a buffer, and says in a header where its answer ends.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable

import aiohttp

from kvatlas.clients.credentials import Credentials
from kvatlas.clients.session import describe_error, new_session
from kvatlas.events.model import MalformedError
from kvatlas.events.trtllm import split_events
from kvatlas.feeds.recovery import RecoverySources
from kvatlas.feeds.subscription import Subscription
from kvatlas.feeds.time_slicing import SLICE_SECONDS, turn
from kvatlas.index import Index

CURSOR_HEADER = "x-kvatlas-cursor"
MAX_ANSWER_BYTES = 256 << 20

_IDLE_SECONDS, _RETRY_SECONDS = 0.02, 0.5
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=2, sock_read=30)


class PollingSubscription(Subscription):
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
        """Hears the JSON of each event."""
        self._cursor, self._wanted = "", asyncio.Event()
        self._next_poll, self.drains = asyncio.Event(), True
        self._recover_from(recovery)
        self._task = asyncio.create_task(self._run(credentials))

    async def catch_up(self) -> None:
        self._wanted.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_IDLE_SECONDS):
                await self._next_poll.wait()

    def close(self) -> None:
        self._task.cancel()
        super().close()

    async def _run(self, credentials: Credentials) -> None:
        async with new_session(credentials, _TIMEOUT) as session:
            while True:
                self._wanted.clear()
                this_poll, self._next_poll = self._next_poll, asyncio.Event()
                try:
                    pause = 0 if await self._poll(session) else _IDLE_SECONDS
                except (aiohttp.ClientError, OSError, MalformedError) as error:
                    # The engine may have given up events that never reached us.
                    pause, self._cursor = _RETRY_SECONDS, ""
                    if self.connected.is_set():
                        self.connected.clear()
                        self._lose(f"{self.address} failed: {describe_error(error)}")
                        self._after_slice()
                this_poll.set()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._wanted.wait()

    async def _poll(self, session: aiohttp.ClientSession) -> bool:
        """Returns whether there were events."""
        query, answer = {"after": self._cursor}, bytearray()
        async with session.post(self.address, params=query, allow_redirects=False) as response:
            if response.status != 200:
                raise OSError(f"it answered {response.status}")
            async for chunk in response.content.iter_any():
                answer += chunk
                if len(answer) > MAX_ANSWER_BYTES:
                    raise OSError(f"its answer has over {MAX_ANSWER_BYTES >> 20} MiB")
            self._cursor = response.headers.get(CURSOR_HEADER, "")
            self.drains = not self._cursor
        messages, deadline = list(split_events(bytes(answer))), time.monotonic() + SLICE_SECONDS
        news = bool(messages) or not self.connected.is_set()
        self.connected.set()
        self.worker.main.connected()
        for message in messages:
            self._warn(self.worker.feed(message))
            if self.on_event is not None:
                self.on_event(message[-1])
            if time.monotonic() > deadline:
                await turn()
                deadline = time.monotonic() + SLICE_SECONDS
        if news:
            self._after_slice()
        return bool(messages)
