"""The gateway and the chart against a real API server, with only the chart's own Role."""

import asyncio
import contextlib
import itertools
import time
from urllib.parse import urlsplit

import aiohttp
import pytest
from lightkube.resources.core_v1 import ServiceAccount

from kvatlas.fleet.kubernetes import watch
from kvatlas.fleet.settings import PodSource
from kvatlas.web.server import StartupError
from tests.support.chart import on_loopback
from tests.support.envoy import envoy
from tests.support.net import free_port, until
from tests.support.tenants import add_tenant


@pytest.fixture
def port():
    return free_port()


async def start_pod(cluster, kube, number, port, name=None, labels=None):
    ip = f"127.0.0.{number}"
    engine = await cluster.engine(host=ip, port=port, events=None)
    await asyncio.to_thread(kube.add_pod, name or f"pod-{number}", ip, labels)
    return engine


async def pool_gateway(cluster, kube, port, server=None, **options):
    kube.install(mode="picker", workers={"ports": [port]})
    source = PodSource(pool="kvatlas", kubeconfig=kube.account_config(server), **options)
    return await cluster.gateway(pods=source)


async def follows(gateway, expected, seconds=2):
    """Wait until the gateway has exactly these workers up, each cordoned or not."""

    async def agrees():
        workers = await gateway.workers()
        found = {one["url"]: one["cordoned"] for one in workers}
        wanted = {engine.url: is_cordoned for engine, is_cordoned in expected.items()}
        return found == wanted and all(one["up"] for one in workers)

    began = time.monotonic()
    await until(agrees, seconds)
    print(f"followed in {time.monotonic() - began:.2f} s")


async def test_pods_that_come_go_unready_and_terminate_are_followed_across_expired_watches(
    cluster, kube, port, monkeypatch
):
    lists = []
    changes = watch._changes
    monkeypatch.setattr(watch, "_changes", lambda *args: lists.append(args[1]) or changes(*args))
    gateway = await pool_gateway(cluster, kube, port)
    first = await start_pod(cluster, kube, 2, port)
    await follows(gateway, {first: False})
    lists.clear()
    for number in itertools.count():  # Other changes age the watch's version until it is refused.
        if watch.Pod in lists:
            break
        assert number < 300, "start the API server with the flags that expire watches"
        kube.create("v1", "ConfigMap", f"churn-{number}")
        await asyncio.sleep(0.1)
    second = await start_pod(cluster, kube, 3, port, labels={"llm-d.ai/role": "prefill"})
    await follows(gateway, {first: False, second: False})
    assert [one["role"] for one in await gateway.workers()] == ["both", "prefill"]
    kube.set_ready("pod-3", False)
    await follows(gateway, {first: False})
    kube.terminate("pod-2")
    await follows(gateway, {first: True})
    kube.add_pod("successor", "127.0.0.2")
    await follows(gateway, {first: False})
    kube.change_pool({"selector": {"matchLabels": {"app": "other"}}})
    await follows(gateway, {})
    assert "no Pod with app=other is ready" in (await gateway.get("/overview"))["problems"]


@pytest.mark.parametrize("front", ["proxy", "picker"])
async def test_a_rolling_replacement_under_traffic_fails_no_request(cluster, kube, port, front):
    kube.install(workers={"ports": [port]})
    labels = {"app": "kvatlas-worker"}
    source = PodSource(labels=labels, ports=[port], kubeconfig=kube.account_config())
    engines = {await start_pod(cluster, kube, number, port): False for number in (2, 3, 4)}
    start = cluster.gateway if front == "proxy" else cluster.behind_envoy
    gateway = await start(pods=source, queue_seconds=60)
    statuses = []

    async def keep_asking():
        while True:
            async with gateway.post(json={"prompt": "a", "stream": True}) as response:
                statuses.append((response.status, b"[DONE]" in await response.read()))

    clients = [asyncio.create_task(keep_asking()) for _ in range(8)]
    for number, old in enumerate(list(engines), 2):
        engines[await start_pod(cluster, kube, number + 10, port)] = False
        await asyncio.to_thread(kube.terminate, f"pod-{number}")
        await follows(gateway, engines | {old: True})
        await gateway.every_worker(lambda one: not (one["cordoned"] and one["requests_in_flight"]))
        await old.stop()
        await asyncio.to_thread(kube.remove, f"pod-{number}")
        del engines[old]
    await follows(gateway, engines)
    await until(lambda: all(engine.received for engine in engines))
    assert not any(client.done() for client in clients)
    for client in clients:
        client.cancel()
    print(len(statuses), "requests")
    assert set(statuses) == {(200, True)}


@contextlib.asynccontextmanager
async def forwarding(port, target):
    """Pass TCP connections on to the API server, and break them all at the end."""
    writers = []

    async def copy(reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(target.hostname, target.port)
        writers.extend([writer, far_writer])
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    listener = await asyncio.start_server(connect, "127.0.0.1", port)
    try:
        yield
    finally:
        listener.close()
        for writer in writers:
            writer.close()


async def test_the_fleet_is_kept_while_the_server_is_down_and_a_new_token_is_taken_up(
    cluster, kube, port
):
    api_port = free_port()
    address = f"https://127.0.0.1:{api_port}"
    real = urlsplit(kube.client.config.cluster.server)
    async with forwarding(api_port, real):
        gateway = await pool_gateway(cluster, kube, port, address)
        engine = await start_pod(cluster, kube, 2, port)
        await follows(gateway, {engine: False})

    async def problems():
        return (await gateway.get("/overview"))["problems"]

    assert "keeping the workers" in (await until(problems))[0]
    kube.remove("pod-2")
    assert (await gateway.ask(prompt="a")).status == 200
    kube.client.delete(ServiceAccount, "kvatlas")  # That ends the old token.
    kube.create("v1", "ServiceAccount", "kvatlas")
    kube.account_config(address)
    async with forwarding(api_port, real):
        await follows(gateway, {})
        await gateway.stop()


async def test_with_tenants_a_pool_that_fails_open_is_refused(cluster, kube, port):
    gateway = await pool_gateway(cluster, kube, port, must_fail_closed=True)
    await follows(gateway, {await start_pod(cluster, kube, 2, port): False})
    kube.change_pool({"endpointPickerRef": {"failureMode": "FailOpen"}})
    await follows(gateway, {})
    source = PodSource(pool="kvatlas", kubeconfig=kube.account_config(), must_fail_closed=True)
    with pytest.raises(StartupError, match="FailOpen"):
        await cluster.gateway(pods=source)


@pytest.mark.parametrize("mode", ["proxy", "sidecar", "picker"])
async def test_the_chart_installs_and_upgrades_and_what_it_renders_serves(
    cluster, kube, port, tmp_path, mode
):
    alice = add_tenant(tmp_path / "tenants", "alice")
    values = {"mode": mode, "workers": {"ports": [port]}, "tenantsSecret": "keys", **on_loopback()}
    extras = {name: {"enabled": True} for name in ("valkey", "exampleWorkers")}
    first = kube.install(**values, **extras)
    release = kube.install(**values, replicas=3)
    assert release.secret("kvatlas") == first.secret("kvatlas")
    engine = await start_pod(cluster, kube, 2, port)
    secrets = {"keys": {"tenants.json": (tmp_path / "tenants").read_text()}}
    ports = values["ports"]
    await release.run(cluster, tmp_path, ports, kube.account_config(), secrets)
    url = f"http://127.0.0.1:{ports['http']}"
    if mode == "picker":
        picker = f"127.0.0.1:{ports['picker']}"
        url = await cluster.enter(envoy(picker, edit=lambda config: config.speak_tls_to_picker()))
    session = await cluster.enter(aiohttp.ClientSession())

    async def is_ready():
        with contextlib.suppress(aiohttp.ClientError):
            async with session.get(f"{url}/ready") as response:
                return response.ok

    await until(is_ready)
    for headers, expected in (None, (401, None)), (alice, (200, engine.url)):
        async with session.post(
            f"{url}/v1/completions", json={"prompt": "a"}, headers=headers
        ) as got:
            assert (got.status, got.headers.get("x-kvatlas-worker")) == expected
