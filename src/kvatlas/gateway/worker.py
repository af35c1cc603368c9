"""One worker: what it serves, whether it answers, and its event streams."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from kvatlas.clients.credentials import Credentials
from kvatlas.clients.describe import describe_server
from kvatlas.clients.engine import EngineClient, EngineError
from kvatlas.clients.session import new_session
from kvatlas.clients.upstream import ConnectionPool
from kvatlas.engines import DEFAULT_ENGINE, ENGINES, engine_of_models
from kvatlas.engines.adapter import EngineAdapter, EngineInfo
from kvatlas.engines.models import ServedModel
from kvatlas.feeds.endpoint import Side
from kvatlas.feeds.recovery import Feed, RecoverySources, recover_url
from kvatlas.feeds.subscribe import subscribe
from kvatlas.feeds.subscription import Subscription
from kvatlas.gateway.health import Health
from kvatlas.gateway.settings import GatewaySettings, WorkerSpec
from kvatlas.gateway.target import RANK_HEADER, Target
from kvatlas.index import Index, Status, View
from kvatlas.probing.prober import Budget, Prober

_log = logging.getLogger(__name__)
_HANDSHAKE_SECONDS = 1.5
_SLOW_POLLS = 3
_RENDER_RETRY_SECONDS = 30


class Worker:
    def __init__(
        self,
        spec: WorkerSpec,
        settings: GatewaySettings,
        index: Index,
        on_batches: Callable[["Worker"], None],
    ) -> None:
        self.spec, self.url, self.base_url = spec, spec.url, spec.base_url
        self._ours = settings.credentials
        self._theirs = Credentials(
            spec.key or settings.worker_key, settings.ca_file, spec.server_name
        )
        self.session = new_session(self._theirs)
        self.client = EngineClient(self.session, spec.base_url)
        self.pool = ConnectionPool(spec.base_url, self._theirs, settings.worker_timeout)
        self.health, self.gone = Health(self.client), False
        self.facts = EngineInfo()
        self.engine = DEFAULT_ENGINE
        self.up = False
        self.problem: str | None = None
        self.models: dict[ServedModel, dict[str, Any]] = {}
        """As last seen, so also while it is down."""
        self.base: ServedModel | None = None
        """The model that its events are about."""
        self.shares_events = False
        """Another worker names the same endpoint, so the events may be that one's."""
        self.targets = [Target(self, self.url)]
        self.unrendered: dict[str, float] = {}
        """When it last refused to render for each route."""
        self._index, self._on_batches = index, on_batches
        self._streams: dict[str, Subscription] = {}
        self._following: tuple[str, str, dict[int, Feed]] | None = None
        self.obstacle: str | None = None
        """Why its events cannot be followed just now."""
        self._slow_polls = self._joins = 0
        self.started: float | None = None
        """When its process did, as its metrics have it."""

    async def refresh(self, dispensable: Callable[[], bool] = lambda: False) -> bool:
        """Returns whether it has just come up, perhaps with other flags than before."""
        asked = time.monotonic()
        try:
            models = await self.client.models()
            base = next((model for model in models if model.parent is None), None)
            if base is None:
                raise EngineError("/v1/models lists no model")
            routine = self.base is not None and not self.engine.health_check_generates
            await self.health.at_poll(base.id, routine=routine, dispensable=dispensable)
            restarted = not self.up or base != self.base
            if restarted or self._following is None or not self._connected():
                restarted |= await self._follow(
                    base, ENGINES.get(self.spec.engine or "") or engine_of_models(models.values())
                )
        except EngineError as error:
            # One that is slow to answer us, but does answer others, is busy and not dead.
            silent = error.timed_out and self.pool.heard < asked
            self._slow_polls = self._slow_polls + 1 if silent else 0
            if hung := self._slow_polls >= _SLOW_POLLS:
                self.pool.abandon(str(error))
            if hung or not (self.up and (error.timed_out or error.status == 429)):
                self.mark_down(str(error))
            return False
        self.models, self.base, self._slow_polls = models, base, 0
        self._watch_adapters()
        if restarted:
            self._joins += 1
            self.unrendered.clear()
            self.up, self.problem = True, None
            _log.info("worker %s serves %s", self.url, ", ".join(model.id for model in models))
            self._warn_about_events()
        return restarted

    def mark_down(self, problem: str) -> None:
        if not self.gone and (self.up or problem != self.problem):
            _log.warning("worker %s is down: %s", self.url, problem)
        self.up, self.problem = False, problem

    def life(self) -> Hashable:
        """It changes with every sign of a restart."""
        streams = self._streams.values()
        return (
            self._joins,
            self.started,
            sum(one.breaks + one.worker.filer.counts.restarts for one in streams),
        )

    def prober(self, budget: Budget) -> Prober:
        """For requests of our own, to its first rank."""
        rank, url = self.targets[0].rank, self.base_url
        headers = {} if rank is None else {RANK_HEADER: str(rank)}
        return Prober(self.session, url, budget, [f"{url}/metrics"], (), headers)

    def may_render(self, route: str) -> bool:
        return time.monotonic() - self.unrendered.get(route, -math.inf) > _RENDER_RETRY_SECONDS

    def addresses(self) -> list[str]:
        return [subscriber.address for subscriber in self._streams.values()]

    def streams(self) -> dict[str, tuple[Subscription, Status]]:
        return {name: (one, self._index.status(name)) for name, one in self._streams.items()}

    def leave(self) -> None:
        """Its answers in progress go on. Its session is for the caller to close."""
        self.up, self.gone = False, True
        self._unfollow()
        self.pool.close()

    def _unfollow(self) -> None:
        for name, subscriber in self._streams.items():
            subscriber.close()
            self._index.remove_worker(name)
        self._streams, self._following, self.targets = {}, None, [Target(self, self.url)]

    def _connected(self) -> bool:
        return all(subscriber.connected.is_set() for subscriber in self._streams.values())

    def _is_recovering(self) -> bool:
        return any(one.worker.view is View.RECOVERING for one in self._streams.values())

    def _watch_adapters(self) -> None:
        """An adapter from another path cannot use the blocks of the one that had its name."""
        for model in self.models:
            if model.parent is not None:
                for subscriber in self._streams.values():
                    subscriber.worker.adapter_has(model.id, model.root)

    async def _follow(self, base: ServedModel, engine: EngineAdapter | None) -> bool:
        """Subscribe to where the worker publishes now. Returns whether that has changed."""
        self.engine, facts, failure = await describe_server(self.client, engine)
        if failure is not None and not facts.sources and not (self.spec.events and facts.ranks):
            return self._follow_later(str(failure))
        self.facts, feeds = facts, self._feeds(facts)
        changed = (base.id, self.engine.name, feeds) != self._following
        if changed:
            self._unfollow()
            targets = []
            for rank, feed in feeds.items():
                name = self.url if len(feeds) == 1 else f"{self.url} rank {rank}"
                try:
                    self._streams[name] = subscribe(
                        self._index,
                        name,
                        feed,
                        self.engine,
                        facts,
                        model=base.id,
                        rank=rank,
                        topics={base.id, base.root or base.id},
                        on_batches=lambda: self._on_batches(self),
                    )
                except (OSError, ValueError) as error:
                    return self._follow_later(str(error))
                targets.append(
                    Target(self, name, rank if len(feeds) > 1 else None, self._streams[name])
                )
            self._following, self.obstacle = (base.id, self.engine.name, feeds), None
            self.targets = targets or self.targets
        if changed or not self.up:
            # A publisher drops what it sends before we are subscribed, so traffic waits for that,
            # and for its history.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HANDSHAKE_SECONDS):
                    for subscriber in self._streams.values():
                        await subscriber.connected.wait()
                    while self._is_recovering():  # noqa: ASYNC110
                        await asyncio.sleep(0.01)
        return changed

    def _follow_later(self, obstacle: str) -> bool:
        """The worker can serve without its events, and the next poll tries again."""
        self._unfollow()
        if obstacle != self.obstacle:
            _log.warning("worker %s gets no predictions for now: %s", self.url, obstacle)
        self.obstacle = obstacle
        return False

    def _feeds(self, facts: EngineInfo) -> dict[int, Feed]:
        """What the operator has named overrides what the worker says."""
        spec, feeds = self.spec, {}
        if spec.events is not None:
            for rank in range(1 if spec.events.side is Side.POLL else facts.ranks or 1):
                feeds[rank] = Feed(spec.events.of_rank(rank), RecoverySources())
        else:
            try:
                feeds = {source.rank: Feed.parse(*source[1:]) for source in facts.sources}
            except ValueError as error:
                _log.warning("worker %s names an %s", self.url, error)
        for rank, (endpoint, (replay, recover, _), _) in feeds.items():
            replay = spec.replay.of_rank(rank) if spec.replay else replay
            recover = recover_url(spec.recover, rank) if spec.recover else recover
            keyed = self._theirs.bearer and endpoint.address.startswith(f"{self.base_url}/")
            ours = replace(self._ours, server_name=spec.server_name)
            feeds[rank] = Feed(
                endpoint, RecoverySources(replay, recover, ours), self._theirs if keyed else ours
            )
        return feeds

    def _warn_about_events(self) -> None:
        if not self._streams and self.obstacle is None:
            _log.warning(
                "worker %s has no KV events that we can follow, so it gets no predictions; "
                "start it with %s, or if it has that, name the endpoint: "
                "--worker %s,events=tcp://HOST:PORT",
                self.url,
                self.engine.setup_flags.events,
                self.url,
            )
        for name, subscriber in self._streams.items():
            if not subscriber.connected.is_set():
                _log.warning(
                    "worker %s: no publisher at %s yet, so it gets no predictions; if it is "
                    "reached at another address, name that: --worker %s,events=tcp://HOST:PORT",
                    name,
                    subscriber.address,
                    self.url,
                )
