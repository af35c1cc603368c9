"""Where a request can be sent: a worker, or one of its data-parallel ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvatlas.feeds.subscriber import Subscriber
from kvatlas.index import Match, View
from kvatlas.scope import Prompt

if TYPE_CHECKING:
    from kvatlas.gateway.worker import Worker

_NOTHING = Match(0, 0, View.PARTIAL, {})


@dataclass(frozen=True, eq=False)
class Target:
    worker: "Worker"
    name: str
    """In the index and the ledger."""
    rank: int | None = None
    """For the rank header, if the worker has several."""
    stream: Subscriber | None = None

    def match(self, matches: Mapping[str, Match]) -> Match:
        return _NOTHING if self.stream is None or self.worker.shares_events else matches[self.name]

    def drops(self) -> int:
        return self.stream.worker.drops() if self.stream else 0

    def correct(self, prompt: Prompt, reported: int, predicted: int, drops: int) -> None:
        """It has missed where we predicted a hit; `drops` is from the time of the prediction."""
        if self.stream is not None and self in self.worker.targets:
            self.stream.worker.correct(prompt, reported, predicted, drops)
