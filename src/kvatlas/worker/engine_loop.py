"""Runs the engine from the event loop, with each forward pass in a thread."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator

from kvatlas.scope import Prompt
from kvatlas.web.http import HttpError
from kvatlas.worker.engine import EngineCore, EngineSequence
from kvatlas.worker.memory import ExportedPrefix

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
        self._may_proceed = asyncio.Event()
        """Set when a sequence is added, or when pinned pages are freed."""
        self._between_batches = asyncio.Lock()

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
        self._may_proceed.set()
        try:
            yield
        finally:
            for sequence in sequences:
                self._engine.cancel(sequence)
            self._publish_events()

    def unpin(self, sequence: EngineSequence) -> None:
        self._engine.unpin(sequence)
        self._publish_events()
        self._may_proceed.set()

    async def export_hit(self, prompt: Prompt) -> ExportedPrefix | None:
        """Copy out the KV cache of a prompt's hit, or return None if it has none."""
        async with self._between_batches:
            hit = self._engine.cache.probe(prompt)
            export = self._engine.export(prompt.pieces(hit)[0]) if hit else None
        self._publish_events()
        return export

    def clear_cache(self) -> bool:
        """Empty the prefix cache. Return False if a running sequence prevents that."""
        cleared = self._engine.cache.clear()
        self._publish_events()
        return cleared

    async def run(self) -> None:
        """Run batches until the task is cancelled."""
        engine = self._engine
        while True:
            self._may_proceed.clear()
            is_stuck = False
            if engine.busy:
                async with self._between_batches:
                    is_stuck = not await self._run_batch() and bool(engine.pinned)
            if is_stuck or not engine.busy:
                await self._may_proceed.wait()

    async def _run_batch(self) -> bool:
        """Run one batch, and tell whether it had any step."""
        engine = self._engine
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
        return bool(batch.steps)
