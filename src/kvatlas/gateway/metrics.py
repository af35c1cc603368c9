"""The gateway's metrics. No label's value comes from a client."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvatlas.gateway.canaries import Canaries
from kvatlas.gateway.explaining.story import Cause, Story
from kvatlas.gateway.fleet import Fleet
from kvatlas.gateway.planner import Planner
from kvatlas.gateway.visitors import Door
from kvatlas.gateway.worker import Worker
from kvatlas.web.http import HttpError
from kvatlas.web.metrics import index_metrics, new_registry

if TYPE_CHECKING:
    from kvatlas.gateway.sharing import Sharing

_COUNTERS = {
    "requests": ("Answers from workers", "worker", "route", "status"),
    "refusals": ("Errors of the gateway's own", "code"),
    "worker_failures": ("Attempts that got no answer", "worker"),
    "prompt_tokens": ("Prompt tokens, as workers reported", "worker"),
    "best_tokens": ("The longest hits that any worker had", "worker"),
    "predicted_tokens": ("Cached tokens predicted", "worker"),
    "cached_tokens": ("Cached tokens, as workers reported", "worker"),
    "predictions": ("Predictions: exact, under, over or unreported", "worker", "outcome"),
    "misses": ("Requests by the chief cause of their shortfall", "cause"),
    "missed_tokens": ("Prompt tokens that were computed, by cause", "cause"),
    "tenant_requests": ("Requests let in", "tenant"),
    "tenant_prompt_tokens": ("Prompt tokens", "tenant"),
    "tenant_cached_tokens": ("Cached tokens", "tenant"),
}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


class GatewayMetrics:
    def __init__(
        self,
        fleet: Fleet,
        planner: Planner,
        door: Door,
        canaries: Canaries | None,
        sharing: "Sharing | None",
    ) -> None:
        self._fleet, self._planner, self._door, self._canaries = fleet, planner, door, canaries
        self._sharing, self.registry = sharing, new_registry(self._state)
        self._counts = {name: Counter[tuple[str, ...]]() for name in _COUNTERS}
        for name in "misses", "missed_tokens":  # so that a first one shows as a rise
            self._counts[name].update({(cause,): 0 for cause in Cause})
        meaning = "Until a stream's first event, or all of another answer"
        self._first_token = Histogram(
            "kvatlas_first_token_seconds", meaning, buckets=_SECONDS, registry=self.registry
        )

    def refused(self, error: HttpError) -> None:
        self._counts["refusals"][str(error.code),] += 1

    def admitted(self, tenant: str | None) -> None:
        if tenant is not None:
            self._counts["tenant_requests"][tenant,] += 1

    def failed(self, worker: Worker) -> None:
        self._counts["worker_failures"][worker.url,] += 1

    def answered(self, worker: Worker, story: Story) -> None:
        self._counts["requests"][worker.url, story.route, str(story.status)] += 1

    def served(self, worker: Worker, story: Story) -> None:
        counts, url, predicted, cached = (
            self._counts,
            worker.url,
            story.predicted_tokens,
            story.cached_tokens,
        )
        prompt, outcome = max(story.prompt_tokens or 0, 0), "unreported"
        if cached is not None:
            outcome = "exact" if predicted == cached else "under" if predicted < cached else "over"
        counts["predictions"][url, outcome] += 1
        counts["prompt_tokens"][url,] += prompt
        counts["best_tokens"][url,] += story.best_tokens
        counts["predicted_tokens"][url,] += predicted
        counts["cached_tokens"][url,] += max(cached or 0, 0)
        if story.tenant is not None:
            counts["tenant_prompt_tokens"][story.tenant,] += prompt
            counts["tenant_cached_tokens"][story.tenant,] += max(cached or 0, 0)
        if story.cause is not None:
            counts["misses"][story.cause,] += 1
        for cause, tokens in story.missed_tokens.items():
            counts["missed_tokens"][cause,] += max(tokens, 0)
        self._first_token.observe(story.first_token_seconds or 0)

    def prune(self) -> None:
        """Pods come and go under ever new addresses."""
        urls = {worker.url for worker in self._fleet.workers}
        for name, counts in self._counts.items():
            if _COUNTERS[name][1] == "worker":
                for labels in [labels for labels in counts if labels[0] not in urls]:
                    del counts[labels]

    def _totals(self) -> Iterator[Metric]:
        self.prune()
        for name, (meaning, *names) in _COUNTERS.items():
            family = CounterMetricFamily(f"kvatlas_{name}", meaning, labels=names)
            for labels, count in self._counts[name].items():
                family.add_metric(labels, count)
            yield family
        if (sharing := self._sharing) is not None:
            yield GaugeMetricFamily(
                "kvatlas_shared_state_up", "1 while it is reached", sharing.connected
            )
            yield GaugeMetricFamily(
                "kvatlas_replicas", "Those heard, with this one", len(sharing.replicas) + 1
            )

    def _state(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"kvatlas_{name}", meaning, labels=["worker"])

        up = gauge("worker_up", "1 if the worker answers")
        requests = gauge("requests_in_flight", "Requests that the worker has from our replicas")
        queued = gauge("queued_tokens", "Prompt tokens of ours that it has yet to compute")
        streams = []
        for worker in self._fleet.workers:
            running, waiting = self._planner.in_flight(worker)
            up.add_metric([worker.url], worker.up)
            requests.add_metric([worker.url], running)
            queued.add_metric([worker.url], waiting)
            streams += [([name], status) for name, (_, status) in worker.streams().items()]
        yield from (up, requests, queued, *self._totals())
        yield from index_metrics(["worker"], streams)

        counts: Counter[tuple[str, str]] = Counter()
        for model, tokenizer in self._planner.reader.tokenizers.items():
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
        running = GaugeMetricFamily(
            "kvatlas_tenant_requests_in_flight", "Those not yet answered", labels=["tenant"]
        )
        for name in door.tenants.config.tenants:
            running.add_metric([name], door.in_flight[name])
        verdicts = GaugeMetricFamily(
            "kvatlas_canaries", "Entries by their canary's verdict", labels=["worker", "verdict"]
        )
        for worker in self._fleet.workers:
            for verdict, count in Counter(
                one["verdict"] for one in canaries.describe(worker)
            ).items():
                verdicts.add_metric([worker.url, verdict], count)
        yield from (running, verdicts)
