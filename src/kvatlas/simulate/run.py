"""Running one trace through one simulated fleet under one policy. Every answer is streamed."""

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import numpy as np

from kvatlas.engines import REFERENCE_ENGINE
from kvatlas.events.model import Batch
from kvatlas.index import Index
from kvatlas.routing.admission import NO_TENANT, Admission, Limits
from kvatlas.routing.router import Router
from kvatlas.routing.transfers.rules import PULL_RULES, REMOTE_PREFILL_RULES, TransferRules
from kvatlas.routing.types import (
    Abilities,
    Rejection,
    RoutingRequest,
    Target,
    TokenizedRequest,
    TransferKind,
)
from kvatlas.scope import Prompt, Scope
from kvatlas.simulate.network import Network
from kvatlas.simulate.reuse import assign_tenants
from kvatlas.simulate.settings import SEGMENT_TOKENS, EngineConfig, FleetConfig
from kvatlas.simulate.trace import TraceError, TraceRequest, mean_rate
from kvatlas.simulate.worker import SimulatedSequence, SimulatedWorker, make_cache

MODEL = "simulated"
PERCENTILES = (*range(1, 100), 99.5, 99.9)


@dataclass(frozen=True)
class SimulationResult:
    """The figures of one run. Times are in seconds."""

    hit_rate: float
    host_hit_rate: float
    """The part of `hit_rate` that came back from the host."""
    ttft_mean: float
    ttft_p50: float
    ttft_p90: float
    ttft_p99: float
    tpot_mean: float | None
    """The mean time per output token, over the requests that have more than one."""
    load_skew: float
    """The busiest worker's work, divided by the mean of all workers."""
    utilization: float | None
    """The share of the time until the last arrival that the average worker spent working."""
    refused: int
    """The requests that no worker's cache could hold. They count in no other figure."""
    work_seconds: list[float]
    """The time that each worker spent working."""
    ttft_percentiles: list[float]
    """The time to the first token at each of `PERCENTILES`."""
    handoff_share: float = 0.0
    pull_share: float = 0.0
    """These two are the shares of the requests that had a handoff, and that had a pull."""
    moved_tokens: int = 0


def prompt_of(request: TraceRequest, tenant: int) -> Prompt:
    """Make a prompt that repeats each segment's id, since a cache only compares tokens."""
    tokens = np.array(request.segments, np.uint32).repeat(SEGMENT_TOKENS)[: request.input_length]
    return Prompt(tokens, Scope(MODEL, None, str(tenant)))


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
    engine = engine.for_layout(fleet.layout)
    lengths = [request.input_length + max(request.output_length - 1, 0) for request in requests]
    enough_pages = sum(length // engine.block_size + 4 for length in lengths)
    simulation = _Simulation(fleet, engine, policy, enough_pages, on_request)
    max_tokens = simulation.workers[0].cache.max_tokens
    if min(lengths) > max_tokens:
        raise TraceError(f"no request fits in {max_tokens:,} tokens; raise --cache-tokens")
    rate = mean_rate(requests)
    tenants = assign_tenants(requests, fleet.tenants)
    stretch = rate / fleet.rate if rate and fleet.rate else 1
    for request, tenant, length in zip(requests, tenants, lengths, strict=True):
        if length <= max_tokens:
            prompt = prompt_of(request, tenant)
            simulation.arrive(prompt, length - len(prompt), request.arrival * stretch)
        else:
            on_request()
    simulation.run_until(math.inf)
    return simulation.outcome(len(requests), requests[-1].arrival * stretch)


def _abilities_of(number: int, fleet: FleetConfig) -> Abilities:
    """Return what a worker can do. The first workers are the prefillers."""
    is_prefiller = number < fleet.prefill_workers
    has_peers = fleet.pull != "never"
    return Abilities(
        generates=not is_prefiller,
        hands_off=is_prefiller,
        takes_handoffs=fleet.prefill_workers > 0 and not is_prefiller,
        pulls=has_peers,
        is_source=has_peers,
    )


class _Simulation:
    """A fleet of simulated workers behind the gateway's own admission, router and index."""

    def __init__(
        self,
        fleet: FleetConfig,
        engine: EngineConfig,
        policy: str,
        enough_pages: int,
        on_end: Callable[[], None],
    ) -> None:
        self._on_end = on_end
        self._event_lag = engine.event_lag
        self._index = Index()
        self._admission = Admission(Limits())
        rules = TransferRules(REMOTE_PREFILL_RULES[fleet.remote_prefill], PULL_RULES[fleet.pull])
        self._router = Router(self._index, policy, transfer_rules=rules)
        self._network = Network(fleet, engine)
        self.workers = [
            SimulatedWorker(
                make_cache(fleet, engine, enough_pages), engine, self._router.first_token
            )
            for _ in range(fleet.workers)
        ]
        names = [str(number) for number in range(fleet.workers)]
        for name in names:
            self._index.add_worker(
                name, model=MODEL, block_size=engine.block_size, engine=REFERENCE_ENGINE.name
            )
            self._index.worker(name).start_empty()
        self._router.set_targets(
            [
                Target(name, name, frozenset([MODEL]), abilities=_abilities_of(int(name), fleet))
                for name in names
            ]
        )
        self._request_ids = itertools.count()
        self._due_times: list[tuple[float, int]] = []
        """A heap of the times at which workers are due. An entry may be out of date."""
        self._transfer_ends: list[tuple[float, int, Callable[[float], None]]] = []
        """A heap of the transfers under way: when each ends, its request, and what follows."""
        self._second_legs: dict[int, tuple[int, SimulatedSequence]] = {}
        """For each request that is on a prefiller, its decoder and its sequence there."""
        self._transfers = Counter[TransferKind]()
        self._event_batches: deque[tuple[float, int, Batch]] = deque()
        """The batches on their way to the index, each with its time of arrival and its worker."""
        self._next_seq = [0] * fleet.workers
        self._tokens = self._hits = self._host_hits = 0
        self._ttfts: list[float] = []
        self._tpots: list[float] = []

    def arrive(self, prompt: Prompt, decode_steps: int, now: float) -> None:
        """Route a request that arrives at the time `now`, and hand it to its worker."""
        self.run_until(now)
        while self._event_batches and self._event_batches[0][0] <= now:
            _, number, batch = self._event_batches.popleft()
            self._index.worker(str(number)).apply(batch)
        request_id = next(self._request_ids)
        variants = [
            TokenizedRequest(MODEL, len(prompt), [prompt], may_hand_off=True, may_pull=True)
        ]
        request = RoutingRequest(request_id, variants, shows_first_token=True)
        rejection = self._admission.offer(request_id, NO_TENANT, 0)
        decision = rejection or self._router.decide(request, now)
        if isinstance(decision, Rejection):
            self._end(request_id, now)
            return
        number = int(decision.target.name)
        sequence = SimulatedSequence(
            prompt=prompt, request_id=request_id, arrived=now, decode_steps=decode_steps
        )
        transfer = decision.transfer
        if transfer is None:
            self._add(number, sequence, now)
            return
        self._transfers[transfer.kind] += 1
        source = int(transfer.source.name)
        if transfer.kind is TransferKind.PULL:
            sequence.loadable = self.workers[source].cache.probe(prompt)
            self._transfer(source, number, sequence, now)
        else:
            sequence.loadable = len(prompt)
            sequence.first_leg = SimulatedSequence(
                prompt=prompt, request_id=request_id, arrived=now, decode_steps=0, is_first_leg=True
            )
            self._second_legs[request_id] = number, sequence
            self._add(source, sequence.first_leg, now)

    def run_until(self, end: float) -> None:
        """Advance every worker and every transfer up to the time `end`."""
        while True:
            worker_due = self._due_times[0][0] if self._due_times else math.inf
            if self._transfer_ends and self._transfer_ends[0][0] < min(worker_due, end):
                now, _, on_end = heapq.heappop(self._transfer_ends)
                on_end(now)
                continue
            if worker_due >= end:
                return
            now, number = heapq.heappop(self._due_times)
            worker = self.workers[number]
            if worker.due != now:
                continue
            for sequence in worker.advance():
                if sequence.is_first_leg:
                    self._router.hand_off(sequence.request_id, None, now)
                    self._transfer(number, *self._second_legs.pop(sequence.request_id), now)
                else:
                    self._count(sequence, now)
                    self._end(sequence.request_id, now)
            if worker.due < math.inf:
                heapq.heappush(self._due_times, (worker.due, number))
            events = worker.cache.take_events()
            # Once the last request is routed, nothing reads the index.
            if events and end < math.inf:
                batch = Batch(self._next_seq[number], 0, events)
                self._event_batches.append((now + self._event_lag, number, batch))
                self._next_seq[number] += 1

    def _add(self, number: int, sequence: SimulatedSequence, now: float) -> None:
        self.workers[number].add(sequence, now)
        heapq.heappush(self._due_times, (self.workers[number].due, number))

    def _transfer(
        self, sender: int, receiver: int, sequence: SimulatedSequence, now: float
    ) -> None:
        """Move the tokens that the receiver lacks. The sequence joins its queue after that."""
        lacking = max(sequence.loadable - self.workers[receiver].cache.probe(sequence.prompt), 0)
        ends_at = self._network.transfer(sender, receiver, lacking, now)
        on_end: Callable[[float], None] = partial(self._end_transfer, sender, receiver, sequence)
        heapq.heappush(self._transfer_ends, (ends_at, sequence.request_id, on_end))

    def _end_transfer(
        self, sender: int, receiver: int, sequence: SimulatedSequence, now: float
    ) -> None:
        self._add(receiver, sequence, now)
        if sequence.first_leg is not None:
            prefiller = self.workers[sender]
            prefiller.unpin(sequence.first_leg, now)
            if prefiller.due < math.inf:
                heapq.heappush(self._due_times, (prefiller.due, sender))

    def _end(self, request_id: int, now: float) -> None:
        # Simulated events are never lost, so there is nothing for `Router.finish` to correct.
        self._router.release(request_id, now)
        self._admission.release(request_id)
        self._on_end()

    def _count(self, sequence: SimulatedSequence, now: float) -> None:
        assert sequence.first_token is not None
        self._tokens += len(sequence.prompt)
        self._hits += sequence.reported_hit
        self._host_hits += (sequence.first_leg or sequence).host_tokens or 0
        self._ttfts.append(sequence.first_token - sequence.arrived)
        if sequence.decode_steps:
            self._tpots.append((now - sequence.first_token) / sequence.decode_steps)

    def outcome(self, requests: int, seconds: float) -> SimulationResult:
        work = [worker.work_seconds for worker in self.workers]
        ttft = dict(zip(PERCENTILES, np.percentile(self._ttfts, PERCENTILES).tolist(), strict=True))
        return SimulationResult(
            hit_rate=self._hits / self._tokens,
            host_hit_rate=self._host_hits / self._tokens,
            ttft_mean=fmean(self._ttfts),
            ttft_p50=ttft[50],
            ttft_p90=ttft[90],
            ttft_p99=ttft[99],
            tpot_mean=fmean(self._tpots) if self._tpots else None,
            load_skew=max(work) / fmean(work),
            utilization=fmean(work) / seconds if seconds else None,
            refused=requests - len(self._ttfts),
            work_seconds=work,
            ttft_percentiles=[*ttft.values()],
            handoff_share=self._transfers[TransferKind.PREFILL] / len(self._ttfts),
            pull_share=self._transfers[TransferKind.PULL] / len(self._ttfts),
            moved_tokens=self._network.moved_tokens,
        )
