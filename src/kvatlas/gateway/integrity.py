"""Checks in the background that a worker's cache hits do not change its answers.

A worker is checked when it joins, and again after each sign of a restart. It gets traffic
meanwhile. It is checked alone first, and then at each end of a transfer that it can take.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.settings import IntegrityMode
from kvatlas.gateway.transfers.canary import pairs_around
from kvatlas.probing.integrity.check import LONGEST_PROMPT, IntegrityCheck, check_of_a_transfer
from kvatlas.probing.integrity.completer import DirectEndpoint
from kvatlas.probing.integrity.layout import HitLayout
from kvatlas.probing.integrity.tolerance import IntegrityOutcome
from kvatlas.probing.prober import ProbeBudget, ProbeError
from kvatlas.routing.types import TransferKind

RETRY_SECONDS = (30.0, 300.0)
"""The pauses after which an inconclusive check is run again."""

_log = logging.getLogger(__name__)
_WORKERS_AT_ONCE = 8
_MAX_REQUESTS = 400
_MAX_TOKENS = 2_000_000
_SWEEP_SECONDS = 1.0


class IntegrityVerdict(NamedTuple):
    entry: str
    """What was checked: the worker alone, or a transfer with a partner."""
    verdict: IntegrityOutcome
    reason: str


@dataclass
class _WorkerChecks:
    restart_signs: dict[Worker, Hashable]
    """The verdicts hold until one of these workers restarts or leaves.

    They are the worker itself, and the partners with which its transfers have failed.
    """
    verdicts: dict[str, IntegrityVerdict] = field(default_factory=dict)
    task: asyncio.Task[None] | None = None

    @property
    def is_outdated(self) -> bool:
        signs = self.restart_signs.items()
        return any(worker.has_left or worker.restart_signs() != old for worker, old in signs)


class IntegrityChecks:
    def __init__(self, fleet: Fleet, mode: IntegrityMode) -> None:
        self._fleet = fleet
        self._excludes = mode is IntegrityMode.EXCLUDE
        self._by_worker: dict[Worker, _WorkerChecks] = {}
        self._turns = asyncio.Semaphore(_WORKERS_AT_ONCE)

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        sweeper = asyncio.create_task(self._sweep_regularly())
        try:
            yield
        finally:
            tasks = [sweeper, *(one.task for one in self._by_worker.values() if one.task)]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def verdicts(self, worker: Worker) -> list[IntegrityVerdict]:
        checks = self._by_worker.get(worker)
        return [] if checks is None else list(checks.verdicts.values())

    async def _sweep_regularly(self) -> None:
        """Look at every worker, since a restart that only its events show calls nobody."""
        while True:
            for worker, checks in list(self._by_worker.items()):
                if checks.is_outdated:
                    assert checks.task is not None
                    checks.task.cancel()
                    del self._by_worker[worker]
                    worker.exclude(None)
            for worker in self._fleet.workers.values():
                if worker.is_up and worker not in self._by_worker:
                    checks = _WorkerChecks({worker: worker.restart_signs()})
                    checks.task = asyncio.create_task(self._check_until_sure(worker, checks))
                    self._by_worker[worker] = checks
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _check_until_sure(self, worker: Worker, checks: _WorkerChecks) -> None:
        for pause in 0.0, *RETRY_SECONDS:
            await asyncio.sleep(pause)
            checks.verdicts.clear()
            try:
                async with self._turns:
                    await self._check(worker, checks)
            except Exception:
                _log.exception("the integrity check of %s failed", worker.url)
                reason = "a fault in kvatlas; its log has the cause"
                _note(worker, checks, "alone", IntegrityOutcome.INCONCLUSIVE, reason)
            outcomes = {one.verdict for one in checks.verdicts.values()}
            if (
                IntegrityOutcome.CORRUPT in outcomes
                or IntegrityOutcome.INCONCLUSIVE not in outcomes
            ):
                return

    async def _check(self, worker: Worker, checks: _WorkerChecks) -> None:
        layout = None
        if worker.abilities.serves_alone:
            check = await _check_alone(worker)
            _note(worker, checks, "alone", check.worst.outcome, check.summary)
            if check.worst.outcome is IntegrityOutcome.CORRUPT and self._excludes:
                worker.exclude(f"its cache hits change its answers; {check.summary}")
            if check.worst.outcome is not IntegrityOutcome.SOUND:
                return
            layout = check.layout
        for kind in TransferKind:
            for is_sender in True, False:
                await self._check_transfers(worker, checks, kind, layout, is_sender=is_sender)

    async def _check_transfers(
        self,
        worker: Worker,
        checks: _WorkerChecks,
        kind: TransferKind,
        layout: HitLayout | None,
        *,
        is_sender: bool,
    ) -> None:
        """Check one end. Either worker may be at fault, so a failure is tried with a second."""
        pairs = dict.fromkeys(
            (sender, receiver)
            for tries in range(2)
            for sender, receiver in pairs_around(self._fleet, worker, kind, tries)
            if (sender is worker) == is_sender
        )
        failure = None
        for sender, receiver in pairs:
            check = _check_of_pair(sender, receiver, kind, layout)
            await check.run()
            partner = receiver if is_sender else sender
            name = "pull" if kind is TransferKind.PULL else "handoff"
            entry = f"{name} {'to' if is_sender else 'from'} {partner.url}"
            _note(worker, checks, entry, check.worst.outcome, check.summary)
            if check.worst.outcome is not IntegrityOutcome.CORRUPT:
                return
            checks.restart_signs[partner] = partner.restart_signs()
            failure = f"a {entry} changes the answer; {check.summary}"
        if failure is not None and self._excludes:
            worker.exclude(failure, only_from_transfers=worker.abilities.serves_alone)


async def _check_alone(worker: Worker) -> IntegrityCheck:
    model = worker.base_model
    assert model is not None
    prober = worker.prober(ProbeBudget(_MAX_REQUESTS, _MAX_TOKENS))
    longest_prompt = max(LONGEST_PROMPT, 4 * worker.info.block_size)
    check = IntegrityCheck(DirectEndpoint(prober), model.id, model.max_model_len, longest_prompt)
    try:
        only_embeds = worker.engine.embedder_dies_of_generation and await prober.embeds(model.id)
    except ProbeError as error:
        check.skip(f"cannot tell whether it only embeds: {error}", IntegrityOutcome.INCONCLUSIVE)
        return check
    if only_embeds:
        check.skip("the model embeds, and does not generate")
    else:
        await check.run()
    return check


def _check_of_pair(
    sender: Worker, receiver: Worker, kind: TransferKind, layout: HitLayout | None
) -> IntegrityCheck:
    model = receiver.base_model
    assert model is not None
    info = sender.info
    return check_of_a_transfer(
        sender.pair_with(receiver, ProbeBudget(_MAX_REQUESTS, _MAX_TOKENS)),
        model.id,
        model.max_model_len,
        layout or HitLayout(info.block_size, info.match_unit or info.block_size),
        is_pull=kind is TransferKind.PULL,
        receiver_serves_alone=receiver.abilities.serves_alone,
    )


def _note(
    worker: Worker, checks: _WorkerChecks, entry: str, outcome: IntegrityOutcome, reason: str
) -> None:
    checks.verdicts[entry] = IntegrityVerdict(entry, outcome, reason)
    levels = {
        IntegrityOutcome.CORRUPT: logging.ERROR,
        IntegrityOutcome.INCONCLUSIVE: logging.WARNING,
    }
    level = levels.get(outcome, logging.INFO)
    _log.log(level, "worker %s, integrity %s: %s (%s)", worker.url, entry, outcome, reason)
