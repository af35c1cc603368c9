"""Telling whether a worker's refusal is the request's own, or shows that the gateway was wrong.

The gateway sends a request only to workers that it believes can take it. A refusal may show that
belief to be stale. Its text only raises the suspicion, since a client can put words there. The
worker is then asked again, and its answer decides.
"""

import re
from typing import NamedTuple

from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.preparation import PreparedRequest
from kvatlas.gateway.tokenize.request_tokenizer import PoolRequest

REFUSAL_STATUSES = (400, 404, 405, 422)

_TOO_LONG = re.compile(
    rb"context length|max_model_len|maximum model length|max_num_tokens|max_seq_len", re.IGNORECASE
)
_TEXT_BYTES = 4096


class Refusal(NamedTuple):
    """A worker's error answer, and how it was asked."""

    status: int
    body: bytes
    worker: Worker
    pool_request: PoolRequest
    rank_offset: int | None
    """The numbering of the rank header that was sent, or None if none was sent."""


async def workers_to_avoid(
    refusal: Refusal, request: PreparedRequest, fleet: Fleet
) -> frozenset[str] | None:
    """Return the workers to leave out of another attempt, or None to pass the refusal on.

    The set is empty if the same worker will now take the request.
    """
    worker = refusal.worker
    pool = refusal.pool_request.pool
    text = refusal.body[:_TEXT_BYTES]
    if refusal.rank_offset is not None and b"rank" in text.lower():
        await worker.check_rank_header()
        if worker.rank_header.offset != refusal.rank_offset:
            return frozenset()

    is_too_long = _TOO_LONG.search(text) is not None
    was_expected_to_fit = refusal.pool_request.longest_prompt and request.fits(refusal.pool_request)
    names_adapter = pool.adapter is not None and pool.adapter.name.encode() in text
    names_model = refusal.status == 404 and pool.name.encode() in text and b"model" in text
    lost_adapter = pool.adapter is not None and refusal.status == 404
    if names_adapter or names_model or lost_adapter or (is_too_long and was_expected_to_fit):
        await fleet.poll_now([worker])
        if worker not in fleet.models.current(pool).workers_up:
            return frozenset([worker.url])

    # Workers that are like this one would refuse as well, but those of another pool may not.
    pools = [fleet.models.current(one.pool) for one in request.by_pool]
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
