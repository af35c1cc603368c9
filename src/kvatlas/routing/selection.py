"""Scoring the targets that could take one request, and picking the cheapest.

Nothing here loops over targets in Python. A NumPy call has a fixed cost that matters in a small
fleet, so steps that the usual request does not need are skipped.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvatlas.index.hit_arrays import VIEWS
from kvatlas.routing.admission import WORKERS_FULL
from kvatlas.routing.approximate import ApproximateIndex
from kvatlas.routing.in_flight import ROUTING_BLOCK_SIZE, routing_keys, sampled_keys
from kvatlas.routing.ledger import Floats, Ledger, LoadArrays, Work
from kvatlas.routing.policies.candidates import Candidates, Policy
from kvatlas.routing.pool_hits import PoolTargets
from kvatlas.routing.types import (
    Decision,
    Rejection,
    RoutingRequest,
    Target,
    TokenizedRequest,
    WorkerScore,
)

MAX_SCORES = 32
NO_WORKER = Rejection("unavailable", "no worker that serves this model is up")


class Selection(NamedTuple):
    """The winner, with what the router must remember about the choice."""

    decision: Decision
    work: Work
    is_certain: bool
    """The index knows everything that the winner has of the request."""
    longest_matched: int


class _Options(NamedTuple):
    """The targets of a request. Each field has one element for each target."""

    targets: NDArray[np.object_]
    slots: NDArray[np.intp]
    predicted: Floats
    cached: Floats
    in_flight: Floats
    longest_matched: Floats
    views: NDArray[np.int8]
    uncertain: NDArray[np.bool_]


class Selector:
    """Chooses a target. It only reads the ledger and the indexes."""

    def __init__(
        self, policy: Policy, ledger: Ledger, approximate: ApproximateIndex, max_requests: int
    ) -> None:
        self._policy = policy
        self._ledger = ledger
        self._approximate = approximate
        self._max_requests = max_requests

    def select(
        self, request: RoutingRequest, pools: list[PoolTargets], now: float
    ) -> Selection | Rejection:
        """Choose among `pools`, which has an element for each of the request's variants.

        Ties go to the target with the fewest requests, and then to the one chosen longest ago.
        """
        keys = [_keys_of(variant) for variant in request.variants]
        options, is_busy = self._eligible_options(request, pools, keys)
        if not len(options.slots):
            return NO_WORKER
        load_rows = self._ledger.arrays(options.slots)
        load = LoadArrays._make(load_rows)
        tokens = max(variant.tokens for variant in request.variants)
        effective = np.minimum(np.maximum(options.cached, options.in_flight), max(tokens - 1.0, 0))
        sharers = partial(self._ledger.in_flight.sharers, sampled_keys(max(keys, key=len)))
        candidates = Candidates(
            now, tokens, options.cached, options.in_flight, effective, load, sharers
        )
        is_closed = load.requests >= self._max_requests
        if is_busy is not None:
            is_closed |= is_busy
        closed_count = np.count_nonzero(is_closed)
        if closed_count == len(is_closed):
            return WORKERS_FULL
        if closed_count:
            costs = self._costs_of_open(candidates, load_rows, ~is_closed)
        else:
            costs = self._policy(candidates)

        ranking = np.lexsort((load.last_chosen, load.requests, costs))
        winner = ranking.item(0)
        warmest = int(options.predicted.argmax())
        target: Target = options.targets[winner]
        variant = _variant_of(target, request)
        decision = Decision(
            target,
            variant,
            predicted_tokens=int(options.predicted.item(winner)),
            best_tokens=int(options.predicted.item(warmest)),
            scores=_scores(options, candidates, costs, _best_few(ranking, warmest)),
        )
        tokens = request.variants[variant].tokens
        uncached = max(tokens - int(effective.item(winner)), 0)
        longest_matched = options.longest_matched.item(options.longest_matched.argmax())
        return Selection(
            decision,
            Work(target.name, tokens, uncached, keys[variant]),
            not options.uncertain.item(winner),
            int(longest_matched),
        )

    def _eligible_options(
        self, request: RoutingRequest, pools: list[PoolTargets], keys: list[bytes]
    ) -> tuple[_Options, NDArray[np.bool_] | None]:
        """Return the targets that may have the request, and which of them are busy, if any are."""
        by_pool = list(map(self._options_in, pools, request.variants, keys))
        options = by_pool[0]
        if len(by_pool) > 1:
            options = _Options._make(map(np.concatenate, zip(*by_pool, strict=True)))
        if request.allowed_targets is None and not (request.failed_workers or request.busy_workers):
            return options, None
        eligible = np.concatenate([pool.eligible(request) for pool in pools])
        is_busy = np.concatenate([pool.busy(request) for pool in pools])
        return _Options._make(field[eligible] for field in options), is_busy[eligible]

    def _options_in(self, pool: PoolTargets, variant: TokenizedRequest, keys: bytes) -> _Options:
        hits = pool.hits(variant)
        cached = hits.credited
        if hits.uncertain is not None and keys:
            blocks_sent = self._approximate.leading_keys(keys, pool.slots)
            if blocks_sent is not None:
                cached = np.maximum(cached, blocks_sent * ROUTING_BLOCK_SIZE * hits.uncertain)
        in_flight = self._ledger.in_flight.tokens(sampled_keys(keys), pool.slots)
        return _Options(
            pool.targets,
            pool.slots,
            hits.predicted,
            cached,
            pool.zeros if in_flight is None else in_flight,
            hits.longest_matched,
            hits.views,
            pool.nowhere if hits.uncertain is None else hits.uncertain,
        )

    def _costs_of_open(
        self, candidates: Candidates, load_rows: Floats, is_open: NDArray[np.bool_]
    ) -> Floats:
        """Show the policy only the open targets. The others get an infinite cost."""
        costs = np.full(len(is_open), np.inf)
        costs[is_open] = self._policy(
            Candidates(
                candidates.now,
                candidates.prompt_tokens,
                candidates.cached_tokens[is_open],
                candidates.in_flight_tokens[is_open],
                candidates.effective_cached_tokens[is_open],
                LoadArrays._make(load_rows[:, is_open]),
                candidates.sharers,
            )
        )
        return costs


def _keys_of(variant: TokenizedRequest) -> bytes:
    """Return the routing keys of a request's longest prompt, if the engine will look that up."""
    if not variant.predictable:
        return b""
    return routing_keys(max(variant.prompts, key=len, default=None))


def _variant_of(target: Target, request: RoutingRequest) -> int:
    return next(n for n, variant in enumerate(request.variants) if variant.pool in target.pools)


def _best_few(ranking: NDArray[np.intp], warmest: int) -> NDArray[np.intp] | None:
    """Return the positions of the cheapest targets and the warmest, or None if all are few."""
    if len(ranking) <= MAX_SCORES:
        return None
    best = ranking[:MAX_SCORES]
    if warmest not in best:
        best[-1] = warmest
    return best


def _scores(
    options: _Options, candidates: Candidates, costs: Floats, shown: NDArray[np.intp] | None
) -> list[WorkerScore]:
    load = candidates.load
    counts = (
        options.predicted,
        candidates.effective_cached_tokens,
        load.requests,
        load.queued_tokens,
    )
    columns: list[NDArray[Any]] = [
        options.targets,
        costs,
        options.views,
        np.array(counts, np.int64).T,
    ]
    if shown is not None:
        columns = [column[shown] for column in columns]
    return [
        WorkerScore(
            target.name,
            None if cost == np.inf else cost,
            cached,
            effective,
            requests,
            queued_tokens,
            VIEWS[view],
        )
        for target, cost, view, (cached, effective, requests, queued_tokens) in zip(
            *[column.tolist() for column in columns], strict=True
        )
    ]
