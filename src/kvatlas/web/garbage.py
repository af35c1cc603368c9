"""Keeping the pauses of Python's garbage collector short in a busy server.

A full collection visits every object, and thousands of open streams have hundreds of thousands.
It finds little there, since a request's objects are freed by their reference counts. So while a
server runs, the collector handles only young objects by itself. A full collection follows each
minute if few objects are alive, and otherwise only once an hour.
"""

import asyncio
import contextlib
import gc
import sys
import time
from collections.abc import Iterator

_YOUNG_THRESHOLDS = (2_000, 5)
_NEVER = 1 << 30
_INTERVAL_SECONDS = 60.0
_LONGEST_INTERVAL_SECONDS = 3600.0
_FEW_ALLOCATIONS = 300_000
"""A collection over this many live allocations takes a few tens of milliseconds."""


@contextlib.contextmanager
def short_collections() -> Iterator[None]:
    """Take over the schedule of full collections. Enter it once the server has started."""
    gc.freeze()  # Otherwise each full collection would scan everything that was imported.
    thresholds = gc.get_threshold()
    gc.set_threshold(*_YOUNG_THRESHOLDS, _NEVER)
    task = asyncio.create_task(_collect_when_cheap())
    try:
        yield
    finally:
        task.cancel()
        gc.set_threshold(*thresholds)


async def _collect_when_cheap() -> None:
    allocations_after = sys.getallocatedblocks()
    collected_at = time.monotonic()
    while True:
        await asyncio.sleep(_INTERVAL_SECONDS)
        is_cheap = sys.getallocatedblocks() - allocations_after < _FEW_ALLOCATIONS
        if is_cheap or time.monotonic() - collected_at >= _LONGEST_INTERVAL_SECONDS:
            gc.collect()
            collected_at = time.monotonic()
