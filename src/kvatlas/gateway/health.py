"""Telling a request's own failure from a worker's.

No error answer counts against a worker, or any client could take the fleet out. It only makes us
ask questions of our own, and their answers decide.
"""

import asyncio
from collections.abc import Callable

from kvatlas.clients.engine import EngineClient, EngineError

STRIKES = 5
"""After so many error answers in a row, the worker has to generate a token for us."""


class Health:
    def __init__(self, client: EngineClient) -> None:
        self.strikes = 0
        self._client, self._suspect = client, False
        self._asking: asyncio.Task[EngineError | None] | None = None

    async def after_error(self) -> str | None:
        """Why it is dead, if it is. Requests share the question."""
        self.strikes += 1
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        error = await asyncio.shield(self._asking)
        return None if error is None or error.timed_out else str(error)

    def after_silence(self) -> None:
        self.strikes = STRIKES

    async def at_poll(self, model: str, *, routine: bool, dispensable: Callable[[], bool]) -> None:
        """Raises EngineError. The last worker stays, as its errors say more than ours."""
        # SGLang generates a token for each /health, so it is asked only on suspicion.
        if (self._suspect or routine) and (failure := await self._ask()):
            raise failure
        if self.strikes >= STRIKES and dispensable():
            try:
                await self._client.generate_one_token(model)
            except EngineError as error:
                if (error.timed_out or error.status in (500, 502)) and dispensable():
                    raise EngineError(
                        f"it fails the smallest request: {error}", timed_out=error.timed_out
                    ) from None
            self.strikes = 0

    async def _ask(self) -> EngineError | None:
        try:
            await self._client.check_health()
        except EngineError as error:
            self._suspect = error.status in (None, 500, 502, 503)
            return error if self._suspect else None
        self._suspect = False
        return None
