"""Putting a front together. A front takes clients' requests: it parses, tokenizes and relays."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from kvatlas.gateway.auth import Authenticator
from kvatlas.gateway.coordination.interface import CoordinatorLink
from kvatlas.gateway.fleet_copy import FleetCopy
from kvatlas.gateway.frontends import proxy
from kvatlas.gateway.frontends.cors import CorsApp
from kvatlas.gateway.frontends.public_api import PublicApi
from kvatlas.gateway.pacing import Pacer
from kvatlas.gateway.pipeline import Pipeline
from kvatlas.gateway.preparation import RequestPreparer
from kvatlas.gateway.settings import GatewaySettings
from kvatlas.gateway.tokenize.request_tokenizer import RequestTokenizer
from kvatlas.gateway.transfers.background import BackgroundTasks
from kvatlas.web.extras import missing_extra
from kvatlas.web.loop_lag import LoopLag
from kvatlas.web.server import serving
from kvatlas.web.tls import ReloadingCertificate

if TYPE_CHECKING:
    from kvatlas.gateway.observability.tracing import Tracing

_log = logging.getLogger(__name__)
_TRACING_VARIABLES = (
    "OTEL_TRACES_EXPORTER",
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
)


class Front:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._tokenizer = RequestTokenizer(settings.tokenization)
        self.fleet = FleetCopy(settings.fleet, self._tokenizer)
        self._background = BackgroundTasks()

    async def close(self) -> None:
        await self._background.close()
        await self.fleet.close()

    @contextlib.asynccontextmanager
    async def serving(
        self, coordinator: CoordinatorLink, lag: LoopLag, sockets: list[socket.socket]
    ) -> AsyncIterator[None]:
        """Serve the public port on these sockets, and the picker's port. Both drain at once."""
        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            for listener in sockets:
                stack.enter_context(listener)
            tracing = _start_tracing()
            if tracing is not None:
                stack.push_async_callback(asyncio.to_thread, tracing.close)
            pipeline = Pipeline(
                coordinator,
                RequestPreparer(coordinator, self.fleet, self._tokenizer),
                self.fleet,
                lag,
                Pacer(lag),
                self._background,
                tracing,
                Authenticator(settings.tenants),
            )
            begin_pickers_drain = None
            if settings.picker is not None:
                from kvatlas.gateway.frontends.picker.server import picking

                begin_pickers_drain = await stack.enter_async_context(picking(pipeline, settings))
            certificate = settings.certificate
            public_port = serving(
                CorsApp(PublicApi(pipeline, settings.max_body_bytes, proxy.relay), settings.cors),
                sockets,
                drain_seconds=settings.drain_seconds,
                stall_seconds=settings.client_timeout,
                tls=None
                if certificate is None
                else ReloadingCertificate(certificate).server_context(),
            )
            await stack.enter_async_context(public_port)
            if begin_pickers_drain is not None:
                stack.callback(begin_pickers_drain)
            yield


def _start_tracing() -> "Tracing | None":
    """Start tracing if OpenTelemetry's standard variables ask for it."""
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    is_disabled |= os.environ.get("OTEL_TRACES_EXPORTER", "").lower() == "none"
    if is_disabled or not any(map(os.environ.get, _TRACING_VARIABLES)):
        return None
    # A cluster may set these variables on every Pod, so the gateway starts without the extra too.
    if problem := missing_extra("tracing", "the tracing that the OTEL_* variables ask for"):
        _log.warning("%s", problem)
        return None
    from kvatlas.gateway.observability.tracing import Tracing

    return Tracing()
