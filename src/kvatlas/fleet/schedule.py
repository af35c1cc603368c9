"""Which workers to poll next, so that a large fleet costs no more to watch than a medium one.

A round lasts for the poll interval, and is divided into turns so that its polls are spread out. A
round has at most `POLLS_PER_ROUND` polls, whatever happens. A fleet of up to that size has every
worker polled in every round. In a larger fleet, the workers that need attention get up to half of
the polls, and the rest go to the workers whose last polls are the oldest.
"""

import itertools
from collections.abc import Callable
from typing import Generic, TypeVar

POLLS_PER_ROUND = 96
TURNS_PER_ROUND = 8

_W = TypeVar("_W")


class PollSchedule(Generic[_W]):
    def __init__(self, needs_attention: Callable[[_W], bool]) -> None:
        """`needs_attention` is asked about each worker of a large fleet once in every round."""
        self._needs_attention = needs_attention
        # These dictionaries serve as queues that have no duplicates.
        self._to_poll: dict[_W, None] = {}
        self._to_ask_about: dict[_W, None] = {}
        self._urgent: dict[_W, None] = {}
        self._turn = 0

    def add(self, worker: _W) -> None:
        """Add a worker, whose first poll is the caller's job."""
        self._to_poll[worker] = self._to_ask_about[worker] = None

    def remove(self, worker: _W) -> None:
        for queue in self._to_poll, self._to_ask_about, self._urgent:
            queue.pop(worker, None)

    def prefer(self, worker: _W) -> None:
        """Treat a worker as one that needs attention, until it has been polled."""
        self._urgent[worker] = None

    def next_turn(self) -> list[_W]:
        """Return the workers to poll now."""
        self._turn += 1
        size = len(self._to_poll)
        polls = self._share_of(min(size, POLLS_PER_ROUND))
        chosen = []
        if size > POLLS_PER_ROUND:
            for worker in _rotate(self._to_ask_about, self._share_of(size)):
                if self._needs_attention(worker):
                    self.prefer(worker)
            chosen = list(itertools.islice(self._urgent, polls // 2))
            for worker in chosen:
                _move_to_end(self._to_poll, worker)
        chosen += _rotate(self._to_poll, polls - len(chosen))
        for worker in chosen:
            self._urgent.pop(worker, None)
        return chosen

    def _share_of(self, count: int) -> int:
        """Return this turn's part of a count that is spread evenly over a round."""
        return count * self._turn // TURNS_PER_ROUND - count * (self._turn - 1) // TURNS_PER_ROUND


def _rotate(queue: dict[_W, None], count: int) -> list[_W]:
    """Move the first workers of a queue to its end, and return them."""
    first = list(itertools.islice(queue, count))
    for worker in first:
        _move_to_end(queue, worker)
    return first


def _move_to_end(queue: dict[_W, None], worker: _W) -> None:
    del queue[worker]
    queue[worker] = None
