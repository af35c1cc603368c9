"""The path of one request through the gateway. It is all that a front end calls.

    with pipeline.begin(route, request, request_id) as context:  # Check the API key.
        await context.prepare()  # Admit the request, set its salt, parse and tokenize it.
        while forward := await context.next_attempt():  # Wait for canaries, and choose a worker.
            ...  # The front end sends `forward`, and shows the answer to `context.on_response`.
            if not await context.end_attempt():  # Release the load, and learn from the usage.
                break

The pipeline carries none of the answer's bytes, but it does run the first leg of a handoff. Leaving
the `with` block releases all that the request holds. Whatever all requests share, such as the
limits and the router, belongs to the coordinator.
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from types import TracebackType

from msgspec import Struct
from msgspec.structs import replace

from kvatlas.api.route import Route
from kvatlas.clients.session import CONNECT_SECONDS
from kvatlas.clients.upstream import UpstreamError, UpstreamFault
from kvatlas.fleet.models import ModelPool
from kvatlas.fleet.rank_header import RANK_HEADER
from kvatlas.gateway.auth import Authenticator, Caller
from kvatlas.gateway.coordination.interface import (
    Assignment,
    CoordinatorLink,
    Ending,
    RequestNeeds,
    TransferOrder,
)
from kvatlas.gateway.coordination.refusals import REFUSAL_STATUSES, TEXT_BYTES
from kvatlas.gateway.errors import rejected
from kvatlas.gateway.fleet_copy import FleetCopy, WorkerCopy
from kvatlas.gateway.headers import headers_for_client
from kvatlas.gateway.pacing import Pacer
from kvatlas.gateway.preparation import PreparedRequest, RequestPreparer
from kvatlas.gateway.response_reader import ResponseReader
from kvatlas.gateway.retries import BUSY_STATUSES, Retries
from kvatlas.gateway.stored_responses import readable_response, response_not_found
from kvatlas.gateway.transfers.attempt import (
    Remedy,
    TransferAttempt,
    TransferError,
    TransferParties,
)
from kvatlas.gateway.transfers.background import BackgroundTasks
from kvatlas.gateway.transfers.begin import attempt_for
from kvatlas.routing.types import Rejection
from kvatlas.web.http import Headers, HttpError, Request
from kvatlas.web.loop_lag import LoopLag

_EXCUSING_LAG_SECONDS = 1.0
"""A connection that times out while the gateway loses this much time is not the worker's fault."""
_ORDINARY_ENDING = Ending()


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


@dataclass
class Pipeline:
    """The parts of a front that every request passes through."""

    coordinator: CoordinatorLink
    authenticator: Authenticator
    preparer: RequestPreparer
    fleet: FleetCopy
    lag: LoopLag
    pacer: Pacer
    background: BackgroundTasks

    def begin(
        self, route: Route, request: Request, request_id: str, response_id: str | None = None
    ) -> "RequestContext":
        """Authenticate a request, or raise HttpError. `response_id` is the `{id}` in its path."""
        caller = self.authenticator.authenticate(request, request_id, route.takes_form)
        if response_id is not None:
            return _StoredResponseContext(self, route, request, caller, response_id)
        return _RoutedContext(self, route, request, caller)

    def list_models(self, request: Request, request_id: str) -> list[dict[str, object]]:
        """Return the entries of `/v1/models` that the caller may use, or raise HttpError."""
        caller = self.authenticator.authenticate(request, request_id)
        entries = self.fleet.models.entries(self.fleet.workers.values(), caller.may_use)
        return [caller.model_entry(entry) for entry in entries]


class RequestContext:
    """One request on its way. Methods that can refuse the request raise HttpError."""

    # These describe the current attempt.
    _forward: Forward
    _sent_at: float
    _lag_when_sent: float
    _reader: ResponseReader
    _transfer: TransferAttempt | None = None

    def __init__(self, pipeline: Pipeline, route: Route, request: Request, caller: Caller) -> None:
        self._pipeline = pipeline
        self._route = route
        self._request = request
        self._caller = caller
        self._retries = Retries()
        self._handle = pipeline.coordinator.open(
            caller.request_id, route.path, caller.tenant, time.time()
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
        self._handle.close(_ORDINARY_ENDING if error is None else _ending_of(error))

    async def prepare(self) -> None:
        """Do all that comes before the choice of a worker."""
        self._handle.admit(self._caller.limits, len(self._request.body))
        await self._handle.confirm_admission()
        if self._pipeline.pacer.must_wait:
            await self._pipeline.pacer.wait_for_turn()

    async def next_attempt(self) -> Forward | None:
        """Return what to send next, or None if the client is to get the last worker's answer."""
        raise NotImplementedError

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
        self._handle.unanswered(error.fault, str(error))
        self._retries.after_failure(self._forward.worker.url, error)

    def on_failed_transfer(self, error: TransferError) -> None:
        """End an attempt whose transfer has failed. Another may follow."""
        raise NotImplementedError

    async def end_attempt(self) -> bool:
        """End an attempt whose answer is complete. Tell whether to try another worker."""
        return False

    def _forward_to(self, worker: WorkerCopy, body: bytes, rank: str | None) -> Forward:
        self._note_sending()
        headers = self._caller.worker_headers
        if rank is not None:
            headers = {**headers, RANK_HEADER: rank}
        query = self._caller.worker_query
        target = f"{self._request.path}?{query}" if query else self._request.path
        method = "GET" if self._request.method == "HEAD" else self._request.method
        self._forward = Forward(worker, method, target, headers, body)
        return self._forward

    def _note_sending(self) -> None:
        self._sent_at = time.monotonic()
        self._lag_when_sent = self._pipeline.lag.lost_seconds

    def _client_headers(self, worker_headers: Headers) -> list[tuple[str, str]]:
        headers = headers_for_client(worker_headers)
        headers.append(("x-kvatlas-worker", self._forward.worker.url))
        headers.append(("x-request-id", self._caller.request_id))
        return headers

    def _timed_out_by_own_lag(self) -> bool:
        has_timed_out = time.monotonic() - self._sent_at >= 0.99 * CONNECT_SECONDS
        lag = self._pipeline.lag.lost_seconds - self._lag_when_sent
        return has_timed_out and lag >= _EXCUSING_LAG_SECONDS


def _ending_of(error: BaseException) -> Ending:
    if isinstance(error, HttpError):
        return Ending(error.status, error.code)
    if isinstance(error, asyncio.CancelledError):
        # The server gives a reason when it cancels a request, and none if the client has left.
        reason = getattr(error.args[0], "code", None) if error.args else None
        return Ending(None, reason, is_cancelled=True)
    return Ending(500, "internal_error")


class _StoredResponseContext(RequestContext):
    """A request about a stored response. Only one worker can answer, so nothing is routed."""

    def __init__(
        self, pipeline: Pipeline, route: Route, request: Request, caller: Caller, response_id: str
    ) -> None:
        super().__init__(pipeline, route, request, caller)
        self._response_id = response_id

    async def next_attempt(self) -> Forward | None:
        if self._retries.last_error is not None:
            raise self._retries.last_error
        holder = await self._handle.locate(readable_response(self._response_id, self._caller))
        if holder is None:
            raise response_not_found(self._response_id)
        return self._forward_to(self._pipeline.fleet.workers[holder.worker], b"", None)

    def on_response(self, status: int, headers: Headers) -> ResponseReader:
        return ResponseReader(status, headers, self._client_headers(headers), self._route.stream)


class _RoutedContext(RequestContext):
    """A request for a model, which the router places and the recorder keeps a record of."""

    _prepared: PreparedRequest
    _needs: RequestNeeds
    _assignment: Assignment

    async def prepare(self) -> None:
        await super().prepare()
        self._prepared = await self._pipeline.preparer.prepare(
            self._handle, self._route, self._caller, self._request
        )
        self._needs = self._prepared.needs()

    async def next_attempt(self) -> Forward | None:
        retries = self._retries
        if self._transfer is not None:
            self._transfer.close()
            self._transfer = None
        if not retries.may_try_again:
            return self._give_up(None)
        assignment = await self._handle.choose_worker(
            self._needs, retries.failed_workers, retries.busy_workers
        )
        if isinstance(assignment, Rejection):
            return self._give_up(assignment)
        self._assignment = assignment
        worker = self._pipeline.fleet.workers[assignment.worker]
        pool = self._prepared.by_pool[assignment.pool].pool
        body = self._prepared.body_for(pool, worker, assignment.rank)
        forward = self._forward_to(worker, body, assignment.rank_header)
        if assignment.transfer is None:
            return forward
        try:
            return await self._start_transfer(forward, assignment.transfer, pool)
        except TransferError as error:
            self.on_failed_transfer(error)
        return await self.next_attempt()

    def on_failed_transfer(self, error: TransferError) -> None:
        assert self._transfer is not None
        parties = self._transfer.parties
        self._handle.transfer_dropped(str(error))
        culprits = {
            Remedy.OTHER_SOURCE: parties.source.url,
            Remedy.OTHER_WORKER: parties.receiver.url,
        }
        self._retries.after_failed_transfer(culprits.get(error.remedy), error.for_client)
        if error.remedy is not Remedy.OTHER_SOURCE or self._retries.is_last_try_after_transfers:
            self._prepared.forgo_transfers()

    def on_response(self, status: int, headers: Headers) -> ResponseReader:
        assignment = self._assignment
        client_headers = self._client_headers(headers)
        if assignment.rank_header is not None:
            client_headers.append(("x-kvatlas-rank", str(assignment.rank)))
        if self._transfer is not None:
            client_headers.append((self._transfer.header, self._transfer.parties.source.url))
        client_headers.append(("x-kvatlas-predicted-tokens", str(assignment.predicted_tokens)))
        self._reader = ResponseReader(
            status,
            headers,
            client_headers,
            self._route.stream,
            withhold_usage=self._prepared.needs_usage_option,
            on_first_token=self._handle.first_token,
            progress=self._forward.worker,
        )
        return self._reader

    def drop_body(self) -> None:
        super().drop_body()
        self._prepared.drop_body()

    async def end_attempt(self) -> bool:
        reader = self._reader
        if reader.status == 200 and reader.failure is None and self._route.uses_cache:
            self._handle.served(reader.usage)
            if reader.usage is not None:
                self._prepared.by_pool[self._assignment.pool].check_against(reader.usage)
            if self._assignment.has_polled_events:
                await self._handle.catch_up_on_events()
            return False
        error = None if reader.failure is None else reader.failure.code
        self._handle.answered(reader.status, error, reader.is_error)
        if reader.status in BUSY_STATUSES:
            self._retries.after_busy_answer(self._assignment.worker)
            self._handle.retrying(f"busy: it answered {reader.status}")
        elif reader.opens_as_busy:
            self._retries.after_busy_answer(self._assignment.worker)
            self._handle.retrying("busy: it said so in the first event of its stream")
        elif reader.status in REFUSAL_STATUSES and await self._was_sent_in_error():
            self._handle.retrying(f"it cannot take this request, and answered {reader.status}")
        else:
            return False
        return True

    async def _start_transfer(
        self, forward: Forward, order: TransferOrder, pool: ModelPool
    ) -> Forward:
        """Run what must come before `forward`, and add the transfer's fields to its body."""
        pipeline = self._pipeline
        parties = TransferParties(
            handle=self._handle,
            order=order,
            pool=pool,
            source=pipeline.fleet.workers[order.source],
            receiver=forward.worker,
            route=self._route,
            method=forward.method,
            path_and_query=forward.path_and_query,
            headers=forward.headers,
            fleet=pipeline.fleet,
            background=pipeline.background,
            lag=pipeline.lag,
        )
        self._transfer = attempt_for(parties)
        body = await self._transfer.start(forward.body)
        self._note_sending()
        self._forward = replace(
            forward, headers=parties.headers, body=body, transfer=self._transfer
        )
        return self._forward

    def _give_up(self, rejection: Rejection | None) -> Forward | None:
        """Raise the error for the client, unless it is to get the last worker's answer."""
        retries = self._retries
        if rejection is not None and retries.should_tell(rejection):
            raise rejected(rejection)
        if retries.last_error is not None:
            raise retries.last_error
        return None

    async def _was_sent_in_error(self) -> bool:
        """Tell whether a refusal is the gateway's mistake, and not the request's own."""
        reader = self._reader
        avoided = await self._handle.workers_to_avoid(reader.status, reader.body[:TEXT_BYTES])
        if avoided is not None:
            self._retries.after_refusal(avoided)
        return avoided is not None
