"""The kinds of failed request. A worker's error text may quote a prompt, so none of it is kept."""

from kvatlas.gateway.observability.record import CLIENT_LEFT, RequestRecord

_MEANINGS = {
    "client_left": "The client closed the connection before the answer was complete.",
    "worker_error": "The worker answered with an error of its own. Its log has the cause.",
    "worker_busy": "The workers answered that they are busy. Add workers, or turn the queue on.",
    "worker_refused": "The worker refused the request, for example as too long or malformed.",
    "worker_failed": "The connection to the worker failed in every attempt.",
    "worker_timeout": "The worker was silent for longer than --worker-timeout.",
    "no_worker": "No worker for the model was up.",
    "too_many_requests": "The fleet was full, or the tenant was at its own limit.",
    "queue_timeout": "The request waited for longer than --queue-seconds. Add workers.",
    "rate_limit_exceeded": "The tenant had used up its quota.",
    "route_not_isolated": "No worker keeps tenants apart on this route.",
    "isolation_unproven": "No worker has yet shown that it keeps tenants apart on this route.",
    "model_not_found": "No worker serves the model that the request names.",
    "transfer_failed": "A handoff failed, and no worker could serve the request without one.",
    "internal_error": "kvatlas has a bug. Its log has the traceback.",
}


def failure_of(record: RequestRecord) -> str | None:
    """Return the gateway's own error code, or else a name for the worker's status."""
    if record.error is not None:
        return record.error
    if record.status == CLIENT_LEFT:
        return "client_left"
    if record.status in (429, 503):
        return "worker_busy"
    if record.status >= 400:
        return "worker_error" if record.status >= 500 else "worker_refused"
    return None


def meaning_of(failure: str) -> str:
    return _MEANINGS.get(failure, "The gateway gave this error, with a message for the client.")
