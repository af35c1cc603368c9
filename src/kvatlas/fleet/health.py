"""Telling a worker's failure from a request's own.

An error answer never counts against a worker, or any client could take the fleet out. It only makes
the gateway run checks of its own, and their results decide.
"""

import asyncio
import time
from collections.abc import Callable

from kvatlas.clients.engine import EngineClient, EngineError
from kvatlas.fleet.rate_limit import RateLimit

ERRORS_BEFORE_TEST = 5
"""After so many error answers in a row, the worker must pass a test request of the gateway."""

_CHECKS_AT_ONCE = 8
_SECONDS_BETWEEN_CHECKS = 1.0
_HEALTH_PATH = "/health"
_UNHEALTHY_STATUSES = (None, 500, 502, 503)


class Health:
    """The health checks of one worker."""

    def __init__(self, client: EngineClient, prefill_seconds: Callable[[], float]) -> None:
        """`prefill_seconds` tells how long the prefills that are booked on the worker may take."""
        self._client = client
        self._prefill_seconds = prefill_seconds
        self._errors_in_a_row = 0
        self._last_check_failed = False
        self._shared_check: asyncio.Task[EngineError | None] | None = None
        self._shared_checks = RateLimit(_CHECKS_AT_ONCE, _SECONDS_BETWEEN_CHECKS)

    @property
    def needs_attention(self) -> bool:
        """Whether the next poll would do more than the routine check."""
        return self._last_check_failed or self._errors_in_a_row >= ERRORS_BEFORE_TEST

    def after_success(self) -> None:
        self._errors_in_a_row = 0

    async def after_error(self) -> str | None:
        """Check the worker after an error answer, and return the reason if it is dead.

        Requests that fail together share one check. If the worker has been checked very often just
        now, its last check stands, so that failing requests cannot multiply the checks.
        """
        self._errors_in_a_row += 1
        if self._shared_check is None or self._shared_check.done():
            if not self._shared_checks.has_turn_free:
                return None
            self._shared_checks.take_turn()
            self._shared_check = asyncio.create_task(self._check(_HEALTH_PATH))
        error = await asyncio.shield(self._shared_check)
        return None if error is None or error.timed_out else str(error)

    def after_timeout(self) -> None:
        """Have the next poll test the worker, since it has left a request unanswered."""
        self._errors_in_a_row = ERRORS_BEFORE_TEST

    async def at_poll(
        self, model: str, *, ready_path: str | None, has_backup: Callable[[], bool]
    ) -> None:
        """Run the periodic health check, and raise EngineError if the worker must be ejected.

        `ready_path` is the routine check, and `/health` is called if it failed last time. A model's
        last worker is not ejected for failing the test request, so that clients see the engine's
        own errors.
        """
        paths = [ready_path, _HEALTH_PATH if self._last_check_failed else None]
        for path in dict.fromkeys(filter(None, paths)):
            failure = await self._check(path)
            if failure is not None:
                raise failure
        if self._errors_in_a_row < ERRORS_BEFORE_TEST or not has_backup():
            return
        prefill_seconds = self._prefill_seconds()
        started_at = time.monotonic()
        try:
            await self._client.run_model(model)
        except EngineError as error:
            # The test may have queued behind a long prefill, which `ProgressWatch` then judges.
            is_unexcused = error.timed_out and time.monotonic() - started_at > prefill_seconds
            if (is_unexcused or error.status in (500, 502)) and has_backup():
                message = f"it fails the smallest request: {error}"
                raise EngineError(message, timed_out=error.timed_out) from None
        self._errors_in_a_row = 0

    async def _check(self, path: str) -> EngineError | None:
        """Call a health route, and return its error if that shows an unhealthy worker."""
        try:
            await self._client.check_health(path)
        except EngineError as error:
            if error.is_local:
                return None
            self._last_check_failed = error.status in _UNHEALTHY_STATUSES
            return error if self._last_check_failed else None
        self._last_check_failed = False
        return None
