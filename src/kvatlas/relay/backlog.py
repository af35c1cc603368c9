"""TensorRT-LLM's newest events, for any number of followers."""

import itertools
import secrets
from collections import deque

MAX_BYTES = 64 << 20


class Backlog:
    """A cursor names this backlog and a place in it. One from another life counts as none."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._life, self._events = secrets.token_hex(8), deque[bytes]()
        self._end = self._bytes = 0
        self._drained = ""

    def append(self, event: bytes) -> None:
        self._events.append(event)
        self._end += 1
        self._bytes += len(event)
        while self._bytes > MAX_BYTES and len(self._events) > 1:
            self._bytes -= len(self._events.popleft())

    def after(self, cursor: str | None) -> tuple[bytes, str]:
        """An answer, and its cursor. Callers without cursors share one, as at the engine."""
        life, _, place = (self._drained if cursor is None else cursor).partition(".")
        known = life == self._life and place.isdecimal() and len(place) < 20
        count = max(self._end - int(place), 0) if known else len(self._events)
        newest_first = list(itertools.islice(reversed(self._events), count))
        end = f"{self._life}.{self._end}"
        if cursor is None:
            self._drained = end
        return b"[%b]" % b",".join(reversed(newest_first)), end
