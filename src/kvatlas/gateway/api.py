"""The public port: OpenAI's routes, and Anthropic's Messages."""

import re
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import aiohttp

from kvatlas.engines.session import as_payload, describe
from kvatlas.gateway import proxy, responses
from kvatlas.gateway.fleet import Fleet, unavailable
from kvatlas.gateway.metrics import GatewayMetrics
from kvatlas.gateway.planner import Choice, Planner
from kvatlas.gateway.target import Target
from kvatlas.gateway.worker import Worker
from kvatlas.prompts.members import with_members
from kvatlas.prompts.routes import ROUTES, BodyError, read_inference
from kvatlas.web.http import BOM, Answer, HttpError, Request, Response, find_route, json_response
from kvatlas.web.openai import error_response, request_id_of

MAX_ATTEMPTS = 3
RANK_HEADER = "x-data-parallel-rank"

_STORED = re.compile(rf"{responses.ROUTE}/({responses.ID.pattern})(/cancel)?", re.ASCII)
_Handler = Callable[[Request, str], Awaitable[Response | None]]


class Api:
    def __init__(
        self,
        fleet: Fleet,
        planner: Planner,
        session: aiohttp.ClientSession,
        metrics: GatewayMetrics,
        max_body_bytes: int,
    ) -> None:
        self.max_body_bytes = max_body_bytes
        self._fleet, self._planner, self._session, self._metrics = fleet, planner, session, metrics
        self._routes: dict[str, tuple[str, Callable[[Request], Answer]]] = {
            **dict.fromkeys(ROUTES, ("POST", partial(self._serve, self._infer))),
            "/v1/messages/count_tokens": ("POST", partial(self._serve, self._count)),
            "/v1/models": ("GET", self._models),
            "/health": ("GET", lambda _: Response()),
        }

    def handle(self, request: Request) -> Answer:
        if request.path not in self._routes and (stored := _STORED.fullmatch(request.path)):
            handler = partial(self._serve, partial(self._stored, stored[1]))
            return find_route({request.path: ("POST" if stored[2] else "GET", handler)}, request)(
                request
            )
        return find_route(self._routes, request)(request)

    def refuse(self, error: HttpError, request_id: str | None = None) -> Response:
        self._metrics.refused(error)
        return error_response(error, request_id)

    def _models(self, request: Request) -> Response:
        models = {"object": "list", "data": self._fleet.models()}
        return json_response(models, 200, [("x-request-id", request_id_of(request))])

    async def _serve(self, handler: _Handler, request: Request) -> Response | None:
        request_id = request_id_of(request)
        try:
            return await handler(request, request_id)
        except BodyError as error:
            return self.refuse(HttpError(400, str(error), "invalid_json"), request_id)
        except HttpError as error:
            return self.refuse(error, request_id)

    async def _stored(self, identity: str, request: Request, request_id: str) -> Response | None:
        authorization = request.headers.get("authorization")
        holder = await responses.holder_of(identity, self._fleet.workers, authorization)
        if holder is None:
            raise HttpError(404, f"no worker has the response {identity}", "response_not_found")
        return await self._pass_on(request, request_id, holder.worker)

    async def _count(self, request: Request, request_id: str) -> Response | None:
        model = read_inference("/v1/messages", request.body.removeprefix(BOM)).model
        workers = (await self._fleet.resolve(model))[0].up()
        return await self._pass_on(request, request_id, min(workers, key=self._planner.in_flight))

    async def _pass_on(self, request: Request, request_id: str, worker: Worker) -> Response | None:
        """For requests that compute nothing."""
        headers = proxy.upstream_headers(request.headers, request_id)
        try:
            async with self._send(request, worker, request.body, headers) as upstream:
                ours = [("x-kvatlas-worker", worker.url), ("x-request-id", request_id)]
                return (await proxy.relay(request, upstream, ours))[0]
        except aiohttp.ClientError as error:
            raise proxy.broken(error) from None

    async def _infer(self, request: Request, request_id: str) -> Response | None:
        inference = read_inference(request.path, request.body.removeprefix(BOM))
        authorization, holder = request.headers.get("authorization"), None
        readings = [
            await self._planner.read(inference, offer, len(request.body), authorization)
            for offer in await self._fleet.resolve(inference.model)
        ]
        if inference.previous_response is not None:
            workers = self._fleet.workers
            holder = await responses.holder_of(inference.previous_response, workers, authorization)
            if holder and not any(holder.worker in reading.offer.workers for reading in readings):
                message = "the worker that holds the previous response does not serve this model"
                raise HttpError(400, message, "model_not_found")
        headers = proxy.upstream_headers(request.headers, request_id)
        wanted, tried = headers.get(RANK_HEADER), set[Worker]()

        def allowed(target: Target) -> bool:
            if holder is not None:
                return target.name == holder.name and not tried
            ranks = [str(one.rank) for one in target.worker.targets] if wanted else ()
            return target.worker not in tried and (
                wanted not in ranks or wanted == str(target.rank)
            )

        changes: dict[str, Any] = {}
        if inference.stream_without_options:
            changes["stream_options"] = {"include_usage": True}
        failure = unavailable()
        while len(tried) < MAX_ATTEMPTS and (choice := self._planner.choose(readings, allowed)):
            tried.add(choice.worker)
            # If the client leaves, this is cancelled: the booking ends and the connection closes.
            with choice.booking:
                if request.path == responses.ROUTE and not inference.names_response:
                    changes["request_id"] = responses.new_id(choice.target)
                renamed = choice.reading.offer.name_on(choice.worker)
                changes["model"] = renamed or inference.model
                if changes["model"] == inference.model:
                    del changes["model"]
                body = with_members(request.body, changes) if changes else request.body
                steered = {} if choice.rank is None else {RANK_HEADER: str(choice.rank)}
                try:
                    async with self._send(
                        request, choice.worker, body, headers | steered
                    ) as upstream:
                        withheld = inference.stream_without_options
                        return await self._answer(request, request_id, upstream, choice, withheld)
                except aiohttp.ClientError as error:  # the client has been sent nothing yet
                    if isinstance(error, aiohttp.ClientConnectorError | TimeoutError):
                        choice.worker.mark_down(describe(error))
                    self._metrics.failed(choice.worker)
                    failure = proxy.broken(error)
        raise failure

    def _send(
        self, request: Request, worker: Worker, body: bytes, headers: dict[str, str]
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        url = worker.base_url + request.path + (request.query and f"?{request.query}")
        data = as_payload(body) if body else None
        return self._session.request(
            request.method, url, data=data, headers=headers, allow_redirects=False
        )

    async def _answer(
        self,
        request: Request,
        request_id: str,
        upstream: aiohttp.ClientResponse,
        choice: Choice,
        withhold_usage: bool,
    ) -> Response | None:
        ours = [
            ("x-kvatlas-worker", choice.worker.url),
            *([] if choice.rank is None else [("x-kvatlas-rank", str(choice.rank))]),
            ("x-kvatlas-predicted-tokens", str(choice.predicted)),
            ("x-request-id", request_id),
        ]
        response, usage = await proxy.relay(
            request, upstream, ours, choice.booking.prefilled, withhold_usage
        )
        if (
            usage
            and usage.cached_tokens is None
            and choice.worker.facts.omits_misses
            and not choice.reading.pooled
        ):
            usage = usage._replace(cached_tokens=0)
        if upstream.status == 200:
            self._planner.answered(choice, usage)
        self._metrics.answered(choice, request.path, upstream.status, usage)
        if upstream.status == 200 and choice.target.stream is not None:
            await choice.target.stream.catch_up()  # before the client can send its next turn
        return response
