"""Accounting for every prompt token that an engine had to compute.

From the reported hit upward, each cause takes the tokens that it explains and no earlier one has.
"""

from typing import NamedTuple

from kvatlas.api.usage import TokenUsage
from kvatlas.gateway.explaining.seen import Marks, Seen, marks_of
from kvatlas.gateway.explaining.story import Cause
from kvatlas.gateway.planner import Choice
from kvatlas.gateway.target import Target
from kvatlas.index import View

_HALF = (1 << 32) - 1


class Past(NamedTuple):
    """What had been sent before a request was routed."""

    marks: Marks
    tokens: int
    fate: Cause
    """Of those, as far as no worker has them."""
    any_scope: int

    @property
    def is_whole(self) -> bool:
        return self.marks.lengths[-1:] == [self.tokens]


class Causes:
    def __init__(self) -> None:
        self._seen = Seen()

    def recall(self, choice: Choice) -> Past | None:
        """At the time of the choice, since others may send the same prompt before the answer."""
        if len(choice.reading.prompts) != 1:
            return None
        found = self._seen.find(marks := marks_of(choice.reading.prompts[0]))
        fate = _fate(choice, found.place) if found.tokens > choice.best else Cause.EVICTED
        return Past(marks, found.tokens, fate, found.any_scope)

    def note(self, choice: Choice, past: Past | None) -> None:
        if past is not None:
            self._seen.note(past.marks, _life(choice.target) << 32 | choice.drops & _HALF)

    def settle(
        self, choice: Choice, past: Past | None, usage: TokenUsage | None
    ) -> tuple[Cause | None, dict[Cause, int]]:
        """Of a request that has been served: its one cause, and the missed tokens of each."""
        self.note(choice, past)
        if usage is None or usage.cached_tokens is None:
            return Cause.NOT_REPORTED, {}
        reading, unit, level = choice.reading, choice.target.block_size, max(usage.cached_tokens, 0)
        tokens = usage.prompt_tokens or reading.tokens

        def usable(length: int) -> int:
            """An engine computes the last token, and with it the rest of its block."""
            return length and max(min(length, tokens - 1), 0) // unit * unit

        if level >= usable(tokens) and (level or (past and past.is_whole)):
            return None, {}
        if reading.prompts and (tokens != reading.tokens or reading.doubted):
            return Cause.TOKENIZER_MISMATCH, {Cause.TOKENIZER_MISMATCH: tokens - level}
        if past is None or not reading.predictable:
            return Cause.UNPREDICTABLE, {Cause.UNPREDICTABLE: tokens - level}

        others = [one.likely_tokens for one in choice.scores if one.worker != choice.target.name]
        missed: dict[Cause, int] = {}
        for cause, reach in (
            (Cause.EVICTED if choice.evicted else Cause.STALE_VIEW, choice.predicted),
            (Cause.TRADED_FOR_LOAD, max(choice.best, usable(max(others or [0])))),
            (Cause.LOST_STATE, usable(choice.held)),
            (past.fate, usable(past.tokens)),
            (Cause.OTHER_SCOPE, usable(past.any_scope)),
        ):
            if reach > level:
                missed[cause], level = missed.get(cause, 0) + reach - level, reach
        new = tokens - level if level < usable(tokens) or not missed else 0
        chief = _chief(missed, new, choice.predicted > max(usage.cached_tokens, 0))
        return chief, missed | {Cause.NEW_PROMPT: new} if new > 0 else missed


def _chief(missed: dict[Cause, int], new: int, over_predicted: bool) -> Cause:
    """A wrong prediction always counts. A few tokens of a common template do not."""
    if over_predicted:
        return next(iter(missed))
    if missed and 4 * max(missed.values()) >= sum(missed.values()) + new:
        return max(missed, key=missed.__getitem__)
    return Cause.NEW_PROMPT


def _life(target: Target) -> int:
    clears = target.stream.worker.filer.clears if target.stream else 0
    return hash((target.name, target.worker.life(), clears)) & _HALF


def _fate(choice: Choice, place: int) -> Cause:
    targets = (target for worker in choice.reading.offer.up() for target in worker.targets)
    if (holder := next((one for one in targets if _life(one) == place >> 32), None)) is None:
        return Cause.LOST_STATE
    if holder.view is View.EXACT:
        return Cause.STALE_VIEW if holder.drops() & _HALF == place & _HALF else Cause.EVICTED
    # Without events to go by, only a miss on that very worker shows an eviction.
    return Cause.EVICTED if holder is choice.target else Cause.STALE_VIEW
