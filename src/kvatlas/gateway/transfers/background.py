"""The work that goes on after a request has ended, such as freeing a prefiller."""

import asyncio
from collections.abc import Coroutine

_SECONDS_AT_SHUTDOWN = 3.0


class BackgroundTasks:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        """Give the tasks a moment to end, and cancel the rest."""
        if self._tasks:
            _, pending = await asyncio.wait(self._tasks, timeout=_SECONDS_AT_SHUTDOWN)
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
