"""Measures one request's cache hit with an engine's Prometheus counters.

All requests add to the same counters, so a measurement is discarded if other traffic shows in it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from kvatlas.engines import ENGINES
from kvatlas.engines.prometheus import HitTotals, read_hit_totals

_METRIC_NAMES = [engine.metrics for engine in ENGINES.values()]
_MAX_LAG_SECONDS = 5.0
_POLL_SECONDS = 0.02
_SETTLE_SECONDS = 0.1


class HitCounterReader:
    """Reads the prefix cache counters from the Prometheus text that `scrape` returns."""

    def __init__(self, scrape: Callable[[], Awaitable[bytes]]) -> None:
        self._scrape = scrape
        self._unusable = False
        """The counters are missing, or have failed to count a request in time."""
        self._have_risen = False
        """The counters have counted a request, so a scrape without them is a passing failure."""

    async def totals(self) -> HitTotals | None:
        """Return the counters' present values, or None if they cannot be read."""
        if self._unusable:
            return None
        totals = read_hit_totals(await self._scrape(), _METRIC_NAMES)
        if totals is None and not self._have_risen:
            self._unusable = True
        return totals

    async def settle(self) -> None:
        """Give the counters a moment to count the requests that were sent without `rise`."""
        if await self.totals() is not None:
            await asyncio.sleep(_SETTLE_SECONDS)

    async def rise(self, before: HitTotals, tokens: int | None) -> HitTotals | None:
        """Return what one request, with `tokens` prompt tokens if that is known, has added.

        Engines answer first and count later, so this polls until the request has been counted.
        The result is None if other traffic or a restart has also changed the counters.
        """
        deadline = time.monotonic() + _MAX_LAG_SECONDS
        expected = None if before.in_blocks else tokens
        previous = before
        while (now := await self.totals()) is not None:
            rise = HitTotals(now.queried - before.queried, now.hit - before.hit, now.in_blocks)
            if rise.queried < 0:  # The engine has restarted.
                return None
            self._have_risen |= rise.queried > 0
            # Without an exact length to wait for, the counters must rise and then stand still.
            has_settled = rise.queried > 0 and now == previous
            is_counted = rise.queried >= expected if expected else has_settled
            if is_counted:
                is_one_request = expected in (None, rise.queried) and 0 <= rise.hit <= rise.queried
                return rise if is_one_request else None
            if time.monotonic() > deadline:
                # This request's tokens could still arrive, and be taken for a later request's.
                self._unusable = True
                return None
            previous = now
            await asyncio.sleep(_POLL_SECONDS)
        return None
