"""The worker's events: published, and kept in a journal."""

from typing import Any

import msgspec

from kvatlas.cache import PrefixCache
from kvatlas.feeds.publisher import Publisher
from kvatlas.index import Index
from kvatlas.index.journal import DEFAULT_EVENTS, StreamJournal


class Events:
    """The journal reads the published messages, so it cannot know other things than they tell."""

    def __init__(self, cache: PrefixCache, publisher: Publisher) -> None:
        self._cache, self._publisher = cache, publisher
        index = Index()
        index.add_worker("", model="", block_size=cache.match_unit, engine="kvatlas")
        self._follower = index.worker("")
        self._follower.main.start_empty()
        self.journal = StreamJournal(self._follower, DEFAULT_EVENTS)

    def publish(self) -> None:
        if events := self._cache.take_events():
            self._follower.feed(self._publisher.publish(events))

    def describe(self) -> dict[str, Any]:
        return {**msgspec.structs.asdict(self._publisher.config), "serves_kv_recover": True}
