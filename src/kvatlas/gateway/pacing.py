"""Spreading a burst of new requests over many turns of the event loop.

Preparing a request takes CPU time. If thousands were prepared in one turn, every stream would pause
and every timeout would expire. So while the loop lags, new requests start a few in each turn, in
the order of their arrival. A request that has waited too long is refused with 429.
"""

import asyncio
import time
from collections import deque

from kvatlas.web.http import too_busy
from kvatlas.web.loop_lag import LoopLag

MAX_WAIT_SECONDS = 5.0
_TOLERATED_LAG_SECONDS = 0.02
_STARTS_PER_TURN = 16


class Pacer:
    def __init__(self, lag: LoopLag) -> None:
        self._lag = lag
        self._waiting: deque[tuple[float, asyncio.Future[bool]]] = deque()
        """Each waiting request's arrival, and a future that tells whether it may start."""

    @property
    def must_wait(self) -> bool:
        return bool(self._waiting) or self._lag.seconds > _TOLERATED_LAG_SECONDS

    async def wait_for_turn(self) -> None:
        """Return when a new request may be prepared, or raise HttpError."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._start_some)
        may_start = loop.create_future()
        self._waiting.append((time.monotonic(), may_start))
        if not await may_start:
            raise too_busy("the gateway has more requests than its processor can take")

    def _start_some(self) -> None:
        earliest_arrival = time.monotonic() - MAX_WAIT_SECONDS
        started = 0
        while self._waiting and started < _STARTS_PER_TURN:
            arrived_at, may_start = self._waiting.popleft()
            if not may_start.cancelled():
                may_start.set_result(arrived_at >= earliest_arrival)
                started += may_start.result()
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._start_some)
