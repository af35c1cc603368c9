"""The queue in the gateway: when a request leaves it, and which targets it may then go to.

These invariants hold whenever `dispatch` has returned:

- No request has waited for longer than the queue's limit.
- The first request of a flow waits only if none of its targets has room for its priority, or if
  those that have room lack the space for a new conversation.
- No target has more of this gateway's requests than its limit.

The router chooses the worker as a request leaves. It may prefer a warm target whose window is full
to a cold one that has room, just as it would without a queue.
"""

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from kvatlas.api.usage import TokenUsage
from kvatlas.routing.admission.fair_queue import FairQueue, QueuedRequest
from kvatlas.routing.admission.limits import Limits, Priority, TenantLimits
from kvatlas.routing.admission.room import FullTargets, Room
from kvatlas.routing.admission.working_set import FollowUps, Slots, WorkingSets
from kvatlas.routing.prefill import prefill_cost
from kvatlas.routing.router import Router
from kvatlas.routing.selection import routing_keys_of
from kvatlas.routing.types import WORKERS_FULL, Decision, Rejection, RoutingRequest

AGED_SHARE = 0.5
AGED_TURN = 8
"""Once a request has waited for that share of the limit, the oldest gets one turn in so many."""
OVERDUE_SHARE = 0.9
"""After this share of the limit, a new conversation no longer waits for space or for follow-ups."""
FADING_PREFILLS = 2.0
"""An idle prompt stays in the working set for this many times as long as it takes to compute."""
REPORT_INTERVAL_SECONDS = 0.1
"""Targets whose windows hold requests back are asked for their load this often, while it helps."""

_LONGEST_SLEEP_SECONDS = 1.0
_REMEMBERED_RESTRICTIONS = 1024

Outcome = Decision | Rejection


@dataclass(slots=True)
class _EligibleTargets:
    """The targets that the requests with some restrictions may go to."""

    generators: frozenset[str]
    prefillers: frozenset[str]
    """Requests may be handed off if there are any, so both sets must have room."""
    names: list[str]
    slots: Slots
    """These two list the generators, and their slots in the working sets."""

    def have_room(self, full: FullTargets) -> bool:
        """Tell whether a request may go on. Without any target it may, to get its rejection."""
        sets = filter(None, (self.generators, self.prefillers))
        return not any(names <= full.without_room for names in sets)


@dataclass(slots=True)
class _Attempt:
    tenant: TenantLimits
    target: str
    charged_tokens: int
    kept_tokens: int
    """The tokens that are worth keeping for a follow-up."""


class Dispatcher:
    """Runs the queue. It observes the router, which tells it when requests start."""

    def __init__(self, limits: Limits, router: Router) -> None:
        self.waiting = FairQueue()
        self._router = router
        self._seconds = limits.queue_seconds
        self._room = Room(limits.requests_per_target)
        self._working_sets = WorkingSets()
        self._follow_ups = FollowUps()
        self._first_asked: dict[int, float] = {}
        self._attempts: dict[int, _Attempt] = {}
        self._eligible: dict[Hashable, _EligibleTargets] = {}
        self._targets_version = -1
        self._turns_since_aged = 0
        self._next_expiry = -math.inf
        self._too_late = Rejection(
            "timed_out",
            f"no worker had room for this request within the queue's limit of {self._seconds:g} s",
            retry_seconds=math.ceil(min(self._seconds / 10, 30)),
        )
        router.observer = self._room

    def route(self, request: RoutingRequest, tenant: TenantLimits, now: float) -> Outcome | None:
        """Send a request on if nothing waits and a target has room. Otherwise queue it."""
        queued = self.waiting.get(request.id)
        if queued is not None:
            self.waiting.replace(queued, request)
            return None
        variant = request.variants[0]
        if not variant.tokens:  # It computes nothing, so it needs no room.
            return self._router.decide(request, now)
        self._catch_up(now)
        since = self._first_asked.setdefault(request.id, now)
        queued = QueuedRequest(request, tenant, since, routing_keys_of(variant), variant.tokens)
        full = self._full_for(queued)
        may_go = not self.waiting and self._targets_of(queued).have_room(full)
        if may_go and not self._without_space(queued, now):
            outcome = self._try_to_send(queued, full, now)
            if outcome is not None:
                return outcome
        hit, warmest = self._router.warmest_targets(variant)
        if self._follow_ups.is_follow_up(queued.keys, queued.tokens, hit):
            queued.homes = warmest
        self.waiting.add(queued)
        return None

    def dispatch(self, now: float) -> list[tuple[int, Outcome]]:
        """Take out the requests that may go on or have waited too long. Return each with its id."""
        outcomes = []
        self._catch_up(now)
        while self.waiting and (next_out := self._next_to_leave(now)):
            queued, outcome = next_out
            self.waiting.remove(queued)
            outcomes.append((queued.request.id, outcome))
        return outcomes

    def next_dispatch(self, now: float) -> float:
        """Return when `dispatch` is due if nothing else happens, or infinity if nothing waits."""
        oldest = self.waiting.oldest()
        if oldest is None:
            return math.inf
        sleep = min(self._seconds / 16, _LONGEST_SLEEP_SECONDS)
        if any(self._room.unsettled()):
            sleep = min(sleep, REPORT_INTERVAL_SECONDS)
        return min(now + sleep, oldest.since + self._seconds, self._working_sets.next_fading)

    def targets_to_ask(self) -> Iterator[str]:
        """Yield the targets whose next report is awaited, because it may change their room."""
        return self._room.unsettled() if self.waiting else iter(())

    def report(self, target: str, running: int, waiting: int, now: float) -> None:
        """Take in the numbers of requests that a target says it runs, and has in its own queue."""
        self._catch_up(now)
        if target in self._router.targets:
            self._room.report(target, running, waiting, now)
            self._working_sets.set_capacity(target, self._router.cache_tokens(target))

    def end_attempt(self, request_id: int, usage: TokenUsage | None, now: float) -> None:
        attempt = self._attempts.pop(request_id, None)
        if attempt is None:
            return
        self._room.end(request_id, now)
        fades_in = 0.0
        if usage is not None:
            used = attempt.charged_tokens
            if usage.prompt_tokens is not None and usage.cached_tokens is not None:
                used = max(usage.prompt_tokens - usage.cached_tokens, 0)
            used += max(usage.output_tokens or 0, 0)
            self.waiting.charge(attempt.tenant, used - attempt.charged_tokens)
            fades_in = FADING_PREFILLS * self._prefill_seconds(attempt)
        self._working_sets.end(request_id, now + min(fades_in, self._seconds))

    def release(self, request_id: int, now: float) -> None:
        """Take a request out of the queue, or off the target that it has just been given."""
        self._first_asked.pop(request_id, None)
        queued = self.waiting.get(request_id)
        if queued is not None:
            self.waiting.remove(queued)
        self._router.release(request_id, now)
        self.end_attempt(request_id, None, now)

    def _catch_up(self, now: float) -> None:
        """Apply what time and changes to the fleet have brought."""
        self._working_sets.fade(now)
        if now >= self._next_expiry:
            self._next_expiry = now + _LONGEST_SLEEP_SECONDS
            self._room.expire_reports(now)
        router = self._router
        if self._targets_version != router.targets_version:
            self._targets_version = router.targets_version
            self._eligible.clear()
            self._room.keep_only(router.targets)
            self._working_sets.set_targets(
                {one: router.cache_tokens(one) for one in router.targets}
            )

    def _next_to_leave(self, now: float) -> tuple[QueuedRequest, Outcome] | None:
        heads = self.waiting.heads()
        if self._turns_since_aged >= AGED_TURN - 1:
            aged = [one for one in heads if now - one.since >= AGED_SHARE * self._seconds]
            for queued in sorted(aged, key=lambda one: one.since):
                # The highest priority can keep the windows full, so this turn may use the reserve.
                if outcome := self._try_to_send(queued, self._room.full_with_reserve, now):
                    self._turns_since_aged = 0
                    return queued, outcome
        ready = [one for one in heads if self._targets_of(one).have_room(self._full_for(one))]
        for queued in sorted(ready, key=partial(self._place_in_line, now)):
            if outcome := self._try_to_send(queued, self._full_for(queued), now):
                self._turns_since_aged += 1
                return queued, outcome
        oldest = self.waiting.oldest()
        if oldest is not None and now >= oldest.since + self._seconds:
            return oldest, self._too_late
        return None

    def _place_in_line(self, now: float, queued: QueuedRequest) -> tuple[object, ...]:
        """Order the senders, and then each sender's requests.

        Those go by their arrival, unless the caches cannot hold the waiting prompts as well as the
        running ones. Then follow-ups go first, before their conversations are evicted.
        """
        goes_first = self._is_overdue(queued, now)
        if queued.homes and not goes_first:
            free_tokens = self._working_sets.free_tokens(self._targets_of(queued).slots)
            goes_first = self.waiting.tokens > free_tokens
        return self.waiting.rank(queued.tenant), not goes_first, queued.since

    def _try_to_send(self, queued: QueuedRequest, full: FullTargets, now: float) -> Outcome | None:
        targets = self._targets_of(queued)
        if not targets.have_room(full):
            return None
        without_space = self._without_space(queued, now)
        if without_space and targets.generators - without_space <= full.without_room:
            return None
        request = queued.request
        if without_space or full.at_limit:
            request = replace(request, closed_targets=without_space | full.at_limit)
        outcome = self._router.decide(request, now)
        if isinstance(outcome, Decision):
            self._begin_attempt(queued, outcome, now)
        elif outcome is WORKERS_FULL and not request.busy_workers:
            return None  # A request may need a pair of targets, of which only one has room.
        return outcome

    def _without_space(self, queued: QueuedRequest, now: float) -> frozenset[str]:
        """Return the targets on which a request would evict active conversations."""
        targets = self._targets_of(queued)
        # Behind a prefiller, or without its tokens, a follow-up cannot be told from the index.
        if not (queued.keys and targets.names) or targets.prefillers:
            return frozenset()
        if queued.tenant.priority is Priority.HIGH or queued.request.needs_stored_state:
            return frozenset()
        lacking = self._working_sets.lacks_space(targets.slots, queued.keys, queued.tokens)
        if lacking is None or self._is_overdue(queued, now):
            return frozenset()
        names = frozenset(itertools.compress(targets.names, lacking.tobytes()))
        return names - queued.homes

    def _begin_attempt(self, queued: QueuedRequest, decision: Decision, now: float) -> None:
        request = queued.request
        variant = request.variants[decision.variant]
        target = decision.target
        keys = routing_keys_of(variant) if decision.variant else queued.keys
        uncached = max(variant.tokens - decision.predicted_tokens, 0)
        legs = list(dict.fromkeys([decision.prefill_target.name, target.name]))
        brings_events = bool(keys) and target.has_events and uncached > target.block_size
        self._room.send(request.id, legs, request.shows_first_token or brings_events, now)
        self._working_sets.add(request.id, target.name, keys, variant.tokens)
        self._follow_ups.count(keys, decision.best_tokens)
        self.waiting.charge(queued.tenant, uncached)
        kept_tokens = variant.tokens if keys else 0
        self._attempts[request.id] = _Attempt(queued.tenant, target.name, uncached, kept_tokens)

    def _prefill_seconds(self, attempt: _Attempt) -> float:
        """Return how long the target would take to compute a prompt anew, or 0 if unknown."""
        if attempt.target not in self._router.targets:
            return 0.0
        rate = self._router.ledger.load(attempt.target).rate.per_second
        return float(prefill_cost(0, attempt.kept_tokens) / rate) if rate else 0.0

    def _targets_of(self, queued: QueuedRequest) -> _EligibleTargets:
        restrictions = queued.restrictions
        if restrictions not in self._eligible:
            if len(self._eligible) >= _REMEMBERED_RESTRICTIONS:
                self._eligible.clear()
            targets = self._router.eligible_targets(queued.request)
            names = [one.name for one in targets if one.abilities.generates]
            prefillers = []
            if not names:
                names = [one.name for one in targets]
            elif queued.request.variants[0].may_hand_off:
                prefillers = [one.name for one in targets if one.abilities.hands_off]
            self._eligible[restrictions] = _EligibleTargets(
                frozenset(names), frozenset(prefillers), names, self._working_sets.slots_of(names)
            )
        return self._eligible[restrictions]

    def _full_for(self, queued: QueuedRequest) -> FullTargets:
        is_highest = queued.tenant.priority is Priority.HIGH
        return self._room.full_with_reserve if is_highest else self._room.full

    def _is_overdue(self, queued: QueuedRequest, now: float) -> bool:
        return now - queued.since >= OVERDUE_SHARE * self._seconds
