"""The queue, as clients and operators see it."""

import asyncio
import contextlib

import pytest

from kvatlas.tenants.file import TenantFile
from tests.support.net import kvatlas_process, until
from tests.support.tenants import add_tenant


async def queued(gateway, count):
    async def holds():
        return await gateway.metric("queue_requests") == count

    await until(holds)


async def blocked(cluster, engine, headers=None, **settings):
    """Return a gateway whose worker takes one request, and the task of a request that holds it."""
    settings = {"queue_seconds": 60, "max_worker_requests": 1, **settings}
    gateway = await cluster.gateway(engine, **settings)
    assert (await gateway.ask(headers=headers, prompt="the canaries run first")).status == 200
    engine.before_finish = asyncio.Event()
    holder = asyncio.create_task(gateway.ask(headers=headers, prompt="holder"))
    await until(lambda: engine.in_flight)
    return gateway, holder


async def enqueue(gateway, prompt, headers=None):
    before = await gateway.metric("queue_requests")
    task = asyncio.create_task(gateway.ask(headers=headers, prompt=prompt))
    await queued(gateway, before + 1)
    return task


@pytest.mark.parametrize("processes", [1, 2])
async def test_requests_leave_by_priority_and_a_header_can_only_lower_it(
    cluster, tmp_path, processes
):
    path = tmp_path / "tenants"
    chat = add_tenant(path, "chat", "--priority=HIGH")
    web = add_tenant(path, "web")
    engine = await cluster.engine()
    gateway, holder = await blocked(
        cluster, engine, web, tenants=TenantFile(path), processes=processes
    )
    senders = {
        "fourth": chat | {"x-kvatlas-priority": "Low"},
        "fifth": chat | {"x-gateway-inference-objective": "sheddable"},
        "second": web | {"x-kvatlas-priority": "high"},
        "third": web | {"x-llm-d-inference-objective": "an-unknown-name"},
        "first": chat,
    }
    tasks = [await enqueue(gateway, prompt, headers) for prompt, headers in senders.items()]
    assert await gateway.metric("queue_requests", priority="low") == 2
    engine.before_finish.set()
    assert {reply.status for reply in await asyncio.gather(holder, *tasks)} == {200}
    order = ["first", "second", "third", "fourth", "fifth"]
    assert all(
        name.encode() in raw for name, (raw, _) in zip(order, engine.received[-5:], strict=True)
    )
    await gateway.every_worker(lambda worker: not worker["requests_in_flight"])
    record = await gateway.last_record()
    assert record["priority"] == "low"
    assert 0 < record["queue_seconds"] <= record["seconds"]


async def test_an_unknown_priority_is_refused_by_name(cluster):
    gateway = await cluster.gateway(await cluster.engine())
    reply = await gateway.ask(headers={"x-kvatlas-priority": "urgent"}, prompt="a")
    assert reply.status == 400
    assert "low, normal or high, not 'urgent'" in reply.body["error"]["message"]


async def test_llmds_fairness_id_gives_a_light_user_its_turn(cluster):
    engine = await cluster.engine()
    gateway, holder = await blocked(cluster, engine)
    users = ["heavy"] * 4 + ["light"]
    tasks = [await enqueue(gateway, one, {"x-llm-d-inference-fairness-id": one}) for one in users]
    engine.before_finish.set()
    await asyncio.gather(holder, *tasks)
    assert b"light" in engine.received[-4][0]


async def test_a_full_queue_and_a_long_wait_get_429_with_the_reason(cluster):
    engine = await cluster.engine()
    gateway, holder = await blocked(cluster, engine, queue_seconds=0.3, max_in_flight=2)

    async def refusal():
        async with gateway.post(json={"prompt": "a"}) as response:
            error = (await response.json())["error"]
            return response.status, response.headers["retry-after"], error["code"]

    assert sorted(await asyncio.gather(refusal(), refusal())) == [
        (429, "1", "queue_timeout"),
        (429, "1", "too_many_requests"),
    ]
    assert (await gateway.last_record())["queue_seconds"] >= 0.29
    holder.cancel()


@pytest.mark.parametrize("processes", [1, 2])
async def test_a_client_that_leaves_frees_its_place_and_reaches_no_worker(cluster, processes):
    engine = await cluster.engine()
    gateway, holder = await blocked(cluster, engine, max_in_flight=2, processes=processes)
    (await enqueue(gateway, "leaver")).cancel()
    await queued(gateway, 0)
    stayer = await enqueue(gateway, "stayer")
    holder.cancel()
    await until(lambda: b"stayer" in engine.received[-1][0])
    engine.before_finish.set()
    assert (await stayer).status == 200
    assert not any(b"leaver" in raw for raw, _ in engine.received)


@pytest.mark.parametrize("has_tenants", [False, True])
async def test_a_worker_that_joins_takes_the_requests_that_wait(cluster, tmp_path, has_tenants):
    path = tmp_path / "tenants"
    headers = add_tenant(path, "web")
    tenants = TenantFile(path) if has_tenants else None
    gateway, holder = await blocked(cluster, await cluster.engine(), headers, tenants=tenants)
    waiting = await enqueue(gateway, "waiting", headers)
    newcomer = await cluster.engine(events=None)
    await gateway.session.post(f"{gateway.admin}/workers", json={"url": newcomer.url})
    assert (await waiting).worker == newcomer.url
    holder.cancel()


async def test_the_queue_empties_with_503_when_the_last_worker_dies(cluster):
    engine = await cluster.engine()
    gateway, holder = await blocked(cluster, engine)
    waiting = [await enqueue(gateway, "waiting") for _ in range(3)]
    await engine.stop()
    assert {reply.status for reply in await asyncio.gather(holder, *waiting)} <= {502, 503}
    await queued(gateway, 0)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_flood_waits_in_the_gateway_and_not_in_a_real_workers_queue(cluster, stream):
    with contextlib.ExitStack() as stack:
        command = "worker", "--model=tiny", "--max-num-seqs=2"
        _, [url], _ = stack.enter_context(kvatlas_process(*command))
        gateway = await cluster.gateway(url, queue_seconds=60, poll_seconds=2)
        sent = []

        async def ask(number):
            body = {"prompt": [number] * 8, "max_tokens": 24, "ignore_eos": True, "stream": stream}
            async with gateway.post(json=body) as response:
                await response.read()
            sent.append(await gateway.metric("requests_in_flight"))
            return response.status

        assert set(await asyncio.gather(*map(ask, range(40)))) == {200}
    assert sorted(sent)[len(sent) * 3 // 4] <= 8
