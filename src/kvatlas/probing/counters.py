"""Reading a request's hit from counters that all requests share."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from kvatlas.engines import ENGINES
from kvatlas.engines.prometheus import HitTotals, read_hit_totals

_METRIC_NAMES = [engine.metrics for engine in ENGINES.values()]
_LAG_SECONDS, _POLL_SECONDS, _SETTLE_SECONDS = 5.0, 0.02, 0.1


class Counters:
    def __init__(self, scrape: Callable[[], Awaitable[bytes]]) -> None:
        self._scrape = scrape
        self.dead = False
        """They are missing, or have failed to count a request in time."""
        self._moved = False

    async def totals(self) -> HitTotals | None:
        found = None if self.dead else read_hit_totals(await self._scrape(), _METRIC_NAMES)
        self.dead |= found is None and not self._moved
        return found

    async def settle(self) -> None:
        """Give the counters a moment to take in requests whose rise nobody has waited for."""
        if await self.totals() is not None:
            await asyncio.sleep(_SETTLE_SECONDS)

    async def rise(self, before: HitTotals, tokens: int | None) -> HitTotals | None:
        """After a request with so many tokens. None if other traffic, or a restart, blurs it."""
        deadline, earlier = time.monotonic() + _LAG_SECONDS, before
        tokens = None if before.in_blocks else tokens
        while (now := await self.totals()) is not None:  # engines answer first, and count later
            rise = HitTotals(now.queried - before.queried, now.hit - before.hit, now.in_blocks)
            self._moved |= rise.queried > 0
            if rise.queried < 0 or (
                rise.queried >= tokens if tokens else rise.queried and now == earlier
            ):
                return (
                    rise
                    if tokens in (None, rise.queried) and 0 <= rise.hit <= rise.queried
                    else None
                )
            if time.monotonic() > deadline:
                self.dead = True  # its tokens could yet be taken for a later request's
                break
            earlier = now
            await asyncio.sleep(_POLL_SECONDS)
        return None
