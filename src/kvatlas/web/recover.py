"""Streams dumps of an index, and answers `/kv_recover` from a journal."""

import asyncio
from collections.abc import Iterable
from urllib.parse import parse_qsl

from kvatlas.index.journal.journal import StreamJournal
from kvatlas.web.http import JSON, Answer, HttpError, Request

MAX_DUMPS = 2
"""Only this many dumps are sent at once, because each may come to copy a worker's blocks."""

_CHUNK_BYTES = 128 << 10
_WRITE_SECONDS = 30
"""A client that reads nothing for this long loses its dump, so that another can have the slot."""


class Dumper:
    """Sends a server's dumps, at most `MAX_DUMPS` at a time. Further requests wait."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(MAX_DUMPS)

    async def dump(self, request: Request, pieces: Iterable[bytes]) -> None:
        """Stream a dump. `pieces` must be lazy, so that a waiting request holds no snapshot."""
        async with self._slots:
            await _send(request, pieces)

    def recover(self, journal: StreamJournal, request: Request) -> Answer:
        """Answer `/kv_recover` with the batches that were asked for, or with a dump."""
        query = dict(parse_qsl(request.query))
        start = _sequence_number(query, "start")
        end = _sequence_number(query, "end")
        if journal.needs_dump(start, end):
            return self.dump(request, journal.recover(start, end))
        return _send(request, journal.recover(start, end))


def _sequence_number(query: dict[str, str], name: str) -> int | None:
    text = query.get(name)
    if text is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= 20 and int(text) < 1 << 64):
        raise HttpError(400, f"{name} must be an unsigned 64-bit integer", "invalid_request")
    return int(text)


async def _send(request: Request, pieces: Iterable[bytes]) -> None:
    """Send the pieces in chunks, and let other tasks run after each chunk."""
    write = request.start_stream(200, JSON)
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES:
            async with asyncio.timeout(_WRITE_SECONDS):
                await write(bytes(chunk))
            chunk.clear()
            await asyncio.sleep(0)  # `write` never waits for a client that reads fast.
    await write(bytes(chunk))
