"""How much work a prefill is, and how fast a worker gets through such work."""

from dataclasses import dataclass

ATTENTION_TOKENS = 32_768
"""Where attention costs as much as the rest of a token. The order of magnitude is what matters."""
_MEMORY = 0.95


def effort(start: int, end: int) -> int:
    """Of computing the tokens from `start` to `end`, in tokens at the start of a prompt."""
    return end - start + (end * end - start * start) // (2 * ATTENTION_TOKENS)


@dataclass(slots=True)
class Pace:
    """Learnt from first tokens.

    It is a ratio of sums, not a mean of ratios: where a batch gives several first tokens at once,
    one of them seems to have taken all the time and the others none, and only the sums are right.
    """

    last: float = float("-inf")
    """When the worker last finished a prefill."""
    _effort: float = 0.0
    _seconds: float = 0.0

    @property
    def per_second(self) -> float:
        """0 until it has been measured."""
        return self._effort / self._seconds if self._seconds > 1e-9 else 0.0

    def spent(self, booked_at: float, now: float) -> float:
        """Seconds of work on a request, which began when it came or when the one before ended."""
        return max(now - max(booked_at, self.last), 0.0)

    def learn(self, effort: int, seconds: float) -> None:
        self._effort = _MEMORY * self._effort + effort
        self._seconds = _MEMORY * self._seconds + seconds
