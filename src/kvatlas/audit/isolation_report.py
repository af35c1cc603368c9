"""Formats the result of the isolation check, as JSON and for a terminal."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvatlas.audit.curl import AuditClient
from kvatlas.audit.dimensions import DIMENSIONS, SALT
from kvatlas.audit.matrix import AuditCell
from kvatlas.probing import timing
from kvatlas.probing.variants import Body, ProbeIdentity
from kvatlas.probing.verdict import HitSignal, IsolationOutcome
from kvatlas.terminal import format_table

_ID_PLACEHOLDER = "ID_FROM_THE_ANSWER_ABOVE"
_CELL_TEXTS = {IsolationOutcome.LEAK: "LEAK", IsolationOutcome.UNSUPPORTED: "-"}
_DESCRIPTIONS = {dimension.name: dimension.description for dimension in DIMENSIONS}


def count_outcomes(cells: list[AuditCell]) -> str:
    """Return a text such as "3 isolated, 1 leak"."""
    counts = Counter(cell.verdict.outcome for cell in cells)
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())


def supported(cells: list[AuditCell]) -> list[AuditCell]:
    """Return the cells that test something that the server offers."""
    return [cell for cell in cells if cell.verdict.outcome is not IsolationOutcome.UNSUPPORTED]


@dataclass
class IsolationReport:
    client: AuditClient
    rows: list[list[AuditCell]]

    @property
    def cells(self) -> list[AuditCell]:
        return [cell for row in self.rows for cell in row]

    @property
    def outcome(self) -> IsolationOutcome:
        """The worst outcome of any cell. It is inconclusive if nothing could be tested."""
        outcomes = {cell.verdict.outcome for cell in supported(self.cells)}
        if IsolationOutcome.LEAK in outcomes:
            return IsolationOutcome.LEAK
        return (
            IsolationOutcome.ISOLATED
            if outcomes == {IsolationOutcome.ISOLATED}
            else IsolationOutcome.INCONCLUSIVE
        )

    def cells_as_json(self) -> list[dict[str, Any]]:
        return [self._cell_as_json(cell) for cell in self.cells]

    def lines(self) -> Iterator[str]:
        yield from self._matrix_lines()
        yield from self._reason_lines(IsolationOutcome.UNSUPPORTED, "Not tested (-)")
        yield from self._reason_lines(IsolationOutcome.INCONCLUSIVE, "Inconclusive")
        yield from self._leak_lines()
        yield from self._signal_lines()

    def _cell_as_json(self, cell: AuditCell) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "entry": cell.variant.name,
            "route": cell.variant.route.path,
            "stream": cell.variant.stream,
            "dimension": cell.dimension,
            "verdict": cell.verdict.outcome,
            "signal": cell.verdict.signal,
            "reason": cell.verdict.reason,
        }
        if cell.verdict.outcome is IsolationOutcome.LEAK:
            fields["requests"] = self._reproduction(cell)
        return fields

    def _matrix_lines(self) -> Iterator[str]:
        """Yield the table and its legend. Apart from `salt`, an untested column is left out."""
        shown = {SALT.name} | {cell.dimension for cell in supported(self.cells)}
        columns = [dimension.name for dimension in DIMENSIONS if dimension.name in shown]
        table = [["", *columns]]
        for row in self.rows:
            outcomes = [cell.verdict.outcome for cell in row if cell.dimension in shown]
            texts = [_CELL_TEXTS.get(outcome, outcome.value) for outcome in outcomes]
            table.append([row[0].variant.title, *texts])
        yield from format_table(table, align="left").splitlines()
        yield ""
        for name in columns:
            yield f"{name}: {_DESCRIPTIONS[name]}"

    def _reason_lines(self, outcome: IsolationOutcome, heading: str) -> Iterator[str]:
        """Yield each reason for an outcome once, with the rows or columns that it concerns."""
        by_reason: dict[str, list[AuditCell]] = {}
        for cell in self.cells:
            if cell.verdict.outcome is outcome:
                by_reason.setdefault(cell.verdict.reason, []).append(cell)
        if by_reason:
            yield ""
            yield f"{heading}:"
        for reason, cells in by_reason.items():
            variants = dict.fromkeys(cell.variant.name for cell in cells)
            dimensions = dict.fromkeys(cell.dimension for cell in cells)
            # Salts apply to every row, so a reason that stops their test is about the row.
            names = variants if SALT.name in dimensions else dimensions
            yield f"  {', '.join(names)}: {reason}"

    def _leak_lines(self) -> Iterator[str]:
        for cell in self.cells:
            if cell.verdict.outcome is IsolationOutcome.LEAK:
                yield ""
                yield f"Leak on {cell.variant.title}, {_DESCRIPTIONS[cell.dimension]}:"
                yield f"{cell.verdict.reason}."
                yield "These requests have not been sent yet. Their first run shows the leak:"
                yield from map(self.client.curl_command, self._reproduction(cell))

    def _signal_lines(self) -> Iterator[str]:
        tested = supported(self.cells)
        signals = sorted({cell.verdict.signal for cell in tested if cell.verdict.signal})
        if signals:
            line = f"Hits were read from: {', '.join(signals)}."
            if HitSignal.TIMING in signals:
                line += f" Times were compared by {timing.TEST_DESCRIPTION}."
            yield ""
            yield line

    def _reproduction(self, cell: AuditCell) -> list[dict[str, Any]]:
        """Return the requests that reproduce a leak, in the order in which to send them."""
        assert cell.callers is not None
        owner, stranger = cell.callers
        variant = cell.variant

        def request(name: str, caller: ProbeIdentity, body: Body) -> dict[str, Any]:
            return self.client.request(name, variant.route.path, body, caller.key)

        if cell.leaks_response:
            return [
                request("A", owner, variant.opening(owner)),
                request("B", stranger, variant.body(stranger, cell.text, _ID_PLACEHOLDER)),
            ]
        requests = []
        for name, caller in [("A", owner), ("B", stranger), ("A", owner)]:
            previous_id = None
            if variant.is_follow_up:
                requests.append(request(name, caller, variant.opening(caller)))
                previous_id = _ID_PLACEHOLDER
            requests.append(request(name, caller, variant.body(caller, cell.text, previous_id)))
        return requests
