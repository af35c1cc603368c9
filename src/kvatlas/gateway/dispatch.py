"""Sending a request to the worker that should have it."""

import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import aiohttp

from kvatlas.engines.session import as_payload, describe
from kvatlas.gateway import proxy, responses
from kvatlas.gateway.canaries import Canaries, Lane, lanes_of
from kvatlas.gateway.fleet import Fleet, unavailable
from kvatlas.gateway.metrics import GatewayMetrics
from kvatlas.gateway.planner import Choice, Planner, Reading
from kvatlas.gateway.target import RANK_HEADER, Target
from kvatlas.gateway.visitors import Visitor
from kvatlas.gateway.worker import Worker
from kvatlas.prompts.members import with_members
from kvatlas.prompts.routes import Inference, read_inference
from kvatlas.tenants.sealing import Sealed
from kvatlas.web.http import BOM, HttpError, Response

MAX_ATTEMPTS = 3


class Dispatcher:
    """With `canaries`, only workers that have passed them get inference."""

    def __init__(
        self,
        fleet: Fleet,
        planner: Planner,
        session: aiohttp.ClientSession,
        metrics: GatewayMetrics,
        canaries: Canaries | None,
    ) -> None:
        self._fleet, self._planner, self._session, self._metrics = fleet, planner, session, metrics
        self._canaries = canaries

    async def stored(self, identity: str, visitor: Visitor) -> Response | None:
        if (holder := await responses.holder_of(identity, self._fleet.workers, visitor)) is None:
            raise responses.not_found(identity)
        return await self._pass_on(visitor, holder.worker, b"")

    async def count(self, visitor: Visitor) -> Response | None:
        body = visitor.sealed().body
        model = read_inference("/v1/messages", body.removeprefix(BOM)).model
        workers = (await self._fleet.resolve(model, visitor.may_use))[0].up()
        return await self._pass_on(visitor, min(workers, key=self._planner.in_flight), body)

    async def infer(self, visitor: Visitor) -> Response | None:
        sealed = visitor.sealed()
        inference = read_inference(visitor.request.path, sealed.body.removeprefix(BOM))
        offers = await self._fleet.resolve(inference.model, visitor.may_use)
        readings = [
            await self._planner.read(inference, offer, len(sealed.body), visitor.authorization)
            for offer in offers
        ]
        eligible, tried = await self._eligible(visitor, sealed, inference, readings), set[Worker]()

        def allowed(target: Target) -> bool:
            return target.worker not in tried and eligible(target)

        failure = unavailable()
        while len(tried) < MAX_ATTEMPTS and (choice := self._planner.choose(readings, allowed)):
            tried.add(choice.worker)
            # If the client leaves, this is cancelled: the booking ends and the connection closes.
            with choice.booking:
                body = _addressed(visitor, sealed.body, inference, choice)
                try:
                    async with self._send(visitor, choice.worker, body, choice.rank) as upstream:
                        return await self._answer(
                            visitor, upstream, choice, inference.stream_without_options
                        )
                except aiohttp.ClientError as error:  # the client has been sent nothing yet
                    if isinstance(error, aiohttp.ClientConnectorError | TimeoutError):
                        choice.worker.mark_down(describe(error))
                    self._metrics.failed(choice.worker)
                    failure = proxy.broken(error)
        raise failure

    async def _eligible(
        self, visitor: Visitor, sealed: Sealed, inference: Inference, readings: list[Reading]
    ) -> Callable[[Target], bool]:
        """Which targets may have the request. Raises HttpError if none can."""
        holder, previous, canaries = None, inference.previous_response, self._canaries
        if previous is not None:
            holder = await responses.holder_of(previous, self._fleet.workers, visitor)
            if holder and not any(holder.worker in reading.offer.workers for reading in readings):
                message = "the worker that holds the previous response does not serve this model"
                raise HttpError(400, message, "model_not_found")
        lanes: dict[Worker, list[Lane]] = {}
        for reading in readings if canaries else ():
            model, route, follows = reading.offer.base, visitor.request.path, previous is not None
            needed = lanes_of(
                model, route, sealed.traits, follows=follows, long=reading.may_be_split
            )
            lanes |= {w: needed for w in reading.offer.up() if holder is None or w is holder.worker}
        if canaries and lanes:
            await canaries.require(lanes)
        wanted = visitor.headers.get(RANK_HEADER)

        def eligible(target: Target) -> bool:
            worker = target.worker
            if canaries and not (worker in lanes and canaries.trusts(worker, lanes[worker])):
                return False
            if holder is not None:
                return target.name == holder.name
            return wanted in (None, str(target.rank)) or all(
                wanted != str(t.rank) for t in worker.targets
            )

        return eligible

    async def _pass_on(self, visitor: Visitor, worker: Worker, body: bytes) -> Response | None:
        """For requests that compute nothing."""
        try:
            async with self._send(visitor, worker, body, None) as upstream:
                ours = [("x-kvatlas-worker", worker.url), ("x-request-id", visitor.request_id)]
                return (await proxy.relay(visitor.request, upstream, ours))[0]
        except aiohttp.ClientError as error:
            raise proxy.broken(error) from None

    def _send(
        self, visitor: Visitor, worker: Worker, body: bytes, rank: int | None
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        request = visitor.request
        return self._session.request(
            request.method,
            worker.base_url + request.path + (visitor.query and f"?{visitor.query}"),
            data=as_payload(body) if body else None,
            headers=visitor.headers
            if rank is None
            else {**visitor.headers, RANK_HEADER: str(rank)},
            allow_redirects=False,
        )

    async def _answer(
        self,
        visitor: Visitor,
        upstream: aiohttp.ClientResponse,
        choice: Choice,
        withhold_usage: bool,
    ) -> Response | None:
        ours = [
            ("x-kvatlas-worker", choice.worker.url),
            *([] if choice.rank is None else [("x-kvatlas-rank", str(choice.rank))]),
            ("x-kvatlas-predicted-tokens", str(choice.predicted)),
            ("x-request-id", visitor.request_id),
        ]
        request, prefilled = visitor.request, lambda: choice.booking.prefilled(time.monotonic())
        response, usage = await proxy.relay(request, upstream, ours, prefilled, withhold_usage)
        if usage and choice.worker.facts.omits_misses and not choice.reading.pooled:
            usage = usage._replace(cached_tokens=usage.cached_tokens or 0)
        self._metrics.answered(choice, request.path, upstream.status, usage)
        if upstream.status == 200:
            self._planner.answered(choice, usage)
            if choice.target.stream is not None:
                await choice.target.stream.catch_up()  # before the client can send its next turn
        return response


def _addressed(visitor: Visitor, body: bytes, inference: Inference, choice: Choice) -> bytes:
    """With what we need of the answer, and what depends on the worker."""
    changes: dict[str, Any] = {}
    if inference.stream_without_options:
        changes["stream_options"] = {"include_usage": True}
    if visitor.request.path == responses.ROUTE and not inference.names_response:
        changes["request_id"] = responses.new_id(visitor, choice.target)
    if (name := choice.reading.offer.name_on(choice.worker)) not in (None, inference.model):
        changes["model"] = name
    return with_members(body, changes) if changes else body
