"""One worker: its connections, what it serves, and whether it is up."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from kvatlas.clients.credentials import Credentials
from kvatlas.clients.engine import EngineClient, EngineError
from kvatlas.clients.session import new_session
from kvatlas.clients.upstream import ConnectionPool, UpstreamFault
from kvatlas.engines import DEFAULT_ENGINE, ENGINES, engine_of_models
from kvatlas.engines.adapter import EngineInfo
from kvatlas.engines.models import ServedModel
from kvatlas.engines.prometheus import LoadReport, read_load
from kvatlas.engines.transfers import TransferSetup
from kvatlas.fleet.discovery import discover_ranks
from kvatlas.fleet.health import Health
from kvatlas.fleet.progress import ProgressWatch
from kvatlas.fleet.rank_header import RANK_HEADER, RankHeader
from kvatlas.fleet.settings import FleetSettings, WorkerSpec
from kvatlas.fleet.subscriptions import WorkerSubscriptions
from kvatlas.fleet.traffic import Traffic
from kvatlas.fleet.transfers import abilities_of, merged_setup, setup_problem, without_transfers
from kvatlas.index import Index
from kvatlas.probing.pair import WorkerPair
from kvatlas.probing.prober import ProbeBudget, Prober
from kvatlas.routing.types import Abilities

_log = logging.getLogger(__name__)
_ASLEEP = "its metrics say that it is asleep"
_STALLED = "it makes no progress, and does not answer the smallest request; it may be paused"
_REFUSING = "it makes no progress, and answers the smallest request with 503; it may be paused"
_LEASES_ENDED = (
    "worker %s gave up the blocks of %d handoffs that no decoder had read; check that the decoders "
    "are up, have its connector, and can reach it"
)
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
        prefill_seconds: Callable[["Worker"], float] = lambda worker: 0.0,
    ) -> None:
        """`on_change` is called whenever the worker's state, models, ranks or epoch change.

        `prefill_seconds` tells how long the prefills that are booked on the worker may take.
        """
        self.spec = spec
        self.url = spec.url
        self.base_url = spec.base_url
        self._settings = settings
        self._on_change = on_change
        key = spec.key or settings.worker_key
        self._credentials = Credentials(key, settings.ca_file, spec.server_name)
        self.session = new_session(self._credentials)
        self._poll_connections = ConnectionPool(spec.base_url, self._credentials, math.inf)
        self.client = EngineClient(self.session, spec.base_url, self._poll_connections)
        self.traffic = Traffic(spec.url, ())
        """The clients' requests on the worker. A fleet replaces it with that of its carriers."""
        self.health = Health(self.client, partial(prefill_seconds, self))
        self.progress = ProgressWatch(
            self._run_model, self._other_signs_of_progress, partial(prefill_seconds, self)
        )
        self.rank_header = RankHeader(self.client)
        self.subscriptions = WorkerSubscriptions(spec.url, index, on_events)

        self.engine = DEFAULT_ENGINE
        self.info = EngineInfo()
        self.models: dict[ServedModel, dict[str, Any]] = {}
        """The entries of `/v1/models` as last seen, which are kept while the worker is down."""
        self.base_model: ServedModel | None = None
        """The model that the worker's events are about."""
        self.is_up = False
        self.has_left = False
        self.is_cordoned = False
        """The operator has said that the worker is to get no new work."""
        self.problem: str | None = None
        """Why the worker is down."""
        self.shares_events = False
        """Another worker names the same event endpoint, so the events may be that worker's."""
        self.epoch = 0
        """A number that rises when the worker comes up, unless it had only stalled.

        It also rises when the worker's process has been replaced.
        """
        self.expired_leases = 0
        """The handoffs that the worker has given up unread, as its metrics last showed."""
        self.handoff_check = asyncio.Lock()
        """Held while the gateway tests whether the worker returns a prefiller's parameters."""
        self._handoff_problem: tuple[int, str] | None = None
        """The epoch in which that test failed, and how."""
        self._exclusion: str | None = None
        self._transfer_exclusion: str | None = None
        """These two are the reasons that `exclude` was given."""
        self._process_start_time: float | None = None
        self._load_report: LoadReport | None = None
        self._is_idled = False
        """The worker answers polls, but is left out because it sleeps, is paused or has stalled."""
        self._has_only_stalled = False
        """The worker is down, but nothing suggests that it has lost its cache."""
        self._silent_polls = 0
        self._breaks_at_poll = 0

    @property
    def answers_polls(self) -> bool:
        return self.is_up or self._is_idled

    @property
    def transfers(self) -> TransferSetup:
        return merged_setup(self.spec, self.info.transfers)

    @property
    def abilities(self) -> Abilities:
        rules = self._settings.transfer_rules
        may_hand_off = self._failed_handoff_check is None
        abilities = abilities_of(self.transfers, self.engine, rules, may_hand_off=may_hand_off)
        return abilities if self._transfer_exclusion is None else without_transfers(abilities)

    @property
    def transfer_problem(self) -> str | None:
        """Why the worker is not used for all the transfers that it seems to be meant for."""
        failed_check = self._transfer_exclusion or self._failed_handoff_check
        return failed_check or setup_problem(self.transfers)

    @property
    def _failed_handoff_check(self) -> str | None:
        epoch, problem = self._handoff_problem or (None, None)
        return problem if epoch == self.epoch else None

    def stop_handing_off(self, problem: str) -> None:
        """Take a prefiller out of use until it restarts."""
        _log.error("worker %s: %s", self.url, problem)
        self._handoff_problem = self.epoch, problem
        if not self.has_left:
            self._on_change(self)

    def exclude(self, reason: str | None, *, only_from_transfers: bool = False) -> None:
        """Leave a worker out although it answers, until this is called with no reason."""
        had_transfers = self._transfer_exclusion is None
        self._transfer_exclusion = reason if only_from_transfers else None
        self._exclusion = None if only_from_transfers else reason
        if self._exclusion is not None:
            self._leave_out(self._exclusion)
        elif had_transfers != (self._transfer_exclusion is None) and not self.has_left:
            self._on_change(self)

    def needs_attention(self) -> bool:
        """Tell whether a worker that gets requests has given a reason to poll it soon."""
        if not self.is_up:
            return False
        return (
            self.progress.needs_attention(has_open_requests=self.traffic.has_open_requests)
            or self.health.needs_attention
            or self._silent_polls > 0
            or self.subscriptions.breaks != self._breaks_at_poll
        )

    async def refresh(self, has_backup: Callable[[], bool] = lambda: False) -> bool:
        """Poll the worker. Tell whether it has just come up, perhaps with other flags than before.

        `has_backup` tells whether another worker that is up serves the same model.
        """
        asked_at = time.monotonic()
        self._breaks_at_poll = self.subscriptions.breaks
        try:
            models = await self.client.models()
            base_model = next((model for model in models if model.parent is None), None)
            if base_model is None:
                raise EngineError("/v1/models lists no model")
            # The first poll skips the check, since it does not know yet which one is cheap.
            ready_path = None if self.base_model is None else self.engine.ready_path
            await self.health.at_poll(base_model.id, ready_path=ready_path, has_backup=has_backup)
        except EngineError as error:
            self._poll_failed(error, asked_at)
            return False
        self._silent_polls = 0
        if self._leave_out_if_idle(has_backup):
            return False
        if self._has_only_stalled:
            self._resume()
        joined = not self.is_up or base_model != self.base_model
        if joined or self.subscriptions.needs_discovery:
            joined |= await self._discover(base_model, models)
        if unsupported := self.spec.unsupported_by(self.engine):
            self.mark_down(unsupported)
            return False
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
            self._load_report = None
            return None
        earlier_report = self._load_report
        report = self._load_report = read_load(metrics, self.engine.metrics)
        if report.is_asleep and self.answers_polls:
            self._leave_out(_ASLEEP)
            self.traffic.fail_unanswered(_ASLEEP)
        if report.expired_leases > self.expired_leases and earlier_report is not None:
            _log.warning(_LEASES_ENDED, self.url, report.expired_leases - self.expired_leases)
        self.expired_leases = report.expired_leases
        earlier_start_time = self._process_start_time
        self._process_start_time = report.start_time or earlier_start_time
        if earlier_start_time not in (None, self._process_start_time):
            self.epoch += 1
            self._on_change(self)
        return report

    async def check_after_error(self) -> str | None:
        """Check the worker after an error answer. If it is dead, eject it and return the reason."""
        problem = None if self.has_left else await self.health.after_error()
        if problem is not None:
            self.mark_down(problem)
        return problem

    def after_unanswered(self, fault: UpstreamFault, message: str) -> None:
        if fault is UpstreamFault.READ_TIMEOUT:
            self.health.after_timeout()
        elif fault is UpstreamFault.CONNECT_FAILED:
            self.mark_down(message)

    def mark_down(self, problem: str) -> None:
        was_up = self.is_up
        self._is_idled = False
        self._has_only_stalled = problem == _STALLED and (was_up or self._has_only_stalled)
        if not self.has_left and (was_up or problem != self.problem):
            _log.warning("worker %s is down: %s", self.url, problem)
        self.is_up = False
        self.problem = problem
        if was_up:
            self._on_change(self)

    def cordon(self, is_cordoned: bool) -> None:
        if is_cordoned != self.is_cordoned:
            _log.info("worker %s is %s", self.url, "cordoned" if is_cordoned else "uncordoned")
            self.is_cordoned = is_cordoned
            self._on_change(self)

    async def check_rank_header(self) -> None:
        """Find out anew how the worker numbers its ranks, because it may have refused a number."""
        assert self.base_model is not None
        offset = self.rank_header.offset
        await self.rank_header.check(self.base_model.id, self.subscriptions.rank_numbers())
        if self.rank_header.offset != offset and not self.has_left:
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
        rank = self.rank_header.value_for(next(iter(self.target_names().values())))
        headers = {} if rank is None else {RANK_HEADER: rank}
        metrics_url = self.base_url + self.engine.metrics.path
        return Prober(self.session, self.base_url, budget, [metrics_url], (), headers)

    def pair_with(self, receiver: "Worker", budget: ProbeBudget) -> WorkerPair:
        """Return the path for test requests whose blocks go from this worker to another."""
        rank = next(iter(self.target_names().values()))
        probers = self.prober(budget), receiver.prober(budget)
        return WorkerPair(self.engine, *probers, self.transfers, rank)

    def leave(self) -> None:
        """Stop following the worker. Answers in progress go on, and the caller closes `session`."""
        self.is_up = False
        self.has_left = True
        self.progress.close()
        self.subscriptions.close()
        self._poll_connections.close()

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
        is_unknown = discovered.problem is not None and not discovered.feeds
        is_same_process = self.is_up and base_model == self.base_model
        if is_unknown and is_same_process and self.subscriptions.is_connected:
            return False  # The publishers have not moved, so the earlier discovery still holds.
        before = self.engine, self.info, self.subscriptions.ranks
        self.engine = discovered.engine
        self.info = discovered.info
        changed = self.subscriptions.update(base_model, discovered)
        if changed or not self.is_up:
            self.rank_header.reset(self.subscriptions.rank_numbers())
        if before != (self.engine, self.info, self.subscriptions.ranks):
            self._on_change(self)
        if changed or not self.is_up:
            if self.rank_header.offset:  # The ranks do not start at 0, so the numberings differ.
                await self.rank_header.check(base_model.id, self.subscriptions.rank_numbers())
            await self.subscriptions.wait_until_ready()
        return changed

    def _leave_out_if_idle(self, has_backup: Callable[[], bool]) -> bool:
        """Leave the worker out if it sleeps, is paused, has stalled or is excluded. Tell if it is.

        A model's last worker is not left out for a stall, which may be one very long step.
        """
        report = self._load_report
        if report is not None and report.is_asleep:
            self._leave_out(_ASLEEP)
            return True
        if not self.answers_polls:
            return False
        if self._exclusion is not None:
            return True
        self.progress.at_poll(has_open_requests=self.traffic.has_open_requests)
        if self.progress.refuses_work and has_backup():
            self._leave_out(_REFUSING)
            return True
        if not (self.progress.is_stalled and has_backup()):
            return False
        self._leave_out(_STALLED)
        # Without events or metrics, a worker that computes looks just like one that is frozen.
        would_show_progress = self.subscriptions.is_connected or (report and report.progress)
        if self.progress.is_hopeless and would_show_progress:
            self.traffic.fail_waiting(_STALLED)
        return True

    def _leave_out(self, problem: str) -> None:
        self.mark_down(problem)
        self._is_idled = True

    async def _run_model(self, seconds: float) -> None:
        assert self.base_model is not None
        await self.client.run_model(self.base_model.id, seconds)

    def _other_signs_of_progress(self) -> object:
        stored_blocks = sum(one.worker.counts.stored_blocks for one in self.subscriptions)
        counters = None if self._load_report is None else self._load_report.progress
        return stored_blocks, counters, self.traffic.outputs

    def _resume(self) -> None:
        """Take the worker back after a stall, with its epoch, and so with its conversations."""
        self._is_idled = self._has_only_stalled = False
        self.is_up = True
        self.problem = None
        _log.info("worker %s makes progress again", self.url)
        self._on_change(self)

    def _mark_up(self) -> None:
        self._is_idled = self._has_only_stalled = False
        self.is_up = True
        self.problem = None
        self.epoch += 1
        self._process_start_time = None
        _log.info("worker %s serves %s", self.url, ", ".join(model.id for model in self.models))
        self.subscriptions.warn_if_missing(self.engine)
        if self.transfer_problem is not None:
            _log.warning("worker %s: %s", self.url, self.transfer_problem)
        self._on_change(self)

    def _poll_failed(self, error: EngineError, asked_at: float) -> None:
        """Eject the worker, unless it is merely busy, or the fault is the gateway's own."""
        if error.is_local and self.answers_polls:
            return
        # A worker that is slow to answer the poll, but does answer requests, is not dead.
        is_silent = error.timed_out and self.traffic.last_activity < asked_at
        self._silent_polls = self._silent_polls + 1 if is_silent else 0
        is_hung = self._silent_polls >= _SILENT_POLLS_BEFORE_EJECTION
        if is_hung:
            self.traffic.fail_waiting(str(error))
        is_busy = self.is_up and (error.timed_out or error.status == 429)
        if is_hung or not is_busy:
            self.mark_down(str(error))
