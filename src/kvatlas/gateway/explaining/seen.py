"""Which prefixes have been sent before, under which scope and to which worker.

The index knows only what is cached now. This is a fixed table of fingerprints, taken at lengths
that are at most a quarter apart; a new one overwrites whichever has its slot. It only explains.
"""

import bisect
from array import array
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from kvatlas.scope import Prompt

_SLOTS = 1 << 20
_SLOT = 2 * _SLOTS - 2
_STEP = 16
_LENGTHS = [
    _STEP * n for n in (1, 2, 3, *(k << shift for shift in range(24) for k in (4, 5, 6, 7)))
]
_WORD = (1 << 64) - 1


class Marks(NamedTuple):
    """The fingerprints of one prompt."""

    lengths: list[int]
    bare: list[int]
    scoped: list[int]


class Sighting(NamedTuple):
    tokens: int
    """The longest prefix that was sent under the same scope."""
    place: int
    """What was noted with it."""
    any_scope: int


def marks_of(prompt: Prompt) -> Marks:
    end, data = len(prompt) // _STEP * _STEP, memoryview(bytes(prompt))
    lengths = _LENGTHS[: bisect.bisect_left(_LENGTHS, end)] + [end] * (end > 0)
    width, bare, key, start = len(data) // max(len(prompt), 1), [], 0, 0
    for length in lengths:
        bare.append(key := xxh3_64_intdigest(data[width * start : width * length], key))
        start = length
    scope = hash(prompt.scope) & _WORD | 1
    scoped = [key ^ scope for key in bare]
    for item in prompt.media:
        for at in range(bisect.bisect_right(lengths, item.offset), len(lengths)):
            scoped[at] ^= hash(item) & _WORD
    return Marks(lengths, bare, scoped)


class Seen:
    def __init__(self) -> None:
        self._slots = array("Q", bytes(16 * _SLOTS))
        """Each has a key and then its place, so that both come in one cache line."""

    def find(self, marks: Marks) -> Sighting:
        same, anywhere = self._deepest(marks.scoped), self._deepest(marks.bare)
        return Sighting(
            0 if same is None else marks.lengths[same],
            0 if same is None else self._slots[(marks.scoped[same] & _SLOT) + 1],
            0 if anywhere is None else marks.lengths[anywhere],
        )

    def note(self, marks: Marks, place: int) -> None:
        slots = self._slots
        for key in marks.bare:
            slots[key & _SLOT] = key
        for key in marks.scoped:
            slots[at := key & _SLOT], slots[at + 1] = key, place

    def _deepest(self, wanted: list[int]) -> int | None:
        slots = self._slots
        for at in range(len(wanted) - 1, -1, -1):
            if slots[wanted[at] & _SLOT] == wanted[at]:
                return at
        return None
