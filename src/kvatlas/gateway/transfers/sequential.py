"""A handoff in which the decoder gets its request after the prefiller has answered, as in vLLM.

The prefiller pins the prompt's blocks until the decoder has read them, or until their lease ends.
After that it reuses them, and a decoder that still reads them gets another prompt's KV cache.
"""

import asyncio
import contextlib
import itertools
import math
import time

import msgspec

from kvatlas.api.json_edit import with_members
from kvatlas.api.transfers import limited_to_one_token
from kvatlas.clients.upstream import UpstreamError
from kvatlas.engines.transfers import Fields, SequentialHandoff
from kvatlas.fleet.rank_header import RANK_HEADER
from kvatlas.gateway.coordination.interface import LeaseState
from kvatlas.gateway.fleet_copy import WorkerCopy
from kvatlas.gateway.response_reader import ResponseReader
from kvatlas.gateway.transfers.attempt import (
    Remedy,
    TransferAttempt,
    TransferError,
    TransferParties,
)

USABLE_SHARE_OF_LEASE = 0.75
GRACE_SECONDS = 1.0
"""An abandoned leg gets this long: the first to bring its parameters, the second to be aborted."""

_FIRST_CHECK_SECONDS = 2.0
_CHECKS_AFTER_LEASE = (0.25, 1.0, 3.0, 10.0)
"""A prefiller notices an ended lease only between its steps, so it is asked several times."""
_RELEASE_SECONDS = 1.5
_MAX_RELEASERS = 3


class SequentialAttempt(TransferAttempt):
    header = "x-kvatlas-prefill-worker"

    def __init__(self, parties: TransferParties, protocol: SequentialHandoff) -> None:
        super().__init__(parties)
        self._protocol = protocol
        self._first_leg: asyncio.Task[ResponseReader] | None = None
        """The first leg, for as long as its answer has not been looked at."""
        self._pinned: Fields | None = None
        """The parameters of blocks that the decoder is not known to have read."""
        self._has_second_leg = False
        self._prompt_tokens: int | None = None
        self._lease_ends_at = math.inf
        """The earliest time at which the lease may end, until it is known not to matter."""

    async def start(self, body: bytes) -> bytes:
        parties = self.parties
        sent_at = time.monotonic()
        lag_when_sent = parties.lag.lost_seconds
        reader = await self._run_first_leg(body)
        self._pinned = fields = self._protocol.decode_fields(reader.body)
        if fields is None:
            await parties.handle.check_prefiller_parameters()
            raise TransferError("the prefiller returned no parameters", Remedy.NO_TRANSFER)
        self._prompt_tokens = reader.usage and reader.usage.prompt_tokens

        answered_at = time.monotonic()
        # While this process lags, the answer and the events that would date it both lie unread.
        lag = parties.lag.lost_seconds - lag_when_sent
        prefilled_at = await parties.handle.prefilled(reader.usage)
        if prefilled_at is None:
            message = "the prompt ends just where a block leaves the model's sliding window"
            raise TransferError(message, Remedy.NO_TRANSFER)
        prefilled_at = max(min(prefilled_at, answered_at) - lag, sent_at)
        lease_seconds = parties.source.transfers.lease_seconds
        if time.monotonic() - prefilled_at > USABLE_SHARE_OF_LEASE * lease_seconds:
            raise TransferError("the prefiller's lease may be nearly over", Remedy.NO_TRANSFER)
        self._lease_ends_at = prefilled_at + lease_seconds
        self._watch(self._watch_lease())
        self._has_second_leg = True
        return with_members(body, fields)

    async def confirm(self, reader: ResponseReader) -> None:
        self._has_second_leg = False
        await super().confirm(reader)
        if reader.status != 200 or reader.is_error:
            return
        self._pinned = None
        if time.monotonic() >= self._lease_ends_at:
            await self._check_lease()
        prompt_tokens = reader.usage and reader.usage.prompt_tokens
        if prompt_tokens and self._prompt_tokens and prompt_tokens != self._prompt_tokens:
            self.parties.handle.transfer_failed()
            message = (
                f"the prefiller saw {self._prompt_tokens} tokens and the decoder {prompt_tokens}"
            )
            raise TransferError(message, Remedy.OTHER_WORKER)

    def close(self) -> None:
        super().close()
        if self._first_leg is not None or self._pinned is not None:
            self.parties.background.start(self._free_prefiller(self._first_leg, self._pinned))
            self._first_leg = self._pinned = None

    async def _run_first_leg(self, body: bytes) -> ResponseReader:
        """Have the prefiller compute the prompt. If the client leaves, `close` ends the leg."""
        first_body = limited_to_one_token(self.parties.route, body, self._protocol.prefill_fields)
        self._first_leg = asyncio.create_task(self._send_first_leg(first_body))
        try:
            reader = await asyncio.shield(self._first_leg)
        except UpstreamError as error:
            self._first_leg = None
            raise self._unanswered_first_leg(error) from None
        self._first_leg = None
        if reader.status != 200:
            raise await self._failed_first_leg(reader)
        return reader

    async def _watch_lease(self) -> None:
        """Interrupt a second leg whose blocks have been given up before the decoder read them.

        A decoder renews the lease while the request waits in its queue, so a late first token
        alone is no fault.
        """
        times = [self._lease_ends_at + delay for delay in _CHECKS_AFTER_LEASE]
        for at in sorted([time.monotonic() + _FIRST_CHECK_SECONDS, *times]):
            await asyncio.sleep(at - time.monotonic())
            if await self._check_lease():
                break
        self._lease_ends_at = math.inf

    async def _check_lease(self) -> bool:
        """Tell whether the blocks were read in time. Raise TransferError if the lease has ended."""
        state = await self.parties.handle.lease_state(self._lease_ends_at)
        if state is LeaseState.ENDED:
            self.parties.handle.transfer_failed()
            message = "a lease on the prefiller ended before the decoder had begun"
            raise TransferError(message, Remedy.OTHER_WORKER)
        if state is LeaseState.READ:
            self._pinned = None
        return state is LeaseState.READ

    async def _free_prefiller(
        self, first_leg: asyncio.Task[ResponseReader] | None, pinned: Fields | None
    ) -> None:
        if first_leg is not None:
            # Closing the connection aborts a prefill, but one that has just ended stays pinned.
            with contextlib.suppress(TimeoutError, UpstreamError):
                reader = await asyncio.wait_for(first_leg, GRACE_SECONDS)
                pinned = self._protocol.decode_fields(reader.body)
        elif self._has_second_leg:
            # A decoder that has not yet noticed the abort could still read the freed blocks.
            await asyncio.sleep(GRACE_SECONDS)
        if pinned is None:
            return
        route, fields = self._protocol.release_request(pinned)
        headers = {name: text for name, text in self.parties.headers.items() if name != RANK_HEADER}
        body = msgspec.json.encode(fields)
        for worker in self._releasers():
            with contextlib.suppress(TimeoutError, UpstreamError):
                async with asyncio.timeout(_RELEASE_SECONDS):
                    with await worker.connections.send("POST", route.path, headers, body) as answer:
                        await answer.read()
                        if answer.status in (400, 404):
                            return

    def _releasers(self) -> list[WorkerCopy]:
        """Return the workers that may be asked to free the prefiller, in the order of asking."""
        parties = self.parties
        others = (
            parties.fleet.workers[one.url]
            for one in parties.pool.workers_up
            if (one.abilities.takes_handoffs or one.abilities.hands_off)
            and one.url not in (parties.source.url, parties.receiver.url)
        )
        workers = [parties.receiver, *itertools.islice(others, _MAX_RELEASERS - 1)]
        return [parties.source, *workers] if self._protocol.prefiller_releases else workers
