"""The path of one request through the gateway. It is all that a front end calls.

    with pipeline.begin(route, request, request_id) as context:  # Check the API key.
        await context.prepare()  # Admit the request, set its salt, parse and tokenize it.
        while forward := await context.next_attempt():  # Wait for canaries, and choose a worker.
            ...  # The front end sends `forward`, and shows the answer to `context.on_response`.
            if not await context.end_attempt():  # Release the load, and learn from the usage.
                break

The pipeline carries no bytes itself. Leaving the `with` block releases all that the request holds.
"""

import asyncio
import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import TracebackType
from typing import NamedTuple

from kvatlas.api.route import Route
from kvatlas.api.usage import TokenUsage
from kvatlas.clients.session import CONNECT_SECONDS
from kvatlas.clients.upstream import UpstreamError, UpstreamFault
from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.progress import ProgressWatch
from kvatlas.fleet.rank_header import RANK_HEADER
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.auth import Authenticator, Caller
from kvatlas.gateway.canaries import Canaries
from kvatlas.gateway.eligibility import restriction_of
from kvatlas.gateway.errors import rejected
from kvatlas.gateway.headers import headers_for_client
from kvatlas.gateway.observability.record import FailedAttempt
from kvatlas.gateway.observability.recorder import Recorder
from kvatlas.gateway.pacing import Pacer
from kvatlas.gateway.preparation import PreparedRequest, RequestPreparer
from kvatlas.gateway.refusals import REFUSAL_STATUSES, Refusal, workers_to_avoid
from kvatlas.gateway.response_reader import ResponseReader
from kvatlas.gateway.retries import BUSY_STATUSES, Retries
from kvatlas.gateway.stored_responses import find_holder, response_not_found
from kvatlas.gateway.tokenize.request_tokenizer import PoolRequest
from kvatlas.routing.admission import Admission
from kvatlas.routing.router import Router
from kvatlas.routing.types import Decision, Rejection, RoutingRequest
from kvatlas.web.http import Headers, HttpError, Request
from kvatlas.web.loop_lag import LoopLag

_EXCUSING_LAG_SECONDS = 1.0
"""A connection that times out while the gateway loses this much time is not the worker's fault."""


class Forward(NamedTuple):
    """The request that a front end must send to a worker."""

    worker: Worker
    method: str
    path_and_query: str
    headers: Mapping[str, str]
    body: bytes


@dataclass
class Pipeline:
    """The parts of the gateway that every request passes through."""

    authenticator: Authenticator
    admission: Admission
    preparer: RequestPreparer
    canaries: Canaries | None
    router: Router
    fleet: Fleet
    recorder: Recorder
    lag: LoopLag
    pacer: Pacer
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    def begin(
        self, route: Route, request: Request, request_id: str, response_id: str | None = None
    ) -> "RequestContext":
        """Authenticate a request, or raise HttpError. `response_id` is the `{id}` in its path."""
        caller = self.authenticator.authenticate(request, request_id)
        number = next(self._numbers)
        if response_id is not None:
            return _StoredResponseContext(self, number, route, request, caller, response_id)
        return _RoutedContext(self, number, route, request, caller)

    def list_models(self, request: Request, request_id: str) -> list[dict[str, object]]:
        """Return the entries of `/v1/models` that the caller may use, or raise HttpError."""
        caller = self.authenticator.authenticate(request, request_id)
        entries = self.fleet.models.entries(self.fleet.workers.values(), caller.may_use)
        return [caller.model_entry(entry) for entry in entries]


class RequestContext:
    """One request on its way. Methods that can refuse the request raise HttpError."""

    _worker: Worker
    """The worker of the current attempt."""
    _sent_at: float
    _lag_when_sent: float
    _reader: ResponseReader
    _progress: ProgressWatch | None = None
    """The watch of the worker that is computing this request, if one is."""

    def __init__(
        self, pipeline: Pipeline, number: int, route: Route, request: Request, caller: Caller
    ) -> None:
        self._pipeline = pipeline
        self._number = number
        """The request's id in `Admission` and `Router`. Clients can repeat an `x-request-id`."""
        self._route = route
        self._request = request
        self._caller = caller
        self._retries = Retries()

    def __enter__(self) -> "RequestContext":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._pipeline.admission.release(self._number)

    async def prepare(self) -> None:
        """Do all that comes before the choice of a worker."""
        pipeline = self._pipeline
        size = len(self._request.body)
        rejection = pipeline.admission.offer(self._number, self._caller.limits, size)
        if rejection is not None:
            raise rejected(rejection)
        if pipeline.pacer.must_wait:
            await pipeline.pacer.wait_for_turn()
        pipeline.recorder.metrics.count_admitted(self._caller.tenant)

    async def next_attempt(self) -> Forward | None:
        """Return what to send next, or None if the client is to get the last worker's answer."""
        raise NotImplementedError

    def on_response(self, status: int, headers: Headers) -> ResponseReader:
        """Take in the head of the worker's answer. Return the reader that must see its body."""
        client_headers = headers_for_client(headers)
        client_headers += self._attempt_headers()
        client_headers.append(("x-request-id", self._caller.request_id))
        self._reader = ResponseReader(
            status,
            headers,
            client_headers,
            self._route.stream,
            withhold_usage=self._withholds_usage(),
            on_first_token=self._on_first_token,
            progress=self._progress,
        )
        return self._reader

    async def check_worker(self) -> None:
        """After an error answer, raise UpstreamError if the worker has died, so as to try another.

        Call it only while the client has been sent nothing.
        """
        if self._worker.has_left:
            return
        problem = await self._worker.health.after_error()
        if problem is not None:
            self._worker.mark_down(problem)
            raise UpstreamError(UpstreamFault.BROKEN, problem)

    def on_failure(self, error: UpstreamError) -> None:
        """End an attempt that got no answer. Another may follow, unless this raises HttpError."""
        if error.fault is UpstreamFault.CONNECT_FAILED and self._timed_out_by_own_lag():
            error = UpstreamError(UpstreamFault.EXHAUSTED, "was too busy to connect to a worker")
        if error.fault is not UpstreamFault.EXHAUSTED:  # That one is the gateway's own failure.
            self._record_failure(error)
        if error.fault is UpstreamFault.READ_TIMEOUT:
            self._worker.health.after_timeout()
        elif error.fault is UpstreamFault.CONNECT_FAILED:
            self._worker.mark_down(str(error))
        self._retries.after_failure(self._worker.url, error)

    async def end_attempt(self) -> bool:
        """End an attempt whose answer is complete. Tell whether to try another worker."""
        return False

    def _forward(self, worker: Worker, body: bytes, rank: str | None) -> Forward:
        self._worker = worker
        self._sent_at = time.monotonic()
        self._lag_when_sent = self._pipeline.lag.lost_seconds
        headers = self._caller.worker_headers
        if rank is not None:
            headers = {**headers, RANK_HEADER: rank}
        query = self._caller.worker_query
        target = f"{self._request.path}?{query}" if query else self._request.path
        method = "GET" if self._request.method == "HEAD" else self._request.method
        return Forward(worker, method, target, headers, body)

    def _timed_out_by_own_lag(self) -> bool:
        has_timed_out = time.monotonic() - self._sent_at >= 0.99 * CONNECT_SECONDS
        lag = self._pipeline.lag.lost_seconds - self._lag_when_sent
        return has_timed_out and lag >= _EXCUSING_LAG_SECONDS

    def _record_failure(self, error: UpstreamError) -> None:
        pass

    def _attempt_headers(self) -> list[tuple[str, str]]:
        return [("x-kvatlas-worker", self._worker.url)]

    def _withholds_usage(self) -> bool:
        return False

    def _on_first_token(self) -> None:
        pass


class _StoredResponseContext(RequestContext):
    """A request about a stored response. Only one worker can answer, so nothing is routed."""

    def __init__(
        self,
        pipeline: Pipeline,
        number: int,
        route: Route,
        request: Request,
        caller: Caller,
        response_id: str,
    ) -> None:
        super().__init__(pipeline, number, route, request, caller)
        self._response_id = response_id

    async def next_attempt(self) -> Forward | None:
        if self._retries.last_error is not None:
            raise self._retries.last_error
        workers = self._pipeline.fleet.workers.values()
        holder = await find_holder(self._response_id, workers, self._caller)
        if holder is None:
            raise response_not_found(self._response_id)
        return self._forward(holder.worker, b"", None)


class _RoutedContext(RequestContext):
    """A request for a model, which the router places and the recorder keeps a record of."""

    _prepared: PreparedRequest
    _decision: Decision
    _pool_request: PoolRequest
    _candidates: list[PoolRequest]
    _rank: int | None
    _rank_offset: int | None

    def __init__(
        self, pipeline: Pipeline, number: int, route: Route, request: Request, caller: Caller
    ) -> None:
        super().__init__(pipeline, number, route, request, caller)
        self._record = pipeline.recorder.begin(caller.request_id, route.path, caller.tenant)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        gave_up = isinstance(error, asyncio.CancelledError) and not error.args
        self._release(client_gave_up=gave_up)
        super().__exit__(kind, error, traceback)
        record = self._record
        if isinstance(error, HttpError):
            record.status = error.status
            record.error = error.code
        elif isinstance(error, asyncio.CancelledError):
            # The server gives a reason when it cancels a request, and none if the client has left.
            if error.args:
                record.status = 200 if record.first_token_seconds else 503
                record.error = getattr(error.args[0], "code", None)
        elif error is not None:
            record.status = 500
            record.error = "internal_error"
        self._pipeline.recorder.end(record)

    async def prepare(self) -> None:
        await super().prepare()
        self._prepared = await self._pipeline.preparer.prepare(
            self._number, self._route, self._caller, self._request
        )

    async def next_attempt(self) -> Forward | None:
        retries = self._retries
        decision = await self._decide() if retries.may_try_again else None
        if not isinstance(decision, Decision):
            if decision is not None and retries.is_first_attempt:
                raise rejected(decision)
            if retries.last_error is not None:
                raise retries.last_error
            return None
        self._decision = decision
        self._pool_request = pool_request = self._candidates[decision.variant]
        self._pipeline.recorder.decided(self._record, decision, pool_request)
        worker = self._pipeline.fleet.workers[decision.target.worker]
        body = self._prepared.body_for(pool_request.pool, worker, decision.target.rank)
        rank = decision.target.rank if self._route.kind == "generate" else None
        rank_header = worker.rank_header.value_for(rank)
        self._rank = None if rank_header is None else rank
        self._rank_offset = None if rank_header is None else worker.rank_header.offset
        if self._route.uses_cache:
            self._progress = worker.progress
            self._progress.request_sent(self._number)
        return self._forward(worker, body, rank_header)

    def on_failure(self, error: UpstreamError) -> None:
        self._release()
        super().on_failure(error)

    def _record_failure(self, error: UpstreamError) -> None:
        self._record.failed_attempts.append(FailedAttempt(self._decision.target.name, str(error)))
        self._pipeline.recorder.metrics.count_worker_failure(self._worker.url)

    async def end_attempt(self) -> bool:
        reader = self._reader
        record = self._record
        record.status = reader.status
        record.error = None if reader.failure is None else reader.failure.code
        self._pipeline.recorder.metrics.count_answer(self._worker.url, record)
        if reader.status == 200 and reader.failure is None and self._route.uses_cache:
            self._finish(reader.usage)
            await self._catch_up_on_events()
            return False
        self._release()
        if reader.is_error:
            self._worker.progress.request_failed()
        if reader.status in BUSY_STATUSES:
            self._retries.after_busy_answer(self._worker.url)
            outcome = f"busy: it answered {reader.status}"
        elif reader.opens_as_busy:
            self._retries.after_busy_answer(self._worker.url)
            outcome = "busy: it said so in the first event of its stream"
        elif reader.status in REFUSAL_STATUSES and await self._was_sent_in_error():
            outcome = f"it cannot take this request, and answered {reader.status}"
        else:
            return False
        record.failed_attempts.append(FailedAttempt(self._decision.target.name, outcome))
        return True

    async def _was_sent_in_error(self) -> bool:
        """Tell whether a refusal is the gateway's mistake, and not the request's own."""
        reader = self._reader
        refusal = Refusal(
            reader.status, reader.body, self._worker, self._pool_request, self._rank_offset
        )
        avoided = await workers_to_avoid(refusal, self._prepared, self._pipeline.fleet)
        if avoided is not None:
            self._retries.after_refusal(avoided)
        return avoided is not None

    def _release(self, *, client_gave_up: bool = False) -> None:
        """End the current attempt's load. It does nothing if that has ended."""
        self._pipeline.router.release(self._number, time.monotonic())
        if self._progress is not None:
            self._progress.request_ended(self._number, client_gave_up=client_gave_up)

    async def _decide(self) -> Decision | Rejection:
        pipeline = self._pipeline
        prepared = self._prepared
        failed = self._retries.failed_workers
        restriction = await restriction_of(prepared, pipeline.fleet, pipeline.canaries, failed)
        # A follow-up has only one worker to go to, whether or not it fits there.
        is_pinned = restriction.needs_stored_state
        self._candidates = prepared.by_pool if is_pinned else prepared.candidates()
        request = RoutingRequest(
            self._number,
            [pool_request.tokenized for pool_request in self._candidates],
            allowed_targets=restriction.allowed_targets,
            failed_workers=failed,
            busy_workers=self._retries.busy_workers,
            needs_stored_state=is_pinned,
            shows_first_token=prepared.shows_first_token,
        )
        return pipeline.router.decide(request, time.monotonic())

    def _finish(self, usage: TokenUsage | None) -> None:
        """Learn from a request that the worker has served."""
        worker = self._worker
        worker.health.after_success()
        worker.progress.output_received(self._number)
        # A missing count can also mean that this route never has one. So it is read as a miss only
        # if a miss was predicted, and never disproves a hit.
        may_omit_miss = worker.info.omits_zero_hits and self._route.kind == "generate"
        if usage is not None and may_omit_miss and not self._decision.predicted_tokens:
            usage = usage._replace(cached_tokens=usage.cached_tokens or 0)
        explanation = self._pipeline.router.finish(self._number, usage, time.monotonic())
        if usage is not None:
            self._pool_request.check_against(usage, self._decision.predicted_tokens)
        prompts = self._pool_request.tokenized.prompts
        self._pipeline.recorder.served(self._record, worker.url, explanation, usage, prompts)

    async def _catch_up_on_events(self) -> None:
        """Fetch polled events now, before the client can send its next turn."""
        for name, _, subscription in self._worker.subscriptions.ranks:
            if name == self._decision.target.name:
                await subscription.catch_up()

    def _attempt_headers(self) -> list[tuple[str, str]]:
        headers = super()._attempt_headers()
        if self._rank is not None:
            headers.append(("x-kvatlas-rank", str(self._rank)))
        headers.append(("x-kvatlas-predicted-tokens", str(self._decision.predicted_tokens)))
        return headers

    def _withholds_usage(self) -> bool:
        return self._prepared.needs_usage_option

    def _on_first_token(self) -> None:
        self._record.first_token_seconds = self._record.elapsed()
        self._worker.progress.output_received(self._number)
        self._pipeline.router.first_token(self._number, time.monotonic())
