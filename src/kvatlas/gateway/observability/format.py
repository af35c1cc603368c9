"""A request's record as text for a terminal."""

import math
from datetime import UTC, datetime

from kvatlas.gateway.observability.notes import notes_on
from kvatlas.gateway.observability.record import CLIENT_LEFT, RequestRecord
from kvatlas.routing.admission.limits import Priority
from kvatlas.routing.miss_causes import MEANINGS
from kvatlas.routing.types import TransferKind, WorkerScore
from kvatlas.terminal import format_table, printable

_WAYS = {None: "compute locally", TransferKind.PULL: "pull", TransferKind.PREFILL: "remote prefill"}


def format_record(record: RequestRecord) -> str:
    sections = ["\n".join(map(printable, _summary(record)))]
    notes = "\n".join(map(printable, notes_on(record)))
    if record.worker is None:
        sections.append(notes)
    else:
        sections += [_token_counts(record), _cause(record), notes]
        sections += [_scores(record), _estimates(record)]
    return "\n\n".join(filter(None, sections))


def _summary(record: RequestRecord) -> list[str]:
    when = datetime.fromtimestamp(record.time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    subject = [record.route]
    if record.model is not None:
        subject.append(record.model)
    if record.tenant is not None:
        subject.append(f"tenant {record.tenant}")
    if record.priority is not Priority.NORMAL:
        subject.append(f"{record.priority} priority")
    outcome = "the client left" if record.status == CLIENT_LEFT else f"status {record.status}"
    if record.error:
        outcome += f" ({record.error})"
    outcome += f" after {1000 * record.seconds:,.0f} ms"
    if record.first_token_seconds is not None:
        outcome += f", first token at {1000 * record.first_token_seconds:,.0f} ms"
    if record.queue_seconds:
        outcome += f", of which {1000 * record.queue_seconds:,.0f} ms were spent in the queue"
    attempts = [f"tried {one.worker}: {one.outcome}" for one in record.failed_attempts]
    return [
        f"Request {record.request_id} at {when}",
        ", ".join(subject),
        outcome,
        *attempts,
        *_legs(record),
    ]


def _legs(record: RequestRecord) -> list[str]:
    moved = f"{record.transferred_tokens:,} tokens"
    if record.pulled_from is not None:
        return [f"{record.worker} pulled {moved} from {record.pulled_from}"]
    if record.prefill_worker is None:
        return []
    first_leg = f"prefill on {record.prefill_worker}"
    if record.prefill_seconds is not None:
        first_leg += f", which ended at {1000 * record.prefill_seconds:,.0f} ms"
    return [first_leg, f"decode on {record.worker}, which fetched {moved}"]


def _token_counts(record: RequestRecord) -> str:
    counts = {
        "Prompt": record.prompt_tokens,
        "Best hit on offer": record.best_tokens,
        "Predicted": record.predicted_tokens,
        "Reported": record.cached_tokens,
    }
    return format_table(
        [[name, "unknown" if count is None else f"{count:,}"] for name, count in counts.items()]
    )


def _cause(record: RequestRecord) -> str:
    if record.cause is None:
        return "" if record.cached_tokens is None else "Everything that can be cached was a hit."
    heading = f"Cause: {_in_words(record.cause)}. {MEANINGS[record.cause]}"
    rows = [[f"  {_in_words(one)}", f"{n:,} tokens"] for one, n in record.missed_tokens.items()]
    return f"{heading}\n{format_table(rows)}" if rows else heading


def _scores(record: RequestRecord) -> str:
    rows = [["  Worker", "Cached", "Credited", "Requests", "Queued", "View", "Cost"]]
    for score in sorted(record.scores, key=_cost):
        marker = "*" if score.worker == (record.prefill_worker or record.worker) else " "
        counts = score.cached_tokens, score.likely_tokens, score.requests, score.queued_tokens
        cost = "busy" if score.cost is None else f"{score.cost:,.1f}".removesuffix(".0")
        rows.append([f"{marker} {score.worker}", *(f"{n:,}" for n in counts), score.view, cost])
    return format_table(rows)


def _estimates(record: RequestRecord) -> str:
    """Show the cheapest form of each way that was weighed, and mark the way that was taken."""
    taken = record.prefill_worker or record.pulled_from
    rows = [["  Way", "Worker", "Blocks from", "Delay", "Cost"]]
    for estimate in sorted(record.estimates, key=lambda one: one.cost):
        kind = TransferKind.PREFILL if record.prefill_worker else TransferKind.PULL
        marker = "*" if estimate.transfer is (kind if taken else None) else " "
        delay = "unknown" if estimate.seconds is None else f"{1000 * estimate.seconds:,.0f} ms"
        way = f"{marker} {_WAYS[estimate.transfer]}"
        rows.append([way, estimate.worker, estimate.source or "-", delay, f"{estimate.cost:,.0f}"])
    return format_table(rows) if record.estimates else ""


def _cost(score: WorkerScore) -> float:
    return math.inf if score.cost is None else score.cost


def _in_words(name: str) -> str:
    return name.replace("_", " ")
