"""One estimate of delay for the three ways in which a prompt can reach the worker that generates.

    local    = delay(worker, its own hit)
    pull     = delay(worker, the peer's hit) + transfer from the peer
    prefill  = delay(prefiller, its own hit) + transfer to the best decoder + that decoder's load

`delay` is the default policy's cost, which counts the wait of this request and of those that it
holds up. It is measured in prefill work, so a transfer's seconds are multiplied by the pool's
prefill rate. Nothing here loops over targets in Python.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvatlas.routing.in_flight import sampled_keys
from kvatlas.routing.ledger import Floats
from kvatlas.routing.policies.candidates import Candidates, Policy
from kvatlas.routing.policies.least_delay import COST_PER_REQUEST, delay_with, least_delay
from kvatlas.routing.pool_targets import Mask, PoolTargets
from kvatlas.routing.prefill import prefill_cost
from kvatlas.routing.scoreboard import Ranking, Scoreboard
from kvatlas.routing.transfers.links import BookedTransfer, Links, TransferSpeed, TransferTime
from kvatlas.routing.transfers.rules import TransferMode, TransferRule, TransferRules
from kvatlas.routing.types import (
    NO_WORKER,
    WORKERS_FULL,
    Estimate,
    Rejection,
    RoutingRequest,
    Target,
    TokenizedRequest,
    Transfer,
    TransferKind,
)

_UNMEASURED_TRANSFER = TransferTime(fixed=32.0, per_token=0.05)
"""Until transfers have been measured, they are taken to cost this much prefill work."""
_UNMEASURED_PREFILL_RATE = 10_000.0
_CONTEXT_COST = 0.005
"""Each token of a worker's requests slows its steps and takes its room, by this much work."""
_HELD_UP_ANSWER = 0.1
"""Where prefillers could do it, a prefill costs this much more for each answer that it stalls."""
_HELD_UP_ANSWER_WHEN_FULL = 3.0
"""That price rises by this much as the answers fill the cache, which stalled ones hold longer."""
_HANDOFF_COPY_COST = 0.3
"""A token that a decoder lacks takes the room of another, which may have to be moved again."""
_PULL_COPY_SHARE = 0.25
"""A pulled prefix evicts as much as a recomputed one, so it keeps this share of that cost."""

_Positions = NDArray[np.intp]


class Plan(NamedTuple):
    """The cheapest way to serve a request in one model pool."""

    cost: float
    ranking: Ranking
    """Its winner computes the prompt. For a handoff, that is the prefiller."""
    target: Target
    """The target that generates the answer."""
    predicted_tokens: int
    cached_tokens: int
    """The tokens that the winner will not have to compute."""
    estimates: list[Estimate]
    transfer: Transfer | None = None
    booking: BookedTransfer | None = None
    ready_at: float = 0.0
    """When the sender will have the blocks that it is to send."""


@dataclass(slots=True)
class _Roles:
    """Which of a pool's targets may play each part in one request."""

    local: Mask
    prefillers: Mask
    decoders: Mask
    pullers: Mask
    sources: Mask


class _Option(NamedTuple):
    """One way to serve the request, with a cost for each target that could compute the prompt."""

    kind: TransferKind | None
    costs: Floats
    partner: int = -1
    """The position in the pool of the source of a pull, or of the decoder of a handoff."""


class TransferPlanner:
    """Plans requests for model pools that have prefillers or peers."""

    def __init__(self, policy: Policy, rules: TransferRules, links: Links) -> None:
        self.policy = policy
        self.rules = rules
        self.links = links
        self._speeds: dict[tuple[str, TransferKind], TransferSpeed] = {}

    def speed(self, pool: str, kind: TransferKind) -> TransferSpeed:
        return self._speeds.setdefault((pool, kind), TransferSpeed())

    def plan(
        self,
        request: RoutingRequest,
        variant: TokenizedRequest,
        pool: PoolTargets,
        keys: bytes,
        sharers: Callable[[int], int],
        now: float,
    ) -> Plan | Rejection:
        """Plan a request whose hits and loads are already on the pool's scoreboard."""
        roles = self._roles(request, variant, pool, now)
        if not (roles.local.any() or roles.prefillers.any()):
            return NO_WORKER
        comparison = _Comparison(self, variant, pool, roles, keys, sharers, now)
        return comparison.cheapest() or WORKERS_FULL

    def _roles(
        self, request: RoutingRequest, variant: TokenizedRequest, pool: PoolTargets, now: float
    ) -> _Roles:
        abilities = pool.abilities
        eligible = pool.eligible(request)
        is_trusted = ~self.links.is_paused(pool.slots, now)
        # Workers that cannot serve alone need a handoff, whatever the rule and its failures say.
        may_hand_off = ~abilities.serves_alone
        if self.rules.remote_prefill is not TransferMode.NEVER:
            may_hand_off |= is_trusted
        may_hand_off &= eligible & pool.mask_of(request.handoff_targets) & variant.may_hand_off
        prefillers = may_hand_off & abilities.hands_off
        decoders = may_hand_off & abilities.takes_handoffs
        if not (prefillers.any() and decoders.any()):
            prefillers = decoders = np.zeros_like(eligible)

        alone = eligible & abilities.serves_alone if variant.tokens else eligible
        local = alone & abilities.generates
        if not (local.any() or decoders.any()):
            local = alone  # A prefiller generates only if nothing else can.

        may_pull = is_trusted & pool.mask_of(request.pull_targets)
        if self.rules.pull is TransferMode.NEVER or not variant.may_pull:
            may_pull[:] = False
        sources = may_pull & abilities.is_source & ~pool.failed(request)
        return _Roles(local, prefillers, decoders, may_pull & abilities.pulls, sources)


@dataclass
class _Comparison:
    """The comparison of the ways to serve one request."""

    planner: TransferPlanner
    variant: TokenizedRequest
    pool: PoolTargets
    roles: _Roles
    keys: bytes
    sharers: Callable[[int], int]
    now: float

    def __post_init__(self) -> None:
        self._board: Scoreboard = self.pool.board
        self._links = self.planner.links
        rates = self._board.load.prefill_rate
        self._is_rate_known = bool(rates.any())
        self._rate = (
            float(rates[rates > 0].mean()) if self._is_rate_known else _UNMEASURED_PREFILL_RATE
        )
        self._options: list[_Option] = []
        self._estimates: list[Estimate] = []
        self._prefill_seconds: Floats = np.zeros(0)

    def cheapest(self) -> Plan | None:
        """Return the cheapest plan, or None if all the targets for the request are full."""
        roles = self.roles
        is_open = self._board.closed == 0
        roles.decoders = roles.decoders & is_open
        if not roles.decoders.any():
            roles.prefillers = roles.decoders
        self._narrow_by_policy()
        computing = roles.local | roles.prefillers
        if not (computing & is_open).any():
            return None
        positions = np.flatnonzero(computing & is_open)
        ranking = self._rank(computing, lambda candidates: self._costs(candidates, positions))
        assert ranking is not None
        # A target that a rule has left out has no cost to show.
        ranking.scores = [score for score in ranking.scores if score.cost != np.inf]
        winner = int(np.searchsorted(positions, self.pool.position_of(ranking.winner.name) or 0))
        option = min(self._options, key=lambda one: one.costs[winner])
        return self._plan(ranking, option, winner, int(positions[winner]))

    def _rank(self, targets: Mask, policy: Policy) -> Ranking | None:
        return self._board.only(targets).rank(policy, self.variant.tokens, self.sharers, self.now)

    def _narrow_by_policy(self) -> None:
        """Leave one worker that generates and one prefiller, if the choice is the policy's.

        Other policies' costs are no times, so they cannot be weighed against a transfer.
        """
        roles = self.roles
        rules = self.planner.rules
        has_threshold = callable(rules.remote_prefill) or callable(rules.pull)
        if self.planner.policy is least_delay and not has_threshold:
            return
        generator = self._choice_of_policy(roles.local | roles.decoders)
        roles.local = roles.local & generator
        roles.decoders = roles.decoders & generator
        has_decoder = roles.decoders.any()
        roles.prefillers = self._choice_of_policy(roles.prefillers & has_decoder)

    def _choice_of_policy(self, targets: Mask) -> Mask:
        ranking = self._rank(targets, self.planner.policy) if targets.any() else None
        chosen = np.zeros_like(targets)
        if ranking is not None:
            chosen[self.pool.position_of(ranking.winner.name)] = True
        return chosen

    def _costs(self, candidates: Candidates, positions: _Positions) -> Floats:
        """Work out the options, and return each candidate's cheapest that the rules allow."""
        rules = self.planner.rules
        delays = least_delay(candidates)
        context = _CONTEXT_COST * candidates.load.active_tokens
        local_delays = delays + context + self._stalled_answers(candidates, positions)
        local = _Option(None, np.where(self.roles.local[positions], local_delays, np.inf))
        pull = self._pull(candidates, positions, delays, context)
        handoff = self._handoff(candidates, positions, delays)
        options = [one for one in (local, pull, handoff) if one and np.isfinite(one.costs).any()]
        self._estimates = [self._estimate(one, positions) for one in options]
        for option, rule in (pull, rules.pull), (handoff, rules.remote_prefill):
            if option is not None and any(option is one for one in options) and len(options) > 1:
                options = self._apply_rule(rule, option, options)
        self._options = options
        costs: Floats = np.minimum.reduce([one.costs for one in options])
        return costs

    def _stalled_answers(self, candidates: Candidates, positions: _Positions) -> Floats | float:
        if not self.roles.prefillers.any():
            return 0.0
        work: Floats = prefill_cost(candidates.effective_cached_tokens, self.variant.tokens)
        cache_share = candidates.load.active_tokens / self.pool.cache_tokens[positions]
        price: Floats = (
            _HELD_UP_ANSWER + _HELD_UP_ANSWER_WHEN_FULL * np.minimum(cache_share, 1.0) ** 2
        )
        return price * work * (candidates.load.requests - candidates.load.prefills)

    def _apply_rule(
        self, rule: TransferRule, option: _Option, options: list[_Option]
    ) -> list[_Option]:
        """Return the options that are left once a rule has judged one of them."""
        if rule is TransferMode.ALWAYS:
            return [option]
        if not callable(rule):
            return options
        tokens = self.variant.tokens
        reach = self.pool.offers[option.partner] if option.kind is TransferKind.PULL else tokens
        cached = self._board.predicted[self.roles.local | self.roles.decoders].max()
        if rule(tokens, reach - cached):
            return [option]
        return [one for one in options if one is not option]

    def _pull(
        self, candidates: Candidates, positions: _Positions, delays: Floats, context: Floats
    ) -> _Option | None:
        roles = self.roles
        offers = self.pool.offers * roles.sources
        if not offers.any():
            return None
        time = self._transfer_time(TransferKind.PULL)
        sending_wait = self._links.sending_wait(self.pool.slots, self.now)
        shortfall = prefill_cost(offers, offers.max())
        source_costs = sending_wait * self._rate + shortfall + self._board.load.requests * 1e-3
        source = int(np.where(offers > 0, source_costs, np.inf).argmin())
        held = np.maximum(self._board.predicted[positions], candidates.effective_cached_tokens)
        moved = offers[source] - held
        receiving_wait = self._links.receiving_wait(self.pool.slots[positions], self.now)
        wait = np.maximum(receiving_wait, sending_wait[source])
        transfer = self._transfer_cost(time, moved, wait)
        cached = min(offers[source], self.variant.tokens - 1)
        saving = delays - delay_with(candidates, np.full(len(positions), cached))
        costs = delays - (1 - _PULL_COPY_SHARE) * saving + transfer + context
        may_pull = roles.local[positions] & roles.pullers[positions] & (moved > 0)
        return _Option(TransferKind.PULL, np.where(may_pull, costs, np.inf), source)

    def _handoff(
        self, candidates: Candidates, positions: _Positions, delays: Floats
    ) -> _Option | None:
        is_prefiller = self.roles.prefillers[positions]
        if not is_prefiller.any():
            return None
        tokens = self.variant.tokens
        work = prefill_cost(candidates.effective_cached_tokens, tokens)
        self._prefill_seconds = (candidates.load.backlog(self.now) + work) / self._rate
        soonest = self._prefill_seconds[np.where(is_prefiller, delays, np.inf).argmin()]

        load = self._board.load
        time = self._transfer_time(TransferKind.PREFILL)
        receiving_wait = self._links.receiving_wait(self.pool.slots, self.now + soonest)
        awaited = self._links.awaited.tokens(sampled_keys(self.keys), self.pool.slots)
        held = (
            self._board.effective if awaited is None else np.maximum(self._board.effective, awaited)
        )
        decoder_costs = (
            self._transfer_cost(time, tokens - held, receiving_wait)
            + _HANDOFF_COPY_COST * (tokens - held)
            + load.backlog(self.now)
            + COST_PER_REQUEST * load.requests
            + _CONTEXT_COST * load.active_tokens
        )
        decoder_costs[~self.roles.decoders] = np.inf
        decoder = int(np.lexsort((load.last_chosen, decoder_costs))[0])
        ready_at = self.now + self._prefill_seconds
        sending_wait = self._links.sending_wait(self.pool.slots[positions], ready_at)
        costs = delays + sending_wait * self._rate + decoder_costs[decoder]
        return _Option(TransferKind.PREFILL, np.where(is_prefiller, costs, np.inf), decoder)

    def _transfer_time(self, kind: TransferKind) -> TransferTime:
        speed = self.planner.speed(self.variant.pool, kind)
        fixed, per_token = (cost / self._rate for cost in _UNMEASURED_TRANSFER)
        guess = TransferTime(fixed, max(per_token, speed.least_per_token(self.now)))
        return speed.estimate(self.now) or guess

    def _transfer_cost(self, time: TransferTime, tokens: Floats, wait: Floats) -> Floats:
        return (wait + time.fixed + time.per_token * tokens) * self._rate

    def _estimate(self, option: _Option, positions: _Positions) -> Estimate:
        best = int(option.costs.argmin())
        cost = float(option.costs[best])
        targets = self._board.targets
        worker = targets[positions[best]].name
        source = None if option.kind is None else targets[option.partner].name
        if option.kind is TransferKind.PREFILL:
            worker, source = targets[option.partner].name, worker
        seconds = round(cost / self._rate, 6) if self._is_rate_known else None
        return Estimate(option.kind, worker, source, round(cost, 1), seconds)

    def _plan(self, ranking: Ranking, option: _Option, winner: int, position: int) -> Plan:
        """Describe the chosen option. `winner` is a position in it, and `position` in the pool."""
        board = self._board
        plan = Plan(
            float(option.costs[winner]),
            ranking,
            ranking.winner,
            ranking.predicted_tokens,
            ranking.effective_cached_tokens,
            self._estimates,
        )
        if option.kind is None:
            return plan
        if option.kind is TransferKind.PULL:
            sender = option.partner
            receiver = position
            reach = int(self.pool.offers[sender])
            plan = plan._replace(
                predicted_tokens=reach,
                cached_tokens=min(reach, self.variant.tokens - 1),
                ready_at=self.now,
            )
        else:
            sender = position
            receiver = option.partner
            reach = self.variant.tokens
            ready_at = self.now + self._prefill_seconds[winner]
            plan = plan._replace(target=board.targets[receiver], ready_at=ready_at)
        moved = reach - int(board.predicted[receiver])
        booking = BookedTransfer(
            int(self.pool.slots[sender]),
            int(self.pool.slots[receiver]),
            moved,
            self.planner.speed(self.variant.pool, option.kind),
            self._transfer_time(option.kind).per_token * moved,
            self._rate if self._is_rate_known else 0.0,
        )
        return plan._replace(
            transfer=Transfer(option.kind, board.targets[sender], moved), booking=booking
        )
