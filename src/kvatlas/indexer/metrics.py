"""The indexer's metrics: Dynamo's, under its names so that dashboards carry over, and ours."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from kvatlas.indexer.registry import Registry
from kvatlas.web.metrics import index_metrics, new_registry

_PREFIX = "dynamo_kvindexer"
_BOUNDS = [0.0001 * 2**n for n in range(18)]


class IndexerMetrics:
    """Requests are tallied in plain counters: the client library's locks would slow each query."""

    def __init__(self, workers: Registry) -> None:
        self._workers = workers
        self._tally: Counter[tuple[str, str, int, int]] = Counter()
        self._seconds: dict[str, float] = {}
        self.registry = new_registry(lambda: [*self._traffic(), *self._state()])

    def observe(self, path: str, method: str, status: int, seconds: float) -> None:
        """For routes that exist only, so that callers cannot invent label values."""
        self._tally[path, method, status, bisect_left(_BOUNDS, seconds)] += 1
        self._seconds[path] = self._seconds.get(path, 0.0) + seconds

    def _traffic(self) -> Iterator[Metric]:
        requests: Counter[tuple[str, str]] = Counter()
        errors: Counter[tuple[str, str]] = Counter()
        buckets = {path: [0] * (len(_BOUNDS) + 1) for path in self._seconds}
        for (path, method, status, bucket), count in self._tally.items():
            requests[path, method] += count
            buckets[path][bucket] += count
            if status >= 400:
                errors[path, f"{status // 100}xx"] += count
        for name, meaning, label, counts in [
            ("requests", "HTTP requests", "method", requests),
            ("errors", "HTTP answers of 400 and above", "status_class", errors),
        ]:
            counter = CounterMetricFamily(f"{_PREFIX}_{name}", meaning, labels=["endpoint", label])
            for labels, count in counts.items():
                counter.add_metric(labels, count)
            yield counter
        name = f"{_PREFIX}_request_duration_seconds"
        histogram = HistogramMetricFamily(name, "Time to answer", labels=["endpoint"])
        for path, seconds in self._seconds.items():
            limits = [*map(str, _BOUNDS), "+Inf"]
            pairs = list(zip(limits, accumulate(buckets[path]), strict=True))
            histogram.add_metric([path], pairs, seconds)
        yield histogram

    def _state(self) -> Iterator[Metric]:
        groups = list(self._workers)
        listeners = [(group, one) for group in groups for one in group.listeners.values()]
        instances = {(group.model, group.name, one.instance_id) for group, one in listeners}
        yield GaugeMetricFamily(f"{_PREFIX}_models", "Pairs of model and group", len(groups))
        yield GaugeMetricFamily(f"{_PREFIX}_workers", "Registered instances", len(instances))
        by_status = GaugeMetricFamily(f"{_PREFIX}_listeners", "ZMQ listeners", labels=["status"])
        for status in ("active", "failed", "paused", "pending"):
            by_status.add_metric([status], len(listeners) if status == "active" else 0)
        yield by_status
        yield from index_metrics(
            ["model", "routing_group", "listener"],
            [([g.model, g.name, one.name], g.index.status(one.name)) for g, one in listeners],
        )
