"""Running one trace through one simulated fleet under one policy. Every answer is streamed."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from kvatlas.engines import REFERENCE_ENGINE
from kvatlas.events.model import Batch
from kvatlas.index import Index
from kvatlas.routing.admission import NO_TENANT, Admission, Limits
from kvatlas.routing.router import Router
from kvatlas.routing.types import Rejection, RoutingRequest, Target, TokenizedRequest
from kvatlas.scope import Prompt, Scope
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
        self._router = Router(self._index, policy)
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
        self._router.set_targets([Target(name, name, frozenset([MODEL])) for name in names])
        self._request_ids = itertools.count()
        self._due_times: list[tuple[float, int]] = []
        """A heap of the times at which workers are due. An entry may be out of date."""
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
        variants = [TokenizedRequest(MODEL, len(prompt), [prompt])]
        request = RoutingRequest(request_id, variants, shows_first_token=True)
        rejection = self._admission.offer(request_id, NO_TENANT, 0)
        decision = rejection or self._router.decide(request, now)
        if isinstance(decision, Rejection):
            self._end(request_id, now)
            return
        number = int(decision.target.name)
        worker = self.workers[number]
        sequence = SimulatedSequence(
            prompt=prompt, request_id=request_id, arrived=now, decode_steps=decode_steps
        )
        worker.add(sequence, now)
        heapq.heappush(self._due_times, (worker.due, number))

    def run_until(self, end: float) -> None:
        """Advance every worker up to the time `end`."""
        while self._due_times and self._due_times[0][0] < end:
            now, number = heapq.heappop(self._due_times)
            worker = self.workers[number]
            if worker.due != now:
                continue
            for sequence in worker.advance():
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

    def _end(self, request_id: int, now: float) -> None:
        # Simulated events are never lost, so there is nothing for `Router.finish` to correct.
        self._router.release(request_id, now)
        self._admission.release(request_id)
        self._on_end()

    def _count(self, sequence: SimulatedSequence, now: float) -> None:
        assert sequence.first_token is not None
        self._tokens += len(sequence.prompt)
        self._hits += sequence.cached_tokens or 0
        self._host_hits += sequence.host_tokens or 0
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
        )
