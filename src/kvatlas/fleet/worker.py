"""One worker: its connections, what it serves, and whether it is up."""

import logging
import time
from collections.abc import Callable, Hashable
from typing import Any

from kvatlas.clients.credentials import Credentials
from kvatlas.clients.engine import EngineClient, EngineError
from kvatlas.clients.session import new_session
from kvatlas.clients.upstream import ConnectionPool
from kvatlas.engines import DEFAULT_ENGINE, ENGINES, engine_of_models
from kvatlas.engines.adapter import EngineInfo
from kvatlas.engines.models import ServedModel
from kvatlas.engines.prometheus import LoadReport, read_load
from kvatlas.fleet.discovery import discover_ranks
from kvatlas.fleet.health import Health
from kvatlas.fleet.settings import FleetSettings, WorkerSpec
from kvatlas.fleet.subscriptions import WorkerSubscriptions
from kvatlas.index import Index
from kvatlas.probing.prober import ProbeBudget, Prober

RANK_HEADER = "x-data-parallel-rank"

_log = logging.getLogger(__name__)
_SILENT_POLLS_BEFORE_EJECTION = 3


class Worker:
    """An engine's server, as the gateway last saw it. `refresh` looks again."""

    def __init__(
        self,
        spec: WorkerSpec,
        settings: FleetSettings,
        index: Index,
        *,
        on_change: Callable[["Worker"], None] = lambda worker: None,
        on_events: Callable[[str], None] = lambda rank_name: None,
    ) -> None:
        """`on_change` is called whenever the worker's state, models, ranks or epoch change."""
        self.spec = spec
        self.url = spec.url
        self.base_url = spec.base_url
        self._settings = settings
        self._on_change = on_change
        key = spec.key or settings.worker_key
        self._credentials = Credentials(key, settings.ca_file, spec.server_name)
        self.session = new_session(self._credentials)
        self.client = EngineClient(self.session, spec.base_url)
        self.connections = ConnectionPool(spec.base_url, self._credentials, settings.worker_timeout)
        self.health = Health(self.client)
        self.subscriptions = WorkerSubscriptions(spec.url, index, on_events)

        self.engine = DEFAULT_ENGINE
        self.info = EngineInfo()
        self.models: dict[ServedModel, dict[str, Any]] = {}
        """The entries of `/v1/models` as last seen, which are kept while the worker is down."""
        self.base_model: ServedModel | None = None
        """The model that the worker's events are about."""
        self.is_up = False
        self.has_left = False
        self.problem: str | None = None
        """Why the worker is down."""
        self.shares_events = False
        """Another worker names the same event endpoint, so the events may be that worker's."""
        self.epoch = 0
        """A number that rises when the worker comes up, or its process has been replaced."""
        self._process_start_time: float | None = None
        self._silent_polls = 0

    async def refresh(self, has_backup: Callable[[], bool] = lambda: False) -> bool:
        """Poll the worker. Tell whether it has just come up, perhaps with other flags than before.

        `has_backup` tells whether another worker that is up serves the same model.
        """
        asked_at = time.monotonic()
        try:
            models = await self.client.models()
            base_model = next((model for model in models if model.parent is None), None)
            if base_model is None:
                raise EngineError("/v1/models lists no model")
            routine = self.base_model is not None and not self.engine.health_check_generates
            await self.health.at_poll(base_model.id, routine=routine, has_backup=has_backup)
        except EngineError as error:
            self._poll_failed(error, asked_at)
            return False
        self._silent_polls = 0
        joined = not self.is_up or base_model != self.base_model
        if joined or self.subscriptions.needs_discovery:
            joined |= await self._discover(base_model, models)
        models_changed = models.keys() != self.models.keys()
        self.models = models
        self.base_model = base_model
        self.subscriptions.note_lora_paths(models)
        if joined:
            self._mark_up()
        elif models_changed:
            self._on_change(self)
        return joined

    async def scrape_load(self) -> LoadReport | None:
        """Read the worker's load from its metrics. Return None if that fails or it has none."""
        try:
            metrics = await self.client.page(self.engine.metrics.path)
        except EngineError:
            return None
        if metrics is None:
            return None
        report = read_load(metrics, self.engine.metrics)
        earlier_start_time = self._process_start_time
        self._process_start_time = report.start_time or earlier_start_time
        if earlier_start_time not in (None, self._process_start_time):
            self.epoch += 1
            self._on_change(self)
        return report

    def mark_down(self, problem: str) -> None:
        was_up = self.is_up
        if not self.has_left and (was_up or problem != self.problem):
            _log.warning("worker %s is down: %s", self.url, problem)
        self.is_up = False
        self.problem = problem
        if was_up:
            self._on_change(self)

    def restart_signs(self) -> Hashable:
        """Return a value that changes with every sign of a restart, in polls or in the events."""
        return self.epoch, sum(
            one.breaks + one.worker.counts.restarts for one in self.subscriptions
        )

    def target_names(self) -> dict[str, int | None]:
        """Return the name of each place that a request can be steered to, with its rank."""
        return {name: rank for name, rank, _ in self.subscriptions.ranks} or {self.url: None}

    def prober(self, budget: ProbeBudget) -> Prober:
        """Return a prober for the gateway's own test requests, which go to the first rank."""
        rank = next(iter(self.target_names().values()))
        headers = {} if rank is None else {RANK_HEADER: str(rank)}
        metrics_url = self.base_url + self.engine.metrics.path
        return Prober(self.session, self.base_url, budget, [metrics_url], (), headers)

    def leave(self) -> None:
        """Stop following the worker. Answers in progress go on, and the caller closes `session`."""
        self.is_up = False
        self.has_left = True
        self.subscriptions.close()
        self.connections.close()

    async def _discover(
        self, base_model: ServedModel, models: dict[ServedModel, dict[str, Any]]
    ) -> bool:
        """Subscribe to where the worker publishes now, and tell whether that has changed."""
        named = ENGINES[self.spec.engine] if self.spec.engine else engine_of_models(models.values())
        discovered = await discover_ranks(
            self.client,
            self.spec,
            named,
            worker_credentials=self._credentials,
            own_credentials=self._settings.own_credentials,
        )
        before = self.engine, self.info, self.subscriptions.ranks
        self.engine = discovered.engine
        self.info = discovered.info
        changed = self.subscriptions.update(base_model, discovered)
        if before != (self.engine, self.info, self.subscriptions.ranks):
            self._on_change(self)
        if changed or not self.is_up:
            await self.subscriptions.wait_until_ready()
        return changed

    def _mark_up(self) -> None:
        self.is_up = True
        self.problem = None
        self.epoch += 1
        self._process_start_time = None
        _log.info("worker %s serves %s", self.url, ", ".join(model.id for model in self.models))
        self.subscriptions.warn_if_missing(self.engine.setup_flags.events)
        self._on_change(self)

    def _poll_failed(self, error: EngineError, asked_at: float) -> None:
        """Eject the worker, unless it is merely busy."""
        # A worker that is slow to answer the poll, but does answer requests, is not dead.
        is_silent = error.timed_out and self.connections.last_activity < asked_at
        self._silent_polls = self._silent_polls + 1 if is_silent else 0
        is_hung = self._silent_polls >= _SILENT_POLLS_BEFORE_EJECTION
        if is_hung:
            self.connections.fail_waiting(str(error))
        is_busy = self.is_up and (error.timed_out or error.status == 429)
        if is_hung or not is_busy:
            self.mark_down(str(error))
