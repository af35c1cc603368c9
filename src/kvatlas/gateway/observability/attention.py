"""What is wrong with a gateway now, and what to do about it. The dashboard starts with this."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from kvatlas.index.worker_index import NO_BATCH_YET
from kvatlas.probing.integrity.tolerance import IntegrityOutcome
from kvatlas.probing.verdict import IsolationOutcome

_Json = Mapping[str, Any]
_NAMED_WORKERS = 3
_RARE_FAILURES = 0.01
_DOCTOR = "`kvatlas doctor --worker URL` names the cause."


class Notice(NamedTuple):
    severity: Literal["error", "warning"]
    title: str
    details: Sequence[str] = ()
    remedy: str = ""


class _Trouble(NamedTuple):
    """A way in which a worker can be in trouble."""

    severity: Literal["error", "warning"]
    label: str
    """This follows a count of workers, and also stands in the table of workers."""
    remedy: str


_LEAKS = _Trouble(
    "error",
    "leaking across tenants",
    "Tenants' requests are kept away from these routes. Upgrade the engine, or remove the proxy "
    "that drops cache_salt. `kvatlas audit URL` reproduces the leak.",
)
_CORRUPT = _Trouble(
    "error",
    "changing answers on cache hits",
    "Cordon the worker, or start the gateway with --integrity-check exclude. "
    "`kvatlas audit URL --check integrity` reproduces the fault.",
)
_STALLED = _Trouble("error", "stalled or asleep", "Resume or restart the worker.")
_DOWN = _Trouble("error", "down", f"Restart or remove the worker. {_DOCTOR}")
_UNPROVEN = _Trouble(
    "warning",
    "not shown to keep tenants apart",
    "Have the engine report its cached tokens, and turn its prefix cache on.",
)
_NO_EVENTS = _Trouble(
    "warning",
    "not publishing KV events",
    f"Hits can only be guessed. Start the engine with --kv-events-config. {_DOCTOR}",
)
_INEXACT = _Trouble(
    "warning",
    "only partly known to the index",
    "Some hits are not predicted. A replay endpoint or a relay lets the gateway catch up.",
)
_WORST_FIRST = (_LEAKS, _CORRUPT, _STALLED, _DOWN, _UNPROVEN, _NO_EVENTS, _INEXACT)


def troubles_of(worker: _Json) -> list[dict[str, Any]]:
    """Return what is wrong with an entry of `/workers`, with the worst first."""
    return [
        {
            "rank": _WORST_FIRST.index(trouble),
            "severity": trouble.severity,
            "label": trouble.label,
            "reason": reason,
        }
        for trouble, reason in _troubles(worker)
    ]


def notices(overview: _Json) -> list[Notice]:
    """Return the notices for an overview whose workers have their `troubles`. Errors come first."""
    found = [
        *_worker_notices(overview["workers"]),
        *(Notice("warning", problem[:1].upper() + problem[1:]) for problem in overview["problems"]),
        *_traffic_notices(overview),
    ]
    return sorted(found, key=lambda notice: notice.severity != "error")


def _troubles(worker: _Json) -> Iterator[tuple[_Trouble, str]]:
    def reasons(checks: str, *verdicts: str) -> Iterator[str]:
        failed = (one for one in worker.get(checks, ()) if one["verdict"] in verdicts)
        return (f"{one['entry']}: {one['reason']}" for one in failed)

    yield from ((_LEAKS, one) for one in reasons("isolation", IsolationOutcome.LEAK))
    corrupt = list(reasons("integrity", IntegrityOutcome.CORRUPT))
    yield from ((_CORRUPT, one) for one in corrupt)
    if not worker["up"]:
        if not corrupt:
            trouble = _STALLED if worker["answers_polls"] else _DOWN
            yield trouble, worker["problem"] or "it has not been asked yet"
        return
    unproven = reasons("isolation", IsolationOutcome.INCONCLUSIVE, IsolationOutcome.UNSUPPORTED)
    yield from ((_UNPROVEN, one) for one in unproven)
    # A worker that has not been used yet has published nothing, which is no trouble.
    inexact = [
        one
        for one in worker["listeners"]
        if one["view"] != "exact" and one["reason"] != NO_BATCH_YET
    ]
    if inexact:
        yield _INEXACT, f"{inexact[0]['view']}: {inexact[0]['reason']}"
    elif not worker["listeners"] and worker["serves_alone"]:
        yield _NO_EVENTS, "it names no endpoint for them"


def _worker_notices(workers: Sequence[_Json]) -> Iterator[Notice]:
    if not workers:
        yield Notice("error", "There are no workers", remedy="Name one with --worker URL.")
    by_rank: dict[int, dict[str, str]] = {}
    for worker in workers:
        for trouble in worker["troubles"]:
            by_rank.setdefault(trouble["rank"], {}).setdefault(worker["url"], trouble["reason"])
    for rank, reasons in sorted(by_rank.items()):
        severity, label, remedy = _WORST_FIRST[rank]
        details = [f"{url}: {reason}" for url, reason in list(reasons.items())[:_NAMED_WORKERS]]
        if len(reasons) > _NAMED_WORKERS:
            details.append(f"The table of workers has {len(reasons) - _NAMED_WORKERS:,} more.")
        verb = "is" if len(reasons) == 1 else "are"
        yield Notice(severity, f"{_count(len(reasons), 'worker')} {verb} {label}", details, remedy)


def _traffic_notices(overview: _Json) -> Iterator[Notice]:
    requests = overview["total"].get("requests", 0)
    failures = [one for one in overview["failures"] if one["failure"] != "client_left"]
    if failed := sum(one["requests"] for one in failures):
        details = [
            f"{one['requests']:,} × {one['failure'].replace('_', ' ')}: {one['meaning']}"  # noqa: RUF001
            for one in failures[:_NAMED_WORKERS]
        ]
        yield Notice(
            "warning" if failed < _RARE_FAILURES * requests else "error",
            f"{failed:,} of {_count(requests, 'request')} failed in the last 15 minutes",
            details,
            "Choose 'Failed' in the list of requests to see them.",
        )
    if waiting := overview["queue"]["requests"]:
        yield Notice(
            "warning",
            f"The queue holds {_count(waiting, 'request')}",
            [f"They have {overview['queue']['tokens']:,} prompt tokens."],
            "If this lasts, add workers.",
        )
    for cause in overview["causes"]:
        if cause["cause"] == "not_reported" and cause["requests"]:
            yield Notice(
                "warning",
                f"{_count(cause['requests'], 'answer')} did not report cached tokens",
                remedy="Start vLLM with --enable-prompt-tokens-details, and SGLang with "
                "--enable-cache-report.",
            )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
