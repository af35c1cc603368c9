"""The worker's events: published and kept in a journal, or queued as TensorRT-LLM does."""

from collections import deque
from typing import Any

import msgspec

from kvatlas.cache import PrefixCache, TrtllmEvents
from kvatlas.engines import REFERENCE_ENGINE
from kvatlas.events.trtllm_encoder import HashAlgorithm
from kvatlas.feeds.publisher import Publisher
from kvatlas.index import Index
from kvatlas.index.journal.journal import DEFAULT_EVENTS, StreamJournal


class Events:
    """The journal reads the published messages, so it cannot know other things than they tell."""

    def __init__(self, cache: PrefixCache, publisher: Publisher) -> None:
        self._cache, self._publisher = cache, publisher
        index = Index()
        index.add_worker("", model="", block_size=cache.match_unit, engine=REFERENCE_ENGINE.name)
        self._follower = index.worker("")
        self._follower.start_empty()
        self.journal = StreamJournal(self._follower, DEFAULT_EVENTS)

    def publish(self) -> None:
        if events := self._cache.take_events():
            self._follower.feed(self._publisher.publish(events))

    def describe(self) -> dict[str, Any]:
        return {**msgspec.structs.asdict(self._publisher.config), "serves_kv_recover": True}


class QueuedEvents:
    """Whoever asks takes them. Beyond `limit`, the oldest are lost."""

    def __init__(self, cache: PrefixCache, algorithm: HashAlgorithm, limit: int) -> None:
        self._cache, self._converter = cache, TrtllmEvents(algorithm)
        usage = cache.usage()[0]
        self._queue = deque([self._converter.created([usage.free])], limit)
        self.server_info = {"kv_cache_hash_algo": algorithm, "tokens_per_block": cache.match_unit}

    def publish(self) -> None:
        self._queue += self._converter.convert(self._cache.take_events())

    def take(self) -> list[dict[str, Any]]:
        events = list(self._queue)
        self._queue.clear()
        return events
