"""Finding the worker that has stored a response of the Responses API.

The gateway chooses each response's id, and writes the worker and rank into it. So any replica can
route a follow-up without shared state. For an id that someone else chose, the workers are asked.
A tenant's ids are signed, and a tenant can use no others.
"""

import asyncio
import hashlib
import re
from collections.abc import Collection
from typing import NamedTuple

from kvatlas.fleet.worker import Worker
from kvatlas.gateway.auth import Caller
from kvatlas.gateway.errors import unavailable
from kvatlas.web.http import HttpError

RESPONSE_ID = re.compile(r"\w[\w.:-]{0,199}", re.ASCII)

_GATEWAY_ID = re.compile(
    r"resp_(?P<token>[0-9a-f]{48})_(?P<location>(?P<worker>[0-9a-f]{12})(?P<rank>[0-9a-f]{4}))"
)


class ResponseHolder(NamedTuple):
    worker: Worker
    target: str
    """The name of the rank that has the response's blocks."""


def new_response_id(caller: Caller, worker: Worker, rank: int | None) -> str:
    location = f"{_worker_tag(worker)}{rank or 0:04x}"
    return f"resp_{caller.new_response_token(location)}_{location}"


def response_not_found(response_id: str) -> HttpError:
    message = f"no worker has the response {response_id[:200]!a}"
    return HttpError(404, message, "response_not_found")


async def find_holder(
    response_id: str, workers: Collection[Worker], caller: Caller
) -> ResponseHolder | None:
    """Return where a response is stored, or None if no worker has it.

    Raise HttpError if its worker is down, or if it is another tenant's response.
    """
    parts = _GATEWAY_ID.fullmatch(response_id)
    token, location = parts.group("token", "location") if parts else ("", "")
    if not caller.may_read_response(token, location):
        raise response_not_found(response_id)
    if parts is not None:
        named = next((one for one in workers if _worker_tag(one) == parts["worker"]), None)
        if named is not None and not named.is_up:
            raise unavailable("the worker that holds this response is down")
        if named is not None:
            return _holder(named, int(parts["rank"], 16))
    if not RESPONSE_ID.fullmatch(response_id):
        return None
    up = [worker for worker in workers if worker.is_up]
    answers = await asyncio.gather(
        *(worker.client.has_response(response_id, caller.authorization) for worker in up)
    )
    return next((_holder(one, 0) for one, has in zip(up, answers, strict=True) if has), None)


def _holder(worker: Worker, rank: int) -> ResponseHolder:
    targets = worker.target_names()
    of_rank = (name for name, number in targets.items() if number == rank)
    return ResponseHolder(worker, next(of_rank, next(iter(targets))))


def _worker_tag(worker: Worker) -> str:
    return hashlib.sha256(worker.base_url.encode()).hexdigest()[:12]
