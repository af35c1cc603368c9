"""The ids of the responses that workers store for the Responses API.

The gateway chooses each response's id, and writes the worker and rank into it. So any replica can
route a follow-up without shared state. A tenant's ids are signed, and a tenant can use no others.
"""

import hashlib
import re

from kvatlas.gateway.auth import Caller
from kvatlas.gateway.coordination.interface import StoredResponse
from kvatlas.web.http import HttpError

RESPONSE_ID = re.compile(r"\w[\w.:-]{0,199}", re.ASCII)
GATEWAY_ID = re.compile(
    r"resp_(?P<token>[0-9a-f]{48})_(?P<location>(?P<worker>[0-9a-f]{12})(?P<rank>[0-9a-f]{4}))"
)


def worker_tag(base_url: str) -> str:
    return hashlib.sha256(base_url.encode()).hexdigest()[:12]


def new_response_id(caller: Caller, base_url: str, rank: int | None) -> str:
    location = f"{worker_tag(base_url)}{rank or 0:04x}"
    return f"resp_{caller.new_response_token(location)}_{location}"


def readable_response(response_id: str, caller: Caller) -> StoredResponse:
    """Return the response that an id names. Raise HttpError if it may be another tenant's."""
    parts = GATEWAY_ID.fullmatch(response_id)
    token, location = parts.group("token", "location") if parts else ("", "")
    if not caller.may_read_response(token, location):
        raise response_not_found(response_id)
    return StoredResponse(response_id, caller.authorization)


def response_not_found(response_id: str) -> HttpError:
    message = f"no worker has the response {response_id[:200]!a}"
    return HttpError(404, message, "response_not_found")
