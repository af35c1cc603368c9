"""The LMetric rule (arXiv 2603.15202), which needs no tuning. The lowest cost wins:

    (tokens queued for prefill + this request's uncached tokens) x (requests in flight + 1)

To that we add one term. On its own the rule gives each request of a burst to the next idle worker,
and all of them compute the prefix that the burst shares. So tokens that other workers are already
computing count once more for each such worker. A burst of n requests then spreads over about the
square root of n workers, and other traffic is not affected.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kvatlas.routing.ledger import Booking, Hints, Ledger, Load
from kvatlas.scope import Prompt


class Candidate(NamedTuple):
    worker: str
    tokens: int
    """Of all the request's prompts."""
    cached: int
    """How many of them the worker is known, or remembered, to have."""
    prompt: Prompt | None
    """The request's longest, if its tokens are known."""


def route(ledger: Ledger, candidates: Sequence[Candidate]) -> Booking:
    """Choose and book in one step, so that the next request already sees this one."""
    hints: dict[int, Hints] = {}
    rows = []
    for candidate in candidates:
        if (key := id(candidate.prompt)) not in hints:
            hints[key] = ledger.hints(candidate.prompt)
        load = ledger.load(candidate.worker)
        # The last token is computed even if all of them are there.
        known = min(max(candidate.cached, hints[key].tokens(load)), max(candidate.tokens - 1, 0))
        rows.append((candidate, load, known))
    computing = [(c.cached, known) for c, _, known in rows if known > c.cached]

    def rank(row: tuple[Candidate, Load, int]) -> tuple[int, int, int]:
        candidate, load, known = row
        repeated = sum(max(0, end - max(start, known)) for start, end in computing)
        work = load.queued_tokens + candidate.tokens - known + repeated
        requests = load.requests + load.foreign
        return work * (requests + 1), requests, load.last_booked

    best, _, known = min(rows, key=rank)
    return ledger.book(best.worker, best.tokens - known, hints[id(best.prompt)])
