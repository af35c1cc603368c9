"""The result of an audit, for a terminal and as JSON."""

import json
import shlex
from collections import Counter
from dataclasses import dataclass
from typing import Any

from kvatlas.audit.matrix import DIMENSIONS, Cell
from kvatlas.probing import timing
from kvatlas.probing.prober import Budget
from kvatlas.probing.verdict import Outcome, Signal

_ID = "ID_FROM_THE_ANSWER_ABOVE"
_MARKS = {Outcome.LEAK: "LEAK", Outcome.UNSUPPORTED: "-"}
_WIDTH = 14


@dataclass
class Report:
    url: str
    rows: list[list[Cell]]
    budget: Budget
    keys: int
    headers: list[str]
    """The names of those that every request had."""

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows for cell in row]

    @property
    def outcome(self) -> Outcome:
        found = {cell.verdict.outcome for cell in self.cells}
        if Outcome.LEAK in found:
            return Outcome.LEAK
        return (
            Outcome.ISOLATED
            if found - {Outcome.UNSUPPORTED} == {Outcome.ISOLATED}
            else Outcome.INCONCLUSIVE
        )

    @property
    def exit_code(self) -> int:
        return {Outcome.ISOLATED: 0, Outcome.LEAK: 1}.get(self.outcome, 3)

    def as_json(self) -> dict[str, Any]:
        cells = [
            {
                "entry": cell.entry.name,
                "route": cell.entry.route.path,
                "stream": cell.entry.stream,
                "dimension": cell.dimension,
                "verdict": cell.verdict.outcome,
                "signal": cell.verdict.signal,
                "reason": cell.verdict.reason,
                **(
                    {"requests": self._requests(cell)}
                    if cell.verdict.outcome is Outcome.LEAK
                    else {}
                ),
            }
            for cell in self.cells
        ]
        spent = {"requests": self.budget.requests, "prompt_tokens": self.budget.tokens}
        return {
            "url": self.url,
            "verdict": self.outcome,
            "spent": spent,
            "timing_test": timing.TEST,
            "cells": cells,
        }

    def as_text(self) -> str:
        tested = [cell for cell in self.cells if cell.verdict.outcome is not Outcome.UNSUPPORTED]
        columns = [
            name
            for name in DIMENSIONS
            if name == "salt" or any(c.dimension == name for c in tested)
        ]
        width = max(len(row[0].entry.title) for row in self.rows) + 2
        lines = [" " * width + "".join(name.ljust(_WIDTH) for name in columns)]
        for row in self.rows:
            marks = (
                _MARKS.get(c.verdict.outcome, c.verdict.outcome)
                for c in row
                if c.dimension in columns
            )
            lines.append(
                row[0].entry.title.ljust(width) + "".join(mark.ljust(_WIDTH) for mark in marks)
            )
        lines += ["", *(f"{name}: {DIMENSIONS[name]}" for name in columns)]
        lines += self._reasons(Outcome.UNSUPPORTED, "Not tested (-)") + self._reasons(
            Outcome.INCONCLUSIVE, "Inconclusive"
        )
        for cell in tested:
            if cell.verdict.outcome is Outcome.LEAK:
                lines += [
                    "",
                    f"Leak on {cell.entry.title}, {DIMENSIONS[cell.dimension]}:",
                    f"{cell.verdict.reason}.",
                ]
                lines += [
                    "These have not been sent, and show it once:",
                    *map(self._curl, self._requests(cell)),
                ]
        signals = sorted({cell.verdict.signal for cell in tested if cell.verdict.signal})
        if signals:
            test = f" Times were compared by {timing.TEST}." * (Signal.TIMING in signals)
            lines += ["", f"Hits were read from: {', '.join(signals)}.{test}"]
        counts = Counter(cell.verdict.outcome for cell in tested)
        tally = (
            ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
            or "nothing could be tested"
        )
        spent = f"{self.budget.requests:,} requests with {self.budget.tokens:,} prompt tokens"
        lines += ["", f"Verdict: {self.outcome} ({tally}), from {spent}."]
        return "\n".join(line.rstrip() for line in lines)

    def _reasons(self, outcome: Outcome, heading: str) -> list[str]:
        """Each reason once, for the entries or else the dimensions that it concerns."""
        by_reason: dict[str, list[Cell]] = {}
        for cell in self.cells:
            if cell.verdict.outcome is outcome:
                by_reason.setdefault(cell.verdict.reason, []).append(cell)
        lines = ["", f"{heading}:"] if by_reason else []
        for reason, cells in by_reason.items():
            entries, dimensions = (
                list(dict.fromkeys(names))
                for names in zip(*((c.entry.name, c.dimension) for c in cells), strict=True)
            )
            where = entries if "salt" in dimensions else dimensions
            lines.append(f"  {', '.join(where)}: {reason}")
        return lines

    def _requests(self, cell: Cell) -> list[dict[str, Any]]:
        assert cell.callers is not None
        (owner, stranger), entry = cell.callers, cell.entry
        steps = []
        for name, caller in [("A", owner), ("B", stranger), ("A", owner)]:
            steps += [(name, caller, entry.opening(caller))] if entry.is_follow_up else []
            steps.append(
                (name, caller, entry.body(caller, cell.text, _ID if entry.is_follow_up else None))
            )
        return [
            {
                "caller": name,
                "key": caller.key + 1 if self.keys else None,
                "path": entry.route.path,
                "body": body,
            }
            for name, caller, body in ([steps[0], steps[3]] if cell.borrows_id else steps)
        ]

    def _curl(self, request: dict[str, Any]) -> str:
        key = f' -H "authorization: Bearer $KEY_{request["key"]}"' if request["key"] else ""
        url, body = (
            shlex.quote(self.url + request["path"]),
            shlex.quote(json.dumps(request["body"])),
        )
        headers = f"-H 'content-type: application/json'{key}"
        headers += "".join(f" -H '{name}: AS_GIVEN'" for name in self.headers)
        return f"  curl -s {url} {headers} -d {body}  # {request['caller']}"
