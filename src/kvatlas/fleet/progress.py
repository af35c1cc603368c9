"""Noticing a worker that answers its health check but computes nothing.

An engine that is paused, or whose core process is stopped, may look healthy from outside. A request
that waits in silence, fails, or is given up by its client only raises suspicion, since any client
could cause that. The gateway then sends a probe of its own. The worker is left out only if that
probe gets no answer, or gets 503, while the worker shows no progress at all: no token, no KV event
and no changing metric. An overloaded worker also answers 503, but it does show progress.

The probe also goes unanswered while it queues behind a long prefill. So a silence is excused for as
long as the prefills that were booked before the first probe could take.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from kvatlas.clients.engine import EngineError

SUSPICIOUS_SILENCE_SECONDS = 5.0
PROBE_SECONDS = 10.0
SHORTEST_WAIT_SECONDS = 0.5
"""A client that gives up sooner than this says nothing about the worker."""
LONGEST_EXCUSE_SECONDS = 120.0
"""After this much silence, a worker gets no new requests, however long its prefills may take."""

_FAILED_PROBES_BEFORE_GIVING_UP = 6


class ProgressWatch:
    """Watches one worker for signs that it computes."""

    def __init__(
        self,
        probe: Callable[[float], Awaitable[None]],
        other_signs: Callable[[], object],
        prefill_seconds: Callable[[], float] = lambda: 0.0,
    ) -> None:
        """`probe` takes a timeout. `other_signs` changes with the worker's events and metrics.

        `prefill_seconds` tells how long the prefills that are booked on the worker may take.
        """
        self.outputs = 0
        """The tokens and answers that the worker has given. Whoever reads them adds to this."""
        self.failed_probes = 0
        """The probes in a row that found the worker stalled. It is 0 for a worker that works."""
        self.refuses_work = False
        """The last probe got 503, and the worker has shown no progress since the poll before."""
        self._probe = probe
        self._other_signs = other_signs
        self._prefill_seconds = prefill_seconds
        self._excused_seconds = 0.0
        self._waiting_since: dict[int, float] = {}
        self._has_bad_outcome = False
        """A request has failed or was given up, since the last progress and the last probe."""
        self._has_lost_client = False
        """A client has given up since the last progress."""
        self._signs: object = None
        self._quiet_since = 0.0
        self._next_probe_at = 0.0
        self._task: asyncio.Task[None] | None = None

    @property
    def is_stalled(self) -> bool:
        """Whether the worker is to get no new requests.

        A prefill is no excuse once clients give up, since the worker is then of no use to them.
        """
        if not self.failed_probes:
            return False
        excused_seconds = min(self._excused_seconds, LONGEST_EXCUSE_SECONDS)
        return self._has_lost_client or self._quiet_seconds() >= excused_seconds

    @property
    def is_hopeless(self) -> bool:
        """Whether the worker has been silent for longer than its waiting requests can explain."""
        has_failed_often = self.failed_probes >= _FAILED_PROBES_BEFORE_GIVING_UP
        return has_failed_often and self._quiet_seconds() >= self._excused_seconds

    def request_sent(self, request_id: int) -> None:
        self._waiting_since[request_id] = time.monotonic()

    def output_received(self, request_id: int) -> None:
        self.outputs += 1
        self._waiting_since.pop(request_id, None)

    def request_ended(self, request_id: int, *, client_gave_up: bool = False) -> None:
        sent_at = self._waiting_since.pop(request_id, None)
        if not client_gave_up or sent_at is None:
            return
        if time.monotonic() - sent_at >= SHORTEST_WAIT_SECONDS:
            self._has_bad_outcome = self._has_lost_client = True

    def request_failed(self) -> None:
        self._has_bad_outcome = True

    def needs_attention(self, *, has_open_requests: bool) -> bool:
        """Tell whether the worker has shown no progress lately, although it has had work."""
        if self._note_progress(has_open_requests):
            return False
        has_failed_probe = self.failed_probes > 0 or self.refuses_work
        return has_open_requests or self._has_bad_outcome or has_failed_probe

    def at_poll(self, *, has_open_requests: bool) -> None:
        """Start a probe if there is reason to, without waiting for it."""
        if self._note_progress(has_open_requests):
            return
        now = time.monotonic()
        if self.failed_probes:  # Requests that have left no longer excuse anything.
            self._excused_seconds = min(self._excused_seconds, self._prefill_seconds())
        is_silent = self._quiet_seconds() >= SUSPICIOUS_SILENCE_SECONDS
        is_suspect = (is_silent or self._has_bad_outcome) and now >= self._next_probe_at
        is_left_out = self.failed_probes or self.refuses_work
        if (is_suspect or is_left_out) and (self._task is None or self._task.done()):
            self._has_bad_outcome = False
            self._next_probe_at = now + PROBE_SECONDS
            self._task = asyncio.create_task(self._run_probe())

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def _note_progress(self, has_open_requests: bool) -> bool:
        """Tell whether the worker has shown progress since the last call, which ends all doubt."""
        signs = self._current_signs()
        has_progressed = signs != self._signs
        if has_progressed:
            self._signs = signs
            self._has_bad_outcome = self._has_lost_client = False
            self.failed_probes = 0
            self.refuses_work = False
        if has_progressed or not has_open_requests:
            self._quiet_since = time.monotonic()
        return has_progressed

    def _quiet_seconds(self) -> float:
        return time.monotonic() - self._quiet_since

    def _current_signs(self) -> object:
        return self.outputs, self._other_signs()

    async def _run_probe(self) -> None:
        before = self._current_signs()
        if not self.failed_probes:
            self._excused_seconds = self._prefill_seconds()
        is_stalled = is_refused = False
        try:
            await self._probe(PROBE_SECONDS)
        except EngineError as error:
            if error.is_local:
                return
            # Any other failure is left to the health check.
            if self._current_signs() == before:
                is_stalled = error.timed_out
                is_refused = error.status == 503
        self.failed_probes = self.failed_probes + 1 if is_stalled else 0
        self.refuses_work = is_refused
        self._has_lost_client &= is_stalled
