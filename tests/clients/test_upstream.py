"""Answers as servers really frame them."""

import asyncio
import contextlib

import pytest

from kvatlas.clients.credentials import ANONYMOUS
from kvatlas.clients.upstream import ConnectionPool, UpstreamError, UpstreamFault

OK = b"HTTP/1.1 200 OK\r\n"
WHOLE = OK + b"Content-Length: 2\r\n\r\nhi"


@contextlib.asynccontextmanager
async def server(*connections):
    """Each connection gives its answers, one for each request, and then closes."""
    left, heads = list(connections), []

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
            for answer in left.pop(0):
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                writer.write(answer)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as listener:
        pool = ConnectionPool(
            f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/base", ANONYMOUS, 5
        )

        async def get():
            with await pool.send("GET", "/x?y", {}, b"") as exchange:
                return exchange.status, await exchange.read()

        with contextlib.closing(pool):
            yield get
    assert not left
    assert {head.partition(b"\r\n")[0] for head in heads} == {b"GET /base/x?y HTTP/1.1"}


@pytest.mark.parametrize(
    "answer",
    [
        WHOLE,
        OK + b"\r\nhi",
        b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + WHOLE,
        OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nh\r\n1\r\ni\r\n0\r\nA: b\r\n\r\n",
    ],
)
async def test_every_framing_is_read(answer):
    async with server([answer]) as get:
        assert await get() == (200, b"hi")


@pytest.mark.parametrize(
    "answer",
    [b"", b"SSH-2.0\r\n", WHOLE[:-1], OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nh\r\n"],
)
async def test_an_answer_that_is_cut_short_is_never_taken_as_whole(answer):
    async with server([answer]) as get:
        with pytest.raises(UpstreamError) as caught:
            await get()
    assert caught.value.fault is UpstreamFault.BROKEN


async def test_a_connection_is_kept_and_replaced_if_it_was_being_closed():
    async with server([WHOLE, WHOLE, b""], [WHOLE]) as get:
        assert [await get() for _ in range(3)] == [(200, b"hi")] * 3


async def test_an_answer_too_many_reaches_no_other_client():
    async with server([WHOLE + WHOLE.replace(b"hi", b"no")], [WHOLE]) as get:
        assert [await get() for _ in range(2)] == [(200, b"hi")] * 2
