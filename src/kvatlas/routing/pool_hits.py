"""What each target of a model pool has cached of a request, as arrays."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvatlas.index import Index
from kvatlas.index.hit_arrays import HitArrays, WorkerSelection
from kvatlas.routing.ledger import Floats
from kvatlas.routing.types import RoutingRequest, Target, TokenizedRequest

TIER_CREDIT = (0.75, 0.25, 0.2)
"""What a cached token is worth on the host, on disk and in external storage. The device has 1."""

_TIER_DISCOUNT = 1 - np.array(TIER_CREDIT)


class PoolHits(NamedTuple):
    """What the index shows of one request, with an element for each target of a pool."""

    predicted: Floats
    """The `cached_tokens` that the engine would report."""
    credited: Floats
    """The cached tokens of all the request's prompts, with slower tiers counting for less."""
    longest_matched: Floats
    """The tokens in leading whole blocks, which a hybrid model may lack the state to use."""
    views: NDArray[np.int8]
    uncertain: NDArray[np.bool_] | None
    """True where the target may have more than the index shows, or None if that is nowhere."""


class PoolTargets:
    """The targets that serve one model pool. The ranks of a worker must be next to each other."""

    def __init__(self, targets: Sequence[Target], slots: Sequence[int], index: Index) -> None:
        self.targets = np.array(targets, object)
        self.zeros = np.zeros(len(targets))
        self.nowhere = np.zeros(len(targets), bool)
        self.slots = np.array(slots, np.intp)
        names = [target.name if target.has_events else None for target in targets]
        self._selection = WorkerSelection(index, names)
        self._by_name = {target.name: [position] for position, target in enumerate(targets)}
        self._by_worker: dict[str, list[int]] = {}
        for position, target in enumerate(targets):
            self._by_worker.setdefault(target.worker, []).append(position)
        self._first_ranks = np.array([ranks[0] for ranks in self._by_worker.values()], np.intp)
        self._rank_counts = np.array([len(ranks) for ranks in self._by_worker.values()], np.intp)

    def hits(self, request: TokenizedRequest) -> PoolHits:
        count = len(self.targets)
        if not (request.prompts and request.predictable):
            views = self._selection.views()
            return PoolHits(self.zeros, self.zeros, self.zeros, views, ~self.nowhere)
        engine_chooses_rank = request.pooled and len(self._by_worker) < count
        total = None
        for prompt in request.prompts:
            hits = self._of_one_prompt(self._selection.match(prompt), engine_chooses_rank)
            total = hits if total is None else _combine(total, hits, add_hits=request.pooled)
        assert total is not None
        return total

    def eligible(self, request: RoutingRequest) -> NDArray[np.bool_]:
        """Return True for each target that is allowed, and has not failed the request."""
        eligible = ~self._mask(self._by_worker, request.failed_workers)
        if request.allowed_targets is not None:
            eligible &= self._mask(self._by_name, request.allowed_targets)
        return eligible

    def busy(self, request: RoutingRequest) -> NDArray[np.bool_]:
        return self._mask(self._by_worker, request.busy_workers)

    def _mask(self, positions: dict[str, list[int]], names: Collection[str]) -> NDArray[np.bool_]:
        mask = np.zeros(len(self.targets), bool)
        mask[[position for name in names for position in positions.get(name, ())]] = True
        return mask

    def _of_one_prompt(self, hits: HitArrays, engine_chooses_rank: bool) -> PoolHits:
        cached = credited = hits.cached_tokens
        if hits.loaded is not None:
            credited = cached - np.floor((hits.loaded * _TIER_DISCOUNT).sum(axis=1))
        uncertain = hits.views != 0 if np.count_nonzero(hits.views) else None
        if not engine_chooses_rank:
            return PoolHits(cached, credited, hits.longest_matched, hits.views, uncertain)
        # Only what every rank of the worker has is certain.
        has_several_ranks = np.repeat(self._rank_counts > 1, self._rank_counts)
        return PoolHits(
            self._least_of_ranks(cached),
            self._least_of_ranks(credited),
            self._least_of_ranks(hits.longest_matched),
            hits.views,
            _either(uncertain, has_several_ranks),
        )

    def _least_of_ranks(self, values: Floats) -> Floats:
        return np.repeat(np.minimum.reduceat(values, self._first_ranks), self._rank_counts)


def _combine(earlier: PoolHits, latest: PoolHits, *, add_hits: bool) -> PoolHits:
    """Add one more prompt of a batch. For completions, vLLM reports only the last prompt's hit."""
    return latest._replace(
        predicted=earlier.predicted + latest.predicted if add_hits else latest.predicted,
        credited=earlier.credited + latest.credited,
        uncertain=_either(earlier.uncertain, latest.uncertain),
    )


def _either(
    one: NDArray[np.bool_] | None, other: NDArray[np.bool_] | None
) -> NDArray[np.bool_] | None:
    if one is None:
        return other
    return one if other is None else one | other
