"""The figures of one simulated run, and the sums from which they are made."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from kvatlas.routing.admission.limits import Priority
from kvatlas.routing.types import TransferKind
from kvatlas.simulate.clients import Clients, Turn
from kvatlas.simulate.worker import SimulatedSequence

PERCENTILES = (*range(1, 100), 99.5, 99.9)


@dataclass(frozen=True, kw_only=True)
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
    handoff_share: float
    pull_share: float
    """These two are the shares of the requests that had a handoff, and that had a pull."""
    moved_tokens: int
    throughput: float
    """The answered requests, divided by the time until the last answer."""
    output_tokens_per_second: float
    session_mean: float
    session_p90: float
    session_max: float
    """These three describe the time from a session's first request to its last answer."""
    queue_wait_mean: float
    queue_wait_max: float
    queue_refusals: int
    """The answers of 429. Such a request is sent again, and its TTFT counts from its first try."""
    ttft_p50_by_priority: dict[str, float]


@dataclass
class Tally:
    """Adds up the requests of a run."""

    transfers: Counter[TransferKind] = field(default_factory=Counter)
    queue_waits: list[float] = field(default_factory=list)
    queue_refusals: int = 0
    _tokens: int = 0
    _output_tokens: int = 0
    _hits: int = 0
    _host_hits: int = 0
    _last_answer: float = 0.0
    _ttfts: defaultdict[Priority, list[float]] = field(default_factory=lambda: defaultdict(list))
    _tpots: list[float] = field(default_factory=list)

    def count_answer(self, turn: Turn, sequence: SimulatedSequence, now: float) -> None:
        assert sequence.first_token is not None
        self._tokens += len(sequence.prompt)
        self._output_tokens += sequence.decode_steps + 1
        self._hits += sequence.reported_hit
        self._host_hits += (sequence.first_leg or sequence).host_tokens or 0
        self._last_answer = now
        self._ttfts[turn.priority].append(sequence.first_token - turn.first_sent)
        if sequence.decode_steps:
            self._tpots.append((now - sequence.first_token) / sequence.decode_steps)

    def result(
        self, clients: Clients, requests: int, work: list[float], moved_tokens: int
    ) -> SimulationResult:
        """`requests` is the number in the trace, and `work` has each worker's working time."""
        ttfts = [ttft for of_priority in self._ttfts.values() for ttft in of_priority]
        ttft = dict(zip(PERCENTILES, np.percentile(ttfts, PERCENTILES).tolist(), strict=True))
        return SimulationResult(
            hit_rate=self._hits / self._tokens,
            host_hit_rate=self._host_hits / self._tokens,
            ttft_mean=fmean(ttfts),
            ttft_p50=ttft[50],
            ttft_p90=ttft[90],
            ttft_p99=ttft[99],
            tpot_mean=fmean(self._tpots) if self._tpots else None,
            load_skew=max(work) / fmean(work),
            utilization=fmean(work) / clients.last_sent if clients.last_sent else None,
            refused=requests - len(ttfts),
            work_seconds=work,
            ttft_percentiles=[*ttft.values()],
            handoff_share=self.transfers[TransferKind.PREFILL] / len(ttfts),
            pull_share=self.transfers[TransferKind.PULL] / len(ttfts),
            moved_tokens=moved_tokens,
            throughput=len(ttfts) / self._last_answer,
            output_tokens_per_second=self._output_tokens / self._last_answer,
            session_mean=fmean(clients.session_seconds),
            session_p90=float(np.percentile(clients.session_seconds, 90)),
            session_max=max(clients.session_seconds),
            queue_wait_mean=fmean(self.queue_waits),
            queue_wait_max=max(self.queue_waits),
            queue_refusals=self.queue_refusals,
            ttft_p50_by_priority={
                str(one): float(np.median(self._ttfts[one]))
                for one in Priority
                if one in self._ttfts
            },
        )
