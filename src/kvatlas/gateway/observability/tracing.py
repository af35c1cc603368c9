"""OpenTelemetry spans for each request. They hold no prompt, salt or key.

This module needs the extra `kvatlas[tracing]`, and is loaded only if the `OTEL_*` variables ask for
traces. The SDK reads the other variables itself: the endpoint, the sampler, the resource and so on.
"""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvatlas.api.route import Route
from kvatlas.api.usage import TokenUsage
from kvatlas.gateway.coordination.interface import Assignment, Ending
from kvatlas.routing.types import Rejection
from kvatlas.web.http import HttpError
from kvatlas.web.server import StartupError

_TRACE_CONTEXT = TraceContextTextMapPropagator()
_NAME = __name__.partition(".")[0]


class Tracing:
    def __init__(self) -> None:
        resource = Resource.create({SERVICE_NAME: _NAME}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in os.environ.get("OTEL_TRACES_EXPORTER", "").lower().split(","):
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name.strip() or "otlp")))
        self._tracer = self._provider.get_tracer(_NAME)

    def begin(
        self,
        route: Route,
        method: str,
        headers: Mapping[str, str],
        request_id: str,
        tenant: str | None,
    ) -> "RequestTrace":
        """Start a request's span, as a child of the client's if its headers name one."""
        attributes = {
            "http.request.method": method,
            "http.route": route.path,
            "kvatlas.request_id": request_id,
        }
        if tenant is not None:
            attributes["kvatlas.tenant"] = tenant
        parent = propagate.extract(headers)
        span = self._tracer.start_span(
            f"{method} {route.path}", parent, SpanKind.SERVER, attributes
        )
        return RequestTrace(self._tracer, span, route)

    def close(self) -> None:
        """Send the spans that are left. It may wait for the collector."""
        self._provider.shutdown()


class RequestTrace:
    """The spans of one request. An error shows only by its code, since a message may quote text."""

    def __init__(self, tracer: trace.Tracer, span: Span, route: Route) -> None:
        self._tracer = tracer
        self._span = span
        self._parent = trace.set_span_in_context(span)
        self._gen_ai: dict[str, str | int] = {}
        if route.uses_cache:
            self._gen_ai["gen_ai.operation.name"] = route.gen_ai_operation
        self._leg: Span | None = None
        self._status: int | None = None

    @contextlib.contextmanager
    def tokenizing(self) -> Iterator[None]:
        span = self._tracer.start_span("tokenize", self._parent)
        try:
            yield
        finally:
            span.end()

    def prepared(self, model: str, max_output_tokens: int) -> None:
        self._gen_ai["gen_ai.request.model"] = model
        if max_output_tokens > 0:
            self._gen_ai["gen_ai.request.max_tokens"] = min(max_output_tokens, 1 << 62)

    def chose(self, asked_at_ns: int, outcome: Assignment | Rejection) -> None:
        """Add the spans from the asking for a worker until now: any wait, and the decision."""
        now = time.time_ns()
        attributes: dict[str, str | int] = {}
        if isinstance(outcome, Rejection):
            attributes["error.type"] = outcome.kind
            queue_seconds = math.inf if outcome.kind == "timed_out" else None
        else:
            attributes["kvatlas.worker"] = outcome.worker
            attributes["kvatlas.predicted_tokens"] = outcome.predicted_tokens
            if outcome.transfer is not None:
                attributes["kvatlas.transfer.kind"] = str(outcome.transfer.kind)
                attributes["kvatlas.transfer.source"] = outcome.transfer.source
            queue_seconds = outcome.queue_seconds
        left_queue_at = asked_at_ns
        if queue_seconds is not None:
            left_queue_at += round(min(queue_seconds * 1e9, now - asked_at_ns))
            self._tracer.start_span("queue", self._parent, start_time=asked_at_ns).end(
                left_queue_at
            )
        self._tracer.start_span(
            "decide", self._parent, attributes=attributes, start_time=left_queue_at
        ).end(now)

    @contextlib.contextmanager
    def first_leg(self, url: str, engine: str, headers: dict[str, str]) -> Iterator[None]:
        """Span a prefiller's request, and name the span in that request's headers."""
        span = self._start_leg("prefill", url, engine, headers)
        try:
            yield
        except BaseException:
            _mark_failed(span, "worker_failed")
            raise
        finally:
            span.end()

    def begin_attempt(self, url: str, engine: str, headers: Mapping[str, str]) -> dict[str, str]:
        """Start the span of the leg that answers. Return the headers with which to send it."""
        self.attempt_failed("retried")
        operation = self._gen_ai.get("gen_ai.operation.name", "forward")
        name = f"{operation} {self._gen_ai.get('gen_ai.request.model', '')}".strip()
        traced_headers = dict(headers)
        self._leg = self._start_leg(name, url, engine, traced_headers)
        return traced_headers

    def attempt_answered(
        self, status: int, failure: HttpError | None, usage: TokenUsage | None
    ) -> None:
        self._status = status
        if self._leg is None:
            return
        self._leg.set_attribute("http.response.status_code", status)
        if usage is not None:
            counts = {
                "gen_ai.usage.input_tokens": usage.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
            }
            self._leg.set_attributes({name: n for name, n in counts.items() if n is not None})
        if failure is not None or status >= 400:
            _mark_failed(self._leg, (failure and failure.code) or str(status))
        self._leg.end()
        self._leg = None

    def attempt_failed(self, code: str) -> None:
        if self._leg is not None:
            _mark_failed(self._leg, code)
            self._leg.end()
            self._leg = None

    def end(self, ending: Ending) -> None:
        error = ending.error or ("cancelled" if ending.is_cancelled else None)
        self.attempt_failed(error or "cancelled")
        span = self._span
        span.set_attributes(self._gen_ai)
        status = ending.status or self._status
        if status is not None:
            span.set_attribute("http.response.status_code", status)
        if error is not None:
            span.set_attribute("error.type", error)
        if status is not None and status >= 500:
            _mark_failed(span, error or str(status))
        span.end()

    def _start_leg(self, name: str, url: str, engine: str, headers: dict[str, str]) -> Span:
        parts = urlsplit(url)
        attributes: dict[str, str | int] = {
            **self._gen_ai,
            "gen_ai.provider.name": engine,
            "server.address": parts.hostname or "",
            "server.port": parts.port or (443 if parts.scheme == "https" else 80),
        }
        span = self._tracer.start_span(name, self._parent, SpanKind.CLIENT, attributes)
        carrier: dict[str, str] = {}
        _TRACE_CONTEXT.inject(carrier, trace.set_span_in_context(span))
        if "traceparent" in carrier:
            headers["traceparent"] = carrier["traceparent"]
        return span


def _mark_failed(span: Span, code: str) -> None:
    span.set_attribute("error.type", code)
    span.set_status(StatusCode.ERROR)


def _exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter()
    if name != "otlp":
        raise StartupError(f"OTEL_TRACES_EXPORTER must be otlp, console or none, not {name!r}")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
    protocol = protocol or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol != "http/protobuf":
        raise StartupError(f"the OTLP protocol must be http/protobuf or grpc, not {protocol!r}")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()
