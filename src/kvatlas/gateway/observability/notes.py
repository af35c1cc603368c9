"""Sentences about a request's record, for `kvatlas explain` and the dashboard alike."""

from kvatlas.gateway.observability.failures import meaning_of
from kvatlas.gateway.observability.record import RequestRecord
from kvatlas.routing.divergence.kinds import REMEDIES


def notes_on(record: RequestRecord) -> list[str]:
    """Return what there is to say of a request's failure, its divergence and its worker."""
    notes = [] if record.failure is None else [meaning_of(record.failure)]
    if record.divergence is not None:
        place = f" at {record.diverged_at}" if record.diverged_at else ""
        notes.append(
            f"The prompt diverged from the conversation's last request{place}, which cost "
            f"{record.diverged_tokens:,} tokens."
        )
        notes.append(REMEDIES[record.divergence])
    return notes + _on_the_choice(record)


def _on_the_choice(record: RequestRecord) -> list[str]:
    """Return a sentence on the winner, and one for each reason that kept other workers out."""
    if record.worker is None:
        return []
    sentences = [_why_it_won(record)]
    for left_out in record.left_out:
        reason, count, urls = left_out.reason, left_out.count, left_out.workers
        if count:
            others = f" and {count - len(urls):,} more" if count > len(urls) else ""
            workers = ", ".join(urls) + others if urls else "the others"
            sentences.append(f"Left out: {workers} ({reason}).")
    return sentences


def _why_it_won(record: RequestRecord) -> str:
    name = record.prefill_worker or record.worker
    if record.prefill_worker or record.pulled_from:
        return f"{name} was chosen together with a transfer, as the ways that were weighed show."
    winner = next((score for score in record.scores if score.worker == name), None)
    rivals = [one for one in record.scores if one is not winner and one.cost is not None]
    if winner is None or winner.cost is None or not rivals:
        return f"{name} was the only worker that could take the request."
    rival = min(rivals, key=lambda score: (score.cost, score.requests))
    assert rival.cost is not None
    if rival.cost < winner.cost:
        return f"{name} was the cheapest of the workers that could serve the request by themselves."
    if rival.cost == winner.cost:
        if winner.requests < rival.requests:
            return f"{name} tied on cost with {rival.worker}, and had fewer requests in flight."
        return (
            f"{name} tied with {rival.worker} on cost and on requests in flight, and won because "
            "it had gone longest without a request."
        )
    if winner.likely_tokens > rival.likely_tokens:
        more = winner.likely_tokens - rival.likely_tokens
        return f"{name} had the lowest cost, with {more:,} more tokens cached than the next best."
    return f"{name} had the lowest cost, since it was less busy than the others."
