import pytest
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from kvatlas.web.metrics import LargeFamily, _CallbackCollector, label_text


@pytest.mark.parametrize(
    ("kind", "family_class"), [("gauge", GaugeMetricFamily), ("counter", CounterMetricFamily)]
)
@pytest.mark.parametrize(
    ("names", "series"),
    [
        (("worker", "route"), {("a", "/v1"): 3, ('"\\\né', ""): True, ("c", "{}"): 0}),
        ((), {(): 7}),
        (("worker",), {}),
    ],
)
def test_a_large_family_is_written_as_prometheus_client_would_write_it(
    kind, family_class, names, series
):
    reference = family_class("kvatlas_x", "Its meaning", labels=names)
    for values, count in series.items():
        reference.add_metric(values, count)
    labels = [label_text(names, values) for values in series]
    family = LargeFamily("kvatlas_x", "Its meaning", kind, labels, list(series.values()))
    assert family.text() == generate_latest(_CallbackCollector(lambda: [reference]))
