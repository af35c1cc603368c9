"""Running one trace through one simulated fleet under one policy. Every answer is streamed."""

import math
from collections.abc import Callable

import numpy as np

from kvatlas.api.usage import TokenUsage
from kvatlas.fleet.settings import FleetSettings
from kvatlas.index import Index
from kvatlas.routing.admission.admission import Admission
from kvatlas.routing.admission.dispatcher import REPORT_INTERVAL_SECONDS, Dispatcher, Outcome
from kvatlas.routing.admission.limits import Limits, TenantLimits
from kvatlas.routing.router import Router
from kvatlas.routing.transfers.rules import PULL_RULES, REMOTE_PREFILL_RULES, TransferRules
from kvatlas.routing.types import Rejection, RoutingRequest, TokenizedRequest
from kvatlas.scope import Prompt, Scope
from kvatlas.simulate.clients import Clients, Turn, length_of
from kvatlas.simulate.fleet import MODEL, SimulatedFleet
from kvatlas.simulate.requests import TraceError, TraceRequest
from kvatlas.simulate.results import SimulationResult, Tally
from kvatlas.simulate.settings import EngineConfig, FleetConfig
from kvatlas.simulate.worker import SimulatedSequence


def prompt_of(request: TraceRequest, tenant: int) -> Prompt:
    """Make a prompt that repeats each segment's id, since a cache only compares tokens."""
    tokens = np.array(request.segments, np.uint32).repeat(request.segment_tokens)
    return Prompt(tokens[: request.input_length], Scope(MODEL, None, str(tenant)))


def simulate(
    requests: list[TraceRequest],
    fleet: FleetConfig,
    engine: EngineConfig,
    policy: str,
    on_request: Callable[[], None] = lambda: None,
) -> SimulationResult:
    """Run a trace, calling `on_request` as each request ends.

    Raise TraceError if no request fits in the caches.
    """
    return _Simulation(requests, fleet, engine, policy, on_request).run()


class _Simulation:
    """Simulated clients and workers around the gateway's own admission, router and index."""

    def __init__(
        self,
        requests: list[TraceRequest],
        config: FleetConfig,
        engine: EngineConfig,
        policy: str,
        on_end: Callable[[], None],
    ) -> None:
        engine = engine.for_layout(config.layout, requests[0].segment_tokens)
        index = Index()
        limits = Limits(queue_seconds=config.queue_seconds)
        rules = TransferRules(REMOTE_PREFILL_RULES[config.remote_prefill], PULL_RULES[config.pull])
        self._router = Router(index, policy, limits, rules)
        self._admission = Admission(limits, self._router)
        enough_pages = sum(length_of(request) // engine.block_size + 4 for request in requests)
        self._fleet = SimulatedFleet(config, engine, index, self._router, enough_pages)
        max_tokens = self._fleet.workers[0].cache.max_tokens
        self._clients = Clients(requests, config, max_tokens)
        if not self._clients.turns:
            raise TraceError(f"no request fits in {max_tokens:,} tokens; raise --cache-tokens")
        self._on_end = on_end
        self._requests = len(requests)
        self._unrouted = self._clients.turns
        self._in_flight: dict[int, tuple[Turn, Prompt]] = {}
        self._tally = Tally()
        self._next_poll = 0.0
        self._next_early_poll = 0.0

    def run(self) -> SimulationResult:
        for _ in range(self._requests - self._clients.turns):
            self._on_end()
        fleet = self._fleet
        clients = self._clients
        queue = self._admission.queue
        queue_due = math.inf
        while (now := min(clients.next_due, fleet.next_due, queue_due)) < math.inf:
            if now == clients.next_due:
                self._arrive(clients.take_due(), now)
            elif now == fleet.next_due:
                # Once the last request is routed, nothing reads the index.
                for sequence in fleet.advance(publishes_events=self._unrouted > 0):
                    self._answered(sequence, now)
            if queue is not None:
                queue_due = self._run_queue(queue, now)
        work = [worker.work_seconds for worker in fleet.workers]
        return self._tally.result(clients, self._requests, work, fleet.network.moved_tokens)

    def _arrive(self, turn: Turn, now: float) -> None:
        self._fleet.deliver_events(now)
        prompt = prompt_of(turn.request, turn.tenant)
        self._in_flight[turn.number] = turn, prompt
        variant = TokenizedRequest(MODEL, len(prompt), [prompt], may_hand_off=True, may_pull=True)
        request = RoutingRequest(turn.number, [variant], shows_first_token=True)
        tenant = TenantLimits(str(turn.tenant), priority=turn.priority)
        outcome = self._admission.offer(turn.number, tenant, 0) or self._admission.route(
            request, now
        )
        if outcome is not None:
            self._decided(turn.number, outcome, now)

    def _run_queue(self, queue: Dispatcher, now: float) -> float:
        """Poll and dispatch as the gateway would, and return when that is next due."""
        if now >= self._next_poll:
            self._next_poll = now + FleetSettings.poll_seconds
            self._poll(queue, list(self._router.targets), now)
        if not queue.waiting:
            return math.inf
        if now >= self._next_early_poll:
            self._next_early_poll = now + REPORT_INTERVAL_SECONDS
            self._poll(queue, sorted(queue.targets_to_ask()), now)
        self._fleet.deliver_events(now)
        for number, outcome in queue.dispatch(now):
            self._decided(number, outcome, now)
        return max(queue.next_dispatch(now), math.nextafter(now, math.inf))

    def _poll(self, queue: Dispatcher, names: list[str], now: float) -> None:
        for name in names:
            queue.report(name, *self._fleet.workers[int(name)].running_and_waiting(), now)

    def _decided(self, number: int, outcome: Outcome, now: float) -> None:
        turn, prompt = self._in_flight[number]
        self._tally.queue_waits.append(now - turn.last_sent)
        if isinstance(outcome, Rejection):
            del self._in_flight[number]
            self._admission.release(number, now)
            self._tally.queue_refusals += 1
            self._clients.refused(turn, outcome.retry_seconds, now)
            return
        self._unrouted -= 1
        if outcome.transfer is not None:
            self._tally.transfers[outcome.transfer.kind] += 1
        decode_steps = length_of(turn.request) - len(prompt)
        sequence = SimulatedSequence(prompt=prompt, request_id=number, decode_steps=decode_steps)
        self._fleet.send(sequence, outcome, now)

    def _answered(self, sequence: SimulatedSequence, now: float) -> None:
        number = sequence.request_id
        turn, prompt = self._in_flight.pop(number)
        # Simulated events are never lost, so there is nothing for `Router.finish` to correct.
        self._router.release(number, now)
        usage = TokenUsage(len(prompt), sequence.reported_hit, False, sequence.decode_steps + 1)
        self._admission.end_attempt(number, usage, now)
        self._admission.release(number, now)
        self._tally.count_answer(turn, sequence, now)
        self._clients.answered(turn, now)
        self._on_end()
