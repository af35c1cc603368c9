"""Sharing the event loop between long jobs, such as dumps, and queries."""

import asyncio
from collections import deque

SLICE_SECONDS = 0.002

_queues: dict[asyncio.AbstractEventLoop, deque[asyncio.Future[None]]] = {}


async def turn() -> None:
    """Wait before a slice of work. However many jobs there are, a pass of the loop runs one."""
    loop = asyncio.get_running_loop()
    if loop not in _queues:
        _queues[loop] = deque()
        loop.call_soon(_next, loop)
    _queues[loop].append(waiting := loop.create_future())
    await waiting


def _next(loop: asyncio.AbstractEventLoop) -> None:
    if not (waiting := _queues[loop].popleft()).done():
        waiting.set_result(None)
    if _queues[loop]:
        loop.call_soon(_next, loop)
    else:
        del _queues[loop]
