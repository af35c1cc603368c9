"""The work in flight on each worker.

The start and the end of a request change it, and the workers' own reports add what others send.
It also remembers the prompts in flight, since a worker is about to hold those although its events
cannot say so yet. That is a hint for routing: it ends with the request, and never enters the index.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import NamedTuple

from kvatlas._native import Chain, Table
from kvatlas.routing.hints import Hints, kept_keys, key_before, tokens_of
from kvatlas.routing.pace import Pace, effort
from kvatlas.scope import Prompt


@dataclass(slots=True)
class Load:
    holder: int
    requests: int = 0
    queued_tokens: int = 0
    """Prompt tokens that the worker has yet to compute."""
    foreign: int = 0
    """Requests from others, as far as the worker's last report shows."""
    recent: int = 0
    """Requests of ours that its next report may count."""
    last_booked: int = 0
    prefilling: dict["Booking", None] = field(default_factory=dict)
    queued_effort: int = 0
    active_tokens: int = 0
    """Of the prompts in flight, counting once what they share."""
    pace: Pace = field(default_factory=Pace)

    def backlog(self, now: float) -> float:
        """The effort that is left.

        Time is taken off the oldest prefill alone. So an error in the pace is bounded, and a
        worker that has stopped answering does not come to look idle.
        """
        for oldest in self.prefilling:
            done = self.pace.spent(oldest.booked_at, now) * self.pace.per_second
            return self.queued_effort - min(done, oldest.effort)
        return 0.0


class Work(NamedTuple):
    """All that one replica of the gateway tells another about a request."""

    worker: str
    tokens: int
    uncached: int
    keys: bytes
    """Of its prompt's blocks, if they are known."""


class Booking:
    """One request on one worker. Leaving its `with` block releases it."""

    def __init__(
        self, ledger: "Ledger", work: Work, prompt: Prompt | None, now: float, *, ours: bool
    ) -> None:
        self.work, self.worker, self.prompt, self.ours = work, work.worker, prompt, ours
        self.booked_at, self.open = now, True
        self._ledger, self._load = ledger, (load := ledger.load(work.worker))
        self.effort = effort(known := work.tokens - work.uncached, work.tokens)
        self._keys = keys = kept_keys(work.keys)
        self._chain, self._fork = Chain.from_keys(keys), key_before(keys, known)
        load.active_tokens += self._unshared()
        ledger.table.store(load.holder, keys, None, self._chain, 0)
        if self._fork:
            ledger.forks[self._fork] += 1
        load.requests += 1
        load.recent = max(load.recent, load.requests)
        load.queued_tokens += work.uncached
        load.queued_effort += self.effort
        load.prefilling[self] = None
        self._changed()

    @property
    def is_prefilling(self) -> bool:
        return self in self._load.prefilling

    def prefilled(self, now: float) -> None:
        """Its first token has come, or the worker's events show its prompt."""
        if self._dequeue():
            pace = self._load.pace
            if self.ours:  # news of another replica's may be very late
                pace.learn(self.effort, pace.spent(self.booked_at, now))
            pace.last = now
            self._changed()

    def close(self) -> None:
        if self.open:
            self.open = False
            self._dequeue()
            self._load.requests -= 1
            self._ledger.table.remove(self._load.holder, self._keys)
            self._load.active_tokens -= self._unshared()
            if (others := self._ledger.forks.pop(self._fork, 1) - 1) > 0:
                self._ledger.forks[self._fork] = others
            self._changed()

    def __enter__(self) -> "Booking":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unshared(self) -> int:
        """Call it while its own keys are not in the table."""
        shared = self._ledger.table.reach(self._load.holder, self._chain, 0)
        return self.work.tokens - tokens_of(shared)

    def _dequeue(self) -> bool:
        if queued := self.is_prefilling:
            del self._load.prefilling[self]
            self._load.queued_tokens -= self.work.uncached
            self._load.queued_effort -= self.effort
        return queued

    def _changed(self) -> None:
        if self.ours and self._ledger.on_change is not None:
            self._ledger.on_change(self)


class Ledger:
    def __init__(self) -> None:
        self.table = Table()
        self.forks: Counter[bytes] = Counter()
        """The requests in flight, by the key of the last block that each found cached."""
        self.on_change: Callable[[Booking], None] | None = None
        """Called when a booking of our own begins, is prefilled, or ends."""
        self._loads: dict[str, Load] = {}
        self._clock = itertools.count(1)

    def load(self, worker: str) -> Load:
        if worker not in self._loads:
            self._loads[worker] = Load(self.table.add_holder())
        return self._loads[worker]

    def keep(self, workers: Container[str]) -> None:
        """Forget the others, once they have no request left."""
        for name, load in list(self._loads.items()):
            if name not in workers and not load.requests:
                self.table.drop_holder(self._loads.pop(name).holder)

    def reported(self, worker: str, requests: int) -> None:
        """A report lags, so it may count as many of ours as there have been since the last."""
        load = self.load(worker)
        load.foreign, load.recent = max(requests - load.recent, 0), load.requests

    def hints(self, prompt: Prompt | None) -> Hints:
        return Hints(prompt, self.table, self.forks)

    def book(self, worker: str, tokens: int, uncached: int, hints: Hints, now: float) -> Booking:
        self.load(worker).last_booked = next(self._clock)
        return Booking(
            self, Work(worker, tokens, uncached, hints.keys), hints.prompt, now, ours=True
        )

    def adopt(self, work: Work, now: float) -> Booking:
        """Book a request that another replica has sent."""
        self.load(work.worker).last_booked = next(self._clock)
        return Booking(self, work, None, now, ours=False)

    def prefilling(self, worker: str, limit: int) -> list[Booking]:
        """The oldest bookings whose prompts are not known to be computed."""
        return list(itertools.islice(self.load(worker).prefilling, limit))
