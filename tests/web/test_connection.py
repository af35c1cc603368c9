"""Tests of the HTTP server, through raw sockets."""

import asyncio
import contextlib
import gc
import weakref

import pytest

from kvatlas.web import descriptors, server
from kvatlas.web.http import HttpError, Response
from kvatlas.web.reader import RequestReader, UploadBudget
from tests.support.net import until


class Echo:
    """An app that echoes on `/`, and has one method for each of its other paths."""

    max_body_bytes = 1000

    def __init__(self):
        self.release = asyncio.Event()
        self.waiting = 0
        self.cancelled = 0
        self.written = 0
        self.client_is_behind = False

    def handle(self, request):
        if request.path == "/bug":
            raise ZeroDivisionError
        if request.path == "/memory":
            raise MemoryError
        if request.path == "/":
            return Response(200, b"echo:" + request.body)
        return getattr(self, request.path[1:])(request)

    def refuse(self, error: HttpError):
        return Response(error.status, error.message.encode())

    async def wait(self, _):
        self.waiting += 1
        try:
            await self.release.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return Response(200, b"released")

    async def hold(self, request):
        held = asyncio.Event()
        self.held = weakref.ref(held)
        self.waiting += 1
        await held.wait()

    async def stream(self, request):
        write = request.start_stream(200, [])
        for piece in (b"one", b"", b"two"):
            await write(piece)
        if request.query == "bug":
            raise ZeroDivisionError

    async def flood(self, request):
        write = request.start_stream(200, [])
        for _ in range(1000):
            if not write.nowait(bytes(1 << 16)):
                self.client_is_behind = True
                await write(b"")
            self.written += 1


@contextlib.asynccontextmanager
async def connect(url):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    try:
        async with asyncio.timeout(10):
            yield reader, writer
    finally:
        writer.close()


@pytest.fixture
async def app():
    app = Echo()
    async with server.listening(app, "127.0.0.1", 0) as app.url:
        yield app
        app.release.set()


async def exchange(app, *pieces):
    """Send the pieces, and return all that the server sends until it closes the connection."""
    async with connect(app.url) as (reader, writer):
        for piece in pieces:
            writer.write(piece)
            await writer.drain()
            await asyncio.sleep(0)
        return await reader.read()


def post(body, *headers, path="/"):
    head = [f"POST {path} HTTP/1.1", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(head).encode() + body


LAST = post(b"last", "Connection: close")


async def test_a_request_may_arrive_a_byte_at_a_time(app):
    assert (await exchange(app, *(bytes([b]) for b in LAST))).endswith(b"\r\n\r\necho:last")


async def test_pipelined_requests_are_answered_in_order(app):
    async with connect(app.url) as (reader, writer):
        writer.write(post(b"", path="/wait") + post(b"second") + LAST)
        await until(lambda: app.waiting)
        app.release.set()
        received = await reader.read()
    positions = [received.index(body) for body in (b"released", b"echo:second", b"echo:last")]
    assert positions == sorted(positions)


async def test_a_chunked_body_is_joined(app):
    head = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    assert b"echo:abcde" in await exchange(app, head, b"2\r\nab\r\n3\r\ncde\r\n0\r\n\r\n", LAST)


async def test_an_offer_to_upgrade_is_declined_and_the_body_kept(app):
    offer = post(b"body", "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c")
    assert b"echo:body" in await exchange(app, offer, LAST)
    assert b"echo:body" in await exchange(app, offer[:-2], offer[-2:], LAST)


async def test_a_client_that_expects_continue_gets_it(app):
    async with connect(app.url) as (reader, writer):
        writer.write(post(b"body", "Expect: 100-continue")[:-4])
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(b"body")
        assert (await reader.readuntil(b"echo:body")).startswith(b"HTTP/1.1 200 OK")


async def test_head_gets_a_length_and_no_body(app):
    received = await exchange(app, b"HEAD / HTTP/1.1\r\nConnection: close\r\n\r\n")
    assert b"content-length: 5\r\n" in received
    assert received.endswith(b"\r\n\r\n")


@pytest.mark.parametrize(
    ("pieces", "status"),
    [
        pytest.param([post(bytes(1001))[:-1001]], 413, id="declared too large, and not yet sent"),
        pytest.param([post(bytes(20 << 20))], 413, id="too large, and sent before any reading"),
        pytest.param(
            [b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", *[b"1\r\nx\r\n"] * 1001],
            413,
            id="too large in chunks",
        ),
        pytest.param([b"GET / HTTP/1.1\r\nX: ", *[b"x" * 9999] * 20], 431, id="an endless header"),
        pytest.param([b"GET /", *[b"x" * 9999] * 20], 431, id="an endless path"),
        pytest.param([post(b"", *["X: y"] * 20_000)], 431, id="many headers"),
        pytest.param([b"\x16\x03\x01 hello"], 400, id="not HTTP"),
        pytest.param([post(b"x", "Transfer-Encoding: chunked")], 400, id="two lengths"),
        pytest.param([b"CONNECT a:1 HTTP/1.1\r\n\r\n"], 400, id="a tunnel"),
    ],
)
async def test_a_malformed_or_oversized_request_is_refused_and_the_connection_closed(
    app, pieces, status
):
    received = await exchange(app, *pieces)
    assert received.startswith(b"HTTP/1.1 %d " % status)
    assert received.count(b"HTTP/1.1 %d" % status) == 1


async def test_a_failing_handler_fails_only_its_own_request(app, caplog):
    received = await exchange(app, post(b"", path="/bug"), LAST)
    assert received.startswith(b"HTTP/1.1 500")
    assert received.endswith(b"echo:last")
    assert "ZeroDivisionError" in caplog.text


async def test_a_stream_is_chunked_unless_the_client_speaks_http_1_0(app):
    chunks = b"\r\n\r\n3\r\none\r\n3\r\ntwo\r\n"
    assert chunks + b"0\r\n\r\nHTTP" in await exchange(app, post(b"", path="/stream"), LAST)
    assert (await exchange(app, b"GET /stream HTTP/1.0\r\n\r\n")).endswith(b"\r\n\r\nonetwo")
    assert (await exchange(app, post(b"", path="/stream?bug"))).endswith(chunks)


async def test_a_client_that_leaves_cancels_its_handler(app):
    async with connect(app.url) as (_, writer):
        writer.write(post(b"", path="/wait"))
        await until(lambda: app.waiting)
    await until(lambda: app.cancelled)


async def test_a_slow_reader_holds_its_handler_back(app):
    async with connect(app.url) as (reader, writer):
        writer.write(post(b"", "Connection: close", path="/flood"))
        await until(lambda: app.client_is_behind)
        assert app.written < 500
        assert len(await reader.read()) > 1000 << 16


async def test_stopping_lets_an_answer_in_progress_finish():
    app = Echo()
    stack = contextlib.AsyncExitStack()
    url = await stack.enter_async_context(server.listening(app, "127.0.0.1", 0))
    async with connect(url) as (reader, writer):
        writer.write(post(b"", path="/wait"))
        await until(lambda: app.waiting)
        async with connect(url) as (idle_reader, idle_writer):
            idle_writer.write(post(b"idle"))
            await idle_reader.readuntil(b"echo:idle")
            stopping = asyncio.create_task(stack.aclose())
            assert await idle_reader.read() == b""
        app.release.set()
        await stopping
        assert (await reader.read()).endswith(b"connection: close\r\n\r\nreleased")


async def test_only_idle_connections_time_out(monkeypatch):
    monkeypatch.setattr(server, "IDLE_SECONDS", 0.05)
    app = Echo()
    async with server.listening(app, "127.0.0.1", 0) as url, connect(url) as (reader, writer):
        writer.write(post(b"", path="/wait"))
        await until(lambda: app.waiting)
        async with connect(url) as (idle_reader, _):
            assert await idle_reader.read() == b""
        app.release.set()
        assert (await reader.read()).endswith(b"released")


def test_unfinished_uploads_share_a_budget_from_which_small_requests_are_exempt():
    budget = UploadBudget(0)
    total = 1 << 20
    budget.free_bytes = total
    first, second, small = (RequestReader(1 << 20, budget, None) for _ in range(3))
    for reader in first, second:
        reader.feed(post(bytes(900_000))[:-1])
    assert not first.ready
    assert second.ready[0].status == 429

    budget.free_bytes -= total
    small.feed(post(b"hello"))
    assert small.ready[0].request.body == b"hello"
    budget.free_bytes += total

    first.close()
    assert budget.free_bytes == total


async def test_a_request_is_freed_without_the_collector_when_its_client_leaves(app):
    gc.disable()
    try:
        async with connect(app.url) as (_, writer):
            writer.write(post(b"", path="/hold"))
            await until(lambda: app.waiting)
        await until(lambda: app.held() is None)
    finally:
        gc.enable()


async def test_a_lack_of_memory_is_logged_and_not_blamed_on_the_client(app, caplog, monkeypatch):
    in_handler = await exchange(app, post(b"", "Connection: close", path="/memory"))

    def no_memory(*_):
        raise MemoryError

    monkeypatch.setattr(RequestReader, "on_body", no_memory)
    in_parser = await exchange(app, LAST)
    assert [in_handler[:12], in_parser[:12]] == [b"HTTP/1.1 429"] * 2
    assert caplog.text.count("run out of memory") == 2


async def test_a_client_is_told_when_file_descriptors_run_out(app, caplog, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(descriptors.resource, "getrlimit", lambda _: (3, 3))
        assert (await exchange(app, LAST)).startswith(b"HTTP/1.1 429")
    assert "ulimit -n" in caplog.text
    assert (await exchange(app, LAST)).endswith(b"echo:last")


async def test_a_sudden_lack_of_descriptors_is_noticed_within_16_connections(app, monkeypatch):
    limit = 10_000
    monkeypatch.setattr(descriptors.resource, "getrlimit", lambda _: (limit, limit))
    statuses = []
    async with server.listening(app, "127.0.0.1", 0) as url:
        for _ in range(18):
            async with connect(url) as (reader, writer):
                writer.write(LAST)
                statuses.append((await reader.read())[9:12])
            limit = 3
    assert (statuses[0], statuses[16:]) == (b"200", [b"429"] * 2)
