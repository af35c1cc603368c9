"""This module follows one engine's KV events into a journal, and serves that journal over HTTP."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import parse_qsl

from prometheus_client.core import Metric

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
from kvatlas.warn_once import WarnOnce
from kvatlas.web.admin_auth import AdminAuth, TokenProtectedApp
from kvatlas.web.http import JSON, Answer, HttpError, Request, Response, find_route, json_response
from kvatlas.web.metrics import index_metrics, metrics_response, new_registry
from kvatlas.web.recover import Dumper
from kvatlas.web.server import StartupError, listening

_log = logging.getLogger(__name__)
_WORKER_NAME = "engine"
_POLL_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class RelaySettings:
    source: Endpoint | str
    """This is an event endpoint, or the URL of an engine that can be asked for its endpoint."""
    host: str
    port: int
    replay: Endpoint | None = None
    rank: int = 0
    engine: str | None = None
    """If this is None, an engine at a URL is asked for its kind. Any other counts as vLLM."""
    publish: str | None = None
    buffer_size: int
    salt_scheme: SaltScheme = SaltScheme.DEEPINFRA
    admin_auth: AdminAuth = field(default_factory=AdminAuth)
    credentials: Credentials = ANONYMOUS
    """The relay uses these credentials in its requests to the engine."""


class _FollowedStream(NamedTuple):
    feed: Feed
    subscription: Subscription
    journal: StreamJournal


class Relay:
    """This is the HTTP application of `kvatlas relay`. It follows at most one event stream."""

    max_body_bytes = 64 << 10

    def __init__(self, settings: RelaySettings, republisher: Republisher | None) -> None:
        self._settings = settings
        self._republisher = republisher
        self._index = Index(salt_scheme=settings.salt_scheme)
        self._dumper = Dumper()
        self._stream: _FollowedStream | None = None
        self._backlog = Backlog()
        self._discovery_failure = WarnOnce(_log)
        registry = new_registry(self._metrics)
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
        """Follow this feed, with an empty journal, in place of any earlier feed.

        Raises OSError or ValueError if the endpoint cannot be opened.
        """
        self.close()
        settings = self._settings
        index = self._index
        subscription = subscribe(
            index,
            _WORKER_NAME,
            feed,
            engine,
            info,
            model="",
            rank=settings.rank,
            on_batches=self._after_batches,
        )
        if isinstance(subscription, PollingSubscription):
            subscription.on_event = self._backlog.append
        journal = StreamJournal(index.worker(_WORKER_NAME), settings.buffer_size, self._republish)
        self._stream = _FollowedStream(feed, subscription, journal)
        _log.info("following the events at %s", feed.endpoint.address)

    async def discover(self, url: str) -> None:
        """Keep asking the engine for its event endpoint whenever no stream is connected.

        Asking once is not enough, because a restarted engine may publish on other ports.
        """
        async with new_session(self._settings.credentials) as session:
            client = EngineClient(session, url)
            while True:
                if self._connected:
                    self._discovery_failure.reset()
                else:
                    try:
                        await self._discover_once(client)
                    except (EngineError, OSError, ValueError) as error:
                        self._discovery_failure.warn(f"cannot follow {url}: {error}")
                await asyncio.sleep(_POLL_SECONDS)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.subscription.close()
            self._index.remove_worker(_WORKER_NAME)
            self._stream = None

    @property
    def _connected(self) -> bool:
        return self._stream is not None and self._stream.subscription.connected.is_set()

    @property
    def _reason_not_following(self) -> str:
        return self._discovery_failure.problem or "the engine has not been asked yet"

    async def _discover_once(self, client: EngineClient) -> None:
        """Ask the engine where it publishes, and subscribe if that has changed."""
        settings = self._settings
        named = engine_named(settings.engine) if settings.engine else await client.engine()
        engine, info, failure = await describe_server(client, named)
        sources = {source.rank: source for source in info.sources}
        source = sources.get(0 if engine.cache_rules.ranks_share_stream else settings.rank)
        if source is None:
            if failure is not None:
                raise failure
            raise EngineError(
                f"the engine publishes no KV events for rank {settings.rank}; start it with "
                f"{engine.setup_flags.events}, or give the endpoint as --source"
            )
        stated = Feed.parse(source.endpoint, source.listens, source.replay, source.recover)
        recovery = RecoverySources(settings.replay or stated.recovery.replay)
        feed = Feed(stated.endpoint, recovery, settings.credentials)
        if self._stream is None or feed != self._stream.feed:
            self.subscribe(feed, engine, info)

    def _republish(self, batch: Batch) -> None:
        if self._republisher is not None:
            self._republisher.send(batch)

    def _after_batches(self) -> None:
        """Pass the state of the engine's connection on to the relay's own clients."""
        if self._stream is None:
            return
        connected = self._connected
        if not connected:
            self._backlog.clear()
        if self._republisher is not None:
            self._republisher.set_engine_connected(connected)

    def _recover(self, request: Request) -> Answer:
        if self._stream is None:
            return json_response({"Error": self._reason_not_following})
        if not self._connected:
            return json_response({"Error": "the journal is not up to date: no engine is connected"})
        return self._dumper.recover(self._stream.journal, request)

    def _events(self, request: Request) -> Response:
        """Answer as TensorRT-LLM's `/kv_cache_events` does, but from the client's own cursor."""
        stream = self._stream
        if stream is not None and not isinstance(stream.subscription, PollingSubscription):
            raise HttpError(404, "only a relay that polls TensorRT-LLM has this route")
        if not self._connected:
            raise HttpError(503, "no engine is connected")
        cursor = dict(parse_qsl(request.query, keep_blank_values=True)).get("after")
        answer, next_cursor = self._backlog.after(cursor)
        return Response(200, answer, [*JSON, (CURSOR_HEADER, next_cursor)])

    def _status(self, _: Request) -> Response:
        publishes = self._republisher.address if self._republisher else None
        if self._stream is None:
            reason = self._reason_not_following
            return json_response({"publishes": publishes, "connected": False, "reason": reason})
        subscription = self._stream.subscription
        status = {
            "publishes": publishes,
            "endpoint": subscription.address,
            **subscription.describe(),
            "blocks": self._index.status(_WORKER_NAME).blocks,
        }
        return json_response(status)

    def _metrics(self) -> Iterable[Metric]:
        if self._stream is None:
            return index_metrics([], [])
        return index_metrics([], [([], self._index.status(_WORKER_NAME))])


@contextlib.asynccontextmanager
async def running(settings: RelaySettings) -> AsyncIterator[str]:
    """Run a relay, and yield its URL. The engine need not be running yet."""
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
                engine = engine_named(settings.engine or DEFAULT_ENGINE.name)
                relay.subscribe(feed, engine, EngineInfo())
        except (OSError, ValueError) as error:
            raise StartupError(str(error)) from None
        if isinstance(settings.source, str):
            task = asyncio.create_task(relay.discover(settings.source))
            stack.push_async_callback(asyncio.wait, [task])
            stack.callback(task.cancel)
        app = TokenProtectedApp(relay, settings.admin_auth)
        url = await stack.enter_async_context(listening(app, settings.host, settings.port))
        also = f", and publishes at {republisher.address}" if republisher else ""
        _log.info("kvatlas relay serves %s/kv_recover%s", url, also)
        yield url
