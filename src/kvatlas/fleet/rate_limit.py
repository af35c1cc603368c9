"""Spacing out work that may come in bursts."""

import time


class RateLimit:
    """Lets `burst` callers through at once, and after that one caller every `seconds`."""

    def __init__(self, burst: int, seconds: float) -> None:
        self._seconds = seconds
        self._burst_seconds = (burst - 1) * seconds
        self._next_turn_at = float("-inf")

    @property
    def has_turn_free(self) -> bool:
        return self._next_turn_at <= time.monotonic()

    def take_turn(self) -> float:
        """Take the next turn, and return how long the caller must wait for it."""
        now = time.monotonic()
        turn_at = max(self._next_turn_at, now - self._burst_seconds)
        self._next_turn_at = turn_at + self._seconds
        return max(turn_at - now, 0)
