"""The requests that a simulation replays, whether they come from a file or a built-in workload."""

from typing import NamedTuple

from kvatlas.routing.admission.limits import Priority

SEGMENT_TOKENS = 512
"""A segment is the part of a prompt that one hash id stands for. This is Mooncake's size."""


class TraceError(ValueError):
    """A trace cannot be read, or cannot be simulated with the given settings."""


class TraceRequest(NamedTuple):
    """One request of a trace. Requests sort by their arrival."""

    arrival: float
    """The request's arrival, in seconds after the first request's."""
    input_length: int
    output_length: int
    segments: list[int]
    """The prompt's hash ids, renumbered from 0 across the trace."""
    session: int | str | None = None
    segment_tokens: int = SEGMENT_TOKENS
    """The size of a segment, which is the same for all requests of a trace."""
    pause: float | None = None
    """The seconds since the end of the session's previous answer, if the trace states them."""
    priority: Priority | None = None


def mean_rate(requests: list[TraceRequest]) -> float | None:
    """Return the requests per second, or None if all requests arrive at once."""
    return (len(requests) - 1) / requests[-1].arrival if requests[-1].arrival else None
