"""Runs the engine from the event loop, with each forward pass in a thread."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator

from kvatlas.web.http import HttpError
from kvatlas.worker.engine import EngineCore, EngineSequence

MAX_WAITING = 16_384

_log = logging.getLogger(__name__)


def model_failure() -> HttpError:
    """Return the error for a request whose forward pass has failed."""
    return HttpError(500, "the model failed; the worker's log has the cause", "internal_error")


class EngineLoop:
    """Steps the engine while it has sequences, and publishes KV events after each change."""

    def __init__(self, engine: EngineCore, publish_events: Callable[[], None]) -> None:
        self._engine = engine
        self._publish_events = publish_events
        self._sequences_added = asyncio.Event()

    def check_capacity(self, count: int) -> None:
        """Raise HttpError unless `count` more sequences may wait. Call this before making them."""
        if count > MAX_WAITING:
            message = f"the request needs {count} sequences, and may have at most {MAX_WAITING}"
            raise HttpError(400, message, "invalid_request")
        if len(self._engine.scheduler.waiting) + count > MAX_WAITING:
            raise HttpError(429, "too many requests are waiting", "busy", [("retry-after", "1")])

    @contextlib.contextmanager
    def running(self, sequences: list[EngineSequence]) -> Iterator[None]:
        """Run the sequences during the `with` block.

        Sequences that are not done at its end, for example because the client left, are cancelled.
        """
        for sequence in sequences:
            self._engine.add(sequence)
        self._sequences_added.set()
        try:
            yield
        finally:
            for sequence in sequences:
                self._engine.cancel(sequence)
            self._publish_events()

    def clear_cache(self) -> bool:
        """Empty the prefix cache. Return False if a running sequence prevents that."""
        cleared = self._engine.cache.clear()
        self._publish_events()
        return cleared

    async def run(self) -> None:
        """Run batches until the task is cancelled."""
        engine = self._engine
        while True:
            while not engine.busy:
                self._sequences_added.clear()
                await self._sequences_added.wait()
            batch = engine.plan()
            self._publish_events()  # Evictions should not wait for the forward pass.
            try:
                sampled = await asyncio.to_thread(engine.compute, batch)
            except Exception:
                _log.exception("a forward pass failed")
                engine.abandon(batch)
            else:
                engine.commit(batch, sampled)
            # Handlers run only once this task waits, so these events go out before any response.
            self._publish_events()
