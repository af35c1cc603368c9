"""Formats the result of one model's integrity check, as JSON and for a terminal."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvatlas.audit.curl import AuditClient
from kvatlas.probing.integrity.check import IntegrityCheck, ShapeResult
from kvatlas.probing.integrity.tolerance import IntegrityOutcome
from kvatlas.terminal import format_table

_CELL_TEXTS = {IntegrityOutcome.CORRUPT: "CORRUPT", IntegrityOutcome.UNSUPPORTED: "-"}


@dataclass
class IntegrityReport:
    client: AuditClient
    check: IntegrityCheck

    @property
    def outcome(self) -> IntegrityOutcome:
        return self.check.worst.outcome

    def as_json(self) -> dict[str, Any]:
        check = self.check
        return {
            "model": check.model,
            "verdict": self.outcome,
            "reason": check.summary,
            "layout": None if check.layout is None else check.layout._asdict(),
            "tolerance": None if check.tolerance is None else check.tolerance._asdict(),
            "shapes": [self._shape_as_json(result) for result in check.results],
        }

    def lines(self) -> Iterator[str]:
        check = self.check
        yield f"Integrity of '{check.model}': {self.outcome}."
        if check.layout is not None:
            block, unit = check.layout
            yield f"Its hits show a block size of {block:,} and a match unit of {unit:,}."
        if (limits := check.tolerance) is not None:
            arithmetic = "float32" if limits.is_float32 else "rounded, as in bfloat16"
            yield (
                f"The arithmetic is {arithmetic}: a gap of up to {limits.noise:.2g} is noise, and "
                f"one from {limits.fault:.2g} on is a fault."
            )
            yield f"Replacing half of a hit makes a gap of {limits.sensitivity:.2g}."
        yield ""
        rows = [
            [one.shape, _CELL_TEXTS.get(one.outcome, one.outcome), one.reason]
            for one in check.results
        ]
        yield from format_table(rows, align="left").splitlines()
        for result in check.results:
            if result.outcome is IntegrityOutcome.CORRUPT:
                yield from self._finding_lines(result)

    def _finding_lines(self, result: ShapeResult) -> Iterator[str]:
        yield ""
        yield f"A hit changed the answer in the shape '{result.shape}'."
        yield "These requests have not been sent yet. The last two should have equal logprobs:"
        first, *others = map(self.client.curl_command, self._reproduction(result))
        yield first
        if result.evicts:
            yield f"  # Now send {self.check.evict_tokens:,} tokens of other prompts."
        yield from others

    def _shape_as_json(self, result: ShapeResult) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "shape": result.shape,
            "verdict": result.outcome,
            "reason": result.reason,
            "gaps": list(result.gaps),
        }
        if result.outcome is IntegrityOutcome.CORRUPT:
            fields["requests"] = self._reproduction(result)
            fields["evict_after_first_request"] = result.evicts
        return fields

    def _reproduction(self, result: ShapeResult) -> list[dict[str, Any]]:
        assert result.worst is not None
        bodies = result.worst.reproduction()
        names = ["prime"] * (len(bodies) - 2) + ["warm", "cold"]
        path = self.check.completer.route.path
        return [
            self.client.request(name, path, body) for name, body in zip(names, bodies, strict=True)
        ]
