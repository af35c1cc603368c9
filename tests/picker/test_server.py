"""The picker's port: its protection, TLS, health, faults and end."""

import asyncio
import signal
import sys

import aiohttp
import grpc
import pytest
import trustme
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.gateway.frontends.picker import exchange, messages
from kvatlas.gateway.frontends.picker.server import SERVICE
from kvatlas.gateway.response_reader import ResponseReader
from kvatlas.gateway.settings import PickerSettings
from kvatlas.web import extras
from kvatlas.web.admin_auth import AdminAuth
from kvatlas.web.server import StartupError
from tests.support.certificates import write_certificate
from tests.support.envoy import envoy
from tests.support.net import free_port, until
from tests.support.programs import server

STREAM = {"prompt": "a", "stream": True}


async def health(channel, service):
    check = channel.unary_unary(
        "/grpc.health.v1.Health/Check",
        messages.HealthCheckRequest.SerializeToString,
        messages.HealthCheckResponse.FromString,
    )
    async with channel:
        try:
            return (await check(messages.HealthCheckRequest(service=service), timeout=10)).status
        except grpc.RpcError as error:
            return error.code()


async def test_health_answers_under_llmds_names(cluster):
    gateway = await cluster.gateway(picker=PickerSettings())
    names = "", "liveness", "readiness", SERVICE, "other"
    answers = [await health(grpc.aio.insecure_channel(gateway.picker), name) for name in names]
    assert answers == [*[messages.SERVING] * 4, grpc.StatusCode.NOT_FOUND]
    with pytest.raises(StartupError, match="cannot listen"):
        await cluster.gateway(picker=PickerSettings(port=int(gateway.picker.rpartition(":")[2])))


def test_away_from_loopback_the_picker_needs_protection_or_a_flag():
    exposed = PickerSettings("0.0.0.0")
    with pytest.raises(StartupError, match="--insecure-picker"):
        exposed.required_token(AdminAuth())
    assert exposed.required_token(AdminAuth("secret")) == "secret"
    assert PickerSettings("0.0.0.0", is_unprotected=True).required_token(AdminAuth()) is None
    assert PickerSettings().required_token(AdminAuth("secret")) is None


@pytest.mark.parametrize(("token", "status"), [("secret", 200), ("wrong", 500)])
async def test_a_proxy_without_the_token_gets_nothing_through(cluster, monkeypatch, token, status):
    monkeypatch.setattr(PickerSettings, "required_token", lambda self, auth: "secret")
    engine = await cluster.engine()
    metadata = [{"key": "authorization", "value": f"Bearer {token}"}]
    gateway = await cluster.behind_envoy(
        engine, edit=lambda c: c.ext_proc["grpc_service"].update(initial_metadata=metadata)
    )
    async with gateway.post(json={"prompt": "a"}) as response:
        assert (response.status, len(engine.received)) == (status, int(status == 200))


async def test_envoy_reaches_the_picker_over_tls_whose_certificate_reloads(cluster, tmp_path):
    old, new = trustme.CA(), trustme.CA()
    picker = PickerSettings(certificate=write_certificate(old, tmp_path))
    gateway = await cluster.behind_envoy(
        await cluster.engine(), picker=picker, edit=lambda config: config.speak_tls_to_picker()
    )
    assert (await gateway.ask(prompt="a")).status == 200
    write_certificate(new, tmp_path)
    credentials = grpc.ssl_channel_credentials(new.cert_pem.bytes())
    assert (
        await health(grpc.aio.secure_channel(gateway.picker, credentials), "") == messages.SERVING
    )


async def test_with_a_client_authority_only_its_certificates_get_in(cluster, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "clients.pem")
    files = write_certificate(authority, tmp_path)._replace(
        client_authorities=tmp_path / "clients.pem"
    )
    gateway = await cluster.gateway(picker=PickerSettings(certificate=files))
    client = authority.issue_cert("envoy.test")
    identity = client.private_key_pem.bytes(), client.cert_chain_pems[0].bytes()
    for shown, expected in (identity, messages.SERVING), ((), grpc.StatusCode.UNAVAILABLE):
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *shown)
        assert await health(grpc.aio.secure_channel(gateway.picker, credentials), "") == expected


def fail(*_):
    raise RuntimeError("a bug")


async def test_a_bug_before_the_choice_lets_no_request_through(cluster, monkeypatch):
    engine = await cluster.engine()
    gateway = await cluster.behind_envoy(engine)
    monkeypatch.setattr(exchange.Exchange, "_choose", fail)
    async with gateway.post(json={"prompt": "a"}) as response:
        assert (response.status, engine.received) == (500, [])


async def test_a_bug_in_mid_answer_breaks_the_stream_and_drops_no_chunk_unnoticed(
    cluster, monkeypatch
):
    engine = await cluster.engine()
    engine.before_finish = asyncio.Event()
    gateway = await cluster.behind_envoy(engine)
    async with gateway.post(json=STREAM) as response:
        await response.content.readline()
        monkeypatch.setattr(ResponseReader, "on_chunk", fail)
        engine.before_finish.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


@pytest.mark.parametrize(("processes", "bodies"), [(1, False), (2, True)])
async def test_a_stopping_picker_finishes_its_answers_and_a_dead_one_lets_nothing_through(
    cluster, processes, bodies
):
    engine = await cluster.engine()
    engine.before_finish = asyncio.Event()
    port = free_port()
    command = [sys.executable, "-m", "kvatlas", "serve", f"--worker={engine.url}", "--port=0"]
    command += ["--admin-port=0", f"--picker-port={port}", f"--processes={processes}"]
    gateway = await cluster.enter(server(command, port))
    session = await cluster.enter(aiohttp.ClientSession())
    url = await cluster.enter(envoy(f"127.0.0.1:{port}", bodies)) + "/v1/completions"

    async def is_served():
        async with session.get(url.replace("completions", "models")) as response:
            return response.status == 200

    async def is_refused():
        return not await is_served()

    await until(is_served)
    async with session.post(url, json=STREAM) as response:
        await response.content.readline()
        gateway.send_signal(signal.SIGTERM)
        await until(is_refused)
        engine.before_finish.set()
        assert (await response.read()).endswith(b"[DONE]\n\n")
    assert await gateway.wait() == 0
    engine.requests.clear()
    for method in "GET", "POST":
        async with session.request(method, url, json=STREAM) as response:
            assert response.status == 500
    assert not engine.requests


@pytest.mark.parametrize(
    ("flag", "extra"), [("--picker-port=9002", "picker"), ("--inference-pool=a/b", "kubernetes")]
)
def test_a_flag_whose_extra_is_missing_names_it(monkeypatch, flag, extra):
    monkeypatch.setitem(extras._MODULES, extra, ("no_such_package.module",))
    result = CliRunner().invoke(app, ["serve", flag])
    assert (result.exit_code, f"kvatlas[{extra}]" in result.output) == (2, True)
