"""Canaries: tests that a worker really keeps two salts apart, since an engine may drop a salt.

A worker serves tenants on a variant of a route only once that variant has passed its canary, and
only until the worker restarts. A canary runs when its variant is first asked for.
"""

import asyncio
import functools
import logging
import math
import time
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvatlas.api.route import Route
from kvatlas.engines.models import ServedModel
from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.transfers.canary import has_both_ends, run_transfer_canary
from kvatlas.probing.isolation import IsolationTest, ProbeTarget
from kvatlas.probing.prober import ProbeBudget
from kvatlas.probing.variants import VARIANTS, ProbeIdentity, ProbeVariant, variants_of
from kvatlas.probing.verdict import IsolationOutcome, Verdict
from kvatlas.routing.types import TransferKind
from kvatlas.tenants.isolation import RequestFeatures
from kvatlas.web.http import HttpError

MAX_WAIT_SECONDS = 60.0
RETRY_SECONDS = 5.0
"""The pause after a canary that was not conclusive. It doubles each time, up to ten minutes."""

_log = logging.getLogger(__name__)
_MAX_RETRY_SECONDS = 600
_STRAGGLER_SECONDS = 1.0
_LONGEST_PROMPT = 4096
_MAX_REQUESTS = 300
_MAX_TOKENS = 20_000_000
_TENANT_SALT_LENGTH = 64


class RequiredProbe(NamedTuple):
    """A canary that a worker must have passed before it gets a request."""

    model: ServedModel
    variant: ProbeVariant
    only_if_offered: bool = False
    """The canary is waived on a worker that does not take such requests at all."""
    path: TransferKind | None = None
    """The transfer through which the canary's requests go, with some other worker as a partner."""


def required_probes(
    model: ServedModel,
    route: Route,
    features: RequestFeatures,
    *,
    is_follow_up: bool,
    may_be_split: bool,
) -> list[RequiredProbe]:
    """Return the canaries for a request: its route's plain one, and one for each feature."""
    plain, *others = _variants_for(route, features.stream)
    applies = {
        None: True,
        "tool_call": features.tools,
        "image": features.media,
        "follow_up": is_follow_up,
        "long_input": may_be_split,
    }
    needed = (variant for variant in others if applies[variant.sample.variant])
    return [
        RequiredProbe(model, plain),
        *(RequiredProbe(model, variant, only_if_offered=True) for variant in needed),
    ]


def through_transfer(probes: list[RequiredProbe], path: TransferKind) -> list[RequiredProbe]:
    """Return the same canaries for a transfer, since an engine may lose a salt there too."""
    return [probe._replace(path=path) for probe in probes]


@functools.cache
def _variants_for(route: Route, stream: bool) -> list[ProbeVariant]:
    # The engines turn every API's images into a chat's, so the chat's canary covers them all.
    images = [one for one in VARIANTS if one.has_fixed_image and one.route is not route]
    variants = variants_of(route) + images
    return [one for one in variants if one.stream == stream or one.route.stream is None]


@dataclass
class _CanaryState:
    verdict: Verdict | None = None
    is_offered: bool = True
    """The worker takes such a request at all, without a salt."""
    task: asyncio.Task[None] | None = None
    tries: int = 0
    due_at: float = 0

    @property
    def is_due(self) -> bool:
        return self.task is None and time.monotonic() >= self.due_at


@dataclass
class _WorkerCanaries:
    """The canaries of one worker since its last restart."""

    restart_signs: Hashable
    states: dict[tuple[ServedModel, ProbeVariant, TransferKind | None], _CanaryState] = field(
        default_factory=dict
    )
    one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Canaries that ran together would blur each other's hit counters."""

    def state(self, probe: RequiredProbe) -> _CanaryState:
        return self.states.setdefault((probe.model, probe.variant, probe.path), _CanaryState())

    def cancel(self) -> set[asyncio.Task[None]]:
        tasks = {state.task for state in self.states.values() if state.task is not None}
        for task in tasks:
            task.cancel()
        return tasks


class Canaries:
    """Runs the canaries of all workers, and keeps their verdicts."""

    def __init__(self, fleet: Fleet, *, allow_inconclusive: bool) -> None:
        self._fleet = fleet
        self._allow_inconclusive = allow_inconclusive
        self._by_worker: dict[Worker, _WorkerCanaries] = {}
        self.on_verdict: list[Callable[[], None]] = []
        """Called whenever a canary has ended."""

    def trusts(self, worker: Worker, probes: Collection[RequiredProbe]) -> bool:
        """Tell whether a worker has passed these canaries since its last restart."""
        return not self._objections(worker, probes)

    async def trusted_workers(self, probes: dict[Worker, list[RequiredProbe]]) -> list[Worker]:
        """Start the canaries that are due, and wait until some workers have passed all of theirs.

        Return those workers, or raise HttpError with the reason why there are none.
        """
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        running = self._start_all(probes)
        if trusted := self._trusted(probes):
            return trusted
        while not self._trusted(probes):
            seconds_left = deadline - time.monotonic()
            if not running or seconds_left <= 0:
                raise self._most_hopeful_objection(probes)
            signs = [worker.restart_signs() for worker in probes]
            _, running = await asyncio.wait(
                running, timeout=seconds_left, return_when=asyncio.FIRST_COMPLETED
            )
            if signs != [worker.restart_signs() for worker in probes]:
                running |= self._start_all(probes)
        if running:  # Otherwise the first worker to pass would get all the first traffic.
            await asyncio.wait(running, timeout=_STRAGGLER_SECONDS)
        return self._trusted(probes)

    async def trusted_for_transfers(
        self, probes: dict[Worker, list[RequiredProbe]]
    ) -> list[Worker]:
        """Start the canaries that are due, and return the workers that have passed all of theirs.

        A request can do without its transfer. So it waits only for canaries that run for the first
        time, and only until there are workers for both ends.
        """
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        self._start_all(probes)
        while not has_both_ends(trusted := self._trusted(probes)):
            states = (self._of(worker).state(one) for worker in probes for one in probes[worker])
            first_tries = {one.task for one in states if one.task is not None and not one.tries}
            seconds_left = deadline - time.monotonic()
            if not first_tries or seconds_left <= 0:
                break
            await asyncio.wait(
                first_tries, timeout=seconds_left, return_when=asyncio.FIRST_COMPLETED
            )
        return trusted

    def describe(self, worker: Worker) -> list[dict[str, str]]:
        """Return a worker's verdicts, as the admin port shows them."""
        return [
            {
                "model": model.id,
                "entry": _title(variant, path),
                "verdict": state.verdict.outcome,
                "reason": state.verdict.reason,
            }
            for (model, variant, path), state in self._of(worker).states.items()
            if state.verdict is not None
        ]

    def forget(self, worker: Worker) -> None:
        if worker in self._by_worker:
            self._by_worker.pop(worker).cancel()

    async def close(self) -> None:
        tasks = [task for canaries in self._by_worker.values() for task in canaries.cancel()]
        await asyncio.gather(*tasks, return_exceptions=True)

    def _of(self, worker: Worker) -> _WorkerCanaries:
        """Return a worker's canaries, which start afresh if it may have restarted."""
        signs = worker.restart_signs()
        if worker.has_left:
            return _WorkerCanaries(signs)
        if worker not in self._by_worker or self._by_worker[worker].restart_signs != signs:
            self.forget(worker)
            self._by_worker[worker] = _WorkerCanaries(signs)
        return self._by_worker[worker]

    def _trusted(self, probes: dict[Worker, list[RequiredProbe]]) -> list[Worker]:
        return [worker for worker, needed in probes.items() if self.trusts(worker, needed)]

    def _most_hopeful_objection(self, probes: dict[Worker, list[RequiredProbe]]) -> HttpError:
        """Prefer a 503, since the request may then work later."""
        errors = [error for pair in probes.items() for error in self._objections(*pair)]
        return max(errors, key=lambda error: error.status == 503)

    def _objections(self, worker: Worker, probes: Collection[RequiredProbe]) -> list[HttpError]:
        canaries = self._of(worker)
        errors = (self._objection(canaries.state(one), one) for one in probes)
        return [error for error in errors if error is not None]

    def _objection(self, state: _CanaryState, probe: RequiredProbe) -> HttpError | None:
        """Return the error for a request that needs this canary, or None if it has been passed."""
        verdict = state.verdict
        if verdict is not None and verdict.outcome is IsolationOutcome.ISOLATED:
            return None
        title = _title(probe.variant, probe.path)
        if verdict is None:
            return _unproven(f"no worker has been tested for {title} yet")
        if not state.is_offered:
            if probe.only_if_offered:
                return None
            message = f"no worker serves {title} for this model: {verdict.reason}"
            return HttpError(404, message, "route_not_served")
        if verdict.outcome is IsolationOutcome.INCONCLUSIVE:
            if self._allow_inconclusive:
                return None
            return _unproven(
                f"no worker has shown that it keeps tenants apart on {title}: {verdict.reason}"
            )
        leaks = verdict.outcome is IsolationOutcome.LEAK
        fault = "shares its cache across salts" if leaks else "takes no salt"
        message = f"the worker is refused for {title}, where it {fault}: {verdict.reason}"
        return HttpError(403, message, "route_not_isolated")

    def _start_all(self, probes: dict[Worker, list[RequiredProbe]]) -> set[asyncio.Task[None]]:
        """Start the canaries that are due. Return the tasks of all that are running."""
        tasks = (self._start(worker, one) for worker, needed in probes.items() for one in needed)
        return {task for task in tasks if task is not None}

    def _start(self, worker: Worker, probe: RequiredProbe) -> asyncio.Task[None] | None:
        canaries = self._of(worker)
        state = canaries.state(probe)
        if state.is_due and not worker.has_left:
            # Pooling answers report no hits, so only quiet counters can show them. All variants of
            # such a route are therefore tested before any of them gets traffic.
            variants = variants_of(probe.variant.route) if probe.variant.pooled else [probe.variant]
            probes = [probe._replace(variant=variant) for variant in variants]
            due = {one: canaries.state(one) for one in probes if canaries.state(one).is_due}
            task = asyncio.create_task(_run(self._fleet, worker, canaries, due))
            task.add_done_callback(self._announce_verdict)
            for one in due.values():
                one.task = task
        return state.task

    def _announce_verdict(self, task: asyncio.Task[None]) -> None:
        for callback in self.on_verdict:
            callback()


async def _run(
    fleet: Fleet, worker: Worker, canaries: _WorkerCanaries, due: dict[RequiredProbe, _CanaryState]
) -> None:
    async with canaries.one_at_a_time:
        results = [await _test(fleet, worker, probe, state.tries) for probe, state in due.items()]
    for (probe, state), (verdict, is_offered) in zip(due.items(), results, strict=True):
        state.verdict = verdict
        state.is_offered = is_offered
        state.task = None
        if verdict.outcome in (IsolationOutcome.ISOLATED, IsolationOutcome.LEAK):
            state.due_at = math.inf
        else:
            pause = min(RETRY_SECONDS * 2 ** min(state.tries, 7), _MAX_RETRY_SECONDS)
            state.due_at = time.monotonic() + pause
        state.tries += 1
        is_fine = verdict.outcome is IsolationOutcome.ISOLATED or not is_offered
        _log.log(
            logging.INFO if is_fine else logging.WARNING,
            "worker %s, canary on %s: %s (%s)",
            worker.url,
            _title(probe.variant, probe.path),
            verdict.outcome,
            verdict.reason,
        )


async def _test(
    fleet: Fleet, worker: Worker, probe: RequiredProbe, tries: int
) -> tuple[Verdict, bool]:
    """Run one canary. Return its verdict, and whether the worker takes such requests at all."""
    budget = ProbeBudget(_MAX_REQUESTS, _MAX_TOKENS)
    try:
        if probe.path is None:
            return await _test_alone(worker, probe.model, probe.variant, budget)
        return await run_transfer_canary(
            fleet, worker, probe.model, probe.variant, probe.path, budget, tries
        )
    except Exception:
        _log.exception("a canary on %s failed", worker.url)
        reason = "a fault in kvatlas; its log has the cause"
        return Verdict(IsolationOutcome.INCONCLUSIVE, reason), True


async def _test_alone(
    worker: Worker, model: ServedModel, variant: ProbeVariant, budget: ProbeBudget
) -> tuple[Verdict, bool]:
    target = ProbeTarget(worker.prober(budget), model.id, model.max_model_len, _LONGEST_PROMPT)
    test = IsolationTest(target, variant)
    obstacle = await test.calibrate()
    if obstacle is not None and obstacle.outcome is IsolationOutcome.UNSUPPORTED:
        obstacle = await test.calibrate()  # One refusal may be a passing one.
    if obstacle is not None:
        return obstacle, obstacle.outcome is not IsolationOutcome.UNSUPPORTED
    verdict, _, _ = await test.compare_salts(ProbeIdentity(model.id), [_TENANT_SALT_LENGTH])
    return verdict, True


def _title(variant: ProbeVariant, path: TransferKind | None) -> str:
    if path is None:
        return variant.title
    return f"{variant.title}, through a {'pull' if path is TransferKind.PULL else 'handoff'}"


def _unproven(message: str) -> HttpError:
    return HttpError(503, message, "isolation_unproven", [("retry-after", "2")])
