import asyncio
import time

import pytest

from kvatlas.clients import timeouts
from kvatlas.clients.timeouts import LagFreeTimeout


def block_the_loop(seconds):
    time.sleep(seconds)


async def test_the_timeout_expires_if_nothing_happens():
    started_at = time.monotonic()
    with pytest.raises(TimeoutError):
        async with LagFreeTimeout(0.1):
            await asyncio.Event().wait()
    assert time.monotonic() - started_at > 0.07


async def test_the_time_in_which_the_loop_is_blocked_does_not_count(monkeypatch):
    monkeypatch.setattr(timeouts, "_EXCUSING_LAG_SECONDS", 0.2)
    timeout = LagFreeTimeout(0.1)
    async with timeout:
        for _ in range(3):
            block_the_loop(0.11)
            await asyncio.sleep(0.001)
    assert timeout.has_lagged
