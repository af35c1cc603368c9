"""One worker: what it serves, whether it answers, and its event streams."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

import aiohttp

from kvatlas.engines.vllm import (
    EVENTS_FLAG,
    GUESSED_BLOCK_SIZE,
    EngineError,
    ServedModel,
    VllmClient,
)
from kvatlas.feeds.recovery import Feed, Remedies, recover_url
from kvatlas.feeds.subscriber import Subscriber
from kvatlas.gateway.settings import WorkerSpec
from kvatlas.gateway.target import Target
from kvatlas.index import Index, Status, View

_log = logging.getLogger(__name__)
_HANDSHAKE_SECONDS = 1.5
_SLOW_POLLS = 3


class Worker:
    def __init__(
        self,
        spec: WorkerSpec,
        session: aiohttp.ClientSession,
        index: Index,
        on_batches: Callable[["Worker"], None],
    ) -> None:
        self.url, self.base_url = spec.url, spec.base_url
        self.client = VllmClient(session, spec.base_url)
        self.up = False
        self.problem: str | None = None
        self.models: dict[ServedModel, dict[str, Any]] = {}
        """As last seen, so also while it is down."""
        self.base: ServedModel | None = None
        """The model that its events are about."""
        self.shares_events = False
        """Another worker names the same endpoint, so the events may be that one's."""
        self.targets = [Target(self, self.url)]
        self.unrendered: set[str] = set()
        """The routes for which it has no render route."""
        self._spec, self._index, self._on_batches = spec, index, on_batches
        self._streams: dict[str, Subscriber] = {}
        self._following: tuple[str, dict[int, Feed]] | None = None
        self._obstacle: str | None = None
        self._slow_polls = 0

    async def refresh(self) -> bool:
        """Returns whether it has just come up, perhaps with other flags than before."""
        try:
            models = await self.client.models()
            base = next((model for model in models if model.parent is None), None)
            if base is None:
                raise EngineError("/v1/models lists no model")
            restarted = not self.up or base != self.base
            if restarted or self._following is None or not self._connected():
                restarted |= await self._follow(base.id)
        except EngineError as error:
            self._slow_polls += 1
            if not (self.up and error.slow and self._slow_polls < _SLOW_POLLS):
                self.mark_down(str(error))
            return False
        self.models, self.base, self._slow_polls = models, base, 0
        self._watch_adapters()
        if restarted:
            self.unrendered.clear()
            self.up, self.problem = True, None
            _log.info("worker %s serves %s", self.url, ", ".join(model.id for model in models))
            self._warn_about_events()
        return restarted

    def mark_down(self, problem: str) -> None:
        if self.up or problem != self.problem:
            _log.warning("worker %s is down: %s", self.url, problem)
        self.up, self.problem = False, problem

    def addresses(self) -> list[str]:
        return [subscriber.address for subscriber in self._streams.values()]

    def streams(self) -> dict[str, tuple[Subscriber, Status]]:
        return {name: (one, self._index.status(name)) for name, one in self._streams.items()}

    def close(self) -> None:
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

    async def _follow(self, model: str) -> bool:
        """Subscribe to where the worker publishes now. Returns whether that has changed."""
        try:
            endpoints = await self._endpoints()
        except EngineError as error:
            if error.status is None:
                raise
            return self._follow_later(str(error))
        changed = (model, endpoints) != self._following
        if changed:
            config, targets = await self.client.cache_config(), []
            self.close()
            for rank, (endpoint, remedies) in endpoints.items():
                name = self.url if len(endpoints) == 1 else f"{self.url} rank {rank}"
                self._index.add_worker(
                    name,
                    model=model,
                    block_size=config.block_size or GUESSED_BLOCK_SIZE,
                    engine=config.engine,
                    match_unit=config.match_unit,
                    rank=rank,
                    sources=remedies.sources,
                )
                try:
                    self._streams[name] = Subscriber(
                        self._index, name, endpoint, lambda: self._on_batches(self), remedies
                    )
                except OSError as error:
                    self._index.remove_worker(name)
                    return self._follow_later(str(error))
                steered = rank if len(endpoints) > 1 else None
                targets.append(Target(self, name, steered, self._streams[name]))
            self._following, self._obstacle = (model, endpoints), None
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
        self.close()
        if obstacle != self._obstacle:
            _log.warning("worker %s gets no predictions for now: %s", self.url, obstacle)
        self._obstacle = obstacle
        return False

    async def _endpoints(self) -> dict[int, Feed]:
        """What the operator has named overrides what the worker says."""
        spec, feeds = self._spec, {}
        if spec.events is not None:
            for rank in range((await self.client.cache_config()).ranks):
                feeds[rank] = Feed(spec.events.of_rank(rank), Remedies())
        else:
            try:
                feeds = {s.rank: Feed.parse(*s[1:]) for s in await self.client.event_sources()}
            except ValueError as error:
                _log.warning("worker %s names an %s", self.url, error)
        for rank, (endpoint, (replay, recover)) in feeds.items():
            replay = spec.replay.of_rank(rank) if spec.replay else replay
            recover = recover_url(spec.recover, rank) if spec.recover else recover
            feeds[rank] = Feed(endpoint, Remedies(replay, recover))
        return feeds

    def _warn_about_events(self) -> None:
        if not self._streams and self._obstacle is None:
            _log.warning(
                "worker %s has no KV events that we can follow, so it gets no predictions; "
                "start it with %s, or if it has that, name the endpoint: "
                "--worker %s,events=tcp://HOST:PORT",
                self.url,
                EVENTS_FLAG,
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
