"""One attempt to serve a request with blocks from another worker. This file also has the pull."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

from kvatlas.api.json_edit import with_members
from kvatlas.api.route import Route
from kvatlas.clients.upstream import UpstreamError
from kvatlas.fleet.models import ModelPool
from kvatlas.fleet.rank_header import RANK_HEADER
from kvatlas.gateway.coordination.interface import RequestHandle, TransferOrder
from kvatlas.gateway.fleet_copy import FleetCopy, WorkerCopy
from kvatlas.gateway.response_reader import ResponseReader
from kvatlas.gateway.transfers.background import BackgroundTasks
from kvatlas.web.http import HttpError, too_busy
from kvatlas.web.loop_lag import LoopLag

if TYPE_CHECKING:
    from kvatlas.gateway.observability.tracing import RequestTrace


class Remedy(Enum):
    """What the next attempt must do differently."""

    OTHER_SOURCE = auto()
    NO_TRANSFER = auto()
    OTHER_WORKER = auto()
    """The worker may have cached wrong blocks, so the request goes elsewhere, with no transfer."""


class TransferError(Exception):
    """A transfer has failed before the client was sent anything."""

    def __init__(self, message: str, remedy: Remedy, for_client: HttpError | None = None) -> None:
        super().__init__(message)
        self.remedy = remedy
        self.for_client = for_client or HttpError(
            502, f"the transfer of the KV cache failed: {message}", "transfer_failed"
        )
        """The answer for the client if no other attempt can be made."""


@dataclass
class TransferParties:
    """The workers of a transfer, and the request as the receiver gets it."""

    handle: RequestHandle
    order: TransferOrder
    pool: ModelPool
    source: WorkerCopy
    receiver: WorkerCopy
    route: Route
    method: str
    path_and_query: str
    headers: Mapping[str, str]
    fleet: FleetCopy
    background: BackgroundTasks
    lag: LoopLag
    trace: "RequestTrace | None"


class TransferAttempt:
    """The steps that every kind of transfer has, which are all that a pull needs.

    The methods that wait may raise TransferError.
    """

    header = "x-kvatlas-pulled-from"
    """The header of the answer that names the source."""

    def __init__(self, parties: TransferParties) -> None:
        self.parties = parties
        self._watchdog: asyncio.Task[None] | None = None
        self._interruption: asyncio.Timeout | None = None
        self._error: TransferError | None = None

    async def start(self, body: bytes) -> bytes:
        """Do what must come before the receiver's request, and return that request's body."""
        source = self.parties.source
        assert source.engine.pull is not None
        assert source.transfers.peer is not None
        peer = source.transfers.peer.of_rank(self.parties.order.rank)
        return with_members(body, source.engine.pull.fields(peer))

    @contextlib.asynccontextmanager
    async def guarding(self) -> AsyncIterator[None]:
        """Interrupt the block with TransferError if the transfer fails before `confirm`."""
        try:
            async with asyncio.timeout(None) as self._interruption:
                if self._error is not None:
                    raise self._error
                yield
        except TimeoutError:
            if self._error is None:
                raise
            raise self._error from None
        finally:
            self._interruption = None

    async def confirm(self, reader: ResponseReader) -> None:
        """Check the beginning of the receiver's answer, just before the client gets it."""
        if self._error is not None:
            raise self._error
        if reader.is_error and not reader.says_busy:
            self.parties.handle.transfer_failed()
            how = "with an error event" if reader.status == 200 else f"with {reader.status}"
            raise TransferError(f"the worker answered {how}", Remedy.NO_TRANSFER)
        self._stop_watchdog()

    def close(self) -> None:
        """End the attempt, however far it has come. It frees whatever the source still holds."""
        self._stop_watchdog()

    def _watch(self, watchdog: Coroutine[None, None, None]) -> None:
        """Run a check beside the receiver's request. Its TransferError interrupts that request."""
        self._watchdog = asyncio.create_task(watchdog)
        self._watchdog.add_done_callback(self._watchdog_ended)

    def _watchdog_ended(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if error is None or task is not self._watchdog:
            return
        if not isinstance(error, TransferError):
            error = TransferError(f"its check failed: {error}", Remedy.NO_TRANSFER)
        self._error = error
        if self._interruption is not None:
            self._interruption.reschedule(0)

    def _stop_watchdog(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
            self._watchdog = None
        if self._interruption is not None and not self._interruption.expired():
            self._interruption.reschedule(None)

    async def _send_first_leg(self, body: bytes) -> ResponseReader:
        """Send a request to the source, and return the reader that has seen all of its answer."""
        parties = self.parties
        headers = {name: value for name, value in parties.headers.items() if name != RANK_HEADER}
        if parties.order.rank_header is not None:
            headers[RANK_HEADER] = parties.order.rank_header
        source = parties.source
        span: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if parties.trace is not None:
            span = parties.trace.first_leg(source.base_url, source.engine.name, headers)
        with (
            span,
            await source.connections.send(
                parties.method, parties.path_and_query, headers, body
            ) as upstream,
        ):
            reader = ResponseReader(upstream.status, upstream.headers, (), parties.route.stream)
            answer = await upstream.read()
        if reader.is_stream:
            reader.on_last_chunk(answer)
        else:
            reader.on_body(answer)
        return reader

    def _unanswered_first_leg(self, error: UpstreamError) -> TransferError:
        self.parties.handle.prefiller_unanswered(error.fault, str(error))
        return TransferError(f"the prefiller failed: {error}", Remedy.OTHER_SOURCE)

    async def _failed_first_leg(self, reader: ResponseReader) -> TransferError:
        """Return the error for a prefiller that has answered with an error of its own."""
        if reader.says_busy:
            busy = too_busy("the prefiller is busy")
            return TransferError(busy.message, Remedy.OTHER_SOURCE, busy)
        if reader.is_error:
            await self.parties.handle.check_prefiller()
            return TransferError("the prefiller answered with an error", Remedy.OTHER_SOURCE)
        message = f"the prefiller answered {reader.status}"
        text = reader.body[:1000].decode(errors="replace")
        refusal = HttpError(reader.status, f"{message}: {text}", "prefiller_refused")
        return TransferError(message, Remedy.NO_TRANSFER, refusal)
