"""Which prefixes have been sent before, under which scope, and to which target.

The index knows only what is cached now. This history is a fixed table of fingerprints, which are
taken at prefix lengths that are at most a quarter apart. A new fingerprint overwrites whichever one
has its place in the table. The history only explains misses, and never steers a request.
"""

import bisect
from array import array
from typing import NamedTuple

from kvatlas._native import xxh3
from kvatlas.scope import Prompt

_PLACES = 1 << 20
_PLACE_MASK = 2 * _PLACES - 2
_LENGTH_STEP = 16
_LENGTHS = [
    _LENGTH_STEP * steps
    for steps in (1, 2, 3, *(base << shift for shift in range(24) for base in (4, 5, 6, 7)))
]
_U64 = (1 << 64) - 1


class Fingerprints(NamedTuple):
    """The fingerprints of one prompt's prefixes."""

    lengths: list[int]
    of_tokens: list[int]
    of_tokens_and_scope: list[int]


class SentPrefix(NamedTuple):
    """What the history knows about a prompt."""

    tokens: int
    """The length of the longest prefix that was sent under the same scope."""
    stamp: int
    """The number that was recorded with that prefix."""
    tokens_in_any_scope: int


def fingerprints_of(prompt: Prompt) -> Fingerprints:
    end = len(prompt) // _LENGTH_STEP * _LENGTH_STEP
    if not end:
        return Fingerprints([], [], [])
    lengths = [*_LENGTHS[: bisect.bisect_left(_LENGTHS, end)], end]
    data = bytes(prompt)
    token_bytes = len(data) // len(prompt)
    of_tokens = []
    key = start = 0
    for length in lengths:
        key = xxh3(data[token_bytes * start : token_bytes * length], key)
        of_tokens.append(key)
        start = length
    scope = hash(prompt.scope) & _U64 | 1
    scoped = [key ^ scope for key in of_tokens]
    for item in prompt.media:
        for position in range(bisect.bisect_right(lengths, item.offset), len(lengths)):
            scoped[position] ^= hash(item) & _U64
    return Fingerprints(lengths, of_tokens, scoped)


class PrefixHistory:
    def __init__(self) -> None:
        self._table = array("Q", bytes(16 * _PLACES))
        """Each place has a fingerprint and then its stamp, so that both share a cache line."""

    def find(self, prompt: Fingerprints) -> SentPrefix:
        anywhere = self._longest(prompt.of_tokens)
        tokens_in_any_scope = 0 if anywhere is None else prompt.lengths[anywhere]
        same = self._longest(prompt.of_tokens_and_scope)
        if same is None:
            return SentPrefix(0, 0, tokens_in_any_scope)
        stamp = self._table[(prompt.of_tokens_and_scope[same] & _PLACE_MASK) + 1]
        return SentPrefix(prompt.lengths[same], stamp, tokens_in_any_scope)

    def record(self, prompt: Fingerprints, stamp: int) -> None:
        table = self._table
        for key in prompt.of_tokens:
            table[key & _PLACE_MASK] = key
        for key in prompt.of_tokens_and_scope:
            place = key & _PLACE_MASK
            table[place] = key
            table[place + 1] = stamp

    def _longest(self, keys: list[int]) -> int | None:
        """Return the position of the last of these fingerprints that is in the table."""
        table = self._table
        for position in range(len(keys) - 1, -1, -1):
            if table[keys[position] & _PLACE_MASK] == keys[position]:
                return position
        return None
