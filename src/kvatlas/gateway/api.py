"""The public port: OpenAI's routes, and Anthropic's Messages."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from kvatlas.gateway import responses
from kvatlas.gateway.dispatch import Dispatcher
from kvatlas.gateway.fleet import Fleet
from kvatlas.gateway.metrics import GatewayMetrics
from kvatlas.gateway.visitors import Door, Visitor
from kvatlas.prompts.routes import ROUTES, BodyError
from kvatlas.tenants.sealing import SealError
from kvatlas.web.http import Answer, HttpError, Request, Response, find_route, json_response
from kvatlas.web.openai import error_response, request_id_of

_STORED = re.compile(rf"{responses.ROUTE}/({responses.ID.pattern})(/cancel)?", re.ASCII)
_Handler = Callable[[Visitor], Awaitable[Response | None]]


class Api:
    def __init__(
        self,
        fleet: Fleet,
        door: Door,
        dispatcher: Dispatcher,
        metrics: GatewayMetrics,
        max_body_bytes: int,
    ) -> None:
        self.max_body_bytes = max_body_bytes
        self._fleet, self._door, self._dispatcher, self._metrics = fleet, door, dispatcher, metrics
        self.routes: dict[str, tuple[str, _Handler | None]] = {
            **dict.fromkeys(ROUTES, ("POST", dispatcher.infer)),
            "/v1/messages/count_tokens": ("POST", dispatcher.count),
            "/v1/models": ("GET", self._models),
            "/health": ("GET", None),
        }

    def handle(self, request: Request) -> Answer:
        routes = self.routes
        if request.path not in routes and (stored := _STORED.fullmatch(request.path)):
            method = "POST" if stored[2] else "GET"
            routes = {request.path: (method, partial(self._dispatcher.stored, stored[1]))}
        handler = find_route(routes, request)
        return Response() if handler is None else self._serve(handler, request)

    def refuse(self, error: HttpError, request_id: str | None = None) -> Response:
        self._metrics.refused(error)
        return error_response(error, request_id)

    async def _serve(self, handler: _Handler, request: Request) -> Response | None:
        """Every route but /health passes the door here."""
        request_id = request_id_of(request)
        try:
            with self._door.entered(request, request_id) as visitor:
                return await handler(visitor)
        except BodyError as error:
            code = "forbidden_field" if isinstance(error, SealError) else "invalid_json"
            return self.refuse(HttpError(400, str(error), code), request_id)
        except HttpError as error:
            return self.refuse(error, request_id)

    async def _models(self, visitor: Visitor) -> Response:
        models = {"object": "list", "data": self._fleet.models(visitor.may_use)}
        return json_response(models, 200, [("x-request-id", visitor.request_id)])
