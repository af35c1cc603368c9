"""The public port: OpenAI's routes."""

from collections.abc import Callable

import aiohttp

from kvatlas.engines.session import as_payload, describe
from kvatlas.engines.vllm import read_usage
from kvatlas.gateway import proxy
from kvatlas.gateway.fleet import Fleet, unavailable
from kvatlas.gateway.metrics import GatewayMetrics
from kvatlas.gateway.planner import Choice, Planner
from kvatlas.gateway.worker import Worker
from kvatlas.prompts.routes import ROUTES, BodyError, read_inference
from kvatlas.web.http import BOM, Answer, HttpError, Request, Response, find_route, json_response
from kvatlas.web.openai import error_response, request_id_of

MAX_ATTEMPTS = 3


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
            **dict.fromkeys(ROUTES, ("POST", self._infer)),
            "/v1/models": ("GET", self._models),
            "/health": ("GET", lambda _: Response()),
        }

    def handle(self, request: Request) -> Answer:
        return find_route(self._routes, request)(request)

    def refuse(self, error: HttpError, request_id: str | None = None) -> Response:
        self._metrics.refused(error)
        return error_response(error, request_id)

    def _models(self, request: Request) -> Response:
        models = {"object": "list", "data": self._fleet.models()}
        return json_response(models, 200, [("x-request-id", request_id_of(request))])

    async def _infer(self, request: Request) -> Response | None:
        request_id = request_id_of(request)
        try:
            return await self._route(request, request_id)
        except BodyError as error:
            return self.refuse(HttpError(400, str(error), "invalid_json"), request_id)
        except HttpError as error:
            return self.refuse(error, request_id)

    async def _route(self, request: Request, request_id: str) -> Response | None:
        body = request.body
        inference = read_inference(request.path, body.removeprefix(BOM))
        authorization = request.headers.get("authorization")
        readings = [
            await self._planner.read(inference, offer, len(body), authorization)
            for offer in await self._fleet.resolve(inference.model)
        ]
        added_usage = inference.stream_without_options
        if added_usage:
            body = proxy.ask_for_usage(body)
        headers = proxy.upstream_headers(request.headers, request_id)
        target = request.path + (request.query and f"?{request.query}")
        tried: set[Worker] = set()
        failure = unavailable()
        while len(tried) < MAX_ATTEMPTS and (choice := self._planner.choose(readings, tried)):
            tried.add(choice.worker)
            # If the client leaves, this is cancelled: the booking ends and the connection closes.
            with choice.booking:
                try:
                    async with self._session.post(
                        choice.worker.base_url + target,
                        data=as_payload(body),
                        headers=headers,
                        allow_redirects=False,
                    ) as upstream:
                        return await self._answer(
                            request, request_id, upstream, choice, added_usage
                        )
                except aiohttp.ClientError as error:  # the client has been sent nothing yet
                    if isinstance(error, aiohttp.ClientConnectorError | TimeoutError):
                        choice.worker.mark_down(describe(error))
                    self._metrics.failed(choice.worker)
                    failure = proxy.broken(error)
        raise failure

    async def _answer(
        self,
        request: Request,
        request_id: str,
        upstream: aiohttp.ClientResponse,
        choice: Choice,
        added_usage: bool,
    ) -> Response | None:
        headers = [
            *proxy.downstream_headers(upstream.headers.items()),
            ("x-kvatlas-worker", choice.worker.url),
            ("x-kvatlas-predicted-tokens", str(choice.predicted)),
            ("x-request-id", request_id),
        ]
        if upstream.content_type == "text/event-stream":
            response, write = None, request.start_stream(upstream.status, headers)
            usage = await proxy.relay_stream(
                upstream, write, choice.booking.prefilled, withhold_usage=added_usage
            )
        else:
            response = Response(upstream.status, await upstream.read(), headers)
            usage = read_usage(response.body)
        if upstream.status == 200:
            self._planner.answered(choice, usage)
        self._metrics.answered(choice, request.path, upstream.status, usage)
        return response
