"""The routes that clients see, which are the same behind the proxy and behind the picker."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import unquote

from kvatlas.api import ROUTES
from kvatlas.api.route import Route
from kvatlas.gateway.errors import unavailable
from kvatlas.gateway.pipeline import Pipeline
from kvatlas.gateway.request_context import RequestContext
from kvatlas.gateway.stored_responses import RESPONSE_ID
from kvatlas.web.http import Answer, HttpError, Request, Response, find_route, json_response
from kvatlas.web.openai import error_response, request_id_of

Deliver = Callable[[RequestContext, Request], Awaitable[Response | None]]
"""Prepares a request and gets it to a worker. It returns None if the client has its answer."""

_Handler = Callable[[Request], Answer]
_ONE_MODEL = re.compile("/v1/models/(.+)")


class PublicApi:
    """Finds each request's route. Every route but `/health` and `/ready` needs the API key."""

    def __init__(self, pipeline: Pipeline, max_body_bytes: int, deliver: Deliver) -> None:
        self._deliver = deliver
        self.max_body_bytes = max_body_bytes
        self._pipeline = pipeline
        self.handlers: dict[str, dict[str, _Handler]] = {}
        self._routes_with_id: list[tuple[re.Pattern[str], Route]] = []
        for route in ROUTES.values():
            if route.kind == "stored":
                pattern = route.path.format(id=f"({RESPONSE_ID.pattern})")
                self._routes_with_id.append((re.compile(pattern, re.ASCII), route))
            else:
                self.handlers[route.path] = self._handlers_of(route, None)
        self.handlers["/v1/models"] = {"GET": partial(self._list_models, None)}
        self.handlers["/health"] = {"GET": lambda request: Response()}
        self.handlers["/ready"] = {"GET": self._ready}

    def handle(self, request: Request) -> Answer:
        handlers = self.handlers
        if request.path not in handlers:
            handlers = self._match_path_with_id(request.path) or handlers
        return find_route(handlers, request)(request)

    def refuse(self, error: HttpError, request_id: str | None = None) -> Response:
        self._pipeline.coordinator.count_refusal(error.code)
        return error_response(error, request_id)

    def _handlers_of(self, route: Route, response_id: str | None) -> dict[str, _Handler]:
        handler = partial(self._serve, route, response_id)
        return dict.fromkeys((route.method, *route.other_methods), handler)

    def _match_path_with_id(self, path: str) -> dict[str, dict[str, _Handler]] | None:
        for pattern, route in self._routes_with_id:
            if found := pattern.fullmatch(path):
                return {path: self._handlers_of(route, found[1])}
        if found := _ONE_MODEL.fullmatch(path):
            return {path: {"GET": partial(self._list_models, unquote(found[1]))}}
        return None

    def _ready(self, request: Request) -> Response:
        if self._pipeline.fleet.has_worker_up():
            return Response()
        return error_response(unavailable("no worker is up"), None)

    def _list_models(self, wanted: str | None, request: Request) -> Response:
        """Answer with the caller's models, or with the `wanted` one alone."""
        request_id = request_id_of(request)
        try:
            entries = self._pipeline.list_models(request, request_id)
            answer = (
                {"object": "list", "data": entries} if wanted is None else _entry(entries, wanted)
            )
        except HttpError as error:
            return self.refuse(error, request_id)
        return json_response(answer, 200, [("x-request-id", request_id)])

    async def _serve(
        self, route: Route, response_id: str | None, request: Request
    ) -> Response | None:
        """Serve one request. If the client leaves, this is cancelled, which ends the attempt."""
        request_id = request_id_of(request)
        try:
            with self._pipeline.begin(route, request, request_id, response_id) as context:
                return await self._deliver(context, request)
        except HttpError as error:
            return self.refuse(error, request_id)


def _entry(entries: list[dict[str, object]], name: str) -> dict[str, object]:
    for entry in entries:
        if entry["id"] == name:
            return entry
    raise HttpError(404, f"the model {name[:200]!a} does not exist", "model_not_found")
