"""Comparing two greedy answers by their logprobs, which shows faults that their text hides."""

from typing import NamedTuple

import msgspec
from msgspec import Struct

from kvatlas.probing.prober import ProbeError

TOP_LOGPROBS = 5

_NO_LOGPROBS = "the server's answer has no logprobs"
_NOT_A_NUMBER = -9999.0
"""JSON writes NaN as null. This value makes such a logprob differ from every real one."""


class Logprobs(Struct):
    """The `logprobs` of a completion."""

    tokens: list[str]
    top_logprobs: list[dict[str, float]]

    def from_position(self, position: int) -> "Logprobs":
        return Logprobs(self.tokens[position:], self.top_logprobs[position:])


class GreedyAnswer(NamedTuple):
    logprobs: Logprobs
    prompt_token_ids: list[int] | None
    token_ids: list[int] | None
    """These two are given by servers that know `return_token_ids`."""


class _ChatToken(Struct):
    token: str
    logprob: float | None = None
    top_logprobs: list["_ChatToken"] = []


class _AnyLogprobs(Struct):
    """The `logprobs` of a completion, or with `content` those of a chat."""

    tokens: list[str] = []
    top_logprobs: list[dict[str, float | None]] = []
    content: list[_ChatToken] | None = None


class _Choice(Struct):
    logprobs: _AnyLogprobs
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None


class _Completion(Struct):
    choices: tuple[_Choice]


def read_answer(response: bytes) -> GreedyAnswer:
    """Read a completion or a chat completion. Raise ProbeError if it has no logprobs."""
    try:
        (choice,) = msgspec.json.decode(response, type=_Completion).choices
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise ProbeError(_NO_LOGPROBS) from None
    tokens, tops = choice.logprobs.tokens, choice.logprobs.top_logprobs
    if content := choice.logprobs.content:
        tokens = [one.token for one in content]
        tops = [{top.token: top.logprob for top in one.top_logprobs} for one in content]
    if not tops or not all(tops) or len(tops) != len(tokens):
        raise ProbeError(_NO_LOGPROBS)
    numbers = [
        {token: _NOT_A_NUMBER if value is None else value for token, value in top.items()}
        for top in tops
    ]
    return GreedyAnswer(Logprobs(tokens, numbers), choice.prompt_token_ids, choice.token_ids)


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
