"""These tests cover how a relay finds the events of an engine at a URL."""

import contextlib

import aiohttp
import pytest
from aiohttp import web

from kvatlas.clients.credentials import Credentials
from kvatlas.clients.describe import describe_server
from kvatlas.clients.engine import EngineClient
from kvatlas.engines import engine_named
from kvatlas.relay.app import RelaySettings, running
from tests.support.net import Publisher, free_port, until

KEY = "secret-key"


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


async def start_engine(stack, *, publishes=True, key=None, metrics_status=200):
    """Serve vLLM's discovery routes, and return the URL."""
    sources = {}
    if publishes:
        address = stack.enter_context(Publisher()).address
        sources["0"] = {"endpoint": address.replace("127.0.0.1", "*")}

    async def handle(request):
        if key and request.headers.get("authorization") != f"Bearer {key}":
            return web.Response(status=401)
        if request.path == "/kv_event_sources":
            return web.json_response(sources)
        return web.Response(status=metrics_status if request.path == "/metrics" else 404)

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    port = free_port()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    return f"http://127.0.0.1:{port}"


async def wait_for_status(stack, engine_url, condition, **settings):
    """Start a relay, and return its `/status` once the condition holds for it."""
    settings = RelaySettings(source=engine_url, host="127.0.0.1", port=0, buffer_size=9, **settings)
    url = await stack.enter_async_context(running(settings))

    async def matching_status():
        async with aiohttp.request("GET", f"{url}/status") as response:
            status = await response.json()
        return status if condition(status) else None

    return await until(matching_status)


def is_connected(status):
    return status["connected"]


def has_failed(status):
    return "cannot follow" in status["reason"]


@pytest.mark.parametrize("engine", [None, "vllm", "sglang"])
async def test_an_engine_that_needs_a_key_is_not_said_to_have_no_events(stack, caplog, engine):
    url = await start_engine(stack, key=KEY)
    status = await wait_for_status(stack, url, has_failed, engine=engine)
    assert "--worker-key" in status["reason"]
    assert "no KV events" not in status["reason"]
    assert status["reason"] in caplog.text


async def test_an_engine_is_followed_with_its_key(stack):
    url = await start_engine(stack, key=KEY)
    status = await wait_for_status(stack, url, is_connected, credentials=Credentials(KEY, None))
    assert status["endpoint"].startswith("tcp://127.0.0.1:")


@pytest.mark.parametrize("metrics_status", [401, 403])
async def test_an_engine_whose_metrics_alone_are_forbidden_is_followed(stack, metrics_status):
    url = await start_engine(stack, metrics_status=metrics_status)
    status = await wait_for_status(stack, url, is_connected)
    assert status["endpoint"].startswith("tcp://127.0.0.1:")

    # The gateway postpones a worker without event sources for as long as discovery fails.
    async with aiohttp.ClientSession() as session:
        description = await describe_server(EngineClient(session, url), engine_named("vllm"))
    assert description.failure is None


@pytest.mark.parametrize("metrics_status", [200, 401])
async def test_an_engine_without_events_is_told_how_to_publish_them(stack, metrics_status):
    url = await start_engine(stack, publishes=False, metrics_status=metrics_status)
    status = await wait_for_status(stack, url, has_failed)
    assert "no KV events" in status["reason"]
    assert "--kv-events-config" in status["reason"]
