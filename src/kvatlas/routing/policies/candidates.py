"""What a routing policy sees."""

from collections.abc import Callable

from msgspec import Struct

from kvatlas.routing.ledger import Floats, LoadArrays


class Candidates(Struct):
    """The targets that may take a request. Each array has one element for each target.

    A policy must not change the arrays, and should not loop over them, since fleets are large.
    """

    now: float
    prompt_tokens: int
    """The length of all the request's prompts together."""
    cached_tokens: Floats
    """The tokens that the index shows on the target, or that the target was lately sent."""
    in_flight_tokens: Floats
    """The leading tokens that the prompt shares with a request in flight on the target."""
    effective_cached_tokens: Floats
    """The greater of the two arrays above, without the last token, which is always computed."""
    load: LoadArrays
    least_cached_tokens: float
    most_cached_tokens: float
    """These two are the extremes of `effective_cached_tokens`."""
    total_requests: float
    """The sum of `load.requests`."""
    sharers: Callable[[int], int]
    """Tells how many requests in flight have reused exactly so many tokens of this prompt."""


Policy = Callable[[Candidates], Floats]
"""Returns a contiguous array with a finite cost for each candidate."""
