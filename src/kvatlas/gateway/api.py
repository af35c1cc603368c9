"""The public port: OpenAI's routes, and Anthropic's Messages."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import partial

from kvatlas.api import ROUTES
from kvatlas.api.request import BodyError
from kvatlas.gateway import responses
from kvatlas.gateway.dispatch import Dispatcher
from kvatlas.gateway.fleet import Fleet, unavailable
from kvatlas.gateway.records import Records
from kvatlas.gateway.visitors import Door, Visitor
from kvatlas.tenants.isolation import ForbiddenFieldError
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
        records: Records,
        max_body_bytes: int,
    ) -> None:
        self.max_body_bytes = max_body_bytes
        self._fleet, self._door, self._dispatcher, self._records = fleet, door, dispatcher, records
        self.routes: dict[str, tuple[str, _Handler | None]] = {
            **dict.fromkeys(
                (path for path in ROUTES if ROUTES[path].uses_cache), ("POST", self._infer)
            ),
            "/v1/messages/count_tokens": ("POST", partial(self._enter, dispatcher.count)),
            "/v1/models": ("GET", self._models),
            "/health": ("GET", None),
            "/ready": ("GET", None),
        }

    def handle(self, request: Request) -> Answer:
        routes = self.routes
        if request.path not in routes and (stored := _STORED.fullmatch(request.path)):
            fetch = partial(self._enter, partial(self._dispatcher.stored, stored[1]))
            routes = {request.path: ("POST" if stored[2] else "GET", fetch)}
        if (handler := find_route(routes, request)) is not None:
            return self._serve(handler, request)
        if request.path == "/ready" and not any(worker.up for worker in self._fleet.workers):
            return error_response(unavailable("no worker is up"), None)
        return Response()

    def refuse(self, error: HttpError, request_id: str | None = None) -> Response:
        self._records.metrics.refused(error)
        return error_response(error, request_id)

    async def _serve(self, handler: _Handler, request: Request) -> Response | None:
        """Every route but /health and /ready needs a key here."""
        request_id = request_id_of(request)
        try:
            return await handler(self._door.identify(request, request_id))
        except HttpError as error:
            return self.refuse(error, request_id)

    async def _enter(self, handler: _Handler, visitor: Visitor) -> Response | None:
        self._door.enter(visitor)
        try:
            self._records.metrics.admitted(visitor.name)
            return await handler(visitor)
        except BodyError as error:
            code = "forbidden_field" if isinstance(error, ForbiddenFieldError) else "invalid_json"
            raise HttpError(400, str(error), code) from None
        finally:
            self._door.leave(visitor)

    async def _infer(self, visitor: Visitor) -> Response | None:
        story = self._records.begin(visitor)
        try:
            return await self._enter(partial(self._dispatcher.infer, story), visitor)
        except HttpError as error:
            story.status, story.error = error.status, error.code
            raise
        except asyncio.CancelledError as cancelled:
            for why in cancelled.args:  # there is none if the client has left
                story.status, story.error = (
                    (200 if story.first_token_seconds else 503),
                    getattr(why, "code", None),
                )
            raise
        except Exception:
            story.status, story.error = 500, "internal_error"
            raise
        finally:
            self._records.end(story)

    async def _models(self, visitor: Visitor) -> Response:
        models = {"object": "list", "data": self._fleet.models(visitor.may_use)}
        return json_response(models, 200, [("x-request-id", visitor.request_id)])
