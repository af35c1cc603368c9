"""Splits a stream of server-sent events at event boundaries, without changing a byte."""

import itertools
import re

_EVENT_END = re.compile(rb"\n\r?\n")


class EventBuffer:
    """Holds back the incomplete event at the end of a chunk until the rest of it arrives."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def complete(self, chunk: bytes) -> bytes:
        """Return the events that `chunk` completes, which may be none."""
        if not self._rest and chunk.endswith(b"\n\n"):
            return chunk
        # The blank line that ends an event may have begun in the last two bytes held back.
        search_from = max(0, len(self._rest) - 2)
        self._rest += chunk
        end = 0
        for match in _EVENT_END.finditer(self._rest, search_from):
            end = match.end()
        events = bytes(self._rest[:end])
        del self._rest[:end]
        return events

    def __len__(self) -> int:
        return len(self._rest)

    def rest(self) -> bytes:
        """Return the bytes that are being held back."""
        return bytes(self._rest)


class LineBuffer:
    """Like EventBuffer, for a stream that has a line of JSON for each event."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def complete(self, chunk: bytes) -> bytes:
        """Add a chunk, and return the lines that it completes."""
        end = chunk.rfind(b"\n") + 1
        lines = bytes(self._rest) + chunk[:end] if end else b""
        if end:
            self._rest.clear()
        self._rest += chunk[end:]
        return lines

    def __len__(self) -> int:
        return len(self._rest)

    def rest(self) -> bytes:
        return bytes(self._rest)


def split_events(events: bytes) -> list[bytes]:
    """Return the separate events, each with the blank line that ends it."""
    ends = [0, *(match.end() for match in _EVENT_END.finditer(events)), len(events)]
    return [events[start:end] for start, end in itertools.pairwise(ends) if end > start]


def event_span(events: bytes, position: int) -> tuple[int, int]:
    """Return the start and the end of the event at a position, with the blank line that ends it."""
    after_plain_line = events.rfind(b"\n\n", 0, position)
    start = 0 if after_plain_line < 0 else after_plain_line + 2
    after_crlf_line = events.rfind(b"\n\r\n", start, position)
    if after_crlf_line >= 0:
        start = after_crlf_line + 3
    blank_line = _EVENT_END.search(events, position)
    return start, len(events) if blank_line is None else blank_line.end()


def event_data(event: bytes) -> bytes:
    """Return the joined contents of an event's `data:` lines."""
    return b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")])
