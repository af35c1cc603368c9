"""The upstream client reads responses in every framing that servers use."""

import asyncio
import contextlib

import pytest

from kvatlas.clients.credentials import ANONYMOUS
from kvatlas.clients.upstream import ConnectionPool, UpstreamError, UpstreamFault

OK = b"HTTP/1.1 200 OK\r\n"
WHOLE = OK + b"Content-Length: 2\r\n\r\nhi"


@contextlib.asynccontextmanager
async def server(*connections):
    """Run a server, and yield a function that sends it a request through a pool.

    Each argument lists the responses that one connection gives before the server closes it.
    """
    remaining = list(connections)
    heads = []

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
            for response in remaining.pop(0):
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                writer.write(response)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as listener:
        port = listener.sockets[0].getsockname()[1]
        pool = ConnectionPool(f"http://127.0.0.1:{port}/base", ANONYMOUS, 5)

        async def get():
            with await pool.send("GET", "/x?y", {}, b"") as connection:
                return connection.status, await connection.read()

        with contextlib.closing(pool):
            yield get
    assert not remaining
    assert {head.partition(b"\r\n")[0] for head in heads} == {b"GET /base/x?y HTTP/1.1"}


@pytest.mark.parametrize(
    "response",
    [
        WHOLE,
        OK + b"\r\nhi",
        b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + WHOLE,
        OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nh\r\n1\r\ni\r\n0\r\nA: b\r\n\r\n",
    ],
)
async def test_every_framing_is_read(response):
    async with server([response]) as get:
        assert await get() == (200, b"hi")


@pytest.mark.parametrize(
    "response",
    [b"", b"SSH-2.0\r\n", WHOLE[:-1], OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nh\r\n"],
)
async def test_a_response_that_is_cut_short_is_never_taken_as_whole(response):
    async with server([response]) as get:
        with pytest.raises(UpstreamError) as caught:
            await get()
    assert caught.value.fault is UpstreamFault.BROKEN


async def test_a_connection_is_reused_and_replaced_if_it_was_being_closed():
    async with server([WHOLE, WHOLE, b""], [WHOLE]) as get:
        assert [await get() for _ in range(3)] == [(200, b"hi")] * 3


async def test_an_extra_response_reaches_no_other_client():
    async with server([WHOLE + WHOLE.replace(b"hi", b"no")], [WHOLE]) as get:
        assert [await get() for _ in range(2)] == [(200, b"hi")] * 2
