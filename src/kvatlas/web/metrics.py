"""Prometheus output, and the metrics of an index."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvatlas.index import Status, View
from kvatlas.web.http import Response

_COUNTS = {
    "batches": "Event batches applied",
    "stored_blocks": "Copies of blocks filed",
    "removed_blocks": "Copies of blocks removed",
    "skipped_blocks": "Stored blocks not filed, because their parent or scope was unknown",
    "unknown_events": "Events of unknown types, left out",
    "malformed_messages": "Messages that could not be read, each treated as a lost batch",
    "gaps": "Gaps in the sequence of batches",
    "unconfirmed_batches": "Batches whose hashes show a scope that they do not state",
    "restarts": "Times that the sequence of batches went back",
    "recoveries": "Times that a replay or a dump brought the view up to date",
    "failed_fetches": "Requests for a replay or a dump that failed or timed out",
    "corrected_blocks": "Blocks taken out because the engine reported a miss",
}


class _Computed(Collector):
    def __init__(self, compute: Callable[[], Iterable[Metric]]) -> None:
        self._compute = compute

    def collect(self) -> Iterable[Metric]:
        return self._compute()


def new_registry(compute: Callable[[], Iterable[Metric]]) -> CollectorRegistry:
    """A registry with the process's metrics, and those that `compute` gives at each scrape."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Computed(compute))
    return registry


def metrics_response(registry: CollectorRegistry) -> Response:
    content_type = "text/plain; version=0.0.4; charset=utf-8"
    return Response(200, generate_latest(registry), [("content-type", content_type)])


def index_metrics(
    names: Sequence[str], streams: Sequence[tuple[Sequence[str], Status]]
) -> Iterator[Metric]:
    """`streams` pairs the values of the labels `names` with a stream's status."""
    blocks = GaugeMetricFamily("kvatlas_index_blocks", "Blocks held", labels=names)
    exact = GaugeMetricFamily("kvatlas_index_exact", "1 if the view is exact", labels=names)
    for labels, status in streams:
        blocks.add_metric(labels, status.blocks)
        exact.add_metric(labels, status.view is View.EXACT)
    yield from (blocks, exact)
    for name, meaning in _COUNTS.items():
        counter = CounterMetricFamily(f"kvatlas_index_{name}", meaning, labels=names)
        for labels, status in streams:
            counter.add_metric(labels, getattr(status.counts, name))
        yield counter
