"""Choosing a worker by a policy, and booking the request there."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvatlas.routing.ledger import Booking, Hints, Ledger
from kvatlas.routing.lmetric import LMetric
from kvatlas.routing.policy import Candidate, Option, Policy

POLICIES: dict[str, Callable[[], Policy]] = {"lmetric": LMetric}
DEFAULT_POLICY = "lmetric"


class Score(NamedTuple):
    """One worker, as it stood before the choice."""

    worker: str
    cost: float
    known: int
    requests: int
    queued_tokens: int


class Decision(NamedTuple):
    booking: Booking
    scores: list[Score]
    """In the order of the candidates."""


class Router:
    def __init__(self, policy: str = DEFAULT_POLICY) -> None:
        self.ledger, self._policy = Ledger(), POLICIES[policy]()

    def route(self, candidates: Sequence[Candidate], now: float) -> Decision:
        """Choose and book in one step, so that the next request already sees this one."""
        ledger, hints, options = self.ledger, dict[int, Hints](), []
        for candidate in candidates:
            if (key := id(candidate.prompt)) not in hints:
                hints[key] = ledger.hints(candidate.prompt)
            load = ledger.load(candidate.worker)
            # The last token is computed even if all of them are there.
            most = max(candidate.tokens - 1, 0)
            options.append(
                Option(candidate, load, min(max(candidate.cached, hints[key].tokens(load)), most))
            )
        scores = [
            Score(candidate.worker, cost, known, load.requests + load.foreign, load.queued_tokens)
            for (candidate, load, known), cost in zip(
                options, self._policy.costs(options, now), strict=True
            )
        ]
        at = min(
            range(len(scores)),
            key=lambda n: (scores[n].cost, scores[n].requests, options[n].load.last_booked),
        )
        best, _, known = options[at]
        booking = ledger.book(
            best.worker, best.tokens, best.tokens - known, hints[id(best.prompt)], now
        )
        return Decision(booking, scores)
