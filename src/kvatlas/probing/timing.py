"""Telling hits from misses by their times alone, after Gu et al. (ICML 2025)."""

import math
import statistics
from collections.abc import Awaitable, Callable, Sequence

from kvatlas.probing.prober import Sample
from kvatlas.probing.verdict import Outcome, Signal, Verdict

THRESHOLD = 1e-6
ROUNDS = (12, 24, 40)
"""It stops after the first of these at which the answer is clear."""
TEST = f"a one-sided two-sample Kolmogorov-Smirnov test, at p < {THRESHOLD:g}"

APART = "A and B were always sent to different workers"

_SUSPICIOUS = 0.001
_PAIRS, _WORTHWHILE = 5, 0.7
_DETOURS = 16
Time = Callable[[str], Awaitable[Sample]]
"""Sends a text as one caller."""


def p_faster(some: Sequence[float], others: Sequence[float]) -> float:
    """The exact chance that equally many samples of one distribution look this much faster."""
    lead = most = 0
    for _, step in sorted([*((t, 1) for t in some), *((t, -1) for t in others)]):
        most = max(most, lead := lead + step)
    return math.comb(2 * len(some), len(some) - most) / math.comb(2 * len(some), len(some))


async def hits_are_faster(time: Time, text: Callable[[], str]) -> bool:
    """A first look, to choose the prompts' length."""
    pairs = [
        ((await time(one := text())).seconds, (await time(one)).seconds) for _ in range(_PAIRS)
    ]
    cold, warm = map(statistics.median, zip(*pairs, strict=True))
    return bool(warm < _WORTHWHILE * cold)


async def compare(
    owner: Time, stranger: Time, text: Callable[[], str], *, one_worker: bool
) -> Verdict:
    """The stranger is compared with itself on a new text, since it may have a slower model."""
    cold, warm, borrowed, new = (list[float]() for _ in range(4))
    fillers = 0
    for rounds in ROUNDS:
        detours = 0
        while len(cold) < rounds:
            first = await owner(shared := text())
            # A gateway that takes turns sends the stranger to the same worker after a few others.
            fresh = [await stranger(text()) for _ in range(fillers)]
            other = await stranger(shared)
            fresh, again = fresh or [await stranger(text())], await owner(shared)
            if one_worker and other.worker != first.worker:
                fillers, detours = (fillers + 1) % _DETOURS, detours + 1
                if detours > 2 * _DETOURS:
                    return Verdict(Outcome.INCONCLUSIVE, APART, Signal.TIMING)
                continue
            for times, one in (cold, first), (warm, again), (borrowed, other), (new, fresh[-1]):
                times.append(one.seconds)
        medians = (1000 * statistics.median(times) for times in (cold, warm, new, borrowed))
        seen = (
            "A took {:.1f} ms, then {:.1f}; B {:.1f} ms on new prompts, and {:.1f} on A's".format(
                *medians
            )
        )
        if (leak := p_faster(borrowed, new)) < THRESHOLD:
            return Verdict(Outcome.LEAK, f"{seen} (p = {leak:.0e})", Signal.TIMING)
        # That no difference shows is not enough: the stranger must be clearly slower than a hit.
        if leak > _SUSPICIOUS and max(p_faster(warm, cold), p_faster(warm, borrowed)) < THRESHOLD:
            return Verdict(Outcome.ISOLATED, seen, Signal.TIMING)
    return Verdict(Outcome.INCONCLUSIVE, f"the times are not clear: {seen}", Signal.TIMING)
