"""The table on which one request's targets are compared.

It has a column for each target, and policies read its rows as NumPy arrays. The native core fills
and sorts it, since each NumPy call has a fixed cost that would outweigh a small fleet's work.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvatlas._native import rank_targets, summarize_scoreboard
from kvatlas.index.hit_arrays import HIT_ROWS, VIEWS
from kvatlas.routing.ledger import Floats, LoadArrays
from kvatlas.routing.policies.candidates import Candidates, Policy
from kvatlas.routing.types import Target, WorkerScore

MAX_SCORES = 32

_OWN_ROWS = 8


class Ranking(Struct):
    """The outcome of a comparison."""

    winner: Target
    predicted_tokens: int
    effective_cached_tokens: int
    is_certain: bool
    """The index knows everything that the winner has of the request."""
    best_tokens: int
    longest_matched: int
    """The most tokens in leading whole blocks that any target has."""
    scores: list[WorkerScore]


class Scoreboard:
    """The rows are in the order that native/scoreboard.hpp lists."""

    def __init__(
        self, targets: Sequence[Target], cells: Floats | None = None, names: list[str] | None = None
    ) -> None:
        self.targets = targets
        self._names = [target.name for target in targets] if names is None else names
        if cells is None:
            cells = np.zeros((_OWN_ROWS + len(LoadArrays._fields), len(targets)))
        self.cells = cells
        self.hits = cells[:HIT_ROWS]
        self.predicted = cells[0]
        """The `cached_tokens` that the engine would report."""
        self.longest_matched = cells[1]
        self.views = cells[2]
        self.cached = cells[3]
        self.in_flight = cells[4]
        self.effective = cells[5]
        # The row 6 is 1 where the target may have more than the index shows.
        self.closed = cells[7]
        """This row is 1 where the target is full or busy, and so cannot win."""
        self.load = LoadArrays._make(cells[_OWN_ROWS:])

    @classmethod
    def joined(cls, boards: Sequence["Scoreboard"]) -> "Scoreboard":
        targets = list(itertools.chain(*(board.targets for board in boards)))
        names = list(itertools.chain(*(board._names for board in boards)))
        return cls(targets, np.hstack([board.cells for board in boards]), names)

    def only(self, keep: NDArray[np.bool_]) -> "Scoreboard":
        kept = keep.tobytes()
        targets = list(itertools.compress(self.targets, kept))
        names = list(itertools.compress(self._names, kept))
        return Scoreboard(targets, self.cells.compress(keep, axis=1), names)

    def rank(
        self, policy: Policy, prompt_tokens: int, sharers: Callable[[int], int], now: float
    ) -> Ranking | None:
        """Have a policy score the open targets, and pick the winner, if any is open."""
        closed_count, least, most, requests = summarize_scoreboard(self.cells)
        if closed_count == len(self.targets):
            return None
        is_open = self.closed == 0 if closed_count else None
        shown = self if is_open is None else self.only(is_open)
        costs = policy(
            Candidates(
                now=now,
                prompt_tokens=prompt_tokens,
                cached_tokens=shown.cached,
                in_flight_tokens=shown.in_flight,
                effective_cached_tokens=shown.effective,
                load=shown.load,
                least_cached_tokens=least,
                most_cached_tokens=most,
                total_requests=requests,
                sharers=sharers,
            )
        )
        if is_open is not None:
            open_costs = costs
            costs = np.full(len(self.targets), np.inf)
            costs[is_open] = open_costs
        winner, predicted, effective, is_certain, best, longest, scores = rank_targets(
            self.cells, np.asarray(costs, np.float64), MAX_SCORES, self._names, VIEWS, WorkerScore
        )
        target = self.targets[winner]
        return Ranking(target, predicted, effective, is_certain, best, longest, scores)
