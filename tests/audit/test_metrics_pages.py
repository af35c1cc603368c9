"""The audit reads counters from the page that the engine's adapter names."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from kvatlas.audit.run import AuditSettings, audit
from kvatlas.probing import counters

BLOCK_SIZE = 32


class TrtllmStandIn:
    """Serves completions without `cached_tokens`, so that only its counters show a hit."""

    def __init__(self):
        self.url = None
        self.queue_reads = 0
        self._prompts = set()
        self._reused_blocks = 0
        self._missed_blocks = 0
        self.app = web.Application()
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_get("/metrics", self._read_queue)
        self.app.router.add_get("/prometheus/metrics", self._counters)
        self.app.router.add_post("/v1/completions", self.complete)

    async def _models(self, _):
        return web.json_response({"data": [{"id": "m", "owned_by": "tensorrt_llm"}]})

    async def _read_queue(self, _):
        self.queue_reads += 1
        return web.json_response([])

    async def _counters(self, _):
        return web.Response(
            text=f"trtllm_kv_cache_reused_blocks_total {self._reused_blocks}\n"
            f"trtllm_kv_cache_missed_blocks_total {self._missed_blocks}\n"
        )

    async def complete(self, request):
        body = await request.json()
        key = (body["prompt"], body.get("cache_salt"))
        blocks = len(body["prompt"]) // BLOCK_SIZE
        if key in self._prompts:
            self._reused_blocks += blocks
        else:
            self._missed_blocks += blocks
        self._prompts.add(key)
        return web.json_response({"usage": {"prompt_tokens": len(body["prompt"])}})


@pytest.fixture
async def engine(monkeypatch):
    monkeypatch.setattr(counters, "_POLL_SECONDS", 0.001)
    engine = TrtllmStandIn()
    async with TestServer(engine.app) as server:
        engine.url = f"http://127.0.0.1:{server.port}"
        yield engine


def assert_isolated_by_counters(report):
    assert report.outcome == "isolated"
    assert {cell.verdict.signal for cell in report.cells} == {None, "counters"}


@pytest.mark.parametrize("metrics_path", [None, "", "/v1/", "/prometheus/metrics"])
async def test_trtllms_metrics_queue_is_left_alone(engine, metrics_path):
    metrics = [] if metrics_path is None else [engine.url + metrics_path]
    report = await audit(AuditSettings(engine.url, metrics=metrics))
    assert engine.queue_reads == 0
    assert_isolated_by_counters(report)


async def test_an_engine_behind_a_gateway_is_asked_which_engine_it_is(engine):
    async def anonymous_models(_):
        return web.json_response({"data": [{"id": "m"}]})

    gateway = web.Application()
    gateway.router.add_get("/v1/models", anonymous_models)
    gateway.router.add_post("/v1/completions", engine.complete)
    async with TestServer(gateway) as server:
        settings = AuditSettings(f"http://127.0.0.1:{server.port}", metrics=[engine.url])
        report = await audit(settings)
    assert engine.queue_reads == 0
    assert_isolated_by_counters(report)
