"""Long jobs, such as loading a dump, work in short slices so that queries do not wait for them."""

import asyncio
from collections import deque

SLICE_SECONDS = 0.002

_waiters: dict[asyncio.AbstractEventLoop, deque[asyncio.Future[None]]] = {}


async def wait_for_slice() -> None:
    """Wait until the caller may do a slice of work.

    However many jobs are waiting, each iteration of the event loop runs only one of them.
    """
    loop = asyncio.get_running_loop()
    if loop not in _waiters:
        _waiters[loop] = deque()
        loop.call_soon(_wake_next, loop)
    waiter = loop.create_future()
    _waiters[loop].append(waiter)
    await waiter


def _wake_next(loop: asyncio.AbstractEventLoop) -> None:
    waiter = _waiters[loop].popleft()
    if not waiter.done():
        waiter.set_result(None)
    if _waiters[loop]:
        loop.call_soon(_wake_next, loop)
    else:
        del _waiters[loop]
