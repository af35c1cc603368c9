"""Runs the integrity check on one server, or on one transfer path."""

import asyncio
import statistics
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvatlas.api.route import Route
from kvatlas.probing.integrity import layout, shapes, tolerance
from kvatlas.probing.integrity.completer import (
    ANSWER_TOKENS,
    Completer,
    DirectEndpoint,
    Endpoint,
    new_salt,
    random_letters,
)
from kvatlas.probing.integrity.layout import HitLayout
from kvatlas.probing.integrity.shapes import Lengths, Shape, Via
from kvatlas.probing.integrity.tolerance import IntegrityOutcome, Tolerance
from kvatlas.probing.integrity.trial import Trial, WarmAndCold
from kvatlas.probing.pair import WorkerPair
from kvatlas.probing.prober import ProbeError, ProbeResult
from kvatlas.probing.variants import Body

LONGEST_PROMPT = 4096
PROMPTS = 3
"""Each shape is tried with this many prompts, unless the caller asks for fewer."""
CONFIRMING_PROMPTS = 5

_CALIBRATION_REQUESTS = 4
_OFFLOAD_SECONDS = 1.0
_EVICTING_PROMPT = 1024


class ShapeResult(NamedTuple):
    shape: str
    outcome: IntegrityOutcome
    reason: str
    gaps: Sequence[float] = ()
    worst: WarmAndCold | None = None
    evicts: bool = False
    status: int | None = None
    """The HTTP status of the error response that ended the test, if there was one."""


@dataclass
class IntegrityCheck:
    """The check of one model. A failed request becomes a result, so nothing raises ProbeError."""

    endpoint: Endpoint
    model: str
    max_length: int | None
    longest_prompt: int = LONGEST_PROMPT
    evict_tokens: int = 0
    """The tokens that push a prompt off the device. With 0, slower tiers are not tested."""
    prompts: int = PROMPTS
    layout: HitLayout | None = None
    """Where hits can end. It is found out unless it is given."""
    transfer: Mapping[Via, Endpoint] = field(default_factory=dict)
    """With these endpoints, the check is of a transfer to `endpoint`."""

    def __post_init__(self) -> None:
        self.completer = Completer(self.endpoint, self.model)
        self.tolerance: Tolerance | None = None
        self.results: list[ShapeResult] = []
        self.is_complete = False
        if self.max_length:
            self.longest_prompt = min(self.longest_prompt, self.max_length - 2 * ANSWER_TOKENS)

    @property
    def worst(self) -> ShapeResult:
        """The result that decides the verdict."""
        order = list(IntegrityOutcome)
        results = self.results
        if not self.is_complete:
            unfinished = "the check was stopped before its end"
            results = [*results, ShapeResult("the rest", IntegrityOutcome.INCONCLUSIVE, unfinished)]
        return min(results, key=lambda one: (order.index(one.outcome), -max(one.gaps, default=0)))

    @property
    def summary(self) -> str:
        """The reason for the verdict, in one line."""
        worst = self.worst
        if worst.outcome is not IntegrityOutcome.SOUND:
            return f"{worst.shape}: {worst.reason}"
        count = sum(one.outcome is IntegrityOutcome.SOUND for one in self.results)
        return f"in {count} shapes, hits moved the logprobs by at most {max(worst.gaps):.2g}"

    def skip(self, reason: str, outcome: IntegrityOutcome = IntegrityOutcome.UNSUPPORTED) -> None:
        """End the check without a request."""
        self.results.append(ShapeResult("calibration", outcome, reason))
        self.is_complete = True

    async def run(self) -> ShapeResult:
        async for _ in self.shape_results():
            pass
        return self.worst

    async def shape_results(self) -> AsyncIterator[ShapeResult]:
        """Yield each shape's result as soon as it is known."""
        groups: list[list[Shape]] = []
        try:
            groups = await self._prepare()
        except ProbeError as error:
            is_refused = error.declined and self.layout is None
            outcome = IntegrityOutcome.UNSUPPORTED if is_refused else IntegrityOutcome.INCONCLUSIVE
            self.results.append(
                ShapeResult("calibration", outcome, str(error), status=error.status)
            )
            yield self.results[-1]
        for group in groups:
            for result in await self._test(group):
                self.results.append(result)
                yield result
        self.is_complete = True

    async def _prepare(self) -> list[list[Shape]]:
        """Calibrate, and return the shapes in groups. Those that evict share their eviction."""
        completer = self.completer
        await completer.calibrate()
        self.layout = self.layout or await layout.learn_layout(completer, self.longest_prompt)
        lengths = Lengths.of(self.layout, completer.added_tokens, self.longest_prompt)
        limits = self.tolerance = await tolerance.measure_tolerance(completer, lengths.edge + 1)
        if not limits.is_sensitive:
            raise ProbeError(
                f"replacing half of a hit moves this model's logprobs by only "
                f"{limits.sensitivity:.2g}, so a wrong cache would not show either"
            )
        if self.transfer:
            return [[one] for one in shapes.shapes_of_a_transfer(lengths, self.layout.block_size)]
        groups = [[shape] for shape in shapes.shapes_of_one_server(lengths, self.layout)]
        return [*groups, shapes.shapes_of_slower_tiers(lengths)] if self.evict_tokens else groups

    async def _test(self, group: list[Shape]) -> list[ShapeResult]:
        """Try each shape. One with a gap above the noise is tried again, and with more prompts."""
        assert self.tolerance is not None
        longest = self.longest_prompt + 2 * ANSWER_TOKENS
        trials = [
            self._trial(shape)
            for shape in group
            if shape.tokens <= longest
            for _ in range(self.prompts)
        ]
        try:
            compared = await self._run_trials(trials)
            confirming = []
            for shape in group:
                own = [(one.gap, trial) for trial, one in compared if trial.shape is shape]
                gap, suspect = max(own, key=lambda pair: pair[0], default=(0.0, None))
                if suspect is not None and gap > self.tolerance.noise:
                    confirming.append(self._trial(shape, suspect.letters))
                    confirming += [self._trial(shape) for _ in range(CONFIRMING_PROMPTS - 1)]
            compared += await self._run_trials(confirming)
        except ProbeError as error:
            return [
                ShapeResult(one.name, IntegrityOutcome.INCONCLUSIVE, str(error)) for one in group
            ]
        results = []
        for shape in group:
            if shape.tokens > longest:
                reason = f"it needs {shape.tokens:,} tokens, which is more than a prompt may have"
                results.append(ShapeResult(shape.name, IntegrityOutcome.UNSUPPORTED, reason))
            else:
                own_comparisons = [one for trial, one in compared if trial.shape is shape]
                results.append(_judge(shape, own_comparisons, self.tolerance))
        return results

    def _trial(self, shape: Shape, letters: list[str] | None = None) -> Trial:
        return Trial(shape, self.completer, self.transfer, letters)

    async def _run_trials(self, trials: list[Trial]) -> list[tuple[Trial, WarmAndCold]]:
        """Send the trials' steps in turns, so that memory that is reused holds another's data."""
        for number in range(max((len(trial.shape.steps) for trial in trials), default=0)):
            if number == 1 and trials[0].shape.evicts:
                await self._evict()
            for trial in trials:
                await trial.send_next()
        comparisons = [(trial, await trial.compare()) for trial in trials]
        return [(trial, one) for trial, one in comparisons if one is not None]

    async def _evict(self) -> None:
        await asyncio.sleep(_OFFLOAD_SECONDS)  # A slower tier may be written in the background.
        assert self.layout is not None
        tokens = min(max(_EVICTING_PROMPT, 2 * self.layout.block_size + 1), self.longest_prompt)
        for _ in range(0, self.evict_tokens, tokens):
            prompt = self.completer.prompt(random_letters(tokens), tokens)
            await self.completer.ask(prompt, new_salt(), 1)


def check_of_a_transfer(
    pair: WorkerPair,
    model: str,
    max_length: int | None,
    hit_layout: HitLayout,
    *,
    is_pull: bool,
    receiver_serves_alone: bool,
) -> IntegrityCheck:
    """Return the check of a pair. Cold answers are the receiver's own, if it can give any."""

    async def hand_off(route: Route, body: Body) -> tuple[ProbeResult, bytes]:
        of_prefiller, _, response = await pair.hand_off(route, body)
        return of_prefiller, response

    endpoints: dict[Via, Endpoint] = {Via.SOURCE: hand_off, Via.TRANSFER: hand_off}
    if is_pull:
        endpoints = {Via.SOURCE: DirectEndpoint(pair.sender), Via.TRANSFER: pair.pull}
    receiver = DirectEndpoint(pair.receiver) if receiver_serves_alone else hand_off
    return IntegrityCheck(receiver, model, max_length, layout=hit_layout, transfer=endpoints)


def most_requests(*, evicts: bool) -> tuple[int, int]:
    """Return the most requests for one model if nothing is suspect, and if every shape is.

    The prompts that evict are not counted.
    """
    with_all_shapes = HitLayout(block_size=128, match_unit=16)
    lengths = Lengths.of(with_all_shapes, 0, LONGEST_PROMPT)
    tried = shapes.shapes_of_one_server(lengths, with_all_shapes)
    tried += shapes.shapes_of_slower_tiers(lengths) if evicts else []
    per_prompt = sum(shape.requests for shape in tried)
    usual = _CALIBRATION_REQUESTS + layout.MOST_REQUESTS + tolerance.REQUESTS + PROMPTS * per_prompt
    return usual, usual + CONFIRMING_PROMPTS * per_prompt


def _judge(shape: Shape, comparisons: list[WarmAndCold], limits: Tolerance) -> ShapeResult:
    if not comparisons:
        if shape.is_optional:
            reason = "no tier has kept the prompt" if shape.evicts else "there was no such hit"
            return ShapeResult(shape.name, IntegrityOutcome.UNSUPPORTED, reason)
        reason = "the requests did not hit as they should"
        return ShapeResult(shape.name, IntegrityOutcome.INCONCLUSIVE, reason)
    gaps = [comparison.gap for comparison in comparisons]
    worst = max(comparisons, key=lambda comparison: comparison.gap)
    outcome = limits.judge(gaps)
    hit = f"a hit of {worst.warm.cached_tokens:,} of {worst.warm.prompt_tokens:,} tokens"
    reason = f"{hit} moved the logprobs by at most {worst.gap:.2g}"
    if outcome is not IntegrityOutcome.SOUND:
        count = sum(gap > limits.noise for gap in gaps)
        reason = (
            f"{hit} moved the logprobs by more than noise for {count} of {len(gaps)} prompts, by "
            f"{statistics.median(gaps):.2g} at the median and {worst.gap:.2g} at most"
        )
    return ShapeResult(shape.name, outcome, reason, gaps, worst, shape.evicts)
