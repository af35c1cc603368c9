"""Tells cache hits from misses by response times alone, after Gu et al. (ICML 2025)."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

from kvatlas.probing.prober import ProbeResult
from kvatlas.probing.verdict import HitSignal, IsolationOutcome, Verdict

Send = Callable[[str], Awaitable[ProbeResult]]
"""A function that sends a text as one particular caller."""

SIGNIFICANCE = 1e-6
TEST_DESCRIPTION = f"a one-sided two-sample Kolmogorov-Smirnov test, at p < {SIGNIFICANCE:g}"
DIFFERENT_WORKERS = "A and B were always sent to different workers"

_ROUNDS = (12, 24, 40)
"""The times are judged after each of these numbers of rounds, until the result is clear."""
_SUSPICIOUS_P = 0.001
"""A p-value below this is too weak to prove a leak, but rules out a verdict of isolation."""
_CALIBRATION_PAIRS = 5
_MAX_HIT_TIME_RATIO = 0.7
_MAX_FILLERS = 16


def p_faster(some: Sequence[float], others: Sequence[float]) -> float:
    """Return the p-value for the times in `some` being shorter than the times in `others`.

    This is the exact chance that two samples of one distribution differ as much in that direction.
    Both samples must have the same size.
    """
    # At equal times the negative steps sort first, so a tie never counts as faster.
    steps = [(seconds, 1) for seconds in some] + [(seconds, -1) for seconds in others]
    lead = max_lead = 0
    for _, step in sorted(steps):
        lead += step
        max_lead = max(max_lead, lead)
    size = len(some)
    return math.comb(2 * size, size - max_lead) / math.comb(2 * size, size)


async def hits_are_faster(send: Send, new_text: Callable[[], str]) -> bool:
    """Check with a few requests whether prompts of this length are worth a timing test."""
    first_times = []
    repeat_times = []
    for _ in range(_CALIBRATION_PAIRS):
        text = new_text()
        first_times.append((await send(text)).seconds)
        repeat_times.append((await send(text)).seconds)
    return median(repeat_times) < _MAX_HIT_TIME_RATIO * median(first_times)


@dataclass
class _ResponseTimes:
    """The seconds that each of a round's four requests took, for all rounds so far."""

    owner_first: list[float] = field(default_factory=list)
    owner_repeat: list[float] = field(default_factory=list)
    stranger_new: list[float] = field(default_factory=list)
    """The stranger sent a text that nobody had sent."""
    stranger_shared: list[float] = field(default_factory=list)
    """The stranger sent the owner's text."""

    def judge(self) -> Verdict:
        # The stranger is compared with itself on a new text, since it may use a slower model.
        p_leak = p_faster(self.stranger_shared, self.stranger_new)
        if p_leak < SIGNIFICANCE:
            return Verdict(
                IsolationOutcome.LEAK, f"{self._summary()} (p = {p_leak:.0e})", HitSignal.TIMING
            )
        # The absence of a difference proves nothing: the stranger must be slower than a real hit.
        owner_hit = p_faster(self.owner_repeat, self.owner_first) < SIGNIFICANCE
        stranger_missed = p_faster(self.owner_repeat, self.stranger_shared) < SIGNIFICANCE
        if p_leak > _SUSPICIOUS_P and owner_hit and stranger_missed:
            return Verdict(IsolationOutcome.ISOLATED, self._summary(), HitSignal.TIMING)
        reason = f"the times are not clear: {self._summary()}"
        return Verdict(IsolationOutcome.INCONCLUSIVE, reason, HitSignal.TIMING)

    def _summary(self) -> str:
        return (
            f"A took {1000 * median(self.owner_first):.1f} ms, "
            f"then {1000 * median(self.owner_repeat):.1f}; "
            f"B {1000 * median(self.stranger_new):.1f} ms on new prompts, "
            f"and {1000 * median(self.stranger_shared):.1f} on A's"
        )


async def compare(
    owner: Send, stranger: Send, new_text: Callable[[], str], *, require_same_worker: bool
) -> Verdict:
    """Test whether the stranger is served faster on the owner's prompts than on new prompts.

    With `require_same_worker`, a round counts only if one worker answered both callers.
    """
    times = _ResponseTimes()
    fillers = 0
    for rounds in _ROUNDS:
        discarded = 0
        while len(times.owner_first) < rounds:
            text = new_text()
            first = await owner(text)
            # A gateway that takes turns comes back to the owner's worker after enough fillers.
            # They have new texts, so the last filler also serves as the stranger's baseline.
            baselines = [await stranger(new_text()) for _ in range(fillers)]
            shared = await stranger(text)
            baseline = baselines[-1] if baselines else await stranger(new_text())
            repeat = await owner(text)
            if require_same_worker and shared.worker != first.worker:
                fillers = (fillers + 1) % _MAX_FILLERS
                discarded += 1
                if discarded > 2 * _MAX_FILLERS:
                    return Verdict(
                        IsolationOutcome.INCONCLUSIVE, DIFFERENT_WORKERS, HitSignal.TIMING
                    )
                continue
            times.owner_first.append(first.seconds)
            times.owner_repeat.append(repeat.seconds)
            times.stranger_new.append(baseline.seconds)
            times.stranger_shared.append(shared.seconds)
        verdict = times.judge()
        if verdict.outcome is not IsolationOutcome.INCONCLUSIVE:
            break
    return verdict
