"""A handoff in which both workers get the same request at once, as in SGLang.

Each worker waits for the other, for many minutes if need be. So the end of either leg ends the
other, by closing its connection.
"""

import asyncio
import contextlib

from kvatlas.api.json_edit import with_members
from kvatlas.clients.upstream import UpstreamError
from kvatlas.engines.transfers import ConcurrentHandoff
from kvatlas.gateway.response_reader import ResponseReader
from kvatlas.gateway.transfers.attempt import TransferAttempt, TransferParties

_SECONDS_FOR_DECODERS_ERROR = 1.0
"""A request that the prefiller refuses is usually refused by the decoder too, in the same words."""
_SECONDS_TO_FINISH = 5.0


class ConcurrentAttempt(TransferAttempt):
    header = "x-kvatlas-prefill-worker"

    def __init__(self, parties: TransferParties, protocol: ConcurrentHandoff) -> None:
        super().__init__(parties)
        self._protocol = protocol
        self._first_leg: asyncio.Task[ResponseReader] | None = None
        self._has_arrived = False

    async def start(self, body: bytes) -> bytes:
        parties = self.parties
        overriding = self._protocol.overriding_headers
        parties.headers = {
            name: value for name, value in parties.headers.items() if name not in overriding
        }
        bootstrap = parties.source.transfers.bootstrap
        assert bootstrap is not None
        body = with_members(body, self._protocol.fields(bootstrap, parties.order.rank))
        first_body = with_members(body, {self._protocol.rank_field: parties.order.rank})
        self._first_leg = asyncio.create_task(self._send_first_leg(first_body))
        self._watch(self._watch_first_leg(self._first_leg))
        return body

    async def confirm(self, reader: ResponseReader) -> None:
        await super().confirm(reader)
        self._has_arrived = reader.status == 200 and not reader.is_error

    def close(self) -> None:
        super().close()
        if self._first_leg is not None:
            seconds = _SECONDS_TO_FINISH if self._has_arrived else 0
            self.parties.background.start(_end(self._first_leg, seconds))
            self._first_leg = None

    async def _watch_first_leg(self, first_leg: asyncio.Task[ResponseReader]) -> None:
        try:
            reader = await asyncio.shield(first_leg)
        except UpstreamError as error:
            raise self._unanswered_first_leg(error) from None
        if reader.status == 200 and not reader.is_error:
            await self.parties.handle.prefilled(reader.usage)
            return
        if not (reader.is_error or reader.says_busy):
            await asyncio.sleep(_SECONDS_FOR_DECODERS_ERROR)
        raise await self._failed_first_leg(reader)


async def _end(first_leg: asyncio.Task[ResponseReader], seconds: float) -> None:
    """Let the first leg finish within so many seconds, or else abort it."""
    with contextlib.suppress(TimeoutError, UpstreamError):
        await asyncio.wait_for(first_leg, seconds)
