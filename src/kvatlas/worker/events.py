"""Hands out the cache's KV events, either over ZMQ as vLLM does or by polling as TensorRT-LLM."""

from collections import deque
from typing import Any

import msgspec

from kvatlas.cache import PrefixCache, TrtllmEvents
from kvatlas.engines import REFERENCE_ENGINE
from kvatlas.events.trtllm_encoder import HashAlgorithm
from kvatlas.feeds.publisher import Publisher
from kvatlas.index import Index
from kvatlas.index.journal.journal import DEFAULT_EVENTS, StreamJournal


class JournaledPublisher:
    """Publishes the cache's events over ZMQ, and keeps the journal that serves `/kv_recover`.

    The journal is fed the published messages themselves, so it always agrees with them.
    """

    def __init__(self, cache: PrefixCache, publisher: Publisher) -> None:
        self._cache = cache
        self._publisher = publisher
        index = Index()
        index.add_worker("", model="", block_size=cache.match_unit, engine=REFERENCE_ENGINE.name)
        self._worker_index = index.worker("")
        self._worker_index.start_empty()
        self.journal = StreamJournal(self._worker_index, DEFAULT_EVENTS)

    def publish(self) -> None:
        """Publish the events that the cache has emitted since the last call, as one batch."""
        if events := self._cache.take_events():
            self._worker_index.feed(self._publisher.publish(events))

    def describe(self) -> dict[str, Any]:
        """Return the worker's entry in `/kv_event_sources`."""
        return {**msgspec.structs.asdict(self._publisher.config), "serves_kv_recover": True}


class TrtllmEventQueue:
    """Keeps the cache's events in TensorRT-LLM's format until a client polls for them.

    Only the first client that polls gets an event. Beyond `limit` events, the oldest are dropped.
    """

    def __init__(self, cache: PrefixCache, algorithm: HashAlgorithm, limit: int) -> None:
        self._cache = cache
        self._converter = TrtllmEvents(algorithm)
        created = self._converter.created([cache.usage()[0].free])
        self._queue = deque([created], maxlen=limit)
        self.server_info = {"kv_cache_hash_algo": algorithm, "tokens_per_block": cache.match_unit}

    def publish(self) -> None:
        """Queue the events that the cache has emitted since the last call."""
        self._queue += self._converter.convert(self._cache.take_events())

    def take(self) -> list[dict[str, Any]]:
        """Remove and return all queued events."""
        events = list(self._queue)
        self._queue.clear()
        return events
