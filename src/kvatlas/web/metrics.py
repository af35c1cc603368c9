"""The `/metrics` response, and the index metrics that several programs export."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvatlas.index import Status, View
from kvatlas.web.http import Response

_INDEX_COUNTERS = {
    "batches": "Event batches applied",
    "stored_blocks": "Block references added to the index",
    "removed_blocks": "Block references removed from the index",
    "skipped_blocks": "Stored blocks left out because their parent or scope was unknown",
    "unknown_events": "Events ignored because their type is unknown",
    "malformed_messages": "Messages that could not be read, each treated as a lost batch",
    "gaps": "Gaps in the batches' sequence numbers",
    "unconfirmed_batches": "Batches whose hashes show a scope that they do not state",
    "restarts": "Times that the batches' sequence numbers went backwards",
    "recoveries": "Times that a replay or a dump brought the view up to date",
    "failed_fetches": "Requests for a replay or a dump that failed or timed out",
    "corrected_blocks": "Blocks removed because the engine reported a miss",
}


class _CallbackCollector(Collector):
    def __init__(self, compute: Callable[[], Iterable[Metric]]) -> None:
        self._compute = compute

    def collect(self) -> Iterable[Metric]:
        return self._compute()


def new_registry(compute: Callable[[], Iterable[Metric]]) -> CollectorRegistry:
    """Return a registry of the process's metrics and of what `compute` yields at each scrape."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_CallbackCollector(compute))
    return registry


def metrics_response(registry: CollectorRegistry) -> Response:
    content_type = "text/plain; version=0.0.4; charset=utf-8"
    return Response(200, generate_latest(registry), [("content-type", content_type)])


def index_metrics(
    names: Sequence[str], streams: Sequence[tuple[Sequence[str], Status]]
) -> Iterator[Metric]:
    """Yield the index's metrics for several event streams.

    `names` are the names of the Prometheus labels. Each entry of `streams` has a stream's values
    for those labels, and its status.
    """
    blocks = GaugeMetricFamily("kvatlas_index_blocks", "Blocks in the index", labels=names)
    exact = GaugeMetricFamily("kvatlas_index_exact", "1 if the view is exact", labels=names)
    for labels, status in streams:
        blocks.add_metric(labels, status.blocks)
        exact.add_metric(labels, status.view is View.EXACT)
    yield blocks
    yield exact
    for name, description in _INDEX_COUNTERS.items():
        counter = CounterMetricFamily(f"kvatlas_index_{name}", description, labels=names)
        for labels, status in streams:
            counter.add_metric(labels, getattr(status.counts, name))
        yield counter
