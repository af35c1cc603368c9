"""The record that is kept of each request. It holds no prompt, salt or key."""

import time

from msgspec import Struct

from kvatlas.routing.admission.limits import Priority
from kvatlas.routing.divergence.kinds import DivergenceKind
from kvatlas.routing.types import Estimate, MissCause, WorkerScore

CLIENT_LEFT = 499
"""The status that is recorded if the client left before the answer was complete."""


class FailedAttempt(Struct, gc=False):
    worker: str
    outcome: str


class LeftOut(Struct, gc=False):
    """The workers that could not have a request for one reason."""

    reason: str
    count: int
    workers: tuple[str, ...] = ()
    """The first few of them."""


class RequestRecord(Struct):
    """One request, as `/requests`, the request log and `kvatlas explain` show it."""

    request_id: str
    time: float
    """When the request arrived, in seconds since the epoch."""
    route: str
    tenant: str | None
    model: str | None = None
    status: int = CLIENT_LEFT
    error: str | None = None
    """The code of the gateway's own error, which may have ended a stream."""
    worker: str | None = None
    prompt_tokens: int | None = None
    best_tokens: int = 0
    predicted_tokens: int = 0
    cached_tokens: int | None = None
    output_tokens: int | None = None
    cause: MissCause | None = None
    """The main cause of the miss. It is None if nothing more could be cached, or on a failure."""
    missed_tokens: dict[MissCause, int] = {}
    first_token_seconds: float | None = None
    """It is None for an unstreamed answer of several tokens, whose first one was not seen."""
    seconds: float = 0.0
    failed_attempts: list[FailedAttempt] = []
    scores: list[WorkerScore] = []
    prefill_worker: str | None = None
    """The prefiller that computed the prompt, if `worker` did not."""
    prefill_seconds: float | None = None
    """When that first leg ended, counted from the request's arrival."""
    pulled_from: str | None = None
    transferred_tokens: int = 0
    """The tokens that were expected to move from either of those two workers."""
    estimates: list[Estimate] = []
    """The ways of serving the request that were weighed, in a fleet that has transfers."""
    priority: Priority = Priority.NORMAL
    queue_seconds: float = 0.0
    """How long the request waited in the gateway's queue."""
    is_usage_estimated: bool = False
    """No usage came, so the prompt is as tokenized, and the stream's events count as output."""
    failure: str | None = None
    """The kind of failure: the gateway's own error code, or a name for the worker's status."""
    left_out: tuple[LeftOut, ...] = ()
    diverged_at: str | None = None
    """The first part that differs from the conversation's last request, such as `messages[3]`."""
    divergence: DivergenceKind | None = None
    diverged_tokens: int = 0
    """The tokens that were computed again because of that."""

    def elapsed(self) -> float:
        """Return the seconds since the request arrived, which are never 0."""
        return round(max(time.time() - self.time, 1e-6), 6)
