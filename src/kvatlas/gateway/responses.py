"""Finding the worker that has stored a response.

The gateway chooses each response's id, and writes the worker and rank into it. So any replica can
route a follow-up, with no shared state. For an id that someone else chose, the workers are asked.
A tenant's ids are signed, and it can use no others.
"""

import asyncio
import hashlib
import re
from collections.abc import Sequence

from kvatlas.gateway.fleet import unavailable
from kvatlas.gateway.target import Target
from kvatlas.gateway.visitors import Visitor
from kvatlas.gateway.worker import Worker
from kvatlas.web.http import HttpError

ROUTE = "/v1/responses"
ID = re.compile(r"\w[\w.:-]{0,199}", re.ASCII)

_OURS = re.compile(r"resp_([0-9a-f]{48})_(([0-9a-f]{12})([0-9a-f]{4}))")


def _tag(worker: Worker) -> str:
    return hashlib.sha256(worker.base_url.encode()).hexdigest()[:12]


def new_id(visitor: Visitor, target: Target) -> str:
    place = f"{_tag(target.worker)}{target.rank or 0:04x}"
    return f"resp_{visitor.response_token(place)}_{place}"


def not_found(identity: str) -> HttpError:
    return HttpError(404, f"no worker has the response {identity[:200]!a}", "response_not_found")


async def holder_of(identity: str, workers: Sequence[Worker], visitor: Visitor) -> Target | None:
    """Raises HttpError if the worker is down, or the response is another tenant's."""
    ours = _OURS.fullmatch(identity)
    if not visitor.may_see(*(ours.group(1, 2) if ours else ("", ""))):
        raise not_found(identity)
    for worker in workers:
        if ours and _tag(worker) == ours[3]:
            if not worker.up:
                raise unavailable("the worker that holds this response is down")
            rank = int(ours[4], 16)
            return next((t for t in worker.targets if t.rank == rank), worker.targets[0])
    if not ID.fullmatch(identity):
        return None
    up = [worker for worker in workers if worker.up]
    found = await asyncio.gather(
        *(w.client.has_response(identity, visitor.authorization) for w in up)
    )
    return next((worker.targets[0] for worker, has in zip(up, found, strict=True) if has), None)
