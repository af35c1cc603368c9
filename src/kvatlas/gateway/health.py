"""Telling a request's own failure from a worker's.

No error answer counts against a worker, or any client could take the fleet out. It only makes us
ask questions of our own, and their answers decide.
"""

import asyncio
from collections.abc import Callable

from kvatlas.engines.client import Client, EngineError

STRIKES = 5
"""After so many error answers in a row, the worker has to generate a token for us."""


class Health:
    def __init__(self, client: Client) -> None:
        self.strikes = 0
        self._client, self._suspect = client, False
        self._asking: asyncio.Task[str | None] | None = None

    async def after_error(self) -> str | None:
        """Why it is dead, if it is. Requests share the question."""
        self.strikes += 1
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        return await asyncio.shield(self._asking)

    async def at_poll(
        self, model: str, *, routine: bool, dispensable: Callable[[], bool]
    ) -> str | None:
        """Why it cannot serve, if so. The last worker's errors tell clients more than ours."""
        # SGLang generates a token for each /health, so it is asked only on suspicion.
        if (self._suspect or routine) and (why := await self._ask()):
            return why
        if self.strikes >= STRIKES and dispensable():
            try:
                await self._client.generate(model)
            except EngineError as error:
                if error.status in (500, 502) and dispensable():
                    return f"it fails the smallest request: {error}"
            self.strikes = 0
        return None

    async def _ask(self) -> str | None:
        try:
            await self._client.check_health()
        except EngineError as error:
            self._suspect = not error.slow and (
                error.status is None or error.status in (500, 502, 503)
            )
            return str(error) if self._suspect else None
        self._suspect = False
        return None
