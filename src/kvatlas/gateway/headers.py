"""Which headers pass through the gateway, in each direction."""

from collections.abc import Mapping

from kvatlas.fleet.rank_header import RANK_HEADER
from kvatlas.web.http import Headers

_HOP_BY_HOP = frozenset(
    [
        "connection",
        "content-length",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ]
)
# The gateway answers for CORS itself, and without `origin` a worker adds no such headers.
_NOT_FOR_WORKERS = _HOP_BY_HOP | {"accept-encoding", "expect", "host", "http2-settings", "origin"}
_NOT_FOR_CLIENTS = _HOP_BY_HOP | {
    "x-kvatlas-predicted-tokens",
    "x-kvatlas-prefill-worker",
    "x-kvatlas-pulled-from",
    "x-kvatlas-rank",
    "x-kvatlas-worker",
    "x-request-id",
}
TENANT_HEADERS = frozenset(
    [
        "accept",
        "anthropic-beta",
        "anthropic-version",
        "content-type",
        "traceparent",
        "user-agent",
        RANK_HEADER,
    ]
)
"""The only headers of a tenant's that reach a worker. Others could hold a key, or name a cache."""


def headers_for_worker(
    headers: Mapping[str, str], request_id: str, takes_form: bool
) -> dict[str, str]:
    """Return the headers of a client's request that are passed on."""
    kept = {name: value for name, value in headers.items() if name not in _NOT_FOR_WORKERS}
    for name in headers.get("connection", "").lower().split(","):
        kept.pop(name.strip(), None)
    content_type = kept.get("content-type", "").lower()
    # `curl -d` claims to send a URL-encoded form.
    is_form = takes_form and content_type.startswith("multipart/")
    if "json" not in content_type and not is_form:
        kept["content-type"] = "application/json"
    kept["x-request-id"] = request_id
    return kept


def headers_for_client(headers: Headers) -> list[tuple[str, str]]:
    """Return the headers of a worker's answer that are passed on."""
    return [header for header in headers if header[0] not in _NOT_FOR_CLIENTS]
