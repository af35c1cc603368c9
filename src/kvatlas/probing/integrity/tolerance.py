"""Tells honest numerical noise from a fault, by the gap between a warm and a cold answer.

Two cold requests seldom differ, even on a noisy server. Noise arises where two requests cut a
prompt at different places. So it is measured between a generated token and the same token as the
end of a prompt, and neither request uses the prefix cache.
"""

import math
import statistics
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from kvatlas.probing.answers import Logprobs, largest_gap
from kvatlas.probing.integrity.completer import Completer, random_letters

PROMPTS = 3
REQUESTS = 3 * PROMPTS

_FLOAT32_NOISE = 0.001
_FLOAT32_FAULT = 0.003
"""In float32, honest gaps were under 0.0001, and those of all known faults above 0.003."""
_ROUNDED_NOISE = 0.2
_ROUNDED_FAULT = 0.35
"""In bfloat16, the median honest gap was up to 0.13, and those of the faults at least 0.36."""
_FINEST_STEP = 2.0**-10
_STEP_ERROR = 2e-5


class IntegrityOutcome(StrEnum):
    """Whether a hit has changed the answer. The worst comes first."""

    CORRUPT = "corrupt"
    INCONCLUSIVE = "inconclusive"
    SOUND = "sound"
    UNSUPPORTED = "unsupported"
    """The server does not offer what the test needs."""


class Tolerance(NamedTuple):
    """The limits for the gaps of one server, in nats."""

    noise: float
    """A gap up to this is noise."""
    fault: float
    """A gap from this on is a fault, if it comes again."""
    is_float32: bool
    sensitivity: float
    """The median gap that replacing the later half of a hit has made."""

    @property
    def is_sensitive(self) -> bool:
        return self.sensitivity >= self.fault

    def judge(self, gaps: Sequence[float]) -> IntegrityOutcome:
        """Judge one shape by a gap for each of its prompts.

        With rounded arithmetic, an honest gap is sometimes as large as a fault's, so most prompts
        must agree. In float32, no honest gap comes near, and two prompts prove a fault.
        """
        faults = sum(gap >= self.fault for gap in gaps)
        if faults >= (2 if self.is_float32 else max(len(gaps) / 2, 2)):
            return IntegrityOutcome.CORRUPT
        largest_outlier = self.fault if self.is_float32 else 2 * self.fault
        if statistics.median(gaps) <= self.noise and max(gaps) < largest_outlier:
            return IntegrityOutcome.SOUND
        return IntegrityOutcome.INCONCLUSIVE


async def measure_tolerance(completer: Completer, tokens: int) -> Tolerance:
    """Measure a server's noise and sensitivity, with cold prompts of so many tokens."""
    answers = []
    noises = []
    effects = []
    for _ in range(PROMPTS):
        letters = random_letters(tokens)
        first = await completer.ask_cold(completer.prompt(letters, tokens))
        answers.append(first.answer.logprobs)

        # The last token stays, since a warm request computes that one itself.
        last = tokens - completer.added_tokens - 1
        letters[last // 2 : last] = random_letters(last - last // 2)
        changed = await completer.ask_cold(completer.prompt(letters, tokens))
        effects.append(largest_gap(answers[-1], changed.answer.logprobs))

        if (longer := completer.continued(first, 1)) is not None:
            second = await completer.ask_cold(longer)
            if second.prompt_tokens == first.prompt_tokens + 1:
                noises.append(largest_gap(answers[-1].from_position(1), second.answer.logprobs))
    return tolerance_for(noises, logit_step(answers), statistics.median(effects))


def tolerance_for(noises: Sequence[float], step: float, sensitivity: float) -> Tolerance:
    """Return the limits. A server whose noise could not be measured is taken to round."""
    if noises and not step and max(noises) <= _FLOAT32_NOISE / 4:
        return Tolerance(_FLOAT32_NOISE, _FLOAT32_FAULT, True, sensitivity)
    typical = max(statistics.median(noises or [0]), 0.75 * step)
    noise = max(_ROUNDED_NOISE, 2 * typical)
    return Tolerance(noise, max(_ROUNDED_FAULT, 3.5 * typical), False, sensitivity)


def logit_step(answers: Sequence[Logprobs]) -> float:
    """Return the power of two to which the logits were rounded, or 0 if they are float32.

    Two logprobs at one position differ by as much as their logits do.
    """
    differences = [
        max(top.values()) - logprob
        for answer in answers
        for top in answer.top_logprobs
        for logprob in top.values()
        if logprob < max(top.values())
    ]
    step = 1.0
    while differences and step >= _FINEST_STEP:
        multiples = sum(abs(math.remainder(one, step)) < _STEP_ERROR for one in differences)
        if multiples >= 0.9 * len(differences):
            return step
        step /= 2
    return 0.0
