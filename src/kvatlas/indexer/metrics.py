"""This module collects the indexer's metrics.

Dynamo's metrics keep their names, so that its dashboards work. The stream metrics are added.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from kvatlas.indexer.registry import WorkerRegistry
from kvatlas.web.metrics import index_metrics, new_registry

_PREFIX = "dynamo_kvindexer"
_BUCKET_SECONDS = [0.0001 * 2**n for n in range(18)]


class IndexerMetrics:
    """This class counts requests in plain dicts, as prometheus_client's locks slow queries."""

    def __init__(self, workers: WorkerRegistry) -> None:
        self._workers = workers
        self._request_counts: defaultdict[tuple[str, str, int, int], int] = defaultdict(int)
        """Each key is a path, a method, a status and the number of a duration bucket."""
        self._seconds: dict[str, float] = {}
        self.registry = new_registry(
            lambda: [*self._request_counters(), self._durations(), *self._worker_metrics()]
        )

    def observe(self, path: str, method: str, status: int, seconds: float) -> None:
        """Count one request. The route must exist, so that clients cannot invent label values."""
        self._request_counts[path, method, status, bisect_left(_BUCKET_SECONDS, seconds)] += 1
        self._seconds[path] = self._seconds.get(path, 0.0) + seconds

    def _request_counters(self) -> Iterator[Metric]:
        requests: Counter[tuple[str, str]] = Counter()
        errors: Counter[tuple[str, str]] = Counter()
        for (path, method, status, _), count in self._request_counts.items():
            requests[path, method] += count
            if status >= 400:
                errors[path, f"{status // 100}xx"] += count
        yield _counter("requests", "The number of HTTP requests.", "method", requests)
        meaning = "The number of HTTP answers with a status of 400 or above."
        yield _counter("errors", meaning, "status_class", errors)

    def _durations(self) -> Metric:
        buckets = {path: [0] * (len(_BUCKET_SECONDS) + 1) for path in self._seconds}
        for (path, _, _, bucket), count in self._request_counts.items():
            buckets[path][bucket] += count
        name = f"{_PREFIX}_request_duration_seconds"
        histogram = HistogramMetricFamily(name, "The time taken to answer.", labels=["endpoint"])
        limits = [*map(str, _BUCKET_SECONDS), "+Inf"]
        for path, seconds in self._seconds.items():
            cumulative = list(zip(limits, accumulate(buckets[path]), strict=True))
            histogram.add_metric([path], cumulative, seconds)
        return histogram

    def _worker_metrics(self) -> Iterator[Metric]:
        groups = list(self._workers)
        listeners = [(group, listener) for group in groups for listener in group.listeners.values()]
        instances = {
            (group.model, group.name, listener.instance_id) for group, listener in listeners
        }
        yield GaugeMetricFamily(
            f"{_PREFIX}_models", "The number of pairs of a model and a routing group.", len(groups)
        )
        yield GaugeMetricFamily(
            f"{_PREFIX}_workers", "The number of registered instances.", len(instances)
        )
        by_status = GaugeMetricFamily(
            f"{_PREFIX}_listeners", "The number of event listeners.", labels=["status"]
        )
        by_status.add_metric(["active"], len(listeners))
        for status in ("failed", "paused", "pending"):  # Only Dynamo's listeners have these states.
            by_status.add_metric([status], 0)
        yield by_status
        statuses = [
            ([group.model, group.name, listener.name], group.index.status(listener.name))
            for group, listener in listeners
        ]
        yield from index_metrics(["model", "routing_group", "listener"], statuses)


def _counter(name: str, meaning: str, label: str, counts: Counter[tuple[str, str]]) -> Metric:
    counter = CounterMetricFamily(f"{_PREFIX}_{name}", meaning, labels=["endpoint", label])
    for labels, count in counts.items():
        counter.add_metric(labels, count)
    return counter
