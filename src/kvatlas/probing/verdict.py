"""The possible results of an isolation test."""

from enum import StrEnum
from typing import NamedTuple

from kvatlas.probing.prober import ProbeError


class IsolationOutcome(StrEnum):
    """Whether a second caller, the stranger, could hit the cache of a prompt's owner."""

    ISOLATED = "isolated"
    """The stranger missed, and the owner then hit."""
    LEAK = "leak"
    """The stranger hit."""
    INCONCLUSIVE = "inconclusive"
    """The test showed neither, as happens when caching is off or the server fails."""
    UNSUPPORTED = "unsupported"
    """The server does not offer what the test needs."""


class HitSignal(StrEnum):
    """The evidence by which a test tells a cache hit from a miss."""

    USAGE = "usage"
    COUNTERS = "counters"
    TIMING = "timing"


class Verdict(NamedTuple):
    """The outcome of one test, with the reason for it."""

    outcome: IsolationOutcome
    reason: str
    signal: HitSignal | None = None
    status: int | None = None
    """The HTTP status of the error response that ended the test, if there was one."""

    @classmethod
    def from_error(cls, error: ProbeError) -> "Verdict":
        """Return the verdict of a test that a failed request has ended."""
        outcome = IsolationOutcome.UNSUPPORTED if error.declined else IsolationOutcome.INCONCLUSIVE
        return cls(outcome, str(error), status=error.status)
