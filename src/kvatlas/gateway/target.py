"""Where a request can be sent: a worker, or one of its data-parallel ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvatlas.feeds.subscription import Subscription
from kvatlas.index import Match, View
from kvatlas.scope import Prompt

if TYPE_CHECKING:
    from kvatlas.gateway.worker import Worker

RANK_HEADER = "x-data-parallel-rank"

_NOTHING = Match(0, 0, View.PARTIAL, {})


@dataclass(frozen=True, eq=False)
class Target:
    worker: "Worker"
    name: str
    """In the index and the ledger."""
    rank: int | None = None
    """For the rank header, if the worker has several."""
    stream: Subscription | None = None

    def match(self, matches: Mapping[str, Match]) -> Match:
        if self.stream is None or self.worker.shares_events:
            return _NOTHING
        match, ranks = matches[self.name], len(self.stream.worker.streams)
        if ranks == 1:
            return match
        # These cannot be steered, so only what every one has is certain.
        if len(match.ranks) < ranks:
            return _NOTHING
        number, hit = min(match.ranks.items(), key=lambda pair: pair[1].cached_tokens)
        return Match(hit.cached_tokens, hit.disk, View.PARTIAL, {number: hit})

    @property
    def block_size(self) -> int:
        return (
            self.stream.worker.layout.geometry.block_size
            if self.stream
            else self.worker.facts.block_size
        )

    @property
    def view(self) -> View:
        return (
            View.PARTIAL
            if self.stream is None or self.worker.shares_events
            else self.stream.worker.view
        )

    def drops(self) -> int:
        return self.stream.worker.drops() if self.stream else 0

    def correct(self, prompt: Prompt, reported: int, predicted: int, drops: int) -> bool:
        """It has missed where we predicted a hit; `drops` is from the time of the prediction.

        Returns whether its removals since then explain that, and the index was right.
        """
        if self.stream is None or self not in self.worker.targets:
            return False
        counts, removed = self.stream.worker.filer.counts, drops != self.drops()
        before = counts.corrected_blocks
        self.stream.worker.correct(prompt, reported, predicted, drops)
        return removed and counts.corrected_blocks == before
