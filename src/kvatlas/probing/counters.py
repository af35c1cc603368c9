"""Reading a request's hit from counters that all requests share."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

_LAG_SECONDS, _POLL_SECONDS, _SETTLE_SECONDS = 5.0, 0.02, 0.1
_TRTLLM_BLOCK = 32
# What a unit of each adds to the tokens that were looked up, and to those that were found.
_WEIGHTS = {
    b"vllm:prefix_cache_queries_total": (1, 0),
    b"vllm:prefix_cache_hits_total": (0, 1),
    b"vllm:external_prefix_cache_hits_total": (0, 1),
    b"sglang:prompt_tokens_total": (1, 0),
    b"sglang:cached_tokens_total": (0, 1),
    b"trtllm_kv_cache_missed_blocks_total": (_TRTLLM_BLOCK, 0),
    b"trtllm_kv_cache_reused_blocks_total": (_TRTLLM_BLOCK, _TRTLLM_BLOCK),
}
_SERIES = re.compile(
    rb"^(%b)(?:\{.*\})? +([0-9]{1,30}(?:\.[0-9]*)?(?:[eE]\+?[0-9]{1,2})?)(?:\s|$)"
    % b"|".join(_WEIGHTS),
    re.MULTILINE,
)


class Totals(NamedTuple):
    queried: int
    hit: int
    in_blocks: bool


def read_totals(metrics: bytes) -> Totals | None:
    """Summed over all labels. None if it has no such counters."""
    found = [(name, int(float(value))) for name, value in _SERIES.findall(metrics)]
    queried, hit = (sum(_WEIGHTS[name][n] * value for name, value in found) for n in (0, 1))
    return Totals(queried, hit, found[0][0].startswith(b"trtllm")) if found else None


class Counters:
    def __init__(self, scrape: Callable[[], Awaitable[bytes]]) -> None:
        self._scrape = scrape
        self.dead = False
        """They are missing, or have failed to count a request in time."""
        self._moved = False

    async def totals(self) -> Totals | None:
        found = None if self.dead else read_totals(await self._scrape())
        self.dead |= found is None and not self._moved
        return found

    async def settle(self) -> None:
        """Give the counters a moment to take in requests whose rise nobody has waited for."""
        if await self.totals() is not None:
            await asyncio.sleep(_SETTLE_SECONDS)

    async def rise(self, before: Totals, tokens: int | None) -> Totals | None:
        """After a request with so many tokens. None if other traffic, or a restart, blurs it."""
        deadline, earlier = time.monotonic() + _LAG_SECONDS, before
        tokens = None if before.in_blocks else tokens
        while (now := await self.totals()) is not None:  # engines answer first, and count later
            rise = Totals(now.queried - before.queried, now.hit - before.hit, now.in_blocks)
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
