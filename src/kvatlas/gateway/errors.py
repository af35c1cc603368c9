"""The errors with which the gateway itself answers."""

from kvatlas.clients.upstream import UpstreamError, UpstreamFault
from kvatlas.routing.types import NO_WORKER, Rejection
from kvatlas.web.http import HttpError, too_busy


def unavailable(reason: str = NO_WORKER.message) -> HttpError:
    message = f"{reason}; the gateway's log says why"
    return HttpError(503, message, "no_worker", [("retry-after", "2")])


def rejected(rejection: Rejection) -> HttpError:
    if rejection.kind == "overloaded":
        return too_busy(rejection.message)
    if rejection.kind == "timed_out":
        headers = [("retry-after", str(rejection.retry_seconds))]
        return HttpError(429, rejection.message, "queue_timeout", headers)
    return unavailable(rejection.message)


def worker_failed(error: UpstreamError) -> HttpError:
    if error.fault is UpstreamFault.READ_TIMEOUT:
        return HttpError(504, f"the worker timed out: {error}", "worker_timeout")
    return HttpError(502, f"the worker's connection failed: {error}", "worker_failed")
