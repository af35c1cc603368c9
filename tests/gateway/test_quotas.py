"""Quotas, the tokens that are counted for billing, and tenants that a trusted proxy names."""

import asyncio
import json

import pytest

from kvatlas.gateway.observability import metrics
from kvatlas.gateway.replicas import sync
from kvatlas.tenants.file import TenantFile
from tests.support.net import until
from tests.support.programs import Valkey
from tests.support.tenants import add_tenant

PROMPT = list(range(100))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tenants"


@pytest.fixture
async def engine(cluster):
    return await cluster.engine(events=None)


async def send(gateway, headers, **body):
    async with gateway.post(json={"prompt": PROMPT, **body}, headers=headers) as response:
        return response.status, response.headers, await response.text()


async def burst(gateways, headers, count, **body):
    """Send requests at once, spread over gateways, and return how many were served."""
    sends = [send(gateways[n % len(gateways)], headers, **body) for n in range(count)]
    statuses = [status for status, _, _ in await asyncio.gather(*sends)]
    assert set(statuses) <= {200, 429}
    return statuses.count(200)


@pytest.mark.parametrize("processes", [1, 2])
async def test_a_quota_of_requests_holds_for_a_burst_and_binds_nobody_else(
    cluster, engine, path, processes
):
    alice = add_tenant(path, "alice", "--requests-per-minute=3")
    bob = add_tenant(path, "bob")
    gateway = await cluster.gateway(engine, tenants=TenantFile(path), processes=processes)
    assert await burst([gateway], bob, 10) == 10
    assert await burst([gateway], alice, 20) == 3
    status, headers, text = await send(gateway, alice)
    assert (status, json.loads(text)["error"]["code"]) == (429, "rate_limit_exceeded")
    assert "3 requests a minute" in text
    assert 10 < int(headers["retry-after"]) <= 20
    assert headers["x-ratelimit-limit-requests"] == "3"
    assert headers["x-ratelimit-remaining-requests"] == "0"
    assert "x-ratelimit-limit-tokens" not in headers
    assert "x-ratelimit-limit-requests" not in (await send(gateway, bob))[1]


async def test_tokens_are_reserved_for_the_most_output_and_what_is_unused_comes_back(
    cluster, engine, path
):
    alice = add_tenant(path, "alice", "--tokens-per-minute=1000")
    gateway = await cluster.gateway(engine, tenants=TenantFile(path))
    _, headers, _ = await send(gateway, alice, prompt=[1], max_tokens=99, n=2)
    assert headers["x-ratelimit-remaining-tokens"] in ("801", "802")
    assert 11 < float(headers["x-ratelimit-reset-tokens"].removesuffix("s")) <= 12
    engine.before_finish = asyncio.Event()
    held = [asyncio.create_task(send(gateway, alice, max_tokens=300)) for _ in range(2)]
    await until(lambda: engine.in_flight == 2)
    status, _, text = await send(gateway, alice, max_tokens=300)
    assert (status, "would take 400" in text) == (429, True)
    engine.before_finish.set()
    await asyncio.gather(*held)
    assert (await send(gateway, alice, max_tokens=300))[0] == 200
    status, _, text = await send(gateway, alice, prompt=[1] * 1001)
    assert (status, "the prompt has 1,001 tokens" in text) == (429, True)


async def test_a_request_that_no_worker_has_seen_costs_nothing(cluster, engine, path):
    alice = add_tenant(path, "alice", "--requests-per-minute=3", "--tokens-per-minute=1000")
    settings = {"queue_seconds": 0.05, "max_worker_requests": 1}
    gateway = await cluster.gateway(engine, tenants=TenantFile(path), **settings)
    await send(gateway, alice, prompt=[1])
    engine.before_finish = asyncio.Event()
    holder = asyncio.create_task(send(gateway, alice, max_tokens=1))
    await until(lambda: engine.in_flight)
    for _ in range(3):
        assert "queue_timeout" in (await send(gateway, alice, max_tokens=600))[2]
    holder.cancel()


async def test_replicas_share_a_quota_and_each_keeps_it_alone_without_the_server(
    cluster, engine, path, monkeypatch
):
    monkeypatch.setattr(sync, "HEARTBEAT_SECONDS", 0.15)
    alice = add_tenant(path, "alice", "--requests-per-minute=4")
    bob = add_tenant(path, "bob", "--tokens-per-minute=450")
    carol = add_tenant(path, "carol", "--requests-per-minute=2")
    with Valkey() as valkey:
        settings = {"tenants": TenantFile(path), "shared_state": valkey.url}
        gateways = [await cluster.gateway(engine, **settings) for _ in range(2)]
        for gateway in gateways:
            await until(lambda gateway=gateway: gateway.metric("shared_state_up"))
        assert await burst(gateways, alice, 30) == 4
        assert await burst(gateways, bob, 30, max_tokens=5) == 4
        valkey.kill()
        assert await burst(gateways, carol, 30) == 4
        assert await burst(gateways, alice, 30) == 0


@pytest.mark.parametrize(
    "options",
    [{}, {"stream_options": None}, {"stream_options": {"include_usage": False}}],
    ids=["none", "null", "false"],
)
async def test_a_tenants_stream_is_counted_although_it_asks_for_no_usage(cluster, path, options):
    alice = add_tenant(path, "alice")
    worker = await cluster.own_worker(model="tiny")
    gateway = await cluster.gateway(worker, tenants=TenantFile(path))
    for _ in range(2):
        _, _, text = await send(
            gateway, alice, stream=True, max_tokens=7, ignore_eos=True, **options
        )
        assert "prompt_tokens" not in text
    await gateway.every_worker(lambda one: not one["requests_in_flight"])
    counts = [
        await gateway.metric(f"usage_{kind}_tokens_total", tenant="alice", model="m")
        for kind in ("prompt", "cached", "output")
    ]
    assert counts == [200, 96, 14]
    assert await gateway.metric("estimated_tokens_total") == 0


async def test_a_client_that_leaves_before_the_usage_pays_an_estimate(cluster, engine, path):
    alice = add_tenant(path, "alice", "--tokens-per-minute=150")
    gateway = await cluster.gateway(engine, tenants=TenantFile(path))
    await send(gateway, alice, prompt=[1], stream=True)
    engine.before_finish = asyncio.Event()
    async with gateway.post(json={"prompt": PROMPT, "stream": True}, headers=alice) as response:
        await response.content.readany()
    assert await until(lambda: gateway.metric("estimated_tokens_total", kind="prompt")) == 100
    assert await gateway.metric("estimated_tokens_total", tenant="alice", kind="output") > 0
    assert (await gateway.last_record())["is_usage_estimated"]
    assert (await send(gateway, alice))[0] == 429


async def test_each_named_tenant_has_its_own_cache_but_only_a_trusted_proxy_can_name_one(
    cluster, engine, path
):
    proxy = add_tenant(path, "proxy", "--tenant-header=X-User")
    other_proxy = add_tenant(path, "other", "--tenant-header=x-user")
    alice = add_tenant(path, "alice")
    gateway = await cluster.gateway(engine, tenants=TenantFile(path))

    async def hits(key, user=None):
        headers = key if user is None else key | {"x-user": user}
        return (await gateway.ask(headers=headers, prompt=PROMPT)).cached > 0

    senders = [(proxy, "alice"), (proxy, "Alice"), (proxy, "bob"), (other_proxy, "bob")]
    senders += [(proxy, None), (alice, None)]
    assert [await hits(*sender) for sender in senders] == [False] * 6
    assert [await hits(*sender) for sender in senders] == [True] * 6
    assert await hits(alice, "a stranger")
    assert (await gateway.last_record())["tenant"] == "alice"
    assert await gateway.metric("usage_prompt_tokens_total", tenant="proxy/bob") == 200
    assert not any("x-user" in headers for _, headers in engine.received)


async def test_named_tenants_share_the_proxys_quota_and_cannot_read_each_others_responses(
    cluster, engine, path
):
    proxy = add_tenant(path, "proxy", "--tenant-header=x-user", "--requests-per-minute=2")
    gateway = await cluster.gateway(engine, tenants=TenantFile(path))
    users = [proxy | {"x-user": name} for name in "xyz"]
    replies = [await gateway.ask("responses", user, input="hello") for user in users]
    assert [reply.status for reply in replies] == [200, 200, 429]
    url = f"{gateway.url}/v1/responses/{replies[0].body['id']}"
    assert [(await gateway.session.get(url, headers=one)).status for one in users] == [
        200,
        404,
        404,
    ]


async def test_a_name_that_is_repeated_or_too_long_is_refused_and_any_other_stays_text(
    cluster, engine, path, monkeypatch
):
    monkeypatch.setattr(metrics, "MAX_NAMED_TENANTS", 1)
    proxy = add_tenant(path, "proxy", "--tenant-header=x-user")
    gateway = await cluster.gateway(engine, tenants=TenantFile(path))
    for names in ["forged", "real"], ["x" * 257]:
        headers = [*proxy.items(), *(("x-user", name) for name in names)]
        status, _, text = await send(gateway, headers)
        assert (status, "x-user must be sent once" in text) == (400, True)
    for name in 'é"} 1\\', "second":
        await send(gateway, proxy | {"x-user": name})
    assert await gateway.metric("tenant_requests_total", tenant='proxy/é"} 1\\') == 1
    assert await gateway.metric("tenant_requests_total", tenant="proxy/*") == 1
