"""Reading an engine's load and hit counts from the text of its Prometheus metrics."""

import functools
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from kvatlas.engines.adapter import MetricNames

_START_TIME = "process_start_time_seconds"
_MAX_VALUE = 1e30
_MAX_REQUESTS = 10_000_000
_CACHED_SERIES = 4096
_MAX_CACHED_BYTES = 4096


class MetricSample(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float


class LoadReport(NamedTuple):
    """What one scrape of a worker's metrics says."""

    requests_by_rank: Counter[int]
    """The running and waiting requests of each data-parallel rank."""
    start_time: float | None
    """When the engine's process started. A new value shows a restart."""
    progress: list[float]
    """Numbers that change while the engine computes. It is empty if the metrics have none."""
    is_asleep: bool
    expired_leases: int = 0
    waiting_by_rank: Counter[int] | None = None
    """The part of the requests that waits in the engine, or None if the metrics do not tell."""


class HitTotals(NamedTuple):
    """The prompt tokens that an engine has looked up in its cache, and those that it has found."""

    queried: int
    hit: int
    in_blocks: bool
    """The counts are rounded to whole blocks."""


def read_samples(text: bytes, names: tuple[str, ...]) -> list[MetricSample]:
    """Return the samples that have one of `names`, leaving out malformed and negative ones.

    An engine's metrics have thousands of lines, so only the wanted lines reach the parser.
    """
    samples = []
    for series, number in _lines_named(names).findall(b"\n" + text):
        parse = _parse_series if len(series) <= _MAX_CACHED_BYTES else _parse_series.__wrapped__
        parsed = parse(series)
        try:
            value = float(number)
        except ValueError:
            continue
        if parsed is not None and 0 <= value < _MAX_VALUE:
            name, labels = parsed
            samples.append(MetricSample(name, labels.copy(), value))
    return samples


def read_load(text: bytes, names: MetricNames) -> LoadReport:
    """Read a worker's load. Each tensor-parallel part of a rank may repeat the rank's gauges."""
    gauges: dict[tuple[int, str], int] = {}
    start_time = None
    progress = []
    is_asleep = False
    awake_name, awake_label, awake_value = names.awake_gauge or (_START_TIME, "", "")
    expired_leases = 0
    others = (awake_name, names.expired_leases or _START_TIME, _START_TIME)
    wanted = (*names.request_gauges, *names.progress_metrics, *others)
    for name, labels, value in read_samples(text, wanted):
        if name == _START_TIME:
            start_time = value
        elif name == awake_name:
            is_asleep |= labels.get(awake_label) == awake_value and value == 0
        elif name == names.expired_leases:
            expired_leases += int(value)
        elif name in names.progress_metrics:
            progress.append(value)
        elif value < _MAX_REQUESTS:
            rank = labels.get(names.rank_label or "", "")
            key = (int(rank) if re.fullmatch("[0-9]{1,4}", rank) else 0, name)
            gauges[key] = max(gauges.get(key, 0), int(value))
    requests = Counter[int]()
    waiting = Counter[int]()
    for (rank_number, name), count in gauges.items():
        requests[rank_number] += count
        if name in names.waiting_gauges:
            waiting[rank_number] += count
    return LoadReport(requests, start_time, progress, is_asleep, expired_leases, waiting or None)


def read_hit_totals(text: bytes, candidates: Iterable[MetricNames]) -> HitTotals | None:
    """Sum the hit counters of any of these engines over all labels. Return None without any."""
    counters = {
        counter.name: (counter, names.counts_blocks)
        for names in candidates
        for counter in names.hit_counters
    }
    samples = read_samples(text, tuple(counters))
    if not samples:
        return None
    queried = hit = 0
    in_blocks = False
    for sample in samples:
        counter, counts_blocks = counters[sample.name]
        queried += counter.queried_tokens * int(sample.value)
        hit += counter.hit_tokens * int(sample.value)
        in_blocks |= counts_blocks
    return HitTotals(queried, hit, in_blocks)


@functools.cache
def _lines_named(names: tuple[str, ...]) -> re.Pattern[bytes]:
    """Return a pattern that finds each sample's name with its labels, and then its value."""
    alternatives = b"|".join(re.escape(name.encode()) for name in names)
    return re.compile(rb"\n((?:%b)(?: *\{[^\r\n]*\}|(?= )))[ \t]*([^\s]+)" % alternatives)


@functools.lru_cache(maxsize=_CACHED_SERIES)
def _parse_series(series: bytes) -> tuple[str, dict[str, str]] | None:
    """Return a sample's name and labels, which every scrape repeats, or None if malformed."""
    # An engine that embeds the index or the cache need not install prometheus_client.
    from prometheus_client.parser import text_string_to_metric_families

    try:
        [family] = text_string_to_metric_families(f"{series.decode()} 0")
        [sample] = family.samples
    except (ValueError, IndexError):
        return None
    return sample.name, sample.labels
