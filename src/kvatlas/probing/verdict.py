"""What a comparison of two callers can come to."""

from enum import StrEnum
from typing import NamedTuple

from kvatlas.probing.prober import ProbeError


class Outcome(StrEnum):
    ISOLATED = "isolated"
    """The stranger missed, and the owner then hit."""
    LEAK = "leak"
    INCONCLUSIVE = "inconclusive"
    UNSUPPORTED = "unsupported"


class Signal(StrEnum):
    USAGE = "usage"
    COUNTERS = "counters"
    TIMING = "timing"


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str
    signal: Signal | None = None
    status: int | None = None
    """Of the answer that ended it, if that was an error."""

    @classmethod
    def of_error(cls, error: ProbeError) -> "Verdict":
        outcome = Outcome.UNSUPPORTED if error.declined else Outcome.INCONCLUSIVE
        return cls(outcome, str(error), None, error.status)
