"""Choosing a worker by a policy, and booking the request there."""

from collections.abc import Sequence
from typing import NamedTuple

from kvatlas.routing import published
from kvatlas.routing.delay import least_delay
from kvatlas.routing.ledger import Booking, Ledger
from kvatlas.routing.policy import Candidate, Option, Policy

POLICIES: dict[str, Policy] = {
    "kvatlas": least_delay,
    "round-robin": published.round_robin,
    "least-load": published.least_load,
    "lmetric": published.lmetric,
    "dynamo": published.dynamo,
    "llm-d": published.llm_d,
    "trtllm": published.trtllm,
}
DEFAULT_POLICY = "kvatlas"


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
        self.ledger, self._policy = Ledger(), POLICIES[policy]

    def route(self, candidates: Sequence[Candidate], now: float) -> Decision:
        """Choose and book in one step, so that the next request already sees this one.

        Ties go to the fewest requests, and then to the worker that was chosen longest ago.
        """
        ledger, hints, options = self.ledger, None, []
        for candidate in candidates:
            worker, tokens, cached, prompt = candidate
            if hints is None or hints.prompt is not prompt:
                hints = ledger.hints(prompt)
            load = ledger.load(worker)
            known = max(cached, hints.tokens(load.holder))
            if known >= tokens:  # the last token is computed even if all of them are there
                known = max(tokens - 1, 0)
            options.append(Option(candidate, load, known, load.requests + load.foreign, hints))
        scores, ranking = list[Score](), []
        for (candidate, load, known, requests, _), cost in zip(
            options, self._policy(options, now), strict=True
        ):
            ranking.append((cost, requests, load.last_booked, len(scores)))
            scores.append(Score(candidate.worker, float(cost), known, requests, load.queued_tokens))
        best, _, known, _, hints = options[min(ranking)[-1]]
        return Decision(
            ledger.book(best.worker, best.tokens, best.tokens - known, hints, now), scores
        )
