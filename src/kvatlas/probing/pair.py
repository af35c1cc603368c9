"""Sends probe requests along a transfer path between two workers."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from kvatlas.api.route import Route
from kvatlas.api.transfers import limited_to_one_token
from kvatlas.engines.adapter import EngineAdapter
from kvatlas.engines.transfers import ConcurrentHandoff, Fields, SequentialHandoff, TransferSetup
from kvatlas.probing.prober import ProbeError, Prober, ProbeResult
from kvatlas.probing.variants import Body

_CONCURRENT_SECONDS = 120


class HandoffResult(NamedTuple):
    of_prefiller: ProbeResult
    of_decoder: ProbeResult
    response: bytes
    """The body of the decoder's response."""


@dataclass
class WorkerPair:
    """A worker that sends blocks and one that receives them. Each method may raise ProbeError."""

    engine: EngineAdapter
    sender: Prober
    receiver: Prober
    setup: TransferSetup
    """The sender's set-up."""
    rank: int | None
    """The sender's rank that its prober reaches."""

    async def hand_off(self, route: Route, body: Body) -> HandoffResult:
        protocol = self.engine.handoff
        if isinstance(protocol, ConcurrentHandoff):
            return await self._hand_off_at_once(protocol, route, body)
        of_prefiller, fields = await self._prefill(route, body)
        if fields is None:
            raise ProbeError("the prefiller returns no kv_transfer_params")
        try:
            return HandoffResult(of_prefiller, *await self.receiver.post(route, body | fields, 0))
        except ProbeError:
            await self._release(fields)
            raise

    async def returns_parameters(self, route: Route, body: Body) -> bool:
        """Tell whether the sender answers a first leg as a prefiller should."""
        _, fields = await self._prefill(route, body)
        if fields is not None:
            await self._release(fields)
        return fields is not None

    async def pull(self, route: Route, body: Body) -> tuple[ProbeResult, bytes]:
        assert self.engine.pull is not None
        assert self.setup.peer is not None
        fields = self.engine.pull.fields(self.setup.peer.of_rank(self.rank))
        return await self.receiver.post(route, body | fields, 0)

    async def _prefill(self, route: Route, body: Body) -> tuple[ProbeResult, Fields | None]:
        protocol = self.engine.handoff
        assert isinstance(protocol, SequentialHandoff)
        limited = limited_to_one_token(route, msgspec.json.encode(body), protocol.prefill_fields)
        result, response = await self.sender.post(route, msgspec.json.decode(limited), 0)
        return result, protocol.decode_fields(response)

    async def _release(self, fields: Fields) -> None:
        assert isinstance(self.engine.handoff, SequentialHandoff)
        route, body = self.engine.handoff.release_request(fields)
        with contextlib.suppress(ProbeError):
            await self.receiver.call(route.path, msgspec.json.encode(body), 0)

    async def _hand_off_at_once(
        self, protocol: ConcurrentHandoff, route: Route, body: Body
    ) -> HandoffResult:
        assert self.setup.bootstrap is not None
        body = body | protocol.fields(self.setup.bootstrap, self.rank)
        steering = {} if self.rank is None else {protocol.rank_field: self.rank}
        try:
            async with asyncio.timeout(_CONCURRENT_SECONDS), asyncio.TaskGroup() as group:
                first = group.create_task(self.sender.post(route, body | steering, 0))
                second = group.create_task(self.receiver.post(route, body, 0))
        except TimeoutError:
            raise ProbeError(f"the workers did not meet at {self.setup.bootstrap}") from None
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return HandoffResult(first.result()[0], *second.result())
