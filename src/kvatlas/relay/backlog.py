"""This module keeps TensorRT-LLM's newest events, so that several clients can poll them."""

import itertools
import secrets
from collections import deque

MAX_BYTES = 64 << 20


class Backlog:
    """A backlog is a bounded queue of events, which each client reads from its own cursor.

    A cursor is `EPOCH.POSITION`, and every `clear` starts a new epoch. A client whose cursor is
    invalid or from another epoch gets all the events that are kept.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._epoch = secrets.token_hex(8)
        self._events: deque[bytes] = deque()
        self._end = 0
        """This many events have been appended in this epoch."""
        self._bytes = 0
        self._shared_cursor = ""

    def append(self, event: bytes) -> None:
        self._events.append(event)
        self._end += 1
        self._bytes += len(event)
        while self._bytes > MAX_BYTES and len(self._events) > 1:
            self._bytes -= len(self._events.popleft())

    def after(self, cursor: str | None) -> tuple[bytes, str]:
        """Return a JSON array of the events after a cursor, and the cursor for the next call.

        Clients without a cursor share one. Each event then goes to only one of them, as it would
        if they polled the engine.
        """
        start = self._shared_cursor if cursor is None else cursor
        epoch, _, position = start.partition(".")
        known = epoch == self._epoch and position.isdecimal() and len(position) < 20
        count = max(self._end - int(position), 0) if known else len(self._events)
        newest_first = list(itertools.islice(reversed(self._events), count))
        end = f"{self._epoch}.{self._end}"
        if cursor is None:
            self._shared_cursor = end
        return b"[%b]" % b",".join(reversed(newest_first)), end
