"""The picker's gRPC server, with Envoy's ext_proc service and gRPC's health check."""

import asyncio
import contextlib
import hmac
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from grpc import aio

from kvatlas.gateway.frontends.cors import CorsApp
from kvatlas.gateway.frontends.picker import messages
from kvatlas.gateway.frontends.picker.addresses import Addresses
from kvatlas.gateway.frontends.picker.exchange import Exchange
from kvatlas.gateway.frontends.picker.stream import (
    PickerRequest,
    ProcessingStream,
    StreamClosedError,
)
from kvatlas.gateway.frontends.public_api import PublicApi
from kvatlas.gateway.pipeline import Pipeline
from kvatlas.gateway.request_context import RequestContext
from kvatlas.gateway.settings import GatewaySettings, PickerSettings
from kvatlas.warn_once import WarnOnce
from kvatlas.web.http import HttpError, Request, Response
from kvatlas.web.reader import UploadBudget
from kvatlas.web.server import StartupError, address_of
from kvatlas.web.tls import ReloadingCertificate

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"

_log = logging.getLogger(__name__)
_READINESS_NAMES = ("", "readiness", "inference-extension", SERVICE)
_MOST_UNACCEPTED_CALLS = 1_000_000
_OPTIONS = [
    # By default, gRPC cancels most of a burst before Python has seen it. Admission is the limit.
    ("grpc.server.max_pending_requests", _MOST_UNACCEPTED_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MOST_UNACCEPTED_CALLS),
    ("grpc.server_max_unrequested_time_in_server", 3600),
    # A proxy whose host vanishes sends no FIN, and its requests must still be released.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]

_Call = aio.ServicerContext[Any, Any]


class Picker:
    def __init__(self, pipeline: Pipeline, settings: GatewaySettings, own: PickerSettings) -> None:
        self.is_draining = False
        self._fallbacks = own.fallbacks
        self._token = own.required_token(settings.admin_auth)
        self._app = CorsApp(
            PublicApi(pipeline, settings.max_body_bytes, self._deliver), settings.cors
        )
        self._addresses = Addresses(pipeline.fleet)
        self._upload_budget = UploadBudget(settings.max_body_bytes)
        self._warnings = WarnOnce(_log)

    async def process(self, _: object, call: _Call) -> None:
        """Serve one HTTP request. Returning tells Envoy that all is well, so faults must abort."""
        if not self._has_token(call):
            self._warnings.warn("a caller of the picker was refused, since it lacks the token")
            await call.abort(grpc.StatusCode.UNAUTHENTICATED, "send `authorization: Bearer TOKEN`")
        stream = ProcessingStream(call)
        try:
            response = await self._answer(stream)
            if response is None or not stream.has_answered:
                if response is not None:
                    await stream.answer(response)
                await stream.wait_until_closed()
                return
        except (StreamClosedError, asyncio.CancelledError, aio.InternalError):
            pass
        except Exception:
            _log.exception("a request failed")
        finally:
            stream.close()
        await call.abort(grpc.StatusCode.ABORTED, "the request has ended early")

    async def check_health(self, request: Any, call: _Call) -> Any:
        """Say whether the picker takes requests. It does without workers too, to answer 503."""
        if request.service not in ("liveness", *_READINESS_NAMES):
            await call.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        is_serving = request.service == "liveness" or not self.is_draining
        status = messages.SERVING if is_serving else messages.NOT_SERVING
        return messages.HealthCheckResponse(status=status)

    async def _answer(self, stream: ProcessingStream) -> Response | None:
        try:
            request = await stream.read_request(self._app.max_body_bytes, self._upload_budget)
        except HttpError as error:
            if error.status >= 500:
                self._warnings.warn(error.message)
            return self._app.refuse(error)
        answer = self._app.handle(request)
        return answer if isinstance(answer, Response) else await answer

    async def _deliver(self, context: RequestContext, request: Request) -> None:
        assert isinstance(request, PickerRequest)
        await Exchange(context, request, self._addresses, self._fallbacks).run()

    def _has_token(self, call: _Call) -> bool:
        if self._token is None:
            return True
        expected = f"Bearer {self._token}".encode()
        given = (
            str(value)
            for name, value in call.invocation_metadata() or ()
            if name == "authorization"
        )
        return any(hmac.compare_digest(value.encode(), expected) for value in given)


@contextlib.asynccontextmanager
async def picking(
    pipeline: Pipeline, settings: GatewaySettings
) -> AsyncIterator[Callable[[], None]]:
    """Run the picker. Yield a function that begins its drain, for which the exit then waits."""
    own = settings.picker
    assert own is not None
    picker = Picker(pipeline, settings, own)
    options = [
        *_OPTIONS,
        ("grpc.so_reuseport", int(settings.processes > 1)),
        (
            "grpc.max_receive_message_length",
            min(settings.max_body_bytes + (1 << 20), (1 << 31) - 1),
        ),
    ]
    server = aio.server(handlers=_handlers(picker), options=options)
    address = address_of(own.host, own.port)
    try:
        if own.certificate is None:
            server.add_insecure_port(address)
        else:
            certificate = ReloadingCertificate(own.certificate)
            server.add_secure_port(address, _credentials(certificate))
    except RuntimeError:
        raise StartupError(f"the picker cannot listen on {address}") from None
    await server.start()
    drains: list[asyncio.Task[None]] = []

    def begin_drain() -> None:
        if not picker.is_draining:
            picker.is_draining = True
            drains.append(asyncio.create_task(server.stop(settings.drain_seconds)))

    try:
        yield begin_drain
    finally:
        begin_drain()
        try:
            await asyncio.wait(drains)
        finally:  # A second signal cancels the drain.
            await server.stop(None)


def _handlers(picker: Picker) -> list[grpc.GenericRpcHandler]:
    process = grpc.stream_stream_rpc_method_handler(
        picker.process,
        messages.ProcessingRequest.FromString,
        messages.ProcessingResponse.SerializeToString,
    )
    check = grpc.unary_unary_rpc_method_handler(
        picker.check_health,
        messages.HealthCheckRequest.FromString,
        messages.HealthCheckResponse.SerializeToString,
    )
    return [
        grpc.method_handlers_generic_handler(SERVICE, {"Process": process}),
        grpc.method_handlers_generic_handler("grpc.health.v1.Health", {"Check": check}),
    ]


def _credentials(certificate: ReloadingCertificate) -> grpc.ServerCredentials:
    """Return credentials for which gRPC asks anew with each connection."""

    def configuration() -> grpc.ServerCertificateConfiguration:
        loaded = certificate.current()
        return grpc.ssl_server_certificate_configuration(
            [(loaded.key, loaded.chain)], loaded.client_authorities
        )

    checks_clients = certificate.current().client_authorities is not None
    return grpc.dynamic_ssl_server_credentials(configuration(), configuration, checks_clients)
