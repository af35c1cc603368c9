"""A request for a model: its preparation, and each of its attempts."""

import time

from msgspec.structs import replace

from kvatlas.fleet.models import ModelPool
from kvatlas.gateway.coordination.interface import (
    Assignment,
    RequestNeeds,
    TransferOrder,
)
from kvatlas.gateway.coordination.refusals import REFUSAL_STATUSES, TEXT_BYTES
from kvatlas.gateway.errors import rejected
from kvatlas.gateway.preparation import PreparedRequest
from kvatlas.gateway.request_context import BY_PROXY, Carriage, Forward, RequestContext
from kvatlas.gateway.response_reader import ResponseReader
from kvatlas.gateway.retries import BUSY_STATUSES
from kvatlas.gateway.transfers.attempt import (
    Remedy,
    TransferError,
    TransferParties,
)
from kvatlas.gateway.transfers.begin import attempt_for
from kvatlas.routing.types import Rejection
from kvatlas.web.http import Headers


class RoutedContext(RequestContext):
    """A request for a model, which the router places and the recorder keeps a record of."""

    _prepared: PreparedRequest
    _needs: RequestNeeds
    _assignment: Assignment

    async def prepare(self, carriage: Carriage = BY_PROXY) -> None:
        await super().prepare(carriage)
        preparing = self._parts.preparer.prepare(
            self._handle, self._route, self._caller, self._request
        )
        if self._trace is None:
            prepared = await preparing
        else:
            with self._trace.tokenizing():
                prepared = await preparing
            model = prepared.by_pool[0].pool.display_name
            self._trace.prepared(model, prepared.parsed.max_output_tokens)
        self._prepared = prepared
        prepared.sees_answer = carriage.sees_answer
        self._needs = prepared.needs()
        self._needs.allowed_workers = carriage.allowed_workers
        self._needs.fallbacks = carriage.fallbacks

    async def next_attempt(self) -> Forward | None:
        retries = self._retries
        if self._transfer is not None:
            self._transfer.close()
            self._transfer = None
        if not retries.may_try_again:
            return self._give_up(None)
        asked_at_ns = time.time_ns()
        assignment = await self._handle.choose_worker(
            self._needs, retries.failed_workers, retries.busy_workers
        )
        if self._trace is not None:
            self._trace.chose(asked_at_ns, assignment)
        if isinstance(assignment, Rejection):
            return self._give_up(assignment)
        self._assignment = assignment
        worker = self._parts.fleet.workers[assignment.worker]
        pool = self._prepared.by_pool[assignment.pool].pool
        body = self._prepared.body_for(pool, worker, assignment.rank)
        forward = self._forward_to(worker, body, assignment.rank_header)
        if assignment.fallbacks:
            others = filter(None, map(self._parts.fleet.workers.get, assignment.fallbacks))
            forward.fallbacks = [one for one in others if one.credentials == worker.credentials]
        if assignment.transfer is None:
            return self._begin_sending(forward)
        try:
            return await self._start_transfer(forward, assignment.transfer, pool)
        except TransferError as error:
            self.on_failed_transfer(error)
        return await self.next_attempt()

    def on_failed_transfer(self, error: TransferError) -> None:
        assert self._transfer is not None
        parties = self._transfer.parties
        if self._trace is not None:
            self._trace.attempt_failed("transfer_failed")
        self._handle.transfer_dropped(str(error))
        culprits = {
            Remedy.OTHER_SOURCE: parties.source.url,
            Remedy.OTHER_WORKER: parties.receiver.url,
        }
        self._retries.after_failed_transfer(culprits.get(error.remedy), error.for_client)
        if error.remedy is not Remedy.OTHER_SOURCE or self._retries.is_last_try_after_transfers:
            self._prepared.forgo_transfers()

    async def served_by(self, url: str | None) -> bool:
        if not await self._handle.served_by(url):
            return False
        self._assignment = replace(self._assignment, predicted_tokens=0, rank_header=None)
        self._forward.worker = self._parts.fleet.workers.get(url or "", self._forward.worker)
        return True

    def on_response(self, status: int, headers: Headers) -> ResponseReader:
        assignment = self._assignment
        client_headers = self._client_headers(headers)
        if assignment.rank_header is not None:
            client_headers.append(("x-kvatlas-rank", str(assignment.rank)))
        if self._transfer is not None:
            client_headers.append((self._transfer.header, self._transfer.parties.source.url))
        client_headers.append(("x-kvatlas-predicted-tokens", str(assignment.predicted_tokens)))
        client_headers += assignment.quota_headers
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
        await super().end_attempt()
        reader = self._reader
        assert reader is not None
        if reader.status == 200 and reader.failure is None and self._route.uses_cache:
            self._handle.served(reader.usage, reader.output_events)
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
        parts = self._parts
        parties = TransferParties(
            handle=self._handle,
            order=order,
            pool=pool,
            source=parts.fleet.workers[order.source],
            receiver=forward.worker,
            route=self._route,
            method=forward.method,
            path_and_query=forward.path_and_query,
            headers=forward.headers,
            fleet=parts.fleet,
            background=parts.background,
            lag=parts.lag,
            trace=self._trace,
        )
        self._transfer = attempt_for(parties)
        body = await self._transfer.start(forward.body)
        return self._begin_sending(
            replace(forward, headers=parties.headers, body=body, transfer=self._transfer)
        )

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
        assert reader is not None
        avoided = await self._handle.workers_to_avoid(reader.status, reader.body[:TEXT_BYTES])
        if avoided is not None:
            self._retries.after_refusal(avoided)
        return avoided is not None
