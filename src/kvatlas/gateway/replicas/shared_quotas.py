"""The quotas' buckets in Valkey or Redis, where all replicas fill the same ones."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from redis.asyncio import Redis
from redis.exceptions import RedisError

from kvatlas.routing.admission.limits import Quota
from kvatlas.routing.admission.quotas import QuotaUse, allowances
from kvatlas.warn_once import WarnOnce

_log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 2.0
_PAUSE_AFTER_FAILURE_SECONDS = 5.0
_MOST_CONNECTIONS = 16

# This does what `QuotaBuckets` does, in one step and by the server's clock. Its arguments are the
# two allowances, the two amounts, and 1 if the amounts may overfill the buckets.
_CHANGE_BUCKETS = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local stored = redis.call('HMGET', KEYS[1], 'requests', 'tokens', 'at')
local minutes = math.max(now - (tonumber(stored[3]) or now), 0) / 60
local used, changed, fits, longest = {}, {}, 1, 0
for i = 1, 2 do
  local allowance = tonumber(ARGV[i])
  used[i], changed[i] = 0, 0
  if allowance > 0 then
    used[i] = math.max((tonumber(stored[i]) or 0) - allowance * minutes, 0)
    changed[i] = math.max(used[i] + ARGV[i + 2], 0)
    if changed[i] > allowance and ARGV[5] ~= '1' then fits = 0 end
    longest = math.max(longest, changed[i] / allowance)
  end
end
if fits == 1 then
  used = changed
  redis.call('HSET', KEYS[1], 'requests', used[1], 'tokens', used[2], 'at', now)
  redis.call('EXPIRE', KEYS[1], math.ceil(60 * longest) + 1)
end
return {fits, tostring(used[1]), tostring(used[2])}
"""


class SharedAnswer(NamedTuple):
    is_taken: bool
    used: QuotaUse


class SharedQuotas:
    def __init__(self, client: Redis, is_connected: Callable[[], bool]) -> None:
        self._script = client.register_script(_CHANGE_BUCKETS)
        self._is_connected = is_connected
        self._connections = asyncio.Semaphore(_MOST_CONNECTIONS)
        self._paused_until = 0.0
        self._corrections: set[asyncio.Task[SharedAnswer | None]] = set()
        self._warnings = WarnOnce(_log, "counting quotas in this replica alone: %s")

    async def take(self, quota: Quota, wanted: QuotaUse) -> SharedAnswer | None:
        """Add to both buckets if both have room. Return None if the server cannot be used."""
        return await self._change(quota, wanted, may_overfill=False)

    def add(self, quota: Quota, amount: QuotaUse) -> None:
        """Correct what was taken, in the background."""
        task = asyncio.create_task(self._change(quota, amount, may_overfill=True))
        self._corrections.add(task)
        task.add_done_callback(self._corrections.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._corrections)

    async def _change(
        self, quota: Quota, amount: QuotaUse, *, may_overfill: bool
    ) -> SharedAnswer | None:
        arguments = [*allowances(quota), *amount, int(may_overfill)]
        async with self._connections:
            if not self._is_connected() or time.monotonic() < self._paused_until:
                return None
            try:
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    fits, *used = await self._script([f"kvatlas:quota:{quota.key}"], arguments)
            except (RedisError, OSError) as error:
                self._paused_until = time.monotonic() + _PAUSE_AFTER_FAILURE_SECONDS
                self._warnings.warn(str(error) or "the shared state does not answer")
                return None
        self._warnings.reset()
        return SharedAnswer(bool(fits), QuotaUse._make(map(float, used)))
