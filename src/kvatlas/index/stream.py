"""The order of one rank's batches.

Each rank numbers its batches from 0, and a restarted engine starts again without saying so. Any
batch that was missed may have held removals, so nothing known from before it can be trusted.
"""

from enum import Enum, auto


class Break(Enum):
    """How a batch fails to simply follow the last."""

    FIRST = auto()
    """It is the engine's very first, so the cache was empty before it."""
    REPEAT = auto()
    GAP = auto()
    RESTART = auto()


class Stream:
    __slots__ = ("_broken", "_last_message", "last_seq")

    def __init__(self) -> None:
        self.last_seq: int | None = None
        self._last_message: object = None
        self._broken = False

    def admit(self, seq: int, message: object) -> Break | None:
        """Place a batch. Equal messages hold equal timestamps, so they are one batch sent twice."""
        last = self.last_seq
        if last is None:
            found = Break.FIRST if seq == 0 else None
        elif seq > last:
            found = None if seq == last + 1 or self._broken else Break.GAP
        elif seq == last and message == self._last_message and not self._broken:
            return Break.REPEAT
        else:
            found = Break.RESTART
        self.last_seq, self._last_message, self._broken = seq, message, False
        return found

    def interrupt(self) -> None:
        """A loss has been dealt with, so the gap that it leaves is no news."""
        self._broken = True
