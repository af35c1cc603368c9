"""A timeout that this process's own lag cannot use up."""

import asyncio
import time
from types import TracebackType

_TICKS = 25
_EXCUSING_LAG_SECONDS = 1.0


class LagFreeTimeout:
    """Works like `asyncio.timeout`, but does not count the time in which the event loop was busy.

    A plain timeout expires in a busy loop although the answer is already waiting in a socket. This
    one counts many short timers, each of which counts the same however late it fires.
    """

    _timer: asyncio.TimerHandle
    _started_at: float

    def __init__(self, seconds: float) -> None:
        self._tick_seconds = seconds / _TICKS
        self._ticks = 0
        self._timeout = asyncio.timeout(None)

    @property
    def seconds_passed(self) -> float:
        return time.monotonic() - self._started_at

    @property
    def has_lagged(self) -> bool:
        """Whether the loop has lost so much time that the other side may have given up waiting."""
        counted_seconds = (self._ticks + 1) * self._tick_seconds
        return self.seconds_passed - counted_seconds >= _EXCUSING_LAG_SECONDS

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._started_at = time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._tick)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(kind, error, traceback)

    def _tick(self) -> None:
        loop = asyncio.get_running_loop()
        self._ticks += 1
        if self._ticks < _TICKS:
            self._timer = loop.call_later(self._tick_seconds, self._tick)
        else:
            self._timeout.reschedule(loop.time())
