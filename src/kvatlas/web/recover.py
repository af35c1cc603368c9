"""Serving dumps and `/kv_recover`."""

import asyncio
from collections.abc import Iterable
from urllib.parse import parse_qsl

from kvatlas.index.journal.journal import StreamJournal
from kvatlas.web.http import JSON, Answer, HttpError, Request

MAX_DUMPS = 2
"""At once: each holds a copy of a worker's blocks."""

_CHUNK_BYTES = 128 << 10
_WRITE_SECONDS = 30


class Dumper:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(MAX_DUMPS)

    async def dump(self, request: Request, pieces: Iterable[bytes]) -> None:
        """`pieces` must not copy anything until the first is asked for."""
        async with self._slots:
            await _send(request, pieces)

    def recover(self, journal: StreamJournal, request: Request) -> Answer:
        query = dict(parse_qsl(request.query))
        start, end = _number(query, "start"), _number(query, "end")
        if journal.needs_dump(start, end):
            return self.dump(request, journal.recover(start, end))
        return _send(request, journal.recover(start, end))


def _number(query: dict[str, str], name: str) -> int | None:
    if (text := query.get(name)) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= 20 and int(text) < 1 << 64):
        raise HttpError(400, f"{name} must be an unsigned 64-bit integer", "invalid_request")
    return int(text)


async def _send(request: Request, pieces: Iterable[bytes]) -> None:
    write, chunk = request.start_stream(200, JSON), bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES or not piece:
            async with asyncio.timeout(_WRITE_SECONDS):  # a stalled reader must not keep its slot
                await write(bytes(chunk))
            chunk.clear()
            await asyncio.sleep(0)  # a fast reader would never make us wait
    await write(bytes(chunk))
