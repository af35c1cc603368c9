"""Measure what it costs a gateway to watch a large fleet, and to describe that fleet."""

import statistics
import time
import urllib.request

from benchmarks.mock_fleet import MockFleet, count_followed, get_json
from benchmarks.processes import Gateway
from benchmarks.scale.rows import Rows, Settings
from benchmarks.server import WrongAnswerError

IDLE_WORKERS = 512
SCRAPED_WORKERS = 1024

_IDLE_SECONDS = 16
"""This is long enough for every worker to be polled, and every stream checked once."""
_SETTLING_SECONDS = 3
_FETCHES_PER_ROUND = 10


def idle_gateway(settings: Settings) -> Rows:
    with MockFleet(IDLE_WORKERS) as fleet, fleet.gateway() as gateway:
        fleet.wait_until_followed(gateway)
        time.sleep(_SETTLING_SECONDS)
        cores = [_idle_cores(gateway) for _ in range(settings.rounds)]
        _check_watched(gateway, IDLE_WORKERS)
    yield f"An idle gateway with {IDLE_WORKERS} workers", _summary(cores, ".3f", "cores")


def admin_pages(settings: Settings) -> Rows:
    with MockFleet(SCRAPED_WORKERS) as fleet, fleet.gateway() as gateway:
        fleet.wait_until_followed(gateway)
        time.sleep(_SETTLING_SECONDS)
        urls = fleet.worker_urls()
        for path in "/metrics", "/workers":
            costs = [_fetch_milliseconds(gateway, path, urls) for _ in range(settings.rounds)]
            wording = f"The gateway's `{path}` with {SCRAPED_WORKERS:,} workers"
            yield wording, _summary(costs, ".0f", "ms")


def _idle_cores(gateway: Gateway) -> float:
    cpu_before = gateway.cpu_seconds()
    started_at = time.monotonic()
    time.sleep(_IDLE_SECONDS)
    return (gateway.cpu_seconds() - cpu_before) / (time.monotonic() - started_at)


def _check_watched(gateway: Gateway, count: int) -> None:
    """Raise unless the gateway still follows every worker, and has lately read each one's load."""
    ages = [worker["load_report_age_seconds"] for worker in get_json(f"{gateway.admin}/workers")]
    if count_followed(gateway) != count or None in ages or max(ages) > _IDLE_SECONDS:
        raise WrongAnswerError("the idle gateway has not kept watching all of its workers")


def _fetch_milliseconds(gateway: Gateway, path: str, workers: list[str]) -> float:
    """Return the gateway's CPU time for one fetch of a page, which must name every worker."""
    cpu_before = gateway.cpu_seconds()
    for _ in range(_FETCHES_PER_ROUND):
        with urllib.request.urlopen(gateway.admin + path) as response:
            page = response.read()
    seconds = gateway.cpu_seconds() - cpu_before
    if not set(page.decode().split('"')).issuperset(workers):
        raise WrongAnswerError(f"{path} leaves out some workers")
    return 1000 * seconds / _FETCHES_PER_ROUND


def _summary(values: list[float], form: str, unit: str) -> str:
    median = statistics.median(values)
    return f"{median:{form}} {unit} ({min(values):{form}}-{max(values):{form}})"
