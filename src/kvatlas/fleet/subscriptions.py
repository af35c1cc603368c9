"""One worker's subscriptions to the KV events of its ranks."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from kvatlas.clients.timeouts import LagFreeTimeout
from kvatlas.engines.adapter import EngineAdapter
from kvatlas.engines.models import ServedModel
from kvatlas.feeds.subscribe import subscribe
from kvatlas.feeds.subscription import Subscription
from kvatlas.fleet.discovery import DiscoveredRanks
from kvatlas.index import Index, View
from kvatlas.warn_once import WarnOnce

_log = logging.getLogger(__name__)
_HANDSHAKE_SECONDS = 1.5


class SubscribedRank(NamedTuple):
    name: str
    """The rank's name in the index and in the router."""
    rank: int | None
    """The number for the rank header, or None if the worker has only one rank."""
    subscription: Subscription


class WorkerSubscriptions:
    """Keeps the index subscribed to the ranks that were last discovered for one worker."""

    def __init__(self, url: str, index: Index, on_events: Callable[[str], None]) -> None:
        """`on_events` is called with a rank's name after its events have been applied."""
        self.ranks: list[SubscribedRank] = []
        self._url = url
        self._index = index
        self._on_events = on_events
        self._subscribed_to: object = None
        self._match_unit: int | None = None
        self._is_settled = False
        self._warning = WarnOnce(_log)
        self.problem: str | None = None
        """Why the worker's events cannot be followed just now."""

    def __iter__(self) -> Iterator[Subscription]:
        return (rank.subscription for rank in self.ranks)

    @property
    def is_connected(self) -> bool:
        return bool(self.ranks) and all(one.connected.is_set() for one in self)

    @property
    def are_polled(self) -> bool:
        return bool(self.ranks) and self.ranks[0].subscription.is_polled

    @property
    def breaks(self) -> int:
        """How often the connections to the publishers have been lost."""
        return sum(one.breaks for one in self)

    @property
    def needs_discovery(self) -> bool:
        """Whether the last discovery was incomplete, or a publisher may have moved since."""
        return not (self._is_settled and all(one.connected.is_set() for one in self))

    def rank_numbers(self) -> list[int]:
        """Return the numbers of the ranks, if there are several."""
        return [rank for _, rank, _ in self.ranks if rank is not None]

    def update(self, model: ServedModel, discovered: DiscoveredRanks) -> bool:
        """Subscribe to the discovered ranks. Tell whether they differ from the earlier ones."""
        if discovered.problem is not None and not discovered.feeds:
            self._postpone(discovered.problem)
            return False
        wanted = (model.id, discovered.engine, discovered.feeds)
        is_complete = discovered.problem is None
        # Events correct a wrong block size, but they may never state the match unit.
        has_new_unit = is_complete and discovered.info.match_unit != self._match_unit
        changed = wanted != self._subscribed_to or has_new_unit
        if changed:
            self.close()
            try:
                self._subscribe(model, discovered)
            except (OSError, ValueError) as error:
                self._postpone(str(error))
                return False
            self._subscribed_to = wanted
            self._match_unit = discovered.info.match_unit
        self._is_settled = is_complete
        self.problem = None
        self._warning.reset()
        return changed

    async def wait_until_ready(self) -> None:
        """Wait briefly for the sockets to connect, and for the workers' earlier blocks.

        A publisher drops what it sends before a subscriber has connected, so traffic waits for
        this.
        """
        with contextlib.suppress(TimeoutError):
            async with LagFreeTimeout(_HANDSHAKE_SECONDS):
                for subscription in self:
                    await subscription.connected.wait()
                while any(one.worker.view is View.RECOVERING for one in self):  # noqa: ASYNC110
                    await asyncio.sleep(0.02)

    def note_lora_paths(self, models: Iterable[ServedModel]) -> None:
        """Tell the index where each LoRA adapter came from, so that it notices a replacement."""
        for model in models:
            if model.parent is not None:
                for subscription in self:
                    subscription.worker.adapter_has(model.id, model.root)

    def warn_if_missing(self, engine: EngineAdapter) -> None:
        """Tell the operator about a worker that has no events, or whose publisher is silent."""
        events_flag = engine.setup_flags.events
        endpoint = "tcp://HOST:PORT" if engine.split_polled_events is None else "http://HOST:PORT"
        option = f"--worker {self._url},events={endpoint}"
        if not self.ranks and self.problem is None:
            _log.warning(
                "worker %s has no KV events that kvatlas can follow, so it gets no predictions; "
                "start it with %s, or if it has that, name the endpoint: %s",
                self._url,
                events_flag,
                option,
            )
        for name, _, subscription in self.ranks:
            if subscription.connected.is_set():
                continue
            if subscription.is_polled:
                remedy = f"check that URL, and start the engine with {events_flag}"
            else:
                remedy = f"if it is reached at another address, name that: {option}"
            _log.warning(
                "worker %s: no publisher at %s yet, so it gets no predictions; %s",
                name,
                subscription.address,
                remedy,
            )

    def close(self) -> None:
        for name, _, subscription in self.ranks:
            subscription.close()
            self._index.remove_worker(name)
        self.ranks = []
        self._subscribed_to = None
        self._is_settled = False

    def _subscribe(self, model: ServedModel, discovered: DiscoveredRanks) -> None:
        has_several = len(discovered.feeds) > 1
        for rank, feed in discovered.feeds.items():
            name = f"{self._url} rank {rank}" if has_several else self._url
            subscription = subscribe(
                self._index,
                name,
                feed,
                discovered.engine,
                discovered.info,
                model=model.id,
                rank=rank,
                topics={model.id, model.root or model.id},
                on_batches=partial(self._on_events, name),
            )
            self.ranks.append(SubscribedRank(name, rank if has_several else None, subscription))

    def _postpone(self, problem: str) -> None:
        """Go without events until the next poll. The worker can serve in the meantime."""
        self.close()
        self.problem = problem
        self._warning.warn(f"worker {self._url} gets no predictions for now: {problem}")
