"""Tests of the token that protects management routes."""

import contextlib

import aiohttp
import pytest
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.clients.credentials import Credentials
from kvatlas.doctor import checks as doctor
from kvatlas.feeds.publisher import EventsConfig
from kvatlas.fleet.settings import FleetSettings, WorkerSpec
from kvatlas.tokenization.settings import TokenizerSettings
from kvatlas.web.admin_auth import AdminAuth, is_loopback
from kvatlas.web.server import StartupError
from tests.support.net import kvatlas_process, until

# No machine has this address, so a missing check could not open a port to the network.
ELSEWHERE = "192.0.2.1"
RELAY = ["relay", "--source", "ipc://unused"]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "10.0.0.1", "localhost.example"])
def test_only_loopback_needs_no_token(host):
    assert all(map(is_loopback, ["127.0.0.2", "::1", "LocalHost"]))
    with pytest.raises(StartupError, match="--insecure-no-token"):
        AdminAuth().check(host, "it")
    for admin_auth in AdminAuth("t"), AdminAuth(waived=True):
        admin_auth.check(host, "it")


@pytest.mark.parametrize(
    "command",
    [
        ["index", "--host"],
        [*RELAY, "--host"],
        ["worker", "--model=tiny", "--host"],
        ["serve", "--local-workers=0", "--admin-host"],
    ],
    ids=lambda command: command[0],
)
def test_no_server_starts_open_to_the_network(command):
    arguments = [*command, ELSEWHERE, "--port=0"]
    refused = CliRunner().invoke(app, arguments)
    assert refused.exit_code == 1
    assert "KVATLAS_TOKEN" in refused.output

    # With the waiver, the server gets as far as failing to bind the address.
    waived = CliRunner().invoke(app, [*arguments, "--insecure-no-token"])
    assert waived.exit_code == 1
    assert ELSEWHERE in waived.output
    assert "token" not in waived.output


async def test_each_server_asks_for_the_token(cluster, monkeypatch):
    monkeypatch.setenv("KVATLAS_TOKEN", "t\n")
    admin = (await cluster.gateway(admin_auth=AdminAuth("t"))).admin
    worker = await cluster.own_worker(model="tiny", admin_auth=AdminAuth("t"))
    with contextlib.ExitStack() as stack:
        _, [index, *_], _ = stack.enter_context(kvatlas_process("index"))
        _, [relay, *_], _ = stack.enter_context(kvatlas_process(*RELAY))
        private = [
            *(admin + path for path in ("/dump", "/workers", "/requests", "/overview", "/metrics")),
            *(f"{index}/dump", f"{index}/workers", f"{relay}/kv_recover", f"{worker}/kv_recover"),
        ]
        async with aiohttp.ClientSession() as session:

            async def statuses(urls, token):
                headers = {"authorization": f"bearer {token}"} if token else {}
                found = set()
                for url in urls:
                    async with session.get(url, headers=headers) as response:
                        await response.read()
                        found.add(response.status)
                return found

            assert await statuses(private, None) == {401}
            assert await statuses(private, "é") == {401}
            assert await statuses(private, "t") == {200}
            health = [f"{url}/health" for url in (admin, index, relay, worker)]
            assert await statuses(health, None) == {200}


async def test_the_token_is_sent_for_dumps(cluster):
    engine = await cluster.engine()
    first = await cluster.gateway(engine, admin_auth=AdminAuth("t"))
    first.session.headers["authorization"] = "Bearer t"
    await first.ask(prompt=list(range(70)))
    await until(first.caught_up)
    for token, blocks in ("t", 4), ("wrong", 0):
        late = await cluster.gateway(engine, peers=[first.admin], admin_auth=AdminAuth(token))
        late.session.headers["authorization"] = f"Bearer {token}"
        assert await late.metric("index_blocks") == blocks

    events = EventsConfig(replay_endpoint=None)
    spec = WorkerSpec.parse(
        await cluster.own_worker(model="tiny", admin_auth=AdminAuth("t"), events=events)
    )
    found = {
        one.link: one.state
        async for one in doctor.examine(
            spec, FleetSettings(own_credentials=Credentials("t")), TokenizerSettings()
        )
    }
    assert found["replay"] == "ok"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://elsewhere.example"}, 403),
        ({"origin": "null"}, 403),
        ({"user-agent": "Mozilla/5.0", "host": "rebound.example"}, 403),
        ({"user-agent": "Mozilla/5.0", "host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ({"host": "any.example"}, 200),
    ],
)
async def test_a_web_page_cannot_use_an_admin_port_on_loopback(cluster, headers, status):
    gateway = await cluster.gateway()
    async with gateway.session.get(f"{gateway.admin}/dump", headers=headers) as response:
        assert response.status == status
