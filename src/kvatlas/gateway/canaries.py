"""Earning trust: an engine may accept a salt, and then drop it.

A worker serves tenants on an entry only once two salts have been shown to be isolated there, in its
present life. The test runs when the entry is first asked for.
"""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvatlas.engines.models import ServedModel
from kvatlas.gateway.worker import Worker
from kvatlas.probing.isolation import IsolationTest, ProbeTarget
from kvatlas.probing.prober import Budget
from kvatlas.probing.variants import VARIANTS, ProbeIdentity, ProbeVariant
from kvatlas.probing.verdict import Outcome, Verdict
from kvatlas.tenants.isolation import RequestFeatures
from kvatlas.web.http import HttpError

PATIENCE_SECONDS = 60.0
RETRY_SECONDS = 5.0
"""After a canary that was not conclusive. It doubles each time, up to ten minutes."""

_log = logging.getLogger(__name__)
_STRAGGLER_SECONDS = 1.0
_LONGEST_PROMPT, _MAX_REQUESTS, _MAX_TOKENS = 4096, 300, 20_000_000


class Lane(NamedTuple):
    model: ServedModel
    entry: ProbeVariant
    optional: bool = False
    """A variant, which need not be tested where the worker does not take it."""


def lanes_of(
    model: ServedModel, route: str, traits: RequestFeatures, *, follows: bool, long: bool
) -> list[Lane]:
    """What must be trusted for a request."""

    def needed(entry: ProbeVariant) -> bool:
        if entry.is_follow_up or entry.has_long_input:
            return follows if entry.is_follow_up else long
        return traits.media if entry.has_fixed_image else traits.tools

    alike = [entry for entry in VARIANTS if entry.pooled or entry.stream == traits.stream]
    plain, *_ = (entry for entry in alike if entry.route.path == route)
    # The engines turn every API's images into a chat's.
    variants = (
        one
        for one in alike
        if one is not plain and (one.route.path == route or one.has_fixed_image)
    )
    return [
        Lane(model, plain),
        *(Lane(model, one, optional=True) for one in variants if needed(one)),
    ]


@dataclass
class _Finding:
    verdict: Verdict | None = None
    offered: bool = True
    """Whether the worker takes such a request at all, without a salt."""
    task: asyncio.Task[None] | None = None
    tries: int = 0
    due: float = 0


@dataclass
class _Record:
    life: Hashable
    findings: dict[tuple[ServedModel, ProbeVariant], _Finding] = field(default_factory=dict)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Canaries that ran together would blur each other's counters."""


class Canaries:
    def __init__(self, *, allow_inconclusive: bool) -> None:
        self._allow_inconclusive = allow_inconclusive
        self._records: dict[Worker, _Record] = {}

    def trusts(self, worker: Worker, lanes: Collection[Lane]) -> bool:
        return not any(self._objection(worker, lane) for lane in lanes)

    async def require(self, wanted: dict[Worker, list[Lane]]) -> None:
        """Start the canaries that are due, and wait for a trusted worker. Raises HttpError."""
        deadline, waited = time.monotonic() + PATIENCE_SECONDS, False
        lanes = [(worker, lane) for worker, each in wanted.items() for lane in each]
        running = {task for pair in lanes if (task := self._start(*pair))}
        while not any(self.trusts(*pair) for pair in wanted.items()):
            if not running or (left := deadline - time.monotonic()) <= 0:
                errors = (self._objection(*pair) for pair in lanes)
                raise max(filter(None, errors), key=lambda error: error.status == 503)
            lives = [worker.life() for worker in wanted]
            _, running = await asyncio.wait(
                running, timeout=left, return_when=asyncio.FIRST_COMPLETED
            )
            if lives != [worker.life() for worker in wanted]:  # one has restarted meanwhile
                running |= {task for pair in lanes if (task := self._start(*pair))}
            waited = True
        if waited and running:  # so that the first to pass does not get all the first traffic
            await asyncio.wait(running, timeout=_STRAGGLER_SECONDS)

    def describe(self, worker: Worker) -> list[dict[str, str]]:
        return [
            {
                "model": model.id,
                "entry": entry.title,
                "verdict": found.verdict.outcome,
                "reason": found.verdict.reason,
            }
            for (model, entry), found in self._record(worker).findings.items()
            if found.verdict is not None
        ]

    def forget(self, worker: Worker) -> None:
        if worker in self._records:
            _cancel(self._records.pop(worker))

    async def close(self) -> None:
        tasks = [task for record in self._records.values() for task in _cancel(record)]
        await asyncio.gather(*tasks, return_exceptions=True)

    def _record(self, worker: Worker) -> _Record:
        record, life = self._records.get(worker), worker.life()
        if worker.gone:
            return _Record(life)
        if record is None or record.life != life:
            if record is not None:
                _cancel(record)
            record = self._records[worker] = _Record(life)
        return record

    def _objection(self, worker: Worker, lane: Lane) -> HttpError | None:
        found = self._record(worker).findings.get((lane.model, lane.entry))
        retry, title = [("retry-after", "2")], lane.entry.title
        if found is None or (verdict := found.verdict) is None:
            return HttpError(
                503, f"no worker has been tested for {title} yet", "isolation_unproven", retry
            )
        if verdict.outcome is Outcome.ISOLATED or (lane.optional and not found.offered):
            return None
        if not found.offered:
            return HttpError(
                404,
                f"no worker serves {title} for this model: {verdict.reason}",
                "route_not_served",
            )
        if verdict.outcome is Outcome.INCONCLUSIVE:
            message = (
                f"no worker has shown that it keeps tenants apart on {title}: {verdict.reason}"
            )
            return (
                None
                if self._allow_inconclusive
                else HttpError(503, message, "isolation_unproven", retry)
            )
        why = (
            "shares its cache across salts" if verdict.outcome is Outcome.LEAK else "takes no salt"
        )
        return HttpError(
            403,
            f"the worker is refused for {title}, where it {why}: {verdict.reason}",
            "route_not_isolated",
        )

    def _start(self, worker: Worker, lane: Lane) -> asyncio.Task[None] | None:
        record = self._record(worker)
        found = record.findings.setdefault((lane.model, lane.entry), _Finding())
        if found.task is None and time.monotonic() >= found.due and not worker.gone:
            # Embeddings have only counters, so both are tested before either gets any traffic.
            entries = (
                [entry for entry in VARIANTS if entry.pooled] if lane.entry.pooled else [lane.entry]
            )
            findings = {e: record.findings.setdefault((lane.model, e), _Finding()) for e in entries}
            due = {
                e: one
                for e, one in findings.items()
                if one.task is None and time.monotonic() >= one.due
            }
            task = asyncio.create_task(self._run(worker, record, lane.model, due))
            for one in due.values():
                one.task = task
        return found.task

    async def _run(
        self, worker: Worker, record: _Record, model: ServedModel, due: dict[ProbeVariant, _Finding]
    ) -> None:
        async with record.turn:
            results = [await self._test(worker, model, entry) for entry in due]
        for (entry, found), (verdict, offered) in zip(due.items(), results, strict=True):
            found.verdict, found.offered, found.task = verdict, offered, None
            final = verdict.outcome in (Outcome.ISOLATED, Outcome.LEAK)
            found.due = (
                math.inf
                if final
                else time.monotonic() + min(RETRY_SECONDS * 2 ** min(found.tries, 7), 600)
            )
            found.tries += 1
            level = (
                logging.INFO
                if verdict.outcome is Outcome.ISOLATED or not offered
                else logging.WARNING
            )
            _log.log(
                level,
                "worker %s, canary on %s: %s (%s)",
                worker.url,
                entry.title,
                verdict.outcome,
                verdict.reason,
            )

    async def _test(
        self, worker: Worker, model: ServedModel, entry: ProbeVariant
    ) -> tuple[Verdict, bool]:
        """Also returns whether the worker takes such requests at all."""
        prober = worker.prober(Budget(_MAX_REQUESTS, _MAX_TOKENS))
        trial = IsolationTest(
            ProbeTarget(prober, model.id, model.max_model_len, _LONGEST_PROMPT), entry
        )
        try:
            for _ in range(2):  # one refusal may be a passing one
                if (obstacle := await trial.calibrate()) is None:
                    # A tenant's salts have 64 characters.
                    return (await trial.compare_salts(ProbeIdentity(model.id), [64]))[0], True
                if obstacle.outcome is not Outcome.UNSUPPORTED:
                    return obstacle, True
        except Exception:
            _log.exception("a canary on %s failed", worker.url)
            return Verdict(Outcome.INCONCLUSIVE, "a fault in kvatlas; its log has the cause"), True
        assert obstacle is not None
        return obstacle, False


def _cancel(record: _Record) -> set[asyncio.Task[None]]:
    tasks = {found.task for found in record.findings.values() if found.task is not None}
    for task in tasks:
        task.cancel()
    return tasks
