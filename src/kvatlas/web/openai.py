"""Error responses and request ids, in the form that OpenAI's clients read."""

import re
import secrets
from typing import Any

from kvatlas.web.http import HttpError, Request, Response, json_response

_REQUEST_ID = re.compile(r"[!-~]{1,128}")


def request_id_of(request: Request) -> str:
    """Return the client's `x-request-id` if it is short, visible ASCII, or else a new id."""
    given = request.headers.get("x-request-id", "")
    return given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(16)


def error_body(error: HttpError) -> dict[str, Any]:
    return {
        "error": {
            "message": error.message,
            "type": "server_error" if error.status >= 500 else "invalid_request_error",
            "param": "model" if error.code in ("model_not_found", "model_required") else None,
            "code": error.code,
        }
    }


def error_response(error: HttpError, request_id: str | None) -> Response:
    """Return the response for an error. It gets a new request id if the request has none."""
    headers = [*error.headers, ("x-request-id", request_id or secrets.token_hex(16))]
    return json_response(error_body(error), error.status, headers)
