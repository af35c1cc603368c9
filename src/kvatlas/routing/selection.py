"""Choosing the cheapest of the targets that could take one request.

Nothing here loops over targets in Python, since a fleet may have a thousand.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec import Struct

from kvatlas._native import fill_scoreboard
from kvatlas.routing.approximate import ApproximateIndex
from kvatlas.routing.conversations import ConversationIndex
from kvatlas.routing.in_flight import ROUTING_BLOCK_SIZE, routing_keys, sampled_keys
from kvatlas.routing.ledger import Floats, Ledger, Work
from kvatlas.routing.policies.candidates import Policy
from kvatlas.routing.pool_targets import PoolTargets
from kvatlas.routing.scoreboard import Scoreboard
from kvatlas.routing.transfers.planner import Plan, TransferPlanner
from kvatlas.routing.types import (
    NO_WORKER,
    WORKERS_FULL,
    Decision,
    Rejection,
    RoutingRequest,
    TokenizedRequest,
)


class Selection(Struct):
    """The winner, with what the router must remember about the choice."""

    decision: Decision
    work: Work
    """The load on the target that computes the prompt."""
    is_certain: bool
    """The index knows everything that the winner has of the request."""
    longest_matched: int
    plan: Plan | None = None
    """The details of the choice, in a model pool that has transfers."""


@dataclass
class Selector:
    """Chooses a target. It only reads the ledger and the indexes."""

    policy: Policy
    ledger: Ledger
    approximate: ApproximateIndex
    conversations: ConversationIndex
    max_requests: int
    planner: TransferPlanner

    def select(
        self, request: RoutingRequest, pools: list[PoolTargets], now: float
    ) -> Selection | Rejection:
        """Choose among `pools`, which has an element for each of the request's variants."""
        variants = request.variants
        keys = []
        most_tokens = 0
        has_transfers = False
        for pool, variant in zip(pools, variants, strict=True):
            keys.append(routing_keys_of(variant))
            most_tokens = max(most_tokens, variant.tokens)
            self._fill(pool, variant, keys[-1], now)
            has_transfers |= pool.has_transfers
        if has_transfers:
            return self._select_with_transfers(request, pools, keys, now)
        board = _eligible_targets(request, pools)
        if not board.targets:
            return NO_WORKER
        sharers = partial(self.ledger.in_flight.sharers, max(keys, key=len))
        ranking = board.rank(self.policy, most_tokens, sharers, now)
        if ranking is None:
            return WORKERS_FULL
        target = ranking.winner
        chosen = 0
        while variants[chosen].pool not in target.pools:
            chosen += 1
        decision = Decision(
            target, chosen, ranking.predicted_tokens, ranking.best_tokens, ranking.scores
        )
        tokens = variants[chosen].tokens
        work = Work(target.name, tokens, tokens - ranking.effective_cached_tokens, keys[chosen])
        return Selection(decision, work, ranking.is_certain, ranking.longest_matched)

    def _select_with_transfers(
        self, request: RoutingRequest, pools: list[PoolTargets], keys: list[bytes], now: float
    ) -> Selection | Rejection:
        """Plan in each pool by itself, since blocks can move only within one."""
        _close_busy_targets(request, pools)
        plans = {}
        rejection = NO_WORKER
        for position, (pool, variant) in enumerate(zip(pools, request.variants, strict=True)):
            sharers = partial(self.ledger.in_flight.sharers, keys[position])
            outcome = self.planner.plan(request, variant, pool, keys[position], sharers, now)
            if isinstance(outcome, Plan):
                plans[position] = outcome
            elif outcome is WORKERS_FULL:
                rejection = outcome
        if not plans:
            return rejection
        chosen = min(plans, key=lambda position: plans[position].cost)
        plan = plans[chosen]
        ranking = plan.ranking
        decision = Decision(
            plan.target,
            chosen,
            plan.predicted_tokens,
            max(ranking.best_tokens, plan.predicted_tokens),
            ranking.scores,
            plan.transfer,
            plan.estimates,
        )
        tokens = request.variants[chosen].tokens
        work = Work(ranking.winner.name, tokens, tokens - plan.cached_tokens, keys[chosen])
        return Selection(decision, work, ranking.is_certain, ranking.longest_matched, plan)

    def _fill(self, pool: PoolTargets, variant: TokenizedRequest, keys: bytes, now: float) -> None:
        """Put the hits, the hints and the loads for one variant on its pool's scoreboard."""
        credit = pool.look_up(variant)
        cached = credit.tokens
        uncertain = credit.uncertain
        hinted = None
        if not variant.prompts or variant.tokens_in_doubt:
            hinted = self.conversations.cached_tokens(variant, pool, now)
        elif uncertain is not None and keys:
            hinted = self._lately_sent_tokens(keys, pool, uncertain)
        if hinted is not None:
            cached = np.maximum(pool.board.predicted if cached is None else cached, hinted)
        in_flight = self.ledger.in_flight.tokens(sampled_keys(keys), pool.slots)
        fill_scoreboard(
            pool.board.cells,
            b"" if cached is None else cached,
            b"" if in_flight is None else in_flight,
            b"" if uncertain is None else uncertain,
            self.ledger.fields,
            pool.slots,
            max(variant.tokens - 1, 0),  # The engine always computes the last token.
            self.max_requests if variant.tokens else math.inf,
        )

    def _lately_sent_tokens(
        self, keys: bytes, pool: PoolTargets, uncertain: Floats
    ) -> Floats | None:
        blocks = self.approximate.leading_keys(keys, pool.slots)
        return None if blocks is None else blocks * ROUTING_BLOCK_SIZE * uncertain


def routing_keys_of(variant: TokenizedRequest) -> bytes:
    """Return the routing keys of a request's longest prompt, if the engine will look that up."""
    if not variant.predictable:
        return b""
    return routing_keys(max(variant.prompts, key=len, default=None))


def _close_busy_targets(request: RoutingRequest, pools: list[PoolTargets]) -> None:
    for pool in pools:
        pool.board.closed[pool.busy(request)] = 1


def _eligible_targets(request: RoutingRequest, pools: list[PoolTargets]) -> Scoreboard:
    """Return one scoreboard with the targets that may have the request, with busy ones closed."""
    if request.busy_workers or request.closed_targets:
        _close_busy_targets(request, pools)
    board = pools[0].board if len(pools) == 1 else Scoreboard.joined([one.board for one in pools])
    for pool in pools:
        if pool.excludes_some(request):
            return board.only(np.concatenate([one.eligible(request) for one in pools]))
    return board
