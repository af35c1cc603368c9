"""What every request holds on its way, and the simple case of a stored response."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from kvatlas.api.route import Route
from kvatlas.clients.session import CONNECT_SECONDS
from kvatlas.clients.upstream import UpstreamError, UpstreamFault
from kvatlas.fleet.rank_header import RANK_HEADER
from kvatlas.gateway.auth import Caller
from kvatlas.gateway.coordination.interface import (
    CoordinatorLink,
    Ending,
)
from kvatlas.gateway.fleet_copy import FleetCopy, WorkerCopy
from kvatlas.gateway.headers import headers_for_client
from kvatlas.gateway.pacing import Pacer
from kvatlas.gateway.preparation import RequestPreparer
from kvatlas.gateway.response_reader import ResponseReader
from kvatlas.gateway.retries import Retries
from kvatlas.gateway.stored_responses import readable_response, response_not_found
from kvatlas.gateway.transfers.attempt import (
    TransferAttempt,
    TransferError,
)
from kvatlas.gateway.transfers.background import BackgroundTasks
from kvatlas.web.http import Headers, HttpError, Request
from kvatlas.web.loop_lag import LoopLag

if TYPE_CHECKING:
    from kvatlas.gateway.observability.tracing import RequestTrace, Tracing

_EXCUSING_LAG_SECONDS = 1.0
"""A connection that times out while the gateway loses this much time is not the worker's fault."""
_ORDINARY_ENDING = Ending()


class Carriage(NamedTuple):
    """How a front end will carry a request. The defaults are the proxy's."""

    sees_answer: bool = True
    """The answer's body will pass through the response reader."""
    allowed_workers: frozenset[str] | None = None
    fallbacks: int = 0
    """These two are as in `RequestNeeds`."""


BY_PROXY = Carriage()


class Forward(Struct):
    """The request that a front end must send to a worker."""

    worker: WorkerCopy
    method: str
    path_and_query: str
    headers: Mapping[str, str]
    body: bytes
    transfer: TransferAttempt | None = None
    """The transfer that the request relies on, if any.

    The front end then sends the request within `transfer.guarding()`, holds a stream back until its
    first token, and calls `transfer.confirm`. It passes a TransferError to `on_failed_transfer`.
    """
    fallbacks: Sequence[WorkerCopy] = ()
    """Other workers that may be sent this very request."""


@dataclass
class FrontParts:
    """The parts of a front that every request passes through."""

    coordinator: CoordinatorLink
    preparer: RequestPreparer
    fleet: FleetCopy
    lag: LoopLag
    pacer: Pacer
    background: BackgroundTasks
    tracing: "Tracing | None"


class RequestContext:
    """One request on its way. Methods that can refuse the request raise HttpError."""

    # These describe the current attempt.
    _forward: Forward
    _sent_at: float
    _lag_when_sent: float
    _reader: ResponseReader | None = None
    _transfer: TransferAttempt | None = None

    _trace: "RequestTrace | None" = None
    _carriage = BY_PROXY

    def __init__(self, parts: FrontParts, route: Route, request: Request, caller: Caller) -> None:
        self._parts = parts
        self._route = route
        self._request = request
        self._caller = caller
        self._retries = Retries()
        self._handle = parts.coordinator.open(
            caller.request_id, route.path, caller.tenant, time.time()
        )
        if parts.tracing is not None:
            self._trace = parts.tracing.begin(
                route, request.method, request.headers, caller.request_id, caller.tenant
            )

    def __enter__(self) -> "RequestContext":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._transfer is not None:
            self._transfer.close()
        ending = _ORDINARY_ENDING if error is None else _ending_of(error)
        if ending.is_cancelled and self._reader is not None:
            ending = ending._replace(output_events=self._reader.output_events)
        self._handle.close(ending)
        if self._trace is not None:
            self._trace.end(ending)

    async def prepare(self, carriage: Carriage = BY_PROXY) -> None:
        """Do all that comes before the choice of a worker."""
        self._carriage = carriage
        self._handle.admit(self._caller.limits, len(self._request.body))
        await self._handle.confirm_admission()
        if self._parts.pacer.must_wait:
            await self._parts.pacer.wait_for_turn()

    async def next_attempt(self) -> Forward | None:
        """Return what to send next, or None if the client is to get the last worker's answer."""
        raise NotImplementedError

    async def served_by(self, url: str | None) -> bool:
        """Note that another worker than the chosen one has answered, which may be unknown.

        Tell whether the client may get that answer.
        """
        return False

    def on_response(self, status: int, headers: Headers) -> ResponseReader:
        """Take in the head of the worker's answer. Return the reader that must see its body."""
        raise NotImplementedError

    async def check_worker(self) -> None:
        """After an error answer, raise UpstreamError if the worker has died, so as to try another.

        Call it only while the client has been sent nothing.
        """
        problem = await self._handle.check_worker()
        if problem is not None:
            raise UpstreamError(UpstreamFault.BROKEN, problem)

    def drop_body(self) -> None:
        """Free the request's body, since its answer has begun and no other attempt can follow."""
        self._request.body = b""
        self._forward.body = b""

    def on_failure(self, error: UpstreamError) -> None:
        """End an attempt that got no answer. Another may follow, unless this raises HttpError."""
        if error.fault is UpstreamFault.CONNECT_FAILED and self._timed_out_by_own_lag():
            error = UpstreamError(UpstreamFault.EXHAUSTED, "was too busy to connect to a worker")
        if self._trace is not None:
            self._trace.attempt_failed(error.fault.name.lower())
        self._handle.unanswered(error.fault, str(error))
        self._retries.after_failure(self._forward.worker.url, error)

    def on_failed_transfer(self, error: TransferError) -> None:
        """End an attempt whose transfer has failed. Another may follow."""
        raise NotImplementedError

    async def end_attempt(self) -> bool:
        """End an attempt whose answer is complete. Tell whether to try another worker."""
        if self._trace is not None and self._reader is not None:
            reader = self._reader
            self._trace.attempt_answered(reader.status, reader.failure, reader.usage)
        return False

    def _forward_to(self, worker: WorkerCopy, body: bytes, rank: str | None) -> Forward:
        headers = self._caller.worker_headers
        if rank is not None:
            headers = {**headers, RANK_HEADER: rank}
        query = self._caller.worker_query
        target = f"{self._request.path}?{query}" if query else self._request.path
        method = "GET" if self._request.method == "HEAD" else self._request.method
        return Forward(worker, method, target, headers, body)

    def _begin_sending(self, forward: Forward) -> Forward:
        """Note that the front end is about to send this, and return it."""
        self._forward = forward
        self._sent_at = time.monotonic()
        self._lag_when_sent = self._parts.lag.lost_seconds
        if self._trace is not None:
            worker = forward.worker
            forward.headers = self._trace.begin_attempt(
                worker.base_url, worker.engine.name, forward.headers
            )
        return forward

    def _client_headers(self, worker_headers: Headers) -> list[tuple[str, str]]:
        headers = headers_for_client(worker_headers)
        headers.append(("x-kvatlas-worker", self._forward.worker.url))
        headers.append(("x-request-id", self._caller.request_id))
        return headers

    def _timed_out_by_own_lag(self) -> bool:
        has_timed_out = time.monotonic() - self._sent_at >= 0.99 * CONNECT_SECONDS
        lag = self._parts.lag.lost_seconds - self._lag_when_sent
        return has_timed_out and lag >= _EXCUSING_LAG_SECONDS


def _ending_of(error: BaseException) -> Ending:
    if isinstance(error, HttpError):
        return Ending(error.status, error.code)
    if isinstance(error, asyncio.CancelledError):
        # The server gives a reason when it cancels a request, and none if the client has left.
        reason = getattr(error.args[0], "code", None) if error.args else None
        return Ending(None, reason, is_cancelled=True)
    return Ending(500, "internal_error")


class StoredResponseContext(RequestContext):
    """A request about a stored response. Only one worker can answer, so nothing is routed."""

    def __init__(
        self, parts: FrontParts, route: Route, request: Request, caller: Caller, response_id: str
    ) -> None:
        super().__init__(parts, route, request, caller)
        self._response_id = response_id

    async def next_attempt(self) -> Forward | None:
        if self._retries.last_error is not None:
            raise self._retries.last_error
        holder = await self._handle.locate(readable_response(self._response_id, self._caller))
        if holder is None:
            raise response_not_found(self._response_id)
        worker = self._parts.fleet.workers[holder.worker]
        return self._begin_sending(self._forward_to(worker, b"", None))

    def on_response(self, status: int, headers: Headers) -> ResponseReader:
        client_headers = self._client_headers(headers)
        self._reader = ResponseReader(status, headers, client_headers, self._route.stream)
        return self._reader
