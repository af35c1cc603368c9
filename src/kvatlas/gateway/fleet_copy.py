"""A front's copy of the fleet: what each worker serves, and the connections to it."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from kvatlas.clients.credentials import Credentials
from kvatlas.clients.engine import EngineClient
from kvatlas.clients.session import new_session
from kvatlas.clients.upstream import ConnectionPool
from kvatlas.engines import DEFAULT_ENGINE, ENGINES
from kvatlas.engines.adapter import EngineInfo
from kvatlas.engines.models import ServedModel
from kvatlas.engines.transfers import TransferSetup
from kvatlas.fleet.models import ModelCatalog
from kvatlas.fleet.settings import FleetSettings, WorkerSpec
from kvatlas.fleet.traffic import TrafficReport
from kvatlas.gateway.coordination.interface import TokenizerStatus, WorkerState
from kvatlas.gateway.tokenize.request_tokenizer import RequestTokenizer
from kvatlas.routing.types import NO_TRANSFERS


class WorkerCopy:
    """One worker as a front knows it. `fleet.Worker` describes the attributes that both have."""

    def __init__(self, spec: WorkerSpec, settings: FleetSettings) -> None:
        self.url = spec.url
        self.base_url = spec.base_url
        key = spec.key or settings.worker_key
        credentials = self.credentials = Credentials(key, settings.ca_file, spec.server_name)
        self.connections = ConnectionPool(spec.base_url, credentials, settings.worker_timeout)
        self.session = new_session(credentials)
        self.client = EngineClient(self.session, spec.base_url)
        """The client with which the worker is asked to tokenize."""
        self.outputs = 0
        """The chunks that the worker has streamed. Whoever reads them adds to this."""
        self.engine = DEFAULT_ENGINE
        self.info = EngineInfo()
        self.models: dict[ServedModel, dict[str, Any]] = {}
        self.base_model: ServedModel | None = None
        self.transfers = TransferSetup()
        self.abilities = NO_TRANSFERS
        self.is_up = False
        self.has_left = False
        self.requests_through_envoy = 0

    @contextlib.contextmanager
    def carried_by_envoy(self) -> Iterator[None]:
        """Count a request that is on the worker, but not on one of `connections`."""
        self.requests_through_envoy += 1
        try:
            yield
        finally:
            self.requests_through_envoy -= 1


class FleetCopy:
    """The workers of one front. The coordinator changes them, through the `FrontLink` methods."""

    def __init__(self, settings: FleetSettings, tokenizer: RequestTokenizer) -> None:
        self.workers: dict[str, WorkerCopy] = {}
        """The workers by their URL."""
        self.models = ModelCatalog(settings.model_aliases)
        self._settings = settings
        self._tokenizer = tokenizer
        self._closings: set[asyncio.Task[None]] = set()

    def has_worker_up(self) -> bool:
        return any(worker.is_up for worker in self.workers.values())

    def update_worker(self, state: WorkerState) -> None:
        url = state.spec.url
        if url not in self.workers:
            self.workers[url] = WorkerCopy(state.spec, self._settings)
        worker = self.workers[url]
        worker.engine = ENGINES[state.engine]
        worker.info = state.info
        worker.models = state.models
        worker.base_model = state.base_model
        worker.transfers = state.transfers
        worker.abilities = state.abilities
        worker.is_up = state.is_up
        worker.has_left = state.has_left
        self.models.update(worker)
        if worker.has_left:
            self._close(worker)

    def worker_joined(self, url: str) -> None:
        if url in self.workers:
            self._tokenizer.worker_joined(self.workers[url])

    def tokenizer_status(self) -> TokenizerStatus:
        return TokenizerStatus(self._tokenizer.counts(), self._tokenizer.local_models())

    def traffic_of(self, url: str) -> TrafficReport:
        worker = self.workers.get(url)
        if worker is None:
            return TrafficReport()
        connections = worker.connections
        has_open_requests = worker.requests_through_envoy > 0 or connections.has_open_requests
        return TrafficReport(worker.outputs, connections.last_activity, has_open_requests)

    def fail_requests(self, url: str, why: str, only_unanswered: bool) -> None:
        if url not in self.workers:
            return
        if only_unanswered:
            self.workers[url].connections.fail_unanswered(why)
        else:
            self.workers[url].connections.fail_waiting(why)

    async def close(self) -> None:
        for worker in list(self.workers.values()):
            self._close(worker)
        await asyncio.gather(*self._closings)

    def _close(self, worker: WorkerCopy) -> None:
        """Forget a worker. Its answers in progress go on."""
        del self.workers[worker.url]
        worker.connections.close()
        closing = asyncio.create_task(worker.session.close())
        self._closings.add(closing)
        closing.add_done_callback(self._closings.discard)
