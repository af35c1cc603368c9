"""Errors in the shape that OpenAI's clients read."""

from typing import Any

from kvatlas.web.http import HttpError, Response, json_response


def error_body(error: HttpError) -> dict[str, Any]:
    return {
        "error": {
            "message": error.message,
            "type": "server_error" if error.status >= 500 else "invalid_request_error",
            "param": "model" if error.code in ("model_not_found", "model_required") else None,
            "code": error.code,
        }
    }


def error_response(error: HttpError, request_id: str) -> Response:
    headers = [*error.headers, ("x-request-id", request_id)]
    return json_response(error_body(error), error.status, headers)
