"""Following one engine into a journal, and serving that."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import parse_qsl

from kvatlas.clients.credentials import ANONYMOUS, Credentials
from kvatlas.clients.describe import describe_server
from kvatlas.clients.engine import EngineClient, EngineError
from kvatlas.clients.session import new_session
from kvatlas.engines import DEFAULT_ENGINE, engine_named
from kvatlas.engines.adapter import EngineAdapter, EngineInfo
from kvatlas.events.model import Batch
from kvatlas.feeds.endpoint import Endpoint
from kvatlas.feeds.poller import CURSOR_HEADER, PollingSubscription
from kvatlas.feeds.recovery import Feed, RecoverySources
from kvatlas.feeds.republisher import Republisher
from kvatlas.feeds.subscribe import subscribe
from kvatlas.feeds.subscription import Subscription
from kvatlas.index import Index
from kvatlas.index.journal.journal import StreamJournal
from kvatlas.keys import SaltScheme
from kvatlas.relay.backlog import Backlog
from kvatlas.web.admin_auth import AdminAuth, TokenProtectedApp
from kvatlas.web.http import JSON, Answer, HttpError, Request, Response, find_route, json_response
from kvatlas.web.metrics import index_metrics, metrics_response, new_registry
from kvatlas.web.recover import Dumper
from kvatlas.web.server import StartupError, listening

_log = logging.getLogger(__name__)
_NAME = "engine"
_POLL_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class RelaySettings:
    source: Endpoint | str
    """An event endpoint, or the URL of an engine that is asked for it."""
    host: str
    port: int
    replay: Endpoint | None = None
    rank: int = 0
    engine: str | None = None
    """None asks the engine at a URL, and takes one at an endpoint for vLLM."""
    publish: str | None = None
    buffer_size: int
    salt_scheme: SaltScheme = SaltScheme.DEEPINFRA
    admin_auth: AdminAuth = field(default_factory=AdminAuth)
    credentials: Credentials = ANONYMOUS
    """For the engine."""


class _Following(NamedTuple):
    feed: Feed
    subscriber: Subscription
    journal: StreamJournal


class Relay:
    max_body_bytes = 64 << 10

    def __init__(self, settings: RelaySettings, republisher: Republisher | None) -> None:
        self._settings, self._republisher = settings, republisher
        self._index, self._dumper = Index(salt_scheme=settings.salt_scheme), Dumper()
        self._following: _Following | None = None
        self._backlog = Backlog()
        self._problem = "the engine has not been asked yet"
        registry = new_registry(
            lambda: index_metrics([], [([], self._index.status(_NAME))] if self._following else [])
        )
        self._routes: dict[str, tuple[str, Callable[[Request], Answer]]] = {
            "/kv_recover": ("GET", self._recover),
            "/kv_cache_events": ("POST", self._events),
            "/status": ("GET", self._status),
            "/metrics": ("GET", lambda _: metrics_response(registry)),
            "/health": ("GET", lambda _: Response()),
        }

    def handle(self, request: Request) -> Answer:
        return find_route(self._routes, request)(request)

    def refuse(self, error: HttpError) -> Response:
        return json_response({"error": error.message}, error.status, error.headers)

    def subscribe(self, feed: Feed, engine: EngineAdapter, info: EngineInfo) -> None:
        """Raises OSError or ValueError if the endpoint cannot be opened."""
        self.close()
        settings, index = self._settings, self._index
        subscriber = subscribe(
            index, _NAME, feed, engine, info, model="", rank=settings.rank, on_batches=self._changed
        )
        if isinstance(subscriber, PollingSubscription):
            subscriber.on_event = self._backlog.append
        journal = StreamJournal(index.worker(_NAME), settings.buffer_size, self._republish)
        self._following = _Following(feed, subscriber, journal)
        _log.info("following the events at %s", feed.endpoint.address)

    async def discover(self, url: str) -> None:
        """A restarted engine may publish at other ports, so it is asked while we are cut off."""
        async with new_session(self._settings.credentials) as session:
            client = EngineClient(session, url)
            while True:
                if self._following is None or not self._following.subscriber.connected.is_set():
                    try:
                        await self._ask(client)
                    except (EngineError, OSError, ValueError) as error:
                        if (problem := f"cannot follow {url}: {error}") != self._problem:
                            _log.warning("%s", problem)
                        self._problem = problem
                await asyncio.sleep(_POLL_SECONDS)

    def close(self) -> None:
        if self._following is not None:
            self._following.subscriber.close()
            self._index.remove_worker(_NAME)
            self._following = None

    async def _ask(self, client: EngineClient) -> None:
        settings = self._settings
        named = engine_named(settings.engine) if settings.engine else await client.engine()
        engine, info, failure = await describe_server(client, named)
        sources = {source.rank: source for source in info.sources}
        source = sources.get(0 if engine.cache_rules.ranks_share_stream else settings.rank)
        if source is None:
            if failure is not None:
                raise failure
            raise EngineError(
                f"it names no KV events for rank {settings.rank}; start it with "
                f"{engine.setup_flags.events}, or give the endpoint as --source"
            )
        found = Feed.parse(*source[1:])
        feed = Feed(
            found.endpoint,
            RecoverySources(settings.replay or found.recovery.replay),
            settings.credentials,
        )
        if self._following is None or feed != self._following.feed:
            self.subscribe(feed, engine, info)

    def _republish(self, batch: Batch) -> None:
        if self._republisher is not None:
            self._republisher.send(batch)

    def _changed(self) -> None:
        if self._following is not None and not self._following.subscriber.connected.is_set():
            self._backlog.clear()
        if self._republisher is not None and self._following is not None:
            self._republisher.mirror(self._following.subscriber.connected.is_set())

    def _recover(self, request: Request) -> Answer:
        if self._following is None:
            return json_response({"Error": self._problem})
        if not self._following.subscriber.connected.is_set():
            return json_response({"Error": "the journal is not up to date: no engine is connected"})
        return self._dumper.recover(self._following.journal, request)

    def _events(self, request: Request) -> Response:
        if self._following is not None and not isinstance(
            self._following.subscriber, PollingSubscription
        ):
            raise HttpError(404, "only a relay that polls TensorRT-LLM has this route")
        if self._following is None or not self._following.subscriber.connected.is_set():
            raise HttpError(503, "no engine is connected")
        cursor = dict(parse_qsl(request.query, keep_blank_values=True)).get("after")
        answer, end = self._backlog.after(cursor)
        return Response(200, answer, [*JSON, (CURSOR_HEADER, end)])

    def _status(self, _: Request) -> Response:
        found = {"publishes": self._republisher and self._republisher.address}
        if self._following is None:
            return json_response({**found, "connected": False, "reason": self._problem})
        subscriber, blocks = self._following.subscriber, self._index.status(_NAME).blocks
        return json_response(
            {**found, "endpoint": subscriber.address, **subscriber.describe(), "blocks": blocks}
        )


@contextlib.asynccontextmanager
async def running(settings: RelaySettings) -> AsyncIterator[str]:
    """Run a relay, and give its URL. The engine need not be up."""
    settings.admin_auth.check(settings.host, "/kv_recover")
    async with contextlib.AsyncExitStack() as stack:
        try:
            republisher = None
            if settings.publish is not None:
                republisher = Republisher(settings.publish, settings.host)
                stack.callback(republisher.close)
            relay = Relay(settings, republisher)
            stack.callback(relay.close)
            if isinstance(settings.source, Endpoint):
                feed = Feed(settings.source, RecoverySources(settings.replay), settings.credentials)
                relay.subscribe(
                    feed, engine_named(settings.engine or DEFAULT_ENGINE.name), EngineInfo()
                )
        except (OSError, ValueError) as error:
            raise StartupError(str(error)) from None
        if isinstance(settings.source, str):
            task = asyncio.create_task(relay.discover(settings.source))
            stack.push_async_callback(asyncio.wait, [task])
            stack.callback(task.cancel)
        url = await stack.enter_async_context(
            listening(TokenProtectedApp(relay, settings.admin_auth), settings.host, settings.port)
        )
        also = f", and publishes at {republisher.address}" if republisher else ""
        _log.info("kvatlas relay serves %s/kv_recover%s", url, also)
        yield url
