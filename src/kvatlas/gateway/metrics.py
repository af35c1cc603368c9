"""The gateway's metrics. No label's value comes from a client."""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import Counter
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvatlas.engines.usage import Usage
from kvatlas.gateway.canaries import Canaries
from kvatlas.gateway.fleet import Fleet
from kvatlas.gateway.planner import Choice, Planner
from kvatlas.gateway.visitors import Door
from kvatlas.gateway.worker import Worker
from kvatlas.web.http import HttpError
from kvatlas.web.metrics import index_metrics, new_registry


class GatewayMetrics:
    def __init__(
        self, fleet: Fleet, planner: Planner, door: Door, canaries: Canaries | None
    ) -> None:
        self._fleet, self._planner, self._door, self._canaries = fleet, planner, door, canaries
        self.registry = new_registry(self._state)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"kvatlas_{name}", meaning, labels, registry=self.registry)

        self._requests = counter("requests", "Answers from workers", "worker", "route", "status")
        self._refusals = counter("refusals", "Errors of the gateway's own", "code")
        self._failures = counter("worker_failures", "Attempts that got no answer", "worker")
        self._prompt = counter("prompt_tokens", "Prompt tokens, as workers reported", "worker")
        self._predicted = counter("predicted_tokens", "Cached tokens predicted", "worker")
        self._cached = counter("cached_tokens", "Cached tokens, as workers reported", "worker")
        self._predictions = counter(
            "predictions", "Predictions: exact, under, over or unreported", "worker", "outcome"
        )

    def refused(self, error: HttpError) -> None:
        self._refusals.labels(error.code).inc()

    def failed(self, worker: Worker) -> None:
        self._failures.labels(worker.url).inc()

    def answered(self, choice: Choice, route: str, status: int, usage: Usage | None) -> None:
        url, predicted = choice.worker.url, choice.predicted
        self._requests.labels(url, route, status).inc()
        if status != 200:
            return
        prompt, cached, _ = usage or (None, None, None)
        self._prompt.labels(url).inc(max(0, prompt or 0))
        self._predicted.labels(url).inc(predicted)
        outcome = "unreported"
        if cached is not None:
            self._cached.labels(url).inc(max(0, cached))
            outcome = "exact" if predicted == cached else "under" if predicted < cached else "over"
        self._predictions.labels(url, outcome).inc()

    def _state(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"kvatlas_{name}", meaning, labels=["worker"])

        up = gauge("worker_up", "1 if the worker answers")
        requests = gauge("requests_in_flight", "Requests that the worker has from us")
        queued = gauge("queued_tokens", "Prompt tokens of ours that it has yet to compute")
        streams = []
        for worker in self._fleet.workers:
            running, waiting = self._planner.in_flight(worker)
            up.add_metric([worker.url], worker.up)
            requests.add_metric([worker.url], running)
            queued.add_metric([worker.url], waiting)
            streams += [([name], status) for name, (_, status) in worker.streams().items()]
        yield from (up, requests, queued)
        yield from index_metrics(["worker"], streams)

        counts: Tally[tuple[str, str]] = Tally()
        for model, tokenizer in self._planner.tokenizers.items():
            counts.update({(model.id, source): n for source, n in tokenizer.sources.items()})
        tokenized = CounterMetricFamily(
            "kvatlas_tokenized", "Prompts by who tokenized them", labels=["model", "source"]
        )
        for labels, count in counts.items():
            tokenized.add_metric(labels, count)
        yield tokenized
        yield from self._tenancy()

    def _tenancy(self) -> Iterator[Metric]:
        door, canaries = self._door, self._canaries
        if door.tenants is None or canaries is None:
            return
        yield GaugeMetricFamily(
            "kvatlas_tenant_file_ok",
            "0 while its last edit is refused",
            door.tenants.problem is None,
        )
        admitted = CounterMetricFamily(
            "kvatlas_tenant_requests", "Requests let in", labels=["tenant"]
        )
        running = GaugeMetricFamily(
            "kvatlas_tenant_requests_in_flight", "Those not yet answered", labels=["tenant"]
        )
        for name, count in door.admitted.items():
            admitted.add_metric([name], count)
            running.add_metric([name], door.in_flight[name])
        verdicts = GaugeMetricFamily(
            "kvatlas_canaries", "Entries by their canary's verdict", labels=["worker", "verdict"]
        )
        for worker in self._fleet.workers:
            for verdict, count in Tally(
                one["verdict"] for one in canaries.describe(worker)
            ).items():
                verdicts.add_metric([worker.url, verdict], count)
        yield from (admitted, running, verdicts)
