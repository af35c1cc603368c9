import asyncio
import contextlib
import random
import signal

import pytest

from kvatlas import Index
from kvatlas.gateway.replicas import sync
from kvatlas.routing.ledger import Work
from kvatlas.routing.router import Router
from kvatlas.web.server import StartupError
from tests.support.net import until
from tests.support.programs import Valkey

PROMPT = list(range(400))


@pytest.fixture
def valkey(monkeypatch):
    monkeypatch.setattr(sync, "HEARTBEAT_SECONDS", 0.15)
    with Valkey() as server:
        yield server


async def replicas(cluster, valkey, *engines, count=2):
    gateways = [await cluster.gateway(*engines, shared_state=valkey.url) for _ in range(count)]
    for gateway in gateways:
        await reaches(gateway, "replicas", count)
    return gateways


async def reaches(gateway, metric, value):
    async def holds():
        return await gateway.metric(metric) == value

    await until(holds)


async def test_work_in_flight_is_shared_from_start_to_end(valkey, cluster):
    engines = [await cluster.engine() for _ in range(3)]
    prefill = asyncio.Event()
    finish = asyncio.Event()
    for engine in engines:
        engine.before_prefill = prefill
        engine.before_finish = finish
    one, other = await replicas(cluster, valkey, *engines)
    first = asyncio.create_task(one.ask(prompt=PROMPT))
    await reaches(other, "queued_tokens", 400)
    second = asyncio.create_task(other.ask(prompt=[9] * 400))
    await reaches(one, "queued_tokens", 800)
    third = asyncio.create_task(other.ask(prompt=PROMPT))
    await reaches(one, "requests_in_flight", 3)
    prefill.set()
    await reaches(other, "queued_tokens", 0)
    finish.set()
    assert (await first).worker != (await second).worker
    await third
    credited = [
        [s["likely_tokens"] for s in record["scores"]] for record in await other.get("/requests")
    ]
    assert sorted(credited) == [[0, 0, 0], [399, 0, 0]]
    for gateway in one, other:
        await reaches(gateway, "requests_in_flight", 0)


@pytest.mark.parametrize("how", ["killed", "frozen"])
async def test_replicas_go_on_without_the_server_and_catch_up(valkey, cluster, how):
    engine = await cluster.engine()
    engine.before_finish = asyncio.Event()
    one, other = await replicas(cluster, valkey, engine)
    held = [asyncio.create_task(one.ask(prompt=[1]))]
    await reaches(other, "requests_in_flight", 1)
    if how == "killed":
        valkey.kill()
    else:
        valkey.process.send_signal(signal.SIGSTOP)
    held.append(asyncio.create_task(one.ask(prompt=[2])))
    await reaches(other, "shared_state_up", 0)
    engine.running = 2
    await other.every_worker(lambda w: (w["requests_in_flight"], w["other_requests"]) == (0, 2))
    if how == "killed":
        valkey.start()
    else:
        valkey.process.send_signal(signal.SIGCONT)
    await other.every_worker(lambda w: (w["requests_in_flight"], w["other_requests"]) == (2, 0))
    engine.before_finish.set()
    assert [reply.status for reply in await asyncio.gather(*held)] == [200, 200]
    await reaches(other, "requests_in_flight", 0)


async def test_a_lost_message_heals_and_a_silent_replica_is_released(valkey):
    routers = Router(Index()), Router(Index())
    sent, received = (router.ledger for router in routers)
    sender, receiver = (sync.ReplicaSync(valkey.url, None, one) for one in routers)
    async with receiver.running(), contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(sender.running())
        await until(lambda: receiver.replicas and sender.replicas)
        first = sent.reserve(Work("w", 10, 10, b""), 0)
        await until(lambda: received.load("w").queued_tokens == 10)
        lost = []
        receiver._receive = lost.append
        await receiver._client.publish(receiver._channel, b"\xc1 nonsense")
        sent.release(first)
        sent.reserve(Work("w", 7, 7, b""), 0)
        await until(lambda: any(b"w\x07\x07" in data for data in lost))
        del receiver._receive
        await until(lambda: received.load("w").queued_tokens == 7)
        await stack.aclose()
        await until(lambda: not received.load("w").requests and not receiver.replicas)


@pytest.mark.parametrize("call", ["execute_command", "parse_response"])
async def test_the_sync_stops_although_the_client_swallows_the_cancellation(
    valkey, monkeypatch, call
):
    owner = sync.Redis if call == "execute_command" else sync.PubSub
    real = getattr(owner, call)
    inside = asyncio.Event()

    async def swallowing(*arguments, **options):
        result = await real(*arguments, **options)
        monkeypatch.setattr(owner, call, real)
        inside.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(10)
        return result

    replica = sync.ReplicaSync(valkey.url, None, Router(Index()))
    async with asyncio.timeout(5), replica.running():
        await until(lambda: replica.connected)
        monkeypatch.setattr(owner, call, swallowing)
        await inside.wait()
    assert not replica.connected


@pytest.mark.parametrize("events", ["bind", None])
async def test_two_replicas_hit_as_much_as_one(valkey, cluster, events):
    async def hits(count):
        engines = [await cluster.engine(events=events) for _ in range(4)]
        for engine in engines:
            engine.seconds_per_token = 1e-4
        gateways = await replicas(cluster, valkey, *engines, count=count)

        async def converse(number):
            rng = random.Random(number)
            prompt = []
            cached = 0
            for turn in range(4):
                prompt += rng.choices(range(999), k=60 if turn else 400)
                cached += (await gateways[(number + turn) % count].ask(prompt=prompt)).cached
                await asyncio.sleep(0.05 + 0.2 * rng.random())
            return cached

        total = sum(await asyncio.gather(*map(converse, range(8))))
        for gateway in gateways:
            await gateway.stop()
        return total

    one = await hits(1)
    assert one > 8 * 1000
    assert await hits(2) >= 0.9 * one


async def test_a_password_is_used_and_never_shown(cluster, caplog):
    with pytest.raises(StartupError, match="takes a URL") as refusal:
        await cluster.gateway(shared_state="http://:hunter2@127.0.0.1")
    with Valkey("--requirepass", "hunter2") as valkey:
        wrong = await cluster.gateway(shared_state=valkey.url.replace("//", "//:hunter3@"))
        right = await cluster.gateway(shared_state=valkey.url.replace("//", "//:hunter2@"))
        await reaches(right, "shared_state_up", 1)
        await until(lambda: "without the shared state" in caplog.text)
        assert await wrong.metric("shared_state_up") == 0
        assert "hunter" not in caplog.text + str(await wrong.get("/overview")) + str(refusal.value)


async def test_a_missing_permission_is_named_in_the_log(cluster, caplog):
    rules = ["on", "nopass", "allchannels", "+@all", "-publish"]
    with Valkey("--user", "default", *rules) as valkey:
        await cluster.gateway(shared_state=valkey.url)
        await until(lambda: "without the shared state" in caplog.text)
    assert "permission" in caplog.text
    assert "TaskGroup" not in caplog.text
