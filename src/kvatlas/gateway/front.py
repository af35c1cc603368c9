"""Putting a front together. A front serves the public port: it parses, tokenizes and relays."""

from kvatlas.gateway.auth import Authenticator
from kvatlas.gateway.coordination.interface import CoordinatorLink
from kvatlas.gateway.fleet_copy import FleetCopy
from kvatlas.gateway.frontends.cors import CorsApp
from kvatlas.gateway.frontends.proxy import Proxy
from kvatlas.gateway.pacing import Pacer
from kvatlas.gateway.pipeline import Pipeline
from kvatlas.gateway.preparation import RequestPreparer
from kvatlas.gateway.settings import GatewaySettings
from kvatlas.gateway.tokenize.request_tokenizer import RequestTokenizer
from kvatlas.gateway.transfers.background import BackgroundTasks
from kvatlas.web.http import App
from kvatlas.web.loop_lag import LoopLag


class Front:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._tokenizer = RequestTokenizer(settings.tokenization)
        self.fleet = FleetCopy(settings.fleet, self._tokenizer)
        self._background = BackgroundTasks()

    async def close(self) -> None:
        await self._background.close()
        await self.fleet.close()

    def app(self, coordinator: CoordinatorLink, lag: LoopLag) -> App:
        """Return the app of the public port."""
        settings = self._settings
        pipeline = Pipeline(
            coordinator,
            RequestPreparer(coordinator, self.fleet, self._tokenizer),
            self.fleet,
            lag,
            Pacer(lag),
            self._background,
            Authenticator(settings.tenants),
        )
        return CorsApp(Proxy(pipeline, settings.max_body_bytes), settings.cors)
