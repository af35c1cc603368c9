"""The gateway's Prometheus metrics.

No label takes its value from a client, except the names that a trusted proxy gives its tenants.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvatlas.fleet.fleet import Fleet
from kvatlas.gateway.canaries import Canaries
from kvatlas.gateway.coordination.fronts import Fronts
from kvatlas.gateway.integrity import IntegrityChecks
from kvatlas.gateway.observability.batching import Batcher
from kvatlas.gateway.observability.record import RequestRecord
from kvatlas.routing.admission.admission import Admission
from kvatlas.routing.admission.fair_queue import FairQueue
from kvatlas.routing.admission.limits import Priority
from kvatlas.routing.types import MissCause, TransferKind
from kvatlas.tenants.file import TenantFile
from kvatlas.web.metrics import LargeFamily, index_metrics, label_text, new_registry

if TYPE_CHECKING:  # The Redis client is slow to load.
    from kvatlas.gateway.replicas.sync import ReplicaSync

_BY_DIVERGENCE = "tenant", "model", "kind"
# Each counter has its help text, and then its labels. Counting in a plain dictionary is several
# times cheaper than counting in prometheus_client.
_COUNTERS = {
    "requests": ("Answers from workers", "worker", "route", "status"),
    "refusals": ("Requests that the gateway itself answered with an error", "code"),
    "worker_failures": ("Attempts that got no answer", "worker"),
    "prompt_tokens": ("Prompt tokens, as workers reported them", "worker"),
    "best_tokens": ("Tokens of the longest hit that any worker had", "worker"),
    "predicted_tokens": ("Cached tokens, as the gateway predicted them", "worker"),
    "cached_tokens": ("Cached tokens, as workers reported them", "worker"),
    "predictions": ("Predictions: exact, under, over or unreported", "worker", "outcome"),
    "misses": ("Requests, by the main cause of their miss", "cause"),
    "missed_tokens": ("Prompt tokens that were computed, by cause", "cause"),
    "diverged_requests": ("Requests that diverged from their conversation", *_BY_DIVERGENCE),
    "diverged_tokens": ("Prompt tokens that divergences have cost", *_BY_DIVERGENCE),
    "transfers": ("Attempts with a transfer: served or dropped", "kind", "outcome"),
    "transferred_tokens": ("Tokens that served transfers were expected to move", "kind"),
    "tenant_requests": ("Requests that were admitted", "tenant"),
    "tenant_prompt_tokens": ("Prompt tokens", "tenant"),
    "tenant_cached_tokens": ("Cached tokens", "tenant"),
    "usage_prompt_tokens": ("Prompt tokens in answers' usage, cached or not", "tenant", "model"),
    "usage_cached_tokens": ("Cached prompt tokens in answers' usage", "tenant", "model"),
    "usage_output_tokens": ("Output tokens in answers' usage", "tenant", "model"),
    "estimated_tokens": ("Tokens of answers that gave no usage", "tenant", "model", "kind"),
}
_USUAL_REFUSALS = ("no_worker", "queue_timeout", "rate_limit_exceeded", "too_many_requests")
MAX_NAMED_TENANTS = 10_000
"""Further tenants that proxies name are counted together, as `PROXY/*`."""
_FIRST_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


@dataclass
class GatewayMetrics:
    """Counts requests, and reads the state of the other parts at each scrape."""

    fleet: Fleet
    admission: Admission
    fronts: Fronts
    tenants: TenantFile | None
    canaries: Canaries | None
    integrity: IntegrityChecks
    replica_sync: "ReplicaSync | None"

    def __post_init__(self) -> None:
        self._counts = {name: Counter[tuple[str, ...]]() for name in _COUNTERS}
        for name in "misses", "missed_tokens":  # Starting at 0 makes a first miss show as a rise.
            self._counts[name].update({(cause,): 0 for cause in MissCause})
        self._counts["refusals"].update({(code,): 0 for code in _USUAL_REFUSALS})
        self._served = Batcher(self._sum_served)
        self._workers_at_last_drop: object = None
        self._named_tenants: set[str] = set()
        # The registry calls `_collect`, which flushes the batch, before it reads the histogram.
        self.registry = new_registry(self._collect)
        self._first_token = Histogram(
            "kvatlas_first_token_seconds",
            "Time until a stream's first token, or until an unstreamed answer of at most one token",
            buckets=_FIRST_TOKEN_BUCKETS,
            registry=self.registry,
        )

        self._queue_seconds = Histogram(
            "kvatlas_queue_seconds",
            "Time that requests waited in the queue, also if they then left or were refused",
            ["priority"],
            buckets=_FIRST_TOKEN_BUCKETS,
            registry=self.registry,
        )
        for priority in Priority:
            self._queue_seconds.labels(priority)

    def count_wait(self, record: RequestRecord) -> None:
        self._queue_seconds.labels(record.priority).observe(record.queue_seconds)

    def count_estimated(self, record: RequestRecord) -> None:
        labels = self._tenant_label(record.tenant), record.model or ""
        self._counts["estimated_tokens"][*labels, "prompt"] += record.prompt_tokens or 0
        self._counts["estimated_tokens"][*labels, "output"] += record.output_tokens or 0

    def count_refusal(self, code: str | None) -> None:
        self._counts["refusals"][str(code),] += 1

    def count_admitted(self, tenant: str | None) -> None:
        if tenant is not None:
            self._counts["tenant_requests"][self._tenant_label(tenant),] += 1

    def count_worker_failure(self, worker: str) -> None:
        self._counts["worker_failures"][worker,] += 1

    def count_answer(self, worker: str, record: RequestRecord) -> None:
        self._counts["requests"][worker, record.route, str(record.status)] += 1

    def count_transfer(self, record: RequestRecord, outcome: str) -> None:
        kind = TransferKind.PULL if record.pulled_from else TransferKind.PREFILL
        self._counts["transfers"][kind, outcome] += 1
        if outcome == "served":
            self._counts["transferred_tokens"][kind,] += record.transferred_tokens

    def count_served(self, worker: str, record: RequestRecord) -> None:
        self._served.add((worker, record))

    def _sum_served(self, served: tuple[str, RequestRecord]) -> None:
        worker, record = served
        counts = self._counts
        prompt_tokens = max(record.prompt_tokens or 0, 0)
        cached_tokens = max(record.cached_tokens or 0, 0)
        counts["predictions"][worker, _prediction_outcome(record)] += 1
        counts["prompt_tokens"][worker,] += prompt_tokens
        counts["best_tokens"][worker,] += record.best_tokens
        counts["predicted_tokens"][worker,] += record.predicted_tokens
        counts["cached_tokens"][worker,] += cached_tokens
        tenant = self._tenant_label(record.tenant)
        if tenant:
            counts["tenant_prompt_tokens"][tenant,] += prompt_tokens
            counts["tenant_cached_tokens"][tenant,] += cached_tokens
        if not record.is_usage_estimated:
            labels = tenant, record.model or ""
            counts["usage_prompt_tokens"][labels] += prompt_tokens
            counts["usage_cached_tokens"][labels] += cached_tokens
            counts["usage_output_tokens"][labels] += max(record.output_tokens or 0, 0)
        if record.cause is not None:
            counts["misses"][record.cause,] += 1
        for cause, tokens in record.missed_tokens.items():
            counts["missed_tokens"][cause,] += max(tokens, 0)
        if record.divergence is not None:
            of_divergence = tenant, record.model or "", record.divergence
            counts["diverged_requests"][of_divergence] += 1
            counts["diverged_tokens"][of_divergence] += record.diverged_tokens
        if record.first_token_seconds is not None:
            self._first_token.observe(record.first_token_seconds)

    def _tenant_label(self, tenant: str | None) -> str:
        if tenant is None or "/" not in tenant:
            return tenant or ""
        if len(self._named_tenants) < MAX_NAMED_TENANTS:
            self._named_tenants.add(tenant)
        return tenant if tenant in self._named_tenants else f"{tenant.partition('/')[0]}/*"

    def drop_departed_workers(self) -> None:
        """Drop the series of workers that have left, since pods come under ever new addresses."""
        # The fleet replaces its dictionary once for each change, however many workers leave.
        if self.fleet.workers is not self._workers_at_last_drop:
            self._drop_unknown_workers()

    def _drop_unknown_workers(self) -> None:
        self._workers_at_last_drop = self.fleet.workers
        self._served.flush()
        for name, counts in self._counts.items():
            if _COUNTERS[name][1] == "worker":
                for labels in [labels for labels in counts if labels[0] not in self.fleet.workers]:
                    del counts[labels]

    def _collect(self) -> Iterator[Metric]:
        yield from self._worker_gauges()
        yield from self._request_counters()
        yield self._tokenizer_counter()
        yield from self._queue_gauges()
        yield from self._replica_gauges()
        yield from self._tenant_gauges()

    def _worker_gauges(self) -> Iterator[Metric]:
        workers = self.fleet.workers.values()
        labels = [label_text(("worker",), (worker.url,)) for worker in workers]
        loads = [self.fleet.load_of(worker) for worker in workers]

        def gauge(name: str, meaning: str, values: list[int]) -> Metric:
            return LargeFamily(f"kvatlas_{name}", meaning, "gauge", labels, values)

        yield gauge("worker_up", "1 if the worker is up", [one.is_up for one in workers])
        cordoned: list[int] = [worker.is_cordoned for worker in workers]
        yield gauge("worker_cordoned", "1 if the worker is cordoned", cordoned)
        requests = [load.requests for load in loads]
        yield gauge("requests_in_flight", "Requests from this gateway and its replicas", requests)
        queued = [load.queued_tokens for load in loads]
        yield gauge("queued_tokens", "Prompt tokens that the worker has yet to compute", queued)
        verdicts = Counter[tuple[str, ...]](
            (worker.url, one.verdict)
            for worker in workers
            for one in self.integrity.verdicts(worker)
        )
        meaning = "Integrity checks, by their verdict"
        yield _large_family("integrity_checks", meaning, "gauge", ("worker", "verdict"), verdicts)
        statuses = [
            ((name,), subscription.worker.status())
            for worker in workers
            for name, _, subscription in worker.subscriptions.ranks
        ]
        yield from index_metrics(("worker",), statuses)

    def _request_counters(self) -> Iterator[Metric]:
        self._drop_unknown_workers()  # A request may have ended after its worker had left.
        for name, counts in self._counts.items():
            yield _large_family(name, _COUNTERS[name][0], "counter", _COUNTERS[name][1:], counts)

    def _tokenizer_counter(self) -> Metric:
        family = CounterMetricFamily(
            "kvatlas_tokenized", "Prompts, by who tokenized them", labels=["model", "source"]
        )
        for labels, count in self.fronts.tokenizer_status().counts.items():
            family.add_metric(labels, count)
        return family

    def _queue_gauges(self) -> Iterator[Metric]:
        waiting = FairQueue() if self.admission.queue is None else self.admission.queue.waiting
        requests = GaugeMetricFamily(
            "kvatlas_queue_requests", "Requests in the gateway's queue", labels=["priority"]
        )
        for priority in Priority:
            requests.add_metric([priority], waiting.by_priority[priority])
        yield requests
        yield GaugeMetricFamily(
            "kvatlas_queue_tokens", "Prompt tokens in the gateway's queue", waiting.tokens
        )

    def _replica_gauges(self) -> Iterator[Metric]:
        sync = self.replica_sync
        if sync is None:
            return
        yield GaugeMetricFamily(
            "kvatlas_shared_state_up", "1 while Valkey or Redis is reached", sync.connected
        )
        yield GaugeMetricFamily(
            "kvatlas_replicas", "Replicas that are heard, this one included", len(sync.replicas) + 1
        )

    def _tenant_gauges(self) -> Iterator[Metric]:
        if self.tenants is None or self.canaries is None:
            return
        yield GaugeMetricFamily(
            "kvatlas_tenant_file_ok",
            "0 while the tenant file's last edit is refused",
            self.tenants.problem is None,
        )
        in_flight = GaugeMetricFamily(
            "kvatlas_tenant_requests_in_flight", "Requests not yet answered", labels=["tenant"]
        )
        for name in self.tenants.config.tenants:
            in_flight.add_metric([name], self.admission.in_flight(name))
        yield in_flight
        verdicts = Counter[tuple[str, ...]](
            (url, canary["verdict"])
            for url, worker in self.fleet.workers.items()
            for canary in self.canaries.describe(worker)
        )
        meaning = "Canaries, by their verdict"
        yield _large_family("canaries", meaning, "gauge", ("worker", "verdict"), verdicts)


def _large_family(
    name: str, meaning: str, kind: str, names: tuple[str, ...], counts: Counter[tuple[str, ...]]
) -> Metric:
    """Return a family with a series for each key of `counts`, whose labels have these names."""
    labels = [label_text(names, values) for values in counts]
    return LargeFamily(f"kvatlas_{name}", meaning, kind, labels, list(counts.values()))


def _prediction_outcome(record: RequestRecord) -> str:
    if record.cached_tokens is None:
        return "unreported"
    if record.predicted_tokens == record.cached_tokens:
        return "exact"
    return "under" if record.predicted_tokens < record.cached_tokens else "over"
