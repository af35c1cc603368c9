"""When a request is tried again on another worker.

A request whose worker is busy or dead is retried until the client has been sent a byte, and so is
one that was sent to a worker that cannot take it (`refusals`). An error that is the request's own
is passed on. A request that timed out is not retried, since it would take as long again.
"""

from kvatlas.clients.upstream import UpstreamError, UpstreamFault
from kvatlas.gateway.errors import worker_failed
from kvatlas.routing.types import Rejection
from kvatlas.web.http import HttpError, too_busy

BUSY_STATUSES = (429, 502, 503)
MAX_BUSY_WORKERS = 3
MAX_BROKEN_CONNECTIONS = 2
"""A request that kills its worker must not go on to kill them all."""
MAX_REFUSALS = 3
MAX_FAILED_TRANSFERS = 3


class Retries:
    """The failed attempts of one request."""

    busy_workers: frozenset[str] = frozenset()
    failed_workers: frozenset[str] = frozenset()
    last_error: HttpError | None = None
    """The answer for the client if no attempt follows. It is None if a worker has answered."""
    _broken_connections = 0
    _refusals = 0
    _failed_transfers = 0

    def should_tell(self, rejection: Rejection) -> bool:
        """Tell whether the client is to get the router's rejection, and not an earlier answer.

        A refusal that was the gateway's mistake must not hide that the right worker is only full.
        """
        if rejection.kind == "timed_out":
            return True
        if self._refusals:
            return rejection.kind == "overloaded"
        if self._failed_transfers and rejection.kind == "overloaded":
            return True
        return not (self.busy_workers or self.failed_workers or self._failed_transfers)

    @property
    def may_try_again(self) -> bool:
        return (
            len(self.busy_workers) < MAX_BUSY_WORKERS
            and self._refusals < MAX_REFUSALS
            and self._broken_connections < MAX_BROKEN_CONNECTIONS
            and self._failed_transfers < MAX_FAILED_TRANSFERS
        )

    @property
    def is_last_try_after_transfers(self) -> bool:
        """Whether so many transfers have failed that the next attempt should have none."""
        return self._failed_transfers >= MAX_FAILED_TRANSFERS - 1

    def after_failed_transfer(self, worker_to_avoid: str | None, error: HttpError) -> None:
        self._failed_transfers += 1
        if worker_to_avoid is not None:
            self.failed_workers |= {worker_to_avoid}
        self.last_error = error

    def after_busy_answer(self, worker: str) -> None:
        self.busy_workers |= {worker}
        self.last_error = None

    def after_refusal(self, workers_to_avoid: frozenset[str]) -> None:
        self._refusals += 1
        self.failed_workers |= workers_to_avoid
        self.last_error = None

    def after_failure(self, worker: str, error: UpstreamError) -> None:
        """Count an attempt that got no answer. Raise HttpError if no other worker may be tried."""
        if error.fault is UpstreamFault.EXHAUSTED:
            raise too_busy(f"the gateway {error}")
        if error.fault is UpstreamFault.READ_TIMEOUT:
            raise worker_failed(error)
        if error.fault is UpstreamFault.BROKEN:
            self._broken_connections += 1
        self.failed_workers |= {worker}
        self.last_error = worker_failed(error)
