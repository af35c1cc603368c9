"""Cutting a stream of server-sent events at the ends of events, without changing a byte."""

import itertools
import re

_END = re.compile(rb"\n\r?\n")


class EventBuffer:
    def __init__(self) -> None:
        self._rest = bytearray()

    def complete(self, chunk: bytes) -> bytes:
        """The events that `chunk` completes."""
        if not self._rest and chunk.endswith(b"\n\n"):
            return chunk
        searched = max(0, len(self._rest) - 2)
        self._rest += chunk
        end = max((found.end() for found in _END.finditer(self._rest, searched)), default=0)
        events = bytes(self._rest[:end])
        del self._rest[:end]
        return events

    def rest(self) -> bytes:
        return bytes(self._rest)


def split_events(events: bytes) -> list[bytes]:
    """Each with the blank line that ends it."""
    ends = [0, *(found.end() for found in _END.finditer(events)), len(events)]
    return [events[start:end] for start, end in itertools.pairwise(ends) if end > start]


def event_data(event: bytes) -> bytes:
    return b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:"))
