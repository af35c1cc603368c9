"""Measuring how far the event loop has fallen behind."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

_TICK_SECONDS = 0.1
_JITTER_SECONDS = 0.01
"""A timer may be this late on an idle machine, so less is not counted as lost time."""


class LoopLag:
    """Keeps a timer running, and notes how late it fires.

    While the loop lags, timeouts expire although their answers have long been waiting in a socket.
    So such a timeout says nothing about the other side.
    """

    def __init__(self) -> None:
        self._due_at = float("inf")
        self._last_lateness = 0.0
        self._lost_seconds = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        self._tick()
        try:
            yield
        finally:
            assert self._timer is not None
            self._timer.cancel()
            self._due_at = float("inf")

    @property
    def seconds(self) -> float:
        """How late the timer is now, or how late it was last time if that is more."""
        return max(time.monotonic() - self._due_at, self._last_lateness)

    @property
    def lost_seconds(self) -> float:
        """All the lateness so far. The difference of two readings is the lag between them."""
        return self._lost_seconds + max(time.monotonic() - self._due_at, 0)

    def _tick(self) -> None:
        now = time.monotonic()
        self._last_lateness = max(now - self._due_at, 0)
        if self._last_lateness > _JITTER_SECONDS:
            self._lost_seconds += self._last_lateness
        self._due_at = now + _TICK_SECONDS
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
