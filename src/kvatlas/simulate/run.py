"""One trace through one fleet under one policy. Every answer is streamed."""

import heapq
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from kvatlas.events.model import Batch
from kvatlas.index import Index
from kvatlas.routing.credit import credit
from kvatlas.routing.policy import Candidate
from kvatlas.routing.router import Router
from kvatlas.scope import Prompt, Scope
from kvatlas.simulate.reuse import assign_tenants
from kvatlas.simulate.settings import SEGMENT, EngineConfig, FleetConfig
from kvatlas.simulate.trace import TraceError, TraceRequest, mean_rate
from kvatlas.simulate.worker import SimulatedSequence, SimulatedWorker, make_cache

MODEL = "simulated"
PERCENTILES = (*range(1, 100), 99.5, 99.9)


@dataclass(frozen=True)
class SimulationResult:
    """Times are in seconds."""

    hit_rate: float
    host_hit_rate: float
    """The part of `hit_rate` that came back from the host."""
    ttft_mean: float
    ttft_p50: float
    ttft_p90: float
    ttft_p99: float
    tpot_mean: float | None
    """Over the requests with more than one output token."""
    load_skew: float
    """The busiest worker's work, over the mean."""
    utilization: float | None
    """The fleet's work, over the time that it had until the last arrival."""
    refused: int
    """Requests that no worker's cache could hold. They count in no other figure."""
    work_seconds: list[float]
    """Of each worker."""
    ttft_percentiles: list[float]
    """At `PERCENTILES`."""


def prompt_of(request: TraceRequest, tenant: int) -> Prompt:
    """Each segment is its id, over and over: all that a cache asks of tokens is if they differ."""
    tokens = np.array(request.segments, np.uint32).repeat(SEGMENT)[: request.input_length]
    return Prompt(tokens, Scope(MODEL, None, str(tenant)))


def simulate(
    requests: list[TraceRequest],
    fleet: FleetConfig,
    engine: EngineConfig,
    policy: str,
    on_request: Callable[[], None] = lambda: None,
) -> SimulationResult:
    """Calls `on_request` as each is over. Raises TraceError if the caches do not suit them."""
    engine = engine.fitted(fleet.layout)
    lengths = [request.input_length + max(request.output_length - 1, 0) for request in requests]
    enough_pages = sum(length // engine.block_size + 4 for length in lengths)
    simulation = _Simulation(fleet, engine, policy, enough_pages, on_request)
    most = simulation.workers[0].cache.max_tokens
    if min(lengths) > most:
        raise TraceError(f"no request fits in {most:,} tokens; raise --cache-tokens")
    rate, tenants = mean_rate(requests), assign_tenants(requests, fleet.tenants)
    stretch = rate / fleet.rate if rate and fleet.rate else 1
    for request, tenant, length in zip(requests, tenants, lengths, strict=True):
        if length <= most:
            prompt = prompt_of(request, tenant)
            simulation.arrive(prompt, length - len(prompt), request.at * stretch)
        else:
            on_request()
    simulation.run_until(math.inf)
    return simulation.outcome(len(requests), requests[-1].at * stretch)


class _Simulation:
    def __init__(
        self,
        fleet: FleetConfig,
        engine: EngineConfig,
        policy: str,
        enough_pages: int,
        on_end: Callable[[], None],
    ) -> None:
        self._on_end = on_end
        self._router, self._index, self._lag = Router(policy), Index(), engine.event_lag
        self.workers = [
            SimulatedWorker(make_cache(fleet, engine, enough_pages), engine)
            for _ in range(fleet.workers)
        ]
        for name in map(str, range(fleet.workers)):
            self._index.add_worker(
                name, model=MODEL, block_size=engine.block_size, engine="kvatlas"
            )
            self._index.worker(name).main.start_empty()
        self._agenda: list[tuple[float, int]] = []
        """A heap of the times at which workers are due, or once were."""
        self._events: deque[tuple[float, int, Batch]] = deque()
        self._published = [0] * fleet.workers
        self._tokens = self._hits = self._host_hits = 0
        self._ttfts: list[float] = []
        self._tpots: list[float] = []

    def arrive(self, prompt: Prompt, decodes: int, now: float) -> None:
        self.run_until(now)
        while self._events and self._events[0][0] <= now:
            _, number, batch = self._events.popleft()
            self._index.worker(str(number)).main.live(batch)
        tokens = len(prompt)
        candidates = [
            Candidate(name, tokens, credit(hit.cached_tokens, hit.loaded) if hit else 0, prompt)
            for name, match in self._index.match(prompt).items()
            for hit in [match.ranks.get(0)]
        ]
        booking = self._router.route(candidates, now).booking
        worker = self.workers[number := int(booking.worker)]
        worker.add(
            SimulatedSequence(prompt=prompt, booking=booking, arrived=now, decodes=decodes), now
        )
        heapq.heappush(self._agenda, (worker.due, number))

    def run_until(self, end: float) -> None:
        while self._agenda and self._agenda[0][0] < end:
            now, number = heapq.heappop(self._agenda)
            if (worker := self.workers[number]).due != now:
                continue
            for sequence in worker.advance():
                self._count(sequence, now)
                self._on_end()
            if worker.due < math.inf:
                heapq.heappush(self._agenda, (worker.due, number))
            # Once the last request is routed, nobody reads the index.
            if (events := worker.cache.take_events()) and end < math.inf:
                batch = Batch(self._published[number], 0, events)
                self._events.append((now + self._lag, number, batch))
                self._published[number] += 1

    def _count(self, sequence: SimulatedSequence, now: float) -> None:
        assert sequence.first_token is not None
        self._tokens += len(sequence.prompt)
        self._hits += sequence.cached_tokens or 0
        self._host_hits += sequence.host_tokens or 0
        self._ttfts.append(sequence.first_token - sequence.arrived)
        if sequence.decodes:
            self._tpots.append((now - sequence.first_token) / sequence.decodes)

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
