"""With `--processes`, several fronts and one coordinator are still one gateway."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import aiohttp
import pytest

from kvatlas.tenants.file import TenantFile, editing
from kvatlas.web.server import StartupError, shared_sockets
from tests.support.net import free_port, until
from tests.support.tenants import tenant_file

CONNECTIONS = 32
"""So many connections reach both of two fronts, except once in two billion runs."""


def fronts_of(pid):
    children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return {int(child) for child in children.split() if is_front(child)}


def is_front(pid):
    with contextlib.suppress(OSError):
        return b"front_process" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False


async def open_streams(session, url, headers=None):
    """Return streams that have each had their first event, each on a connection of its own."""
    body = {"prompt": "a", "stream": True}
    posts = [
        session.post(f"{url}/v1/completions", json=body, headers=headers)
        for _ in range(CONNECTIONS)
    ]
    return await asyncio.gather(*posts)


async def ending_of(stream):
    try:
        return (await stream.read()).rstrip().rpartition(b"data: ")[2]
    except aiohttp.ClientError:
        return None


async def test_limits_tenants_records_and_metrics_are_those_of_one_gateway(cluster, tmp_path):
    _, keys = tenant_file(tmp_path, "a")
    with editing(tmp_path / "tenants") as config:
        config.tenants["a"].max_in_flight = 5
    engines = [await cluster.engine(), await cluster.engine()]
    gateway = await cluster.gateway(*engines, processes=2, tenants=TenantFile(tmp_path / "tenants"))
    anew = {**keys["a"], "connection": "close"}

    replies = [await gateway.ask(headers=anew, prompt="x" * 100) for _ in range(CONNECTIONS)]
    assert len({reply.worker for reply in replies}) == 1
    assert [(reply.predicted, reply.cached) for reply in replies[1:]] == [(96, 96)] * 31
    assert (await gateway.ask(prompt="a")).status == 401
    await gateway.every_worker(lambda worker: worker["requests_in_flight"] == 0)
    assert len(await gateway.get("/requests", tenant="a", status=200)) == CONNECTIONS

    async def has_counted_all():
        return await gateway.metric("tokenized_total") == CONNECTIONS

    await until(has_counted_all)

    (await gateway.post(json={"prompt": "a", "stream": True}, headers=anew)).close()  # A canary.
    await gateway.every_worker(lambda worker: len(worker["isolation"]) == 2)
    await gateway.every_worker(lambda worker: worker["requests_in_flight"] == 0)
    for engine in engines:
        engine.before_finish = asyncio.Event()
    streams = await open_streams(gateway.session, gateway.url, keys["a"])
    assert sorted(stream.status for stream in streams) == [200] * 5 + [429] * (CONNECTIONS - 5)
    assert await gateway.metric("refusals_total", code="too_many_requests") == CONNECTIONS - 5
    for stream in streams:
        stream.close()
    await until(lambda: sum(engine.cancelled for engine in engines) >= 5)
    await gateway.every_worker(lambda worker: worker["requests_in_flight"] == 0)

    for engine in engines:
        engine.before_finish.set()
    _, new_keys = tenant_file(tmp_path, "b")
    assert (await gateway.ask(headers=new_keys["b"], prompt="a")).status == 200


async def test_a_front_that_dies_costs_only_its_own_requests(cluster, caplog):
    engine = await cluster.engine()
    engine.before_finish = asyncio.Event()
    gateway = await cluster.gateway(engine, processes=2)
    streams = await open_streams(gateway.session, gateway.url)
    victim, survivor = fronts_of(os.getpid())

    os.kill(victim, signal.SIGKILL)
    await until(lambda: "has ended with the status -9" in caplog.text)
    lost = len(await gateway.get("/requests", status=500))
    assert 0 < lost < CONNECTIONS
    [worker] = await gateway.workers()
    assert worker["requests_in_flight"] == CONNECTIONS - lost

    later_streams = await open_streams(gateway.session, gateway.url)
    engine.before_finish.set()
    endings = [await ending_of(stream) for stream in streams + later_streams]
    assert endings.count(None) == lost
    assert endings.count(b"[DONE]") == 2 * CONNECTIONS - lost
    assert len(fronts_of(os.getpid()) - {victim, survivor}) == 1
    await gateway.every_worker(lambda worker: worker["requests_in_flight"] == 0)

    # The fronts follow the fleet, and a request moves on from a worker that has died.
    other = await cluster.engine()
    await gateway.session.post(f"{gateway.admin}/workers", json={"url": other.url})
    await engine.stop()
    replies = await asyncio.gather(*(gateway.ask(prompt="a") for _ in range(CONNECTIONS)))
    assert {(reply.status, reply.worker) for reply in replies} == {(200, other.url)}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_all_processes_end_together(cluster, number):
    """SIGTERM goes to every process, as systemd sends it. SIGKILL goes to the first alone."""
    engine = await cluster.engine()
    engine.before_finish = asyncio.Event()
    port = free_port()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "kvatlas", "serve", "--processes=2", "--admin-port=0"),
        *(f"--worker={engine.url}", f"--port={port}"),
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        await process.stderr.readuntil(b"kvatlas serves")
        fronts = fronts_of(process.pid)
        assert len(fronts) == 2
        async with aiohttp.ClientSession() as session:
            streams = await open_streams(session, f"http://127.0.0.1:{port}")
            if number == signal.SIGTERM:
                os.killpg(process.pid, number)
                await process.stderr.readuntil(b"stopping; 32 requests")
                engine.before_finish.set()
            else:
                process.kill()
            endings = {await ending_of(stream) for stream in streams}
        await process.communicate()  # The fronts too have the pipe, so this waits for them all.
        status = process.returncode
        await until(lambda: not any(map(is_front, fronts)))
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    [ending] = endings
    if number == signal.SIGTERM:
        assert (status, ending) == (0, b"[DONE]")
    else:
        assert json.loads(ending)["error"]["code"] == "shutting_down"


async def test_two_gateways_cannot_share_a_port_by_accident():
    [[first], [second]] = await shared_sockets("127.0.0.1", 0, 2)
    with first, second:
        assert first.getsockname() == second.getsockname()
        with pytest.raises(StartupError, match="Address already in use"):
            await shared_sockets(*first.getsockname(), 2)
