"""The worker's routes, and the function that starts a worker."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from urllib.parse import urlsplit

from kvatlas.api import chat, completions, embeddings
from kvatlas.api.route import Route
from kvatlas.cache import FullAttention
from kvatlas.engines import POLLED_ENGINE, REFERENCE_ENGINE
from kvatlas.engines.transfers import PeerAddress
from kvatlas.feeds.publisher import publishing
from kvatlas.web.admin_auth import TokenProtectedApp
from kvatlas.web.http import BOM, Answer, HttpError, Request, Response, find_route, json_response
from kvatlas.web.metrics import metrics_response
from kvatlas.web.openai import error_response, request_id_of
from kvatlas.web.recover import Dumper
from kvatlas.web.server import StartupError, listening
from kvatlas.worker.embedding import EmbeddingHandler
from kvatlas.worker.engine_loop import EngineLoop
from kvatlas.worker.events import JournaledPublisher, TrtllmEventQueue
from kvatlas.worker.generation import GENERATION_ROUTES, GenerationHandler
from kvatlas.worker.loader import LoadedModel
from kvatlas.worker.metrics import WorkerMetrics, trtllm_registry
from kvatlas.worker.prompts import prepare_prompts
from kvatlas.worker.schema import bad_request, decode_fields
from kvatlas.worker.transfers import wire
from kvatlas.worker.transfers.connector import Connector
from kvatlas.worker.transfers.sender import BlockSender

_log = logging.getLogger(__name__)
_PRIVATE_PATHS = ("/kv_recover", "/kv_cache_events")

_Routes = dict[str, tuple[str, Callable[[Request], Answer]]]
_InferenceHandler = Callable[[Request, str], Awaitable[Response | None]]
"""Answers a request, given the request's id."""
_EventOutput = JournaledPublisher | TrtllmEventQueue | None


class WorkerApp:
    """Serves the worker's HTTP routes."""

    max_body_bytes = 16 << 20

    def __init__(
        self,
        loaded: LoadedModel,
        engine_loop: EngineLoop,
        events: _EventOutput,
        connector: Connector | None,
    ) -> None:
        self._loaded = loaded
        self._connector = connector
        self._engine_loop = engine_loop
        self._metrics = WorkerMetrics(loaded, connector)
        self._routes = {
            **self._basic_routes(events),
            **self._event_routes(events),
            **self._transfer_routes(),
            **self._inference_routes(),
        }
        self._paths_of_other_runner = {
            route.path for route in (*GENERATION_ROUTES, embeddings.ROUTE)
        } - self._routes.keys()

    def handle(self, request: Request) -> Answer:
        if request.path in self._paths_of_other_runner:
            runner = "generate" if self._loaded.is_embedder else "pooling"
            message = f"{request.path} needs a worker that was started with --runner {runner}"
            raise HttpError(404, message, "unknown_route")
        return find_route(self._routes, request)(request)

    def refuse(self, error: HttpError) -> Response:
        return error_response(error, None)

    def _basic_routes(self, events: _EventOutput) -> _Routes:
        models = {"object": "list", "data": self._loaded.model_entries(int(time.time()))}
        sources = {"0": events.describe()} if isinstance(events, JournaledPublisher) else {}
        registry = self._metrics.registry
        return {
            "/v1/models": ("GET", lambda _: json_response(models)),
            "/tokenize": ("POST", partial(_with_request_id, self._tokenize)),
            "/reset_prefix_cache": ("POST", self._reset_prefix_cache),
            "/kv_event_sources": ("GET", lambda _: json_response(sources)),
            REFERENCE_ENGINE.metrics.path: ("GET", lambda _: metrics_response(registry)),
            "/health": ("GET", lambda _: Response()),
        }

    def _event_routes(self, events: _EventOutput) -> _Routes:
        """Return the routes that depend on whose events the worker imitates."""
        if events is None:
            return {}
        if isinstance(events, JournaledPublisher):
            return {"/kv_recover": ("GET", partial(Dumper().recover, events.journal))}
        registry = trtllm_registry(self._loaded.engine)
        return {
            "/kv_cache_events": ("POST", lambda _: json_response(events.take())),
            "/server_info": ("GET", lambda _: json_response(events.server_info)),
            POLLED_ENGINE.metrics.path: ("GET", lambda _: metrics_response(registry)),
        }

    def _transfer_routes(self) -> _Routes:
        connector = self._connector
        if connector is None:
            return {}
        routes: _Routes = {
            "/server_info": ("GET", lambda _: json_response(connector.server_info()))
        }
        if connector.config.handoff_connector is not None:
            routes[wire.READ_PATH] = ("POST", connector.sender.read)
            routes[wire.RELEASE_PATH] = ("POST", connector.sender.release)
        if connector.config.peer_tier is not None:
            routes[wire.PULL_PATH] = ("POST", connector.sender.pull)
        return routes

    def _inference_routes(self) -> _Routes:
        handlers: dict[Route, _InferenceHandler]
        if self._loaded.is_embedder:
            handlers = {embeddings.ROUTE: EmbeddingHandler(self._loaded, self._engine_loop).handle}
        else:
            observe_ttft = self._metrics.time_to_first_token.observe
            generation = GenerationHandler(
                self._loaded, self._engine_loop, observe_ttft, self._connector
            )
            handlers = {route: partial(generation.handle, route) for route in GENERATION_ROUTES}
        return {
            route.path: (route.method, partial(_with_request_id, handler))
            for route, handler in handlers.items()
        }

    def _reset_prefix_cache(self, request: Request) -> Response:
        return json_response({"success": self._engine_loop.clear_cache()})

    async def _tokenize(self, request: Request, request_id: str) -> Response:
        route = chat.ROUTE if "messages" in decode_fields(request.body) else completions.ROUTE
        max_length = self._loaded.max_model_len
        prepared = await prepare_prompts(self._loaded, route, request.body, max_length)
        if len(prepared.prompts) != 1:
            raise bad_request("/tokenize takes one prompt at a time")
        tokens = prepared.prompts[0].tokens.tolist()
        return json_response({"count": len(tokens), "max_model_len": max_length, "tokens": tokens})


async def _with_request_id(handler: _InferenceHandler, request: Request) -> Response | None:
    """Call a handler with the request's id, and put the same id on any error response."""
    request.body = request.body.removeprefix(BOM)
    request_id = request_id_of(request)
    try:
        return await handler(request, request_id)
    except HttpError as error:
        return error_response(error, request_id)


@contextlib.asynccontextmanager
async def running(loaded: LoadedModel) -> AsyncIterator[str]:
    """Run a worker, and yield its URL."""
    settings = loaded.settings
    if settings.has_events:
        settings.admin_auth.check(settings.host, "the worker's journal of events")
    async with contextlib.AsyncExitStack() as stack:
        events = await _open_event_output(stack, loaded)
        engine_loop = EngineLoop(loaded.engine, events.publish if events else lambda: None)
        await stack.enter_async_context(_in_background(engine_loop))
        connector = await _open_connector(stack, loaded, engine_loop)
        routes = WorkerApp(loaded, engine_loop, events, connector)
        app = TokenProtectedApp(routes, settings.admin_auth, _PRIVATE_PATHS.__contains__)
        url = await stack.enter_async_context(listening(app, settings.host, settings.port))
        if connector is not None:
            connector.address = PeerAddress(settings.host, urlsplit(url).port or 0)
            tier = connector.config.peer_tier
            if tier is not None and tier.port not in (None, connector.address.port):
                await stack.enter_async_context(listening(app, settings.host, tier.port or 0))
        _log.info("kvatlas worker serves %s on %s", ", ".join(loaded.variants), url)
        yield url


async def _open_connector(
    stack: contextlib.AsyncExitStack, loaded: LoadedModel, engine_loop: EngineLoop
) -> Connector | None:
    config = loaded.settings.transfers
    if config is None:
        return None
    # These are imported here, so that a worker without transfers loads no HTTP client.
    from kvatlas.clients.session import new_session
    from kvatlas.worker.transfers.receiver import BlockReceiver

    options = (config.handoff_connector or config).kv_connector_extra_config
    sender = BlockSender(loaded, engine_loop, options.kv_lease_duration)
    stack.callback(sender.close)
    receiver = BlockReceiver(await stack.enter_async_context(new_session()), loaded.engine)
    return Connector(config, sender, receiver, PeerAddress(loaded.settings.host, 0))


async def _open_event_output(stack: contextlib.AsyncExitStack, loaded: LoadedModel) -> _EventOutput:
    settings = loaded.settings
    cache = loaded.engine.cache
    if settings.trtllm_events is not None:
        if not any(isinstance(group, FullAttention) for group in cache.groups):
            raise StartupError("--trtllm-events needs a model with full attention")
        return TrtllmEventQueue(cache, settings.trtllm_events, settings.events.max_queue_size)
    if not settings.events.enabled:
        return None
    try:
        publisher = await stack.enter_async_context(publishing(settings.events, settings.host))
    except OSError as error:
        raise StartupError(str(error)) from None
    return JournaledPublisher(cache, publisher)


@contextlib.asynccontextmanager
async def _in_background(engine_loop: EngineLoop) -> AsyncIterator[None]:
    """Run the engine during the `with` block.

    If the engine's task fails, the block is cancelled, so that a dead worker cannot look healthy.
    """
    startup_error = None
    async with asyncio.TaskGroup() as group:
        task = group.create_task(engine_loop.run())
        try:
            yield
        except StartupError as error:
            startup_error = error  # The task group would wrap it in an ExceptionGroup.
        task.cancel()
    if startup_error is not None:
        raise startup_error
