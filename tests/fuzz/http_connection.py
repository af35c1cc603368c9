"""The fuzz target for the HTTP server's connection, which runs without a socket.

However the same bytes are split into reads, the app must get the same requests and the same
refusal, and the client must get the same responses. Nothing may be raised, nothing may be written
after the end of the output, and the upload budget must be whole again afterwards.
"""

import asyncio
import itertools
import random

from kvatlas.web.connection import Connection
from kvatlas.web.descriptors import DescriptorCheck
from kvatlas.web.http import HttpError, Response
from kvatlas.web.reader import MAX_HEAD_BYTES, UploadBudget

_CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
_BODY = b"Content-Length: 4\r\n\r\nbody"
_EXPECTS = b"POST / HTTP/1.1\r\nExpect: 100-continue\r\n" + _BODY
_UPGRADE = b"POST / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n" + _BODY
_CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n2;x=y\r\nab\r\n3\r\ncde\r\n0\r\nTrailer: t\r\n\r\n"

SEEDS = [
    b"GET /?a=b HTTP/1.1\r\nHost: h\r\nX: 1\r\nx: \xc3\xa9 \r\n\r\nHEAD /stream HTTP/1.1\r\n\r\n",
    b"POST /stream HTTP/1.1\r\n" + _BODY + _EXPECTS + b"GET /stream HTTP/1.0\r\n\r\n",
    b"POST / HTTP/1.1\r\n" + _CHUNKED + b"POST / HTTP/1.1\r\nContent-Length: 65\r\n\r\n",
    _UPGRADE + _UPGRADE.replace(_BODY, _CHUNKED) + b"CONNECT a:1 HTTP/1.1\r\n\r\n",
    b"GET /missing HTTP/1.0\r\nConnection: keep-alive\r\n\r\n" + _EXPECTS.removesuffix(b"body"),
]


class _RecordingApp:
    """Records each request and refusal. `/stream` is answered from a task, and `/` at once."""

    max_body_bytes = 64

    def __init__(self):
        self.calls = []

    def handle(self, request):
        assert len(request.body) <= self.max_body_bytes
        self.calls.append(
            (request.method, request.path, request.query, dict(request.headers), request.body)
        )
        if request.path == "/stream":
            return self._stream(request)
        if request.path != "/":
            raise HttpError(404, "no such route")
        return Response(200, request.body)

    def refuse(self, error):
        self.calls.append(error.status)
        return Response(error.status)

    async def _stream(self, request):
        await request.start_stream(200, [])(request.body)


class _MemoryTransport(asyncio.Transport):
    def __init__(self):
        super().__init__()
        self.output = b""
        self.output_ended = False
        self.paused = False
        self._closing = False

    def write(self, data):
        assert not self.output_ended, "asyncio raises RuntimeError for a write after write_eof"
        self.output += data

    def can_write_eof(self):
        return True

    def write_eof(self):
        self.output_ended = True

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False

    def close(self):
        self._closing = True

    def is_closing(self):
        return self._closing


async def _serve(reads):
    """Pass the reads to a new connection, and return what the app and the client have seen."""
    app = _RecordingApp()
    transport = _MemoryTransport()
    budget = UploadBudget(app.max_body_bytes)
    whole_budget = budget.free_bytes
    connection = Connection(app, set(), budget, DescriptorCheck())
    connection.connection_made(transport)
    for data in reads:
        if transport.is_closing():
            break
        assert not transport.paused, "the connection has nothing to do, but reads no more"
        connection.data_received(data)
        while connection.task is not None:
            await connection.task
    connection.connection_lost(None)
    assert budget.free_bytes == whole_budget
    assert 500 not in app.calls
    # `100 Continue` is only sent if the body has not arrived yet, so it depends on the split.
    return app.calls, transport.output.replace(_CONTINUE, b""), transport.output_ended


async def _compare_splits(data):
    expected = await _serve([data])
    cuts = sorted(random.Random(data).choices(range(len(data) + 1), k=3))
    for bounds in range(len(data) + 1), [0, *cuts, len(data)]:
        reads = [data[start:end] for start, end in itertools.pairwise(bounds) if start < end]
        assert await _serve(reads) == expected


def check(data):
    """Check the invariant for the bytes in one read, in a few reads, and one at a time.

    The input is cut to the limit on a head, since a head that is padded beyond that limit with
    white space is accepted only if it arrives in one read.
    """
    asyncio.run(_compare_splits(data[:MAX_HEAD_BYTES]))
