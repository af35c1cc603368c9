"""These tests make a worker's discovery pages and metrics fail, and watch the gateway recover."""

import pytest
from aiohttp import web

from kvatlas.doctor import checks as doctor
from kvatlas.fleet.settings import FleetSettings, WorkerSpec
from kvatlas.tokenization.settings import TokenizerSettings
from tests.support.engine import Engine
from tests.support.net import until
from tests.support.sglang import Sglang
from tests.support.tenants import tenant_file
from tests.support.trtllm import Trtllm

PROMPT = list(range(70))


async def wait_for_requests(engine, path, count):
    """Wait until the gateway has asked for a page so many more times."""
    wanted = engine.requests_for(path) + count
    await until(lambda: engine.requests_for(path) >= wanted)


@pytest.mark.parametrize("status", [500, 503, 429])
@pytest.mark.parametrize("page", ["/metrics", "/kv_event_sources"])
@pytest.mark.parametrize("owned_by", ["vllm", None])
async def test_both_ranks_are_followed_after_the_page_that_lists_them_has_failed(
    cluster, page, status, owned_by
):
    engine = await cluster.engine()
    engine.owned_by = owned_by
    address = engine.publisher.address
    if page == "/metrics":
        engine.ranks = 2
        engine.has_sources = False
    else:
        engine.metrics_status = 404
        engine.sources = lambda: web.json_response({n: {"endpoint": address} for n in range(2)})
    engine.failing[page] = status
    gateway = await cluster.gateway(f"{engine.url},events=connect:{address}")

    # Following only the first rank would promise its hits to requests that run on the second.
    replies = [await gateway.ask(prompt=PROMPT) for _ in range(2)]
    assert [(reply.status, reply.predicted) for reply in replies] == [(200, 0), (200, 0)]
    assert (await gateway.workers())[0]["listeners"] == []
    engine.failing.clear()
    await gateway.every_worker(lambda worker: len(worker["listeners"]) == 2)


@pytest.mark.parametrize(
    ("kind", "name", "page"),
    [
        (Engine, "vllm", "/v1/models"),
        (Engine, "vllm", "/kv_event_sources"),
        (Engine, "vllm", "/metrics"),
        (Sglang, "sglang", "/v1/models"),
        (Sglang, "sglang", "/server_info"),
        (Trtllm, "trtllm", "/v1/models"),
        (Trtllm, "trtllm", "/server_info"),
    ],
)
@pytest.mark.parametrize("names_itself", [True, False])
async def test_a_discovery_page_that_failed_is_asked_for_again(
    cluster, kind, name, page, names_itself
):
    engine = await cluster.engine(kind=kind)
    engine.owned_by = name if names_itself else None
    engine.failing[page] = 500
    gateway = await cluster.gateway(engine.url)
    await wait_for_requests(engine, page, 2)
    engine.failing.clear()
    if engine.publisher is not None:
        await engine.publisher.subscribed()
    await gateway.every_worker(lambda w: w["up"] and w["engine"] == name and w["listeners"])
    replies = [await gateway.ask(prompt=PROMPT) for _ in range(2)]
    assert [(reply.predicted, reply.cached) for reply in replies] == [(0, 0), (64, 64)]


@pytest.mark.parametrize(
    ("options", "name", "page"),
    [
        ({}, "kvatlas", "/metrics"),
        ({}, "kvatlas", "/kv_event_sources"),
        pytest.param(
            {"trtllm_events": "v2_sha256"},
            "trtllm",
            "/server_info",
        ),
    ],
)
async def test_a_failed_page_does_not_settle_which_engine_a_worker_is(cluster, options, name, page):
    proxy = await cluster.proxy(await cluster.own_worker(**options))
    proxy.failing[page] = 500
    gateway = await cluster.gateway(proxy.url)
    proxy.failing.clear()
    proxy.seen.clear()
    await until(lambda: proxy.seen.count(("GET", "/v1/models")) >= 3)
    [worker] = await gateway.workers()
    assert (worker["engine"], len(worker["listeners"])) == (name, 1)


async def test_a_repeated_discovery_that_fails_keeps_the_blocks_that_are_known(cluster):
    engine = await cluster.engine()
    engine.failing["/metrics"] = 500  # So the discovery is repeated at each poll.
    gateway = await cluster.gateway(engine)
    await gateway.ask(prompt=PROMPT)
    await until(gateway.caught_up)
    engine.failing["/kv_event_sources"] = 503
    await wait_for_requests(engine, "/v1/models", 2)
    engine.failing.clear()
    await wait_for_requests(engine, "/v1/models", 2)
    [worker] = await gateway.workers()
    assert [listener["blocks"] for listener in worker["listeners"]] == [4]


async def test_a_page_that_is_absent_is_not_asked_for_again(cluster):
    engine = await cluster.engine()
    engine.has_sources = False
    await cluster.gateway(f"{engine.url},events=connect:{engine.publisher.address}")
    await engine.publisher.subscribed()
    await wait_for_requests(engine, "/v1/models", 2)
    asked = engine.requests_for("/kv_event_sources")
    await wait_for_requests(engine, "/v1/models", 3)
    assert engine.requests_for("/kv_event_sources") == asked


@pytest.mark.parametrize(
    ("kind", "gauge", "page"),
    [
        (Engine, "running", "/metrics"),
        (Sglang, "queued", "/metrics"),
        (Trtllm, "queued", "/prometheus/metrics"),
    ],
)
@pytest.mark.parametrize("status", [500, 404, 401])
async def test_the_last_load_report_stands_with_its_age(cluster, kind, gauge, page, status):
    busy = await cluster.engine(kind=kind)
    idle = await cluster.engine(kind=kind)
    setattr(busy, gauge, 500)
    gateway = await cluster.gateway(busy, idle)
    await gateway.every_worker(lambda worker: worker["load_report_age_seconds"] is not None)

    async def report_of_busy():
        worker = (await gateway.workers())[0]
        return worker["other_requests"], worker["load_report_age_seconds"]

    async def report_is_old():
        _, age = await report_of_busy()
        return age > 0.2

    busy.failing[page] = status
    await wait_for_requests(busy, page, 2)
    await until(report_is_old)
    assert {(await gateway.ask(prompt=[n] * 20)).worker for n in range(6)} == {idle.url}
    requests, age = await report_of_busy()
    assert requests == 500
    assert age > 0.2

    setattr(busy, gauge, 0)
    busy.failing.clear()
    await gateway.every_worker(
        lambda worker: worker["other_requests"] == 0 and worker["load_report_age_seconds"] < 0.2
    )


async def test_a_worker_that_has_never_reported_its_load_has_no_age(cluster):
    engine = await cluster.engine()
    engine.metrics_status = 404
    gateway = await cluster.gateway(engine)
    await wait_for_requests(engine, "/metrics", 2)
    [worker] = await gateway.workers()
    assert (worker["up"], worker["load_report_age_seconds"]) == (True, None)


async def test_tensorrt_llms_load_is_read_without_draining_its_metrics(cluster):
    engine = await cluster.engine(kind=Trtllm)
    engine.running = 3
    engine.queued = 4
    gateway = await cluster.gateway(engine)
    await gateway.every_worker(lambda worker: worker["other_requests"] == 7)
    await gateway.ask(prompt=PROMPT)
    await wait_for_requests(engine, "/prometheus/metrics", 2)
    assert engine.requests_for("/metrics") == 0
    assert len(engine.iteration_stats) == 1


async def test_canaries_do_not_drain_tensorrt_llms_metrics(cluster, tmp_path):
    engine = await cluster.engine(kind=Trtllm)
    tenants, keys = tenant_file(tmp_path, "a")
    # Without polls, only the canaries ask for metrics after the start.
    gateway = await cluster.gateway(engine, tenants=tenants, poll_seconds=60)
    assert (await gateway.ask(headers=keys["a"], prompt=PROMPT)).status == 200
    assert engine.requests_for("/prometheus/metrics") > 1
    assert engine.requests_for("/metrics") == 0


async def test_the_doctor_does_not_drain_tensorrt_llms_metrics(cluster, monkeypatch):
    monkeypatch.setattr(doctor, "MAX_WAIT_SECONDS", 0.5)
    engine = await cluster.engine(kind=Trtllm)
    examination = doctor.examine(WorkerSpec.parse(engine.url), FleetSettings(), TokenizerSettings())
    assert [finding async for finding in examination]
    assert engine.requests_for("/prometheus/metrics") > 0
    assert engine.requests_for("/metrics") == 0
