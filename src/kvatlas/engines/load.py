"""How busy an engine says it is, and since when it has run, in its metrics."""

import re
from collections import Counter

_GAUGES = re.compile(
    rb"^(?:vllm:num_requests_(running|waiting)|sglang[:_]num_(running|queue)_reqs)"
    rb"(?:\{(.*)\})? ([0-9]{1,7})(?:\.[0-9]*)?(?:\s|$)",
    re.MULTILINE,
)
_RANK = re.compile(rb'\b(?:engine|dp_rank)="([0-9]{1,4})"')
_START = re.compile(rb"^process_start_time_seconds \S+", re.MULTILINE)


def start_time(metrics: bytes) -> bytes | None:
    return found[0] if (found := _START.search(metrics)) else None


def requests_by_rank(metrics: bytes) -> Counter[int]:
    """Running and waiting. Each of a rank's tensor-parallel parts may repeat its figures."""
    gauges: dict[tuple[int, bytes], int] = {}
    for *names, labels, value in _GAUGES.findall(metrics):
        key = int(rank[1]) if (rank := _RANK.search(labels)) else 0, b"".join(names)
        gauges[key] = max(gauges.get(key, 0), int(value))
    requests = Counter[int]()
    for (number, _), count in gauges.items():
        requests[number] += count
    return requests
