"""Finding the worker that has stored a response.

The gateway chooses each response's id, and writes the worker and rank into it. So any replica can
route a follow-up, with no shared state. For an id that someone else chose, the workers are asked.
"""

import asyncio
import hashlib
import re
import secrets
from collections.abc import Sequence

from kvatlas.gateway.fleet import unavailable
from kvatlas.gateway.target import Target
from kvatlas.gateway.worker import Worker

ROUTE = "/v1/responses"
ID = re.compile(r"\w[\w.:-]{0,199}", re.ASCII)

_OURS = re.compile(r"resp_[0-9a-f]{32}_([0-9a-f]{12})([0-9a-f]{4})")


def _tag(worker: Worker) -> str:
    return hashlib.sha256(worker.base_url.encode()).hexdigest()[:12]


def new_id(target: Target) -> str:
    return f"resp_{secrets.token_hex(16)}_{_tag(target.worker)}{target.rank or 0:04x}"


async def holder_of(
    identity: str, workers: Sequence[Worker], authorization: str | None
) -> Target | None:
    """Raises HttpError if the worker is down."""
    if ours := _OURS.fullmatch(identity):
        for worker in workers:
            if _tag(worker) == ours[1]:
                if not worker.up:
                    raise unavailable("the worker that holds this response is down")
                rank = int(ours[2], 16)
                return next((t for t in worker.targets if t.rank == rank), worker.targets[0])
    if not ID.fullmatch(identity):
        return None
    up = [worker for worker in workers if worker.up]
    found = await asyncio.gather(*(w.client.has_response(identity, authorization) for w in up))
    return next((worker.targets[0] for worker, has in zip(up, found, strict=True) if has), None)
