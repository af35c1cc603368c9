"""How much work a prefill is, and how fast a worker gets through such work."""

from dataclasses import dataclass
from typing import Any

ATTENTION_TOKENS = 32_768
"""The position at which attention costs as much as the rest of a token, roughly."""

_DECAY = 0.95


def prefill_cost(start: Any, end: Any) -> Any:
    """Return the work of computing the tokens from `start` to `end`, for numbers or arrays.

    The unit is one token at the start of a prompt. Later tokens cost more, since they attend to all
    the tokens before them.
    """
    return end - start + (end * end - start * start) // (2 * ATTENTION_TOKENS)


@dataclass(slots=True)
class PrefillRate:
    """A worker's prefill speed, learned from the times of its first tokens.

    The rate is a ratio of sums, not a mean of ratios. When one batch gives several first tokens,
    one request seems to have taken all the time and the others none, so only the sums are right.
    """

    per_second: float = 0.0
    """The prefill cost that the worker works off each second, or 0 until it is measured."""
    last_finished: float = float("-inf")
    """When the worker last finished a prefill."""
    _cost: float = 0.0
    _seconds: float = 0.0

    def start_of(self, reserved_at: float) -> float:
        """Return when a prefill began: when its request came, or when the one before it ended."""
        return max(reserved_at, self.last_finished)

    def learn(self, cost: int, seconds: float) -> None:
        self._cost = _DECAY * self._cost + cost
        self._seconds = _DECAY * self._seconds + max(seconds, 0.0)
        self.per_second = self._cost / self._seconds if self._seconds > 1e-9 else 0.0
