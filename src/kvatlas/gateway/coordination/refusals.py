"""Telling whether a worker's refusal is the request's own, or shows that the gateway was wrong.

The gateway sends a request only to workers that it believes can take it. A refusal may show that
belief to be stale. Its text only raises the suspicion, since a client can put words there. The
worker is then asked again, and its answer decides.
"""

import re
from typing import NamedTuple

from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.models import ModelPool
from kvatlas.fleet.worker import Worker

REFUSAL_STATUSES = (400, 404, 405, 422)
TEXT_BYTES = 4096
"""Only so much of a refusal is read."""

_TOO_LONG = re.compile(
    rb"context length|max_model_len|maximum model length|max_num_tokens|max_seq_len", re.IGNORECASE
)


class Refusal(NamedTuple):
    """A worker's error answer, and how it was asked."""

    status: int
    text: bytes
    worker: Worker
    pool: ModelPool
    rank_offset: int | None
    """The numbering of the rank header that was sent, or None if none was sent."""
    was_expected_to_fit: bool


async def workers_to_avoid(
    refusal: Refusal, pool_ids: list[str], fleet: Fleet
) -> frozenset[str] | None:
    """Return the workers to leave out of another attempt, or None to pass the refusal on.

    `pool_ids` has all pools that serve the request's model. The set is empty if the same worker
    will now take the request.
    """
    worker = refusal.worker
    pool = refusal.pool
    text = refusal.text
    if refusal.rank_offset is not None and b"rank" in text.lower():
        await worker.check_rank_header()
        if worker.rank_header.offset != refusal.rank_offset:
            return frozenset()

    is_too_long = _TOO_LONG.search(text) is not None
    has_shrunk = is_too_long and refusal.was_expected_to_fit
    names_adapter = pool.adapter is not None and pool.adapter.name.encode() in text
    names_model = refusal.status == 404 and pool.name.encode() in text and b"model" in text
    lost_adapter = pool.adapter is not None and refusal.status == 404
    if names_adapter or names_model or lost_adapter or has_shrunk:
        await fleet.poll_now([worker])
        current = fleet.models.by_id(pool.id)
        if current is None or worker not in current.workers_up:
            return frozenset([worker.url])

    # Workers that are like this one would refuse as well, but those of another pool may not.
    pools = [one for one in map(fleet.models.by_id, pool_ids) if one is not None]
    if is_too_long:
        limit = pool.base_model.max_model_len or 0
        alike = [one for one in pools if (one.base_model.max_model_len or 0) <= limit]
    elif refusal.status in (404, 405):
        alike = [one for one in pools if one.engine is pool.engine]
    else:
        return None
    if len(alike) == len(pools):
        return None
    return frozenset(other.url for one in alike for other in one.workers)
