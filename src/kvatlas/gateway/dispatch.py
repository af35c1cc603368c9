"""Sending a request to the worker that should have it, and to another if that one cannot.

A worker that is busy or dead has its request tried elsewhere, until the client has been sent a
byte. An error that is the request's own is passed on.
"""

import asyncio
import time
from collections import Counter

from kvatlas.api import ROUTES
from kvatlas.clients.upstream import UpstreamConnection, UpstreamError, UpstreamFault
from kvatlas.gateway import proxy, responses
from kvatlas.gateway.call import Call
from kvatlas.gateway.canaries import Canaries
from kvatlas.gateway.explaining.story import Attempt, Story
from kvatlas.gateway.fleet import Fleet, Offer, unavailable
from kvatlas.gateway.planner import Choice, Planner
from kvatlas.gateway.records import Records, since
from kvatlas.gateway.target import RANK_HEADER, Target
from kvatlas.gateway.visitors import Visitor, has_room, overloaded
from kvatlas.gateway.worker import Worker
from kvatlas.web.http import HttpError, Response

MAX_BUSY = 3
MAX_BREAKS = 2
"""A request that kills its worker must not go on to kill them all."""

_BUSY = (429, 502, 503)


class Dispatcher:
    """With `canaries`, only workers that have passed them get inference."""

    def __init__(
        self, fleet: Fleet, planner: Planner, records: Records, canaries: Canaries | None
    ) -> None:
        self._fleet, self._planner = fleet, planner
        self._records, self._canaries = records, canaries
        self._in_flight = Counter[tuple[str | None, str]]()
        """By tenant and base model."""

    async def stored(self, identity: str, visitor: Visitor) -> Response | None:
        if (holder := await responses.holder_of(identity, self._fleet.workers, visitor)) is None:
            raise responses.not_found(identity)
        return await _pass_on(visitor, [holder.worker], b"")

    async def count(self, visitor: Visitor) -> Response | None:
        call = await Call.read(visitor, "/v1/messages")
        workers = (await self._fleet.resolve(call.inference.model, visitor.may_use))[0].up()
        workers.sort(key=self._planner.in_flight)
        return await _pass_on(visitor, workers, call.sealed.body)

    async def infer(self, story: Story, visitor: Visitor) -> Response | None:
        call = await Call.read(visitor, visitor.request.path)
        offers = await self._fleet.resolve(call.inference.model, visitor.may_use)
        share = visitor.name, offers[0].base.id
        held = self._in_flight[share] if visitor.has_rivals else None
        if not has_room(held, sum(map(self._planner.room, _targets(offers)))):
            raise _all_full()  # before the work of tokenizing
        self._in_flight[share] += 1
        try:
            read, size = self._planner.reader.read, len(call.sealed.body)
            for offer in offers:
                call.readings.append(
                    await read(
                        call.inference,
                        offer,
                        size,
                        visitor.authorization,
                        ROUTES[call.route].kind == "pool",
                    )
                )
            return await self._try_workers(story, call)
        finally:
            self._in_flight[share] -= 1

    async def _try_workers(self, story: Story, call: Call) -> Response | None:
        failed, busy, breaks = set[Worker](), set[Worker](), 0
        last: Response | HttpError | None = None
        while len(busy) < MAX_BUSY and breaks < MAX_BREAKS:
            eligible = await call.eligible(self._fleet.workers, failed, self._canaries)
            if (choice := self._planner.choose(call.readings, eligible, busy)) is None:
                full = any(map(eligible, _targets([reading.offer for reading in call.readings])))
                last = last or (_all_full() if full else unavailable())
                break
            try:
                # If the client leaves, this is cancelled, which ends booking and connection.
                with choice.booking:
                    response = await self._attempt(story, call, choice)
                if response is None or response.status not in _BUSY:
                    return response
                last, outcome = response, f"busy: it answered {response.status}"
                story.failed_attempts.append(Attempt(choice.target.name, outcome))
                busy.add(choice.worker)
            except UpstreamError as error:
                self._failed(story, choice, error)
                last, breaks = proxy.broken(error), breaks + (error.fault is UpstreamFault.BROKEN)
                failed.add(choice.worker)
            for reading in call.readings:
                reading.offer = self._fleet.current(reading.offer)
        if not isinstance(last, Response):
            raise last or unavailable()
        if all(name != "retry-after" for name, _ in last.headers):
            last.headers = [*last.headers, ("retry-after", "1")]
        return last

    async def _attempt(self, story: Story, call: Call, choice: Choice) -> Response | None:
        """Raises UpstreamError only while the client has been sent nothing."""
        past, worker = self._records.chosen(story, choice), choice.worker
        visitor, inference = call.visitor, call.inference
        if inference.streamed:  # its first event will show its prefill, so the index need not
            choice.booking.prompt = None
        ours = [
            ("x-kvatlas-worker", worker.url),
            *([] if choice.rank is None else [("x-kvatlas-rank", str(choice.rank))]),
            ("x-kvatlas-predicted-tokens", str(choice.predicted)),
            ("x-request-id", visitor.request_id),
        ]

        def first_token() -> None:
            story.first_token_seconds = since(story)
            choice.booking.prefilled(time.monotonic())

        with await _send(visitor, worker, call.body_for(choice), choice.rank) as upstream:
            passage = proxy.Passage(visitor.request, upstream, withhold_usage=call.adds_usage)
            await passage.begin()
            if passage.is_fault and not worker.gone and (why := await worker.health.after_error()):
                worker.mark_down(why)
                raise UpstreamError(UpstreamFault.BROKEN, why)
            try:
                response = await passage.deliver(ours, first_token)
            except asyncio.CancelledError:
                if story.first_token_seconds is not None:
                    self._records.left(choice, past)
                raise
        story.status = passage.status
        story.error = passage.failure.code if passage.failure else None
        self._records.metrics.answered(worker, story)
        if passage.status == 200 and passage.failure is None:
            usage, worker.health.strikes = passage.usage, 0
            if usage and worker.facts.omits_zero_hits and not choice.reading.pooled:
                usage = usage._replace(cached_tokens=usage.cached_tokens or 0)
            story.first_token_seconds = story.first_token_seconds or since(story)
            self._planner.answered(choice, usage)
            self._records.served(story, choice, past, usage)
            if choice.target.stream is not None:
                await choice.target.stream.catch_up()  # before the client can send its next turn
        return response

    def _failed(self, story: Story, choice: Choice, error: UpstreamError) -> None:
        """Raises HttpError if no other worker should be tried."""
        if error.fault is UpstreamFault.EXHAUSTED:
            raise overloaded(f"the gateway {error}")
        story.failed_attempts.append(Attempt(choice.target.name, str(error)))
        self._records.metrics.failed(choice.worker)
        if error.fault is UpstreamFault.SILENT:
            choice.worker.health.after_silence()
            raise proxy.broken(error)
        if error.fault is UpstreamFault.UNREACHED:
            choice.worker.mark_down(str(error))


def _targets(offers: list[Offer]) -> list[Target]:
    return [target for offer in offers for worker in offer.up() for target in worker.targets]


def _all_full() -> HttpError:
    return overloaded("the workers for this request have too many in flight")


async def _pass_on(visitor: Visitor, workers: list[Worker], body: bytes) -> Response | None:
    """For requests that compute nothing: to the first of `workers` that answers."""
    failure = unavailable()
    for worker in workers[:MAX_BREAKS]:
        try:
            with await _send(visitor, worker, body, None) as upstream:
                await (passage := proxy.Passage(visitor.request, upstream)).begin()
                return await passage.deliver(
                    [("x-kvatlas-worker", worker.url), ("x-request-id", visitor.request_id)]
                )
        except UpstreamError as error:
            failure = proxy.broken(error)
    raise failure


async def _send(
    visitor: Visitor, worker: Worker, body: bytes, rank: int | None
) -> UpstreamConnection:
    request = visitor.request
    return await worker.pool.send(
        "POST" if request.method == "POST" else "GET",
        request.path + (visitor.query and f"?{visitor.query}"),
        visitor.headers if rank is None else {**visitor.headers, RANK_HEADER: str(rank)},
        body,
    )
