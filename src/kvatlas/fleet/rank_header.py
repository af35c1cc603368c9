"""Finding out which numbers a worker wants in the header that selects a data-parallel rank.

A node under `--data-parallel-hybrid-lb` lists its ranks by their numbers in the whole deployment,
such as 2 and 3. vLLM's Python front end wants 0 and 1 for those, and other front ends want 2 and 3.
"""

import asyncio
import time
from collections.abc import Sequence

from kvatlas.clients.engine import EngineClient, EngineError

RANK_HEADER = "x-data-parallel-rank"

_RECHECK_SECONDS = 5.0
_PROBE_SECONDS = 5.0


class RankHeader:
    """The numbering of one worker's rank header."""

    def __init__(self, client: EngineClient) -> None:
        self.offset: int | None = 0
        """What is subtracted from a rank's number, or None if the worker takes no numbering."""
        self._client = client
        self._checked_at = float("-inf")
        self._lock = asyncio.Lock()

    def value_for(self, rank: int | None) -> str | None:
        return None if rank is None or self.offset is None else str(rank - self.offset)

    def reset(self, ranks: Sequence[int]) -> None:
        """Start afresh with newly discovered ranks, counting from the first as vLLM does."""
        self.offset = min(ranks, default=0)
        self._checked_at = float("-inf")

    async def check(self, model: str, ranks: Sequence[int]) -> None:
        """Try each numbering with the gateway's own probe. Clients cannot make this run often."""
        async with self._lock:
            if not ranks or time.monotonic() - self._checked_at < _RECHECK_SECONDS:
                return
            for offset in dict.fromkeys([min(ranks), 0, None]):
                numbers = [] if offset is None else [min(ranks) - offset, max(ranks) - offset]
                is_accepted = await self._accepts(model, numbers)
                if is_accepted:
                    self.offset = offset
                if is_accepted is not False:
                    break
            self._checked_at = time.monotonic()

    async def _accepts(self, model: str, numbers: list[int]) -> bool | None:
        """Tell whether the worker serves with these headers, or return None if it cannot say."""
        for headers in [{RANK_HEADER: str(number)} for number in numbers] or [{}]:
            try:
                await self._client.run_model(model, _PROBE_SECONDS, headers)
            except EngineError as error:
                return None if error.may_pass else False
        return True
