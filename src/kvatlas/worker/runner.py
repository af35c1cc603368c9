"""Driving the engine from the event loop."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator

from kvatlas.web.http import HttpError
from kvatlas.worker.engine import Engine, Sequence

MAX_WAITING = 16_384

_log = logging.getLogger(__name__)


def failure() -> HttpError:
    return HttpError(500, "the model failed; the worker's log has the cause", "internal_error")


class Runner:
    """`publish` sends off the cache's events."""

    def __init__(self, engine: Engine, publish: Callable[[], None]) -> None:
        self._engine, self._publish = engine, publish
        self._wanted = asyncio.Event()

    def require_room(self, count: int) -> None:
        """Call it before making `count` sequences."""
        if count > MAX_WAITING:
            message = f"the request needs {count} sequences, and may have at most {MAX_WAITING}"
            raise HttpError(400, message, "invalid_request")
        if len(self._engine.scheduler.waiting) + count > MAX_WAITING:
            raise HttpError(429, "too many requests are waiting", "busy", [("retry-after", "1")])

    @contextlib.contextmanager
    def running(self, sequences: list[Sequence]) -> Iterator[None]:
        """Those that are not done on leaving, as when the client has gone, are cancelled."""
        for sequence in sequences:
            self._engine.add(sequence)
        self._wanted.set()
        try:
            yield
        finally:
            for sequence in sequences:
                self._engine.cancel(sequence)
            self._publish()

    def clear_cache(self) -> bool:
        cleared = self._engine.cache.clear()
        self._publish()
        return cleared

    async def run(self) -> None:
        engine = self._engine
        while True:
            while not engine.busy:
                self._wanted.clear()
                await self._wanted.wait()
            batch = engine.plan()
            self._publish()  # evictions should not wait for the forward pass
            try:
                sampled = await asyncio.to_thread(engine.compute, batch)
            except Exception:
                _log.exception("a forward pass failed")
                engine.abandon(batch)
            else:
                engine.commit(batch, sampled)
            self._publish()  # before any answer, which only goes out once this task waits
