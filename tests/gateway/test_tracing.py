"""Spans, as a collector gets them over OTLP."""

import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from kvatlas.routing.transfers.rules import TransferMode, TransferRules
from kvatlas.tenants.file import TenantFile
from tests.support.tenants import add_tenant

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
PARENT_ID = "b7ad6b7169203331"
TRACED = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01"}


class Collector:
    def __init__(self):
        self.raw = b""

    async def receive(self, request):
        self.raw += await request.read()  # Messages of one type merge when they are joined.
        return web.Response()

    def spans(self):
        """Return the spans of the client's trace, by their names."""
        resources = ExportTraceServiceRequest.FromString(self.raw).resource_spans
        spans = [span for one in resources for scope in one.scope_spans for span in scope.spans]
        return {span.name: span for span in spans if span.trace_id.hex() == TRACE_ID}


def attributes(span):
    return {one.key: one.value.string_value or one.value.int_value for one in span.attributes}


@pytest.fixture
async def collector(monkeypatch):
    collector = Collector()
    application = web.Application()
    application.router.add_post("/v1/traces", collector.receive)
    async with TestServer(application, host="127.0.0.1") as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", str(server.make_url("")))
        monkeypatch.setenv("OTEL_SERVICE_NAME", "our-gateway")
        yield collector


@pytest.mark.parametrize("front", ["proxy", "processes", "picker"])
async def test_spans_continue_the_clients_trace_and_hold_no_secret(
    collector, cluster, tmp_path, front
):
    alice = add_tenant(tmp_path / "tenants", "alice")
    engine = await cluster.engine()
    start = cluster.behind_envoy if front == "picker" else cluster.gateway
    settings = {"tenants": TenantFile(tmp_path / "tenants"), "queue_seconds": 5}
    gateway = await start(engine, processes=2 if front == "processes" else 1, **settings)
    chat = {"messages": [{"role": "user", "content": "a private text " * 5}], "max_tokens": 9}
    await gateway.ask("chat/completions", alice, cache_salt="pepper", **chat)
    await gateway.ask("chat/completions", alice, **chat, model="a private name")
    reply = await gateway.ask("chat/completions", alice | TRACED, cache_salt="pepper", **chat)
    await gateway.stop()

    spans = collector.spans()
    root = spans.pop("POST /v1/chat/completions")
    assert root.parent_span_id.hex() == PARENT_ID
    assert attributes(root)["kvatlas.tenant"] == "alice"
    assert {span.parent_span_id for span in spans.values()} == {root.span_id}
    in_order = sorted(spans, key=lambda name: spans[name].start_time_unix_nano)
    assert in_order == ["tokenize", "queue", "decide", "chat m"]
    leg = spans["chat m"]
    raw, headers = engine.received[-1]
    assert headers["traceparent"] == f"00-{TRACE_ID}-{leg.span_id.hex()}-01"
    assert attributes(leg).items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.request.model", "m"),
        ("gen_ai.request.max_tokens", 9),
        ("gen_ai.usage.input_tokens", reply.body["usage"]["prompt_tokens"]),
        ("gen_ai.usage.cache_read.input_tokens", reply.cached),
    }
    assert b"our-gateway" in collector.raw
    salt = raw.rpartition(b'"cache_salt":"')[2][:64]
    for secret in b"private", b"pepper", salt, alice["authorization"][7:].encode():
        assert secret not in collector.raw


async def test_both_legs_of_a_handoff_have_a_span(collector, cluster):
    workers = [
        await cluster.own_worker(transfers={"kv_connector": "NixlConnector", "kv_role": "kv_both"})
        + f",role={role}"
        for role in ("prefill", "decode")
    ]
    gateway = await cluster.gateway(*workers, transfer_rules=TransferRules(TransferMode.ALWAYS))
    await gateway.ask(headers=TRACED, prompt=list(range(100)), max_tokens=2)
    await gateway.stop()
    spans = collector.spans()
    legs = [attributes(spans[name])["server.port"] for name in ("prefill", "text_completion m")]
    assert all(f":{port}," in worker for port, worker in zip(legs, workers, strict=True))
    assert spans["prefill"].end_time_unix_nano <= spans["text_completion m"].start_time_unix_nano


async def test_the_standard_variables_switch_tracing_off(collector, cluster, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine)
    await gateway.ask(headers=TRACED, prompt="a")
    await gateway.stop()
    assert (collector.raw, engine.received[-1][1]["traceparent"]) == (b"", TRACED["traceparent"])


def test_a_gateway_loads_no_extra_that_it_does_not_use():
    code = "import sys, kvatlas.cli, kvatlas.gateway.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"opentelemetry", "grpc", "lightkube"} & set(loaded)
