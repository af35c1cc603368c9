"""Comparing two greedy answers by their logprobs, which shows faults that their text hides."""

import msgspec
from msgspec import Struct

from kvatlas.probing.prober import ProbeError

TOP_LOGPROBS = 5


class Logprobs(Struct):
    """The `logprobs` of a completion."""

    tokens: list[str]
    top_logprobs: list[dict[str, float]]

    def from_position(self, position: int) -> "Logprobs":
        return Logprobs(self.tokens[position:], self.top_logprobs[position:])


class _Choice(Struct):
    logprobs: Logprobs


class _Completion(Struct):
    choices: tuple[_Choice]


def read_logprobs(response: bytes) -> Logprobs:
    try:
        return msgspec.json.decode(response, type=_Completion).choices[0].logprobs
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise ProbeError("the completion has no logprobs") from None


def largest_gap(one: Logprobs, other: Logprobs) -> float:
    """Return the largest difference between two answers' logprobs, in nats.

    Positions count up to the first at which the answers choose different tokens. A token that only
    one answer lists is measured against the lowest that the other lists.
    """
    gap = 0.0
    pairs = zip(one.top_logprobs, other.top_logprobs, strict=False)
    for position, (ours, theirs) in enumerate(pairs):
        our_lowest = min(ours.values(), default=0.0)
        their_lowest = min(theirs.values(), default=0.0)
        for token in ours.keys() | theirs.keys():
            gap = max(gap, abs(ours.get(token, our_lowest) - theirs.get(token, their_lowest)))
        if one.tokens[position] != other.tokens[position]:
            break
    return gap
