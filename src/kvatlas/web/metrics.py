"""The `/metrics` response, and the index metrics that several programs export."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from kvatlas.index import Status, View
from kvatlas.web.http import Response

_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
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


class LargeFamily(Metric):
    """A gauge or counter with many series of whole numbers, such as one for each worker.

    `metrics_response` writes it many times faster than prometheus_client writes its own families.
    """

    def __init__(
        self, name: str, meaning: str, kind: str, labels: Sequence[str], values: Sequence[int]
    ) -> None:
        """`labels` has the result of `label_text` for each value."""
        super().__init__(name, meaning, kind)
        self._labels = labels
        self._values = values

    def text(self) -> bytes:
        name = f"{self.name}_total" if self.type == "counter" else self.name
        head = f"# HELP {name} {self.documentation}\n# TYPE {name} {self.type}\n"
        series = zip(self._labels, self._values, strict=True)
        lines = [f"{name}{labels} {int(value)}.0\n" for labels, value in series]
        return (head + "".join(lines)).encode()


@functools.lru_cache(maxsize=1 << 15)
def label_text(names: tuple[str, ...], values: tuple[str, ...]) -> str:
    """Return a series' labels as Prometheus's text format has them."""
    pairs = sorted(zip(names, values, strict=True))
    text = ",".join(f'{name}="{value.translate(_LABEL_ESCAPES)}"' for name, value in pairs)
    return f"{{{text}}}" if text else ""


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
    body = b"".join(map(_family_text, registry.collect()))
    return Response(200, body, [("content-type", content_type)])


def _family_text(family: Metric) -> bytes:
    if isinstance(family, LargeFamily):
        return family.text()
    return generate_latest(_CallbackCollector(lambda: [family]))


def index_metrics(
    names: Sequence[str], streams: Sequence[tuple[Sequence[str], Status]]
) -> Iterator[Metric]:
    """Yield the index's metrics for several event streams.

    `names` are the names of the Prometheus labels. Each entry of `streams` has a stream's values
    for those labels, and its status.
    """
    labels = [label_text(tuple(names), tuple(values)) for values, _ in streams]
    blocks = [status.blocks for _, status in streams]
    exact = [status.view is View.EXACT for _, status in streams]
    counts = [status.counts for _, status in streams]
    yield LargeFamily("kvatlas_index_blocks", "Blocks in the index", "gauge", labels, blocks)
    yield LargeFamily("kvatlas_index_exact", "1 if the view is exact", "gauge", labels, exact)
    for name, meaning in _INDEX_COUNTERS.items():
        values = list(map(operator.attrgetter(name), counts))
        yield LargeFamily(f"kvatlas_index_{name}", meaning, "counter", labels, values)
