"""The router, which is the only code that chooses a worker.

A request passes through it in three steps. `decide` chooses a target and reserves the request's
load there. `first_token` ends its prefill. `finish` releases the load, corrects the index by what
the engine reported, and explains any miss; an attempt that was not served ends with `release`.
If a prefiller computes the prompt, `hand_off` ends that leg before the first token.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from kvatlas.api.fingerprints import Conversation
from kvatlas.api.usage import TokenUsage
from kvatlas.index import Index, View
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.routing.admission.limits import UNLIMITED, Limits
from kvatlas.routing.approximate import ApproximateIndex
from kvatlas.routing.conversations import ConversationIndex
from kvatlas.routing.in_flight import ROUTING_BLOCK_SIZE, routing_keys
from kvatlas.routing.ledger import Ledger, Reservation, Work
from kvatlas.routing.miss_causes import MissEvidence, PriorSend, explain
from kvatlas.routing.policies import DEFAULT_POLICY, POLICIES
from kvatlas.routing.pool_targets import PoolTargets
from kvatlas.routing.prefill_watch import PrefillWatch
from kvatlas.routing.prefix_history import SendHistory
from kvatlas.routing.selection import Selection, Selector
from kvatlas.routing.transfers.legs import TransferLegs
from kvatlas.routing.transfers.links import Links
from kvatlas.routing.transfers.planner import TransferPlanner
from kvatlas.routing.transfers.rules import TransferRules
from kvatlas.routing.types import (
    Decision,
    Explanation,
    Rejection,
    RoutingRequest,
    Target,
    TokenizedRequest,
    TransferKind,
)

_EXPIRY_INTERVAL_SECONDS = 1.0


class StartObserver(Protocol):
    """Hears how far the requests that the router has placed have come."""

    def start(self, request_id: int, is_from_events: bool, now: float) -> None:
        """Note a request's first token, or that the events show its prompt."""

    def hand_off(self, request_id: int, now: float) -> None:
        """Note that a request's prefiller has answered."""


@dataclass(slots=True)
class _Routed:
    """A request between its decision and its release."""

    request: TokenizedRequest
    selection: Selection
    reservation: Reservation
    """The reservation on the target that computes the prompt, which the next fields describe."""
    worker_index: WorkerIndex | None
    drops: int
    """How many removals the target's events had shown at the time of the decision."""
    prior: PriorSend | None
    shows_first_token: bool
    legs: TransferLegs | None = None


class Router:
    """Chooses a target for each request, from the index and the load in its ledger."""

    def __init__(
        self,
        index: Index,
        policy: str = DEFAULT_POLICY,
        limits: Limits | None = None,
        transfer_rules: TransferRules | None = None,
    ) -> None:
        self.ledger = Ledger()
        self.observer: StartObserver | None = None
        self.targets: dict[str, Target] = {}
        self.targets_version = 0
        """A number that rises whenever `targets` changes."""
        self._index = index
        limits = limits or Limits()
        self._max_requests = UNLIMITED if limits.queue_seconds else limits.requests_per_target
        self._by_slot: dict[int, Target] = {}
        self._approximate = ApproximateIndex()
        self._conversations = ConversationIndex()
        self._history = SendHistory(self._by_slot, self._index_of)
        self._links = Links()
        self._selector = Selector(
            POLICIES[policy],
            self.ledger,
            self._approximate,
            self._conversations,
            self._max_requests,
            TransferPlanner(POLICIES[policy], transfer_rules or TransferRules(), self._links),
        )
        self._by_worker: dict[str, list[Target]] = {}
        self._pools: dict[str, PoolTargets] = {}
        self._routed: dict[int, _Routed] = {}
        self._watch = PrefillWatch(index)
        self._next_expiry = float("-inf")

    def set_targets(self, targets: Sequence[Target]) -> None:
        """Replace the targets of all workers."""
        by_worker: dict[str, list[Target]] = {}
        for target in targets:
            by_worker.setdefault(target.worker, []).append(target)
        self.remove_workers([worker for worker in self._by_worker if worker not in by_worker])
        for worker, of_worker in by_worker.items():
            self.set_worker_targets(worker, of_worker)
        self._by_worker = by_worker
        self._pools = {}

    def set_worker_targets(self, worker: str, targets: list[Target]) -> None:
        """Replace one worker's targets. Ties go to the worker that was first named here."""
        if self._replace_targets(worker, targets):
            self.ledger.keep_only(self.targets)

    def remove_workers(self, workers: Iterable[str]) -> None:
        has_lost_targets = False
        for worker in workers:
            has_lost_targets |= self._replace_targets(worker, [])
            del self._by_worker[worker]
        if has_lost_targets:
            self.ledger.keep_only(self.targets)

    def report_load(self, target: str, requests: int, now: float) -> None:
        """Take in the requests that a target says it has. A failed scrape reports nothing."""
        if target in self.targets:
            self.ledger.report(target, requests, now)

    def free_places(self, pools: Iterable[str], now: float) -> int:
        """Return how many more requests the targets of these model pools may be given.

        While over half of their places are surely free, the result may be too low, since the
        requests on other pools' targets are then not told apart.
        """
        self._expire(now)
        slots = [self._pool(pool).slots for pool in pools]
        places = self._max_requests * sum(map(len, slots))
        if 2 * self.ledger.total_requests < places:
            return places - self.ledger.total_requests
        requests = self.ledger.requests(np.concatenate(slots))
        return places - int(np.minimum(requests, self._max_requests).sum())

    def eligible_targets(self, request: RoutingRequest) -> list[Target]:
        """Return the targets that may have a request, however full they are."""
        targets: list[Target] = []
        for variant in request.variants:
            pool = self._pool(variant.pool)
            targets += itertools.compress(pool.board.targets, pool.eligible(request).tobytes())
        return targets

    def warmest_targets(self, request: TokenizedRequest) -> tuple[int, frozenset[str]]:
        """Return a request's longest hit, and the names of the targets that have that hit."""
        return self._pool(request.pool).warmest(request)

    def cache_tokens(self, name: str) -> int | None:
        """Return how many tokens a target's tiers can hold, or None if its cache cannot be seen.

        A slower tier counts with what it holds now, since engines do not state its size.
        """
        target = self.targets[name]
        worker_index = self._index_of(target)
        if worker_index is None or target.cache_tokens is None:
            return None
        return target.cache_tokens + worker_index.offloaded_tokens()

    def decide(self, request: RoutingRequest, now: float) -> Decision | Rejection:
        """Choose a target and reserve the load there, so that the next request already sees it."""
        self._expire(now)
        pools = [self._pool(variant.pool) for variant in request.variants]
        selection = self._selector.select(request, pools, now)
        if isinstance(selection, Rejection):
            return selection
        decision = selection.decision
        variant = request.variants[decision.variant]
        if decision.transfer and variant.prompts and self._loses_a_block(decision, variant.tokens):
            variants = [replace(one, may_hand_off=False) for one in request.variants]
            return self.decide(replace(request, variants=variants), now)
        work = selection.work
        if decision.transfer is not None and decision.transfer.kind is TransferKind.PULL:
            # A request that followed this one would not wait for the pull, but compute the prefix.
            work = work._replace(keys=b"")
        reservation = self.ledger.reserve(work, now)
        worker_index = self._index_of(decision.prefill_target)
        drops = 0 if worker_index is None else worker_index.drops()
        prior = self._history.prior_send(variant, decision)
        routed = self._routed[request.id] = _Routed(
            variant, selection, reservation, worker_index, drops, prior, request.shows_first_token
        )
        if decision.transfer is not None:
            self._begin_transfer(request.id, routed, now)
        elif not request.shows_first_token:
            self._watch_for(request.id, routed, decision.target)
        return decision

    def hand_off(self, request_id: int, usage: TokenUsage | None, now: float) -> float:
        """End the first leg of a handoff. `usage` is what the prefiller reported, if it did.

        Return the earliest time at which the prefiller can have finished. That may be long ago,
        since its answer may have been held up on the way.
        """
        routed = self._routed[request_id]
        legs = routed.legs
        assert legs is not None
        legs.prefiller_usage = usage
        finished_at = routed.reservation.reserved_at
        if legs.prefill_seen_at is not None:
            finished_at = legs.prefill_seen_at
        elif self._watch.has(request_id) and _must_bring_events(routed, usage):
            finished_at = now  # An answer that overtakes its prompt's events was not held up.
        if legs.is_on_first_leg:
            legs.hand_off(now)
            if self.observer is not None:
                self.observer.hand_off(request_id, now)
            self._watch.discard(request_id)
            if not routed.shows_first_token:
                self._watch_for(request_id, routed, routed.selection.decision.target)
        return finished_at

    def is_handoff_faulty(self, request_id: int, prompt_tokens: int) -> bool:
        """Tell whether the length that a prefiller has reported makes its handoff a faulty one."""
        return self._loses_a_block(self._routed[request_id].selection.decision, prompt_tokens)

    def first_token(self, request_id: int, now: float, *, is_from_events: bool = False) -> None:
        routed = self._routed[request_id]
        if self.observer is not None:
            self.observer.start(request_id, is_from_events, now)
        self.ledger.end_prefill(routed.reservation, now)
        if routed.legs is not None:
            routed.legs.arrived(now)
        self._watch.discard(request_id)

    def transfer_arrived_at(self, request_id: int) -> float | None:
        """Return when a first token or the events showed the end of a request's transfer."""
        legs = self._routed[request_id].legs
        return None if legs is None else legs.arrived_at

    def transfer_failed(self, request_id: int, now: float) -> None:
        """Count a failed transfer against its targets. The request must still be released."""
        legs = self._routed[request_id].legs
        if legs is not None:
            legs.failed(now)

    def events_arrived(self, target: str, now: float) -> None:
        """End the prefills whose prompts a target's events now show.

        An answer that is not streamed has no first token that could show the end of its prefill.
        """
        for request_id in self._watch.take_shown(target):
            routed = self._routed[request_id]
            if routed.legs is not None and routed.legs.is_on_first_leg:
                routed.legs.prefill_seen_at = now
                self.ledger.end_prefill(routed.reservation, now)
            else:
                self.first_token(request_id, now, is_from_events=True)

    def finish(self, request_id: int, usage: TokenUsage | None, now: float) -> Explanation:
        """End a request that was served. `usage` is what the engine reported, if it did."""
        routed = self._end(request_id)
        decision = routed.selection.decision
        target = decision.prefill_target
        legs = routed.legs
        reported = _reported_hit(routed.request, (legs and legs.prefiller_usage) or usage)
        own_prediction = decision.predicted_tokens
        if legs is not None:
            own_prediction = _judge_transfer(routed, legs, reported, now)
        evicted_meanwhile = False
        if reported is not None and 0 <= reported < own_prediction:
            evicted_meanwhile = self._correct_index(routed, reported, own_prediction)
        if not routed.selection.is_certain and target.name in self.targets:
            self._remember_approximately(routed, reported, now)
        self._remember_computed(routed, now)
        worker_index = routed.worker_index
        block_size = target.block_size if worker_index is None else worker_index.block_size
        evidence = MissEvidence(
            routed.prior, block_size, routed.selection.longest_matched, evicted_meanwhile
        )
        return explain(routed.request, decision, evidence, usage)

    def release(self, request_id: int, now: float) -> None:
        """End an attempt that failed or was abandoned. It does nothing if there is none."""
        if request_id not in self._routed:
            return
        was_prefilled = not self._routed[request_id].reservation.is_prefilling
        routed = self._end(request_id)
        if was_prefilled:
            self._remember_computed(routed, now)

    def served_by_replica(self, work: Work, now: float) -> None:
        """Take in a request that another replica of the gateway has finished."""
        target = self.targets.get(work.target)
        if target is not None and self._view_of(target) is not View.EXACT:
            self._approximate.add(self.ledger.load(target.name).slot, work.keys, None, now)

    def _pool(self, pool: str) -> PoolTargets:
        if pool not in self._pools:
            targets = itertools.chain.from_iterable(self._by_worker.values())
            members = [target for target in targets if pool in target.pools]
            slots = [self.ledger.load(target.name).slot for target in members]
            self._pools[pool] = PoolTargets(members, slots, self._index)
        return self._pools[pool]

    def _replace_targets(self, worker: str, targets: list[Target]) -> bool:
        """Replace a worker's targets, and tell whether any of their names has gone.

        The worker's pools are rebuilt only when a request next needs them.
        """
        before = self._by_worker.get(worker, [])
        self._by_worker[worker] = targets
        if targets == before:
            return False
        self.targets_version += 1
        epochs = {target.name: target.epoch for target in targets}
        for old in before:
            slot = self.ledger.load(old.name).slot
            del self.targets[old.name], self._by_slot[slot]
            if epochs.get(old.name) != old.epoch:
                self._approximate.forget(slot)
                self._conversations.forget(slot)
        old_epochs = {old.name: old.epoch for old in before}
        for target in targets:
            slot = self.ledger.load(target.name).slot
            self.targets[target.name] = self._by_slot[slot] = target
            if old_epochs.get(target.name) != target.epoch:
                self._links.reset(slot)
        for pool in {pool for target in (*before, *targets) for pool in target.pools}:
            self._pools.pop(pool, None)
        return any(old.name not in epochs for old in before)

    def _index_of(self, target: Target) -> WorkerIndex | None:
        if target.has_events and self._index.has_worker(target.name):
            return self._index.worker(target.name)
        return None

    def _view_of(self, target: Target) -> View:
        worker_index = self._index_of(target)
        return View.PARTIAL if worker_index is None else worker_index.view

    def _expire(self, now: float) -> None:
        self._approximate.expire_if_due(now)
        if now >= self._next_expiry:
            self._next_expiry = now + _EXPIRY_INTERVAL_SECONDS
            self.ledger.expire_reports(now)

    def _loses_a_block(self, decision: Decision, prompt_tokens: int) -> bool:
        prefiller = decision.prefill_target
        if prefiller is decision.target or not prefiller.abilities.loses_window_edge:
            return False
        indexes = map(self._index_of, (prefiller, decision.target))
        return any(one is not None and one.is_at_window_edge(prompt_tokens) for one in indexes)

    def _begin_transfer(self, request_id: int, routed: _Routed, now: float) -> None:
        decision = routed.selection.decision
        assert routed.selection.plan is not None
        legs = routed.legs = TransferLegs(
            routed.selection.plan, routed.reservation, self.ledger, self._links, now
        )
        target = decision.prefill_target
        if legs.is_handoff or not routed.shows_first_token:
            self._watch_for(request_id, routed, target)
        hits_last_boundary = 0 < decision.predicted_tokens == routed.request.tokens - 1
        if legs.is_handoff and target.abilities.skips_last_token and hits_last_boundary:
            assert routed.worker_index is not None
            if routed.worker_index.has_recurrent_state:
                shorter = routed.request.prompts[0].pieces(decision.predicted_tokens)[0]
                match = self._index.match_worker(target.name, shorter)
                decision.predicted_tokens = match.cached_tokens

    def _watch_for(self, request_id: int, routed: _Routed, target: Target) -> None:
        if routed.selection.work.keys and self._index_of(target) is not None:
            self._watch.add(request_id, target.name, max(routed.request.prompts, key=len))

    def _end(self, request_id: int) -> _Routed:
        routed = self._routed.pop(request_id)
        self.ledger.release(routed.reservation)
        if routed.legs is not None:
            routed.legs.release()
        self._watch.discard(request_id)
        return routed

    def _correct_index(self, routed: _Routed, reported: int, predicted: int) -> bool:
        """Take a disproved hit out of the index. Tell whether evictions since then explain it."""
        target = routed.selection.decision.prefill_target
        worker_index = routed.worker_index
        if worker_index is None or worker_index is not self._index_of(target):
            return False  # The target has left, or has been subscribed to anew.
        return worker_index.correct(routed.request.prompts[0], reported, predicted, routed.drops)

    def _remember_approximately(self, routed: _Routed, reported: int | None, now: float) -> None:
        cached_blocks = None
        if reported is not None and routed.request.predictable:
            cached_blocks = reported // ROUTING_BLOCK_SIZE
        slot = routed.reservation.load.slot
        for prompt in routed.request.prompts:
            self._approximate.add(slot, routing_keys(prompt), cached_blocks, now)

    def _remember_computed(self, routed: _Routed, now: float) -> None:
        """Note that a target has computed a request's prompt."""
        decision = routed.selection.decision
        conversation = routed.request.conversation
        if conversation is not None:
            if routed.legs is not None and routed.legs.is_handoff:
                self._remember_conversation(conversation, decision.target, now)
            self._remember_conversation(conversation, decision.prefill_target, now)
        if routed.prior is not None:
            slot = routed.reservation.load.slot
            self._history.record(routed.prior, decision.prefill_target, slot, routed.drops)

    def _remember_conversation(
        self, conversation: Conversation, target: Target, now: float
    ) -> None:
        current = self.targets.get(target.name)
        if current is not None and current.epoch == target.epoch:
            self._conversations.add(conversation, target, self.ledger.load(target.name).slot, now)


def _must_bring_events(routed: _Routed, usage: TokenUsage | None) -> bool:
    """Tell whether a prefill has surely filled a new block, which the index will then show."""
    if routed.worker_index is None or usage is None or not routed.selection.is_certain:
        return False
    has_new_block = routed.selection.work.uncached_tokens > routed.worker_index.block_size
    return has_new_block and usage.prompt_tokens == routed.request.tokens


def _judge_transfer(routed: _Routed, legs: TransferLegs, reported: int | None, now: float) -> int:
    """Count a served request's transfer as a success or not.

    Return the part of the prediction that rested on the blocks of the target that was asked.
    """
    assert routed.selection.plan is not None
    if legs.is_handoff:
        legs.succeeded()
        return routed.selection.decision.predicted_tokens
    own_prediction = routed.selection.plan.ranking.predicted_tokens
    # A worker that cannot reach its peer computes the prompt, and only its usage shows that.
    if reported is not None and reported <= own_prediction:
        legs.failed(now)
    else:
        legs.succeeded()
    return own_prediction


def _reported_hit(request: TokenizedRequest, usage: TokenUsage | None) -> int | None:
    """Return the engine's hit, if its token count shows that it saw the one expected prompt."""
    if usage is None or len(request.prompts) != 1 or request.reported_hit == "unknown":
        return None
    return usage.cached_tokens if usage.prompt_tokens == request.tokens else None
