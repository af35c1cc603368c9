"""The result of a whole audit, which may have several checks."""

from dataclasses import dataclass, field
from typing import Any

from kvatlas.audit.integrity_report import IntegrityReport
from kvatlas.audit.isolation_report import IsolationReport, count_outcomes, supported
from kvatlas.audit.matrix import AuditCell
from kvatlas.probing import timing
from kvatlas.probing.integrity.tolerance import IntegrityOutcome
from kvatlas.probing.prober import ProbeBudget
from kvatlas.probing.verdict import IsolationOutcome
from kvatlas.terminal import printable

_Outcome = IsolationOutcome | IntegrityOutcome
_EXIT_CODES: dict[_Outcome, int] = {
    IsolationOutcome.LEAK: 1,
    IntegrityOutcome.CORRUPT: 1,
    IsolationOutcome.INCONCLUSIVE: 3,
    IsolationOutcome.ISOLATED: 0,
    IntegrityOutcome.SOUND: 0,
}
"""The outcomes that an audit can have, with the worst first."""


@dataclass
class AuditReport:
    """It is filled in as the audit goes, so an audit that is stopped has one too."""

    url: str
    budget: ProbeBudget
    isolation: IsolationReport | None = None
    integrity: list[IntegrityReport] = field(default_factory=list)
    is_complete: bool = False

    @property
    def cells(self) -> list[AuditCell]:
        return [] if self.isolation is None else self.isolation.cells

    @property
    def outcome(self) -> _Outcome:
        """The worst outcome of any check. A check that could test nothing is inconclusive."""
        outcomes: set[_Outcome] = {report.outcome for report in self.integrity}
        if not self.is_complete or outcomes == {IntegrityOutcome.UNSUPPORTED}:
            outcomes.add(IsolationOutcome.INCONCLUSIVE)
        if self.isolation is not None:
            outcomes.add(self.isolation.outcome)
        return next(outcome for outcome in _EXIT_CODES if outcome in outcomes)

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.outcome]

    def as_json(self) -> dict[str, Any]:
        return {
            "url": self.url,
            "verdict": self.outcome,
            "complete": self.is_complete,
            "spent": {"requests": self.budget.requests, "prompt_tokens": self.budget.tokens},
            "timing_test": timing.TEST_DESCRIPTION,
            "cells": [] if self.isolation is None else self.isolation.cells_as_json(),
            "integrity": [report.as_json() for report in self.integrity],
        }

    def as_text(self) -> str:
        lines = []
        details = []
        if self.isolation is not None:
            lines += [*self.isolation.lines(), ""]
            details.append(count_outcomes(supported(self.cells)) or "nothing could be tested")
        for report in self.integrity:
            lines += [*report.lines(), ""]
            details.append(f"'{report.check.model}' is {report.outcome}")
        if not self.is_complete:
            details.append("the audit was stopped before its end")
        spent = f"{self.budget.requests:,} requests with {self.budget.tokens:,} prompt tokens"
        lines.append(f"Verdict: {self.outcome} ({'; '.join(details)}), from {spent}.")
        return "\n".join(map(printable, lines))
