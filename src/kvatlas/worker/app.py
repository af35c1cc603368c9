"""The worker's routes, and putting it together."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import msgspec

from kvatlas.cache import FullAttention
from kvatlas.feeds.publisher import publishing
from kvatlas.web.admin_auth import TokenProtectedApp
from kvatlas.web.http import BOM, Answer, HttpError, Request, Response, find_route, json_response
from kvatlas.web.metrics import metrics_response
from kvatlas.web.openai import error_response, request_id_of
from kvatlas.web.recover import Dumper
from kvatlas.web.server import StartupError, listening
from kvatlas.worker.admission import admit
from kvatlas.worker.embedding import Embedder
from kvatlas.worker.events import Events, QueuedEvents
from kvatlas.worker.generation import SHAPES, Generator
from kvatlas.worker.metrics import WorkerMetrics
from kvatlas.worker.runner import Runner
from kvatlas.worker.schema import Tokenize, decode, invalid
from kvatlas.worker.served import Served

_log = logging.getLogger(__name__)
_EMBEDDINGS = "/v1/embeddings"
_PRIVATE = ("/kv_recover", "/kv_cache_events")


class Api:
    max_body_bytes = 16 << 20

    def __init__(
        self, served: Served, runner: Runner, events: Events | QueuedEvents | None
    ) -> None:
        self._served = served
        metrics = WorkerMetrics(served)
        models = {"object": "list", "data": served.listing(int(time.time()))}
        sources = {"0": events.describe()} if isinstance(events, Events) else {}
        self._routes: dict[str, tuple[str, Callable[[Request], Answer]]] = {
            "/v1/models": ("GET", lambda _: json_response(models)),
            "/tokenize": ("POST", partial(self._infer, self._tokenize)),
            "/reset_prefix_cache": (
                "POST",
                lambda _: json_response({"success": runner.clear_cache()}),
            ),
            "/kv_event_sources": ("GET", lambda _: json_response(sources)),
            "/metrics": ("GET", lambda _: metrics_response(metrics.registry)),
            "/health": ("GET", lambda _: Response()),
        }
        if isinstance(events, QueuedEvents):
            self._routes["/kv_cache_events"] = "POST", lambda _: json_response(events.take())
            self._routes["/server_info"] = "GET", lambda _: json_response(events.server_info)
        elif events is not None:
            self._routes["/kv_recover"] = "GET", partial(Dumper().recover, events.journal)
        if served.embeds:
            embed = partial(self._infer, Embedder(served, runner).answer)
            self._routes[_EMBEDDINGS] = "POST", embed
        else:
            generator = Generator(served, runner, metrics.first_token.observe)
            self._routes |= dict.fromkeys(SHAPES, ("POST", partial(self._infer, generator.answer)))

    def handle(self, request: Request) -> Answer:
        if request.path not in self._routes and request.path in (*SHAPES, _EMBEDDINGS):
            runner = "generate" if self._served.embeds else "pooling"
            message = f"{request.path} needs a worker that was started with --runner {runner}"
            raise HttpError(404, message, "unknown_route")
        return find_route(self._routes, request)(request)

    def refuse(self, error: HttpError) -> Response:
        return error_response(error, None)

    async def _infer(
        self, answer: Callable[[Request, str], Awaitable[Response | None]], request: Request
    ) -> Response | None:
        request.body, request_id = request.body.removeprefix(BOM), request_id_of(request)
        try:
            return await answer(request, request_id)
        except HttpError as error:
            return error_response(error, request_id)

    async def _tokenize(self, request: Request, _: str) -> Response:
        is_chat = decode(request.body, Tokenize).messages is not msgspec.UNSET
        route, length = f"/v1/{'chat/' * is_chat}completions", self._served.max_model_len
        prompt, *more = (await admit(self._served, route, request.body, length)).prompts
        if more:
            raise invalid("/tokenize takes one prompt at a time")
        tokens = prompt.tokens.tolist()
        return json_response({"count": len(tokens), "max_model_len": length, "tokens": tokens})


@contextlib.asynccontextmanager
async def running(served: Served) -> AsyncIterator[str]:
    """Run a worker, and give its URL."""
    settings = served.settings
    if settings.events.enabled or settings.trtllm_events is not None:
        settings.admin_auth.check(settings.host, "the worker's journal of events")
    async with contextlib.AsyncExitStack() as stack:
        events: Events | QueuedEvents | None = None
        if settings.trtllm_events is not None:
            cache, limit = served.engine.cache, settings.events.max_queue_size
            if not any(isinstance(group, FullAttention) for group in cache.groups):
                raise StartupError("--trtllm-events needs a model with full attention")
            events = QueuedEvents(cache, settings.trtllm_events, limit)
        elif settings.events.enabled:
            try:
                publisher = await stack.enter_async_context(
                    publishing(settings.events, settings.host)
                )
            except OSError as error:
                raise StartupError(str(error)) from None
            events = Events(served.engine.cache, publisher)
        runner = Runner(served.engine, events.publish if events else lambda: None)
        await stack.enter_async_context(_alongside(runner))
        api = TokenProtectedApp(
            Api(served, runner, events), settings.admin_auth, _PRIVATE.__contains__
        )
        url = await stack.enter_async_context(listening(api, settings.host, settings.port))
        _log.info("kvatlas worker serves %s on %s", ", ".join(served.variants), url)
        yield url


@contextlib.asynccontextmanager
async def _alongside(runner: Runner) -> AsyncIterator[None]:
    """A worker whose engine has died must not go on looking healthy, so that ends the body too."""
    async with asyncio.TaskGroup() as group:
        task = group.create_task(runner.run())
        try:
            yield
        except StartupError as error:  # a task group would wrap it
            failed: StartupError | None = error
        else:
            failed = None
        task.cancel()
    if failed is not None:
        raise failed
