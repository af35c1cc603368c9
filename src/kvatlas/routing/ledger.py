"""The work in flight on each worker.

The start and the end of a request change it, and the workers' own reports add what others send.
It also remembers the prompts in flight, since a worker is about to hold those although its events
cannot say so yet. That is a hint for routing: it ends with the request, and never enters the index.
"""

import itertools
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import NamedTuple

from kvatlas._native import Chain, Table
from kvatlas.keys.dynamo import Geometry, SaltScheme, prompt_chain
from kvatlas.scope import Prompt

HINT_BLOCKS = Geometry(16)


def hint_chain(prompt: Prompt) -> Chain:
    return prompt_chain(prompt, HINT_BLOCKS, SaltScheme.DEEPINFRA)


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


class Hints:
    """How much of one prompt is in flight on each worker, right now."""

    def __init__(self, chain: Chain | None, table: Table, prompt: Prompt | None = None) -> None:
        self.chain, self.prompt = chain, prompt
        self._leading = [] if chain is None else table.leading(chain)

    def tokens(self, load: Load) -> int:
        if load.holder >= len(self._leading):
            return 0
        return self._leading[load.holder] * HINT_BLOCKS.block_size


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
        ledger.table.store(load.holder, work.keys, None, Chain.from_keys(work.keys), 0)
        load.requests += 1
        load.recent = max(load.recent, load.requests)
        load.queued_tokens += work.uncached
        load.prefilling[self] = None
        self._changed()

    @property
    def is_prefilling(self) -> bool:
        return self in self._load.prefilling

    def prefilled(self, now: float) -> None:
        """Its first token has come, or the worker's events show its prompt."""
        if self._dequeue():
            self._changed()

    def close(self) -> None:
        if self.open:
            self.open = False
            self._dequeue()
            self._load.requests -= 1
            self._ledger.table.remove(self._load.holder, self.work.keys)
            self._changed()

    def __enter__(self) -> "Booking":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _dequeue(self) -> bool:
        if queued := self.is_prefilling:
            del self._load.prefilling[self]
            self._load.queued_tokens -= self.work.uncached
        return queued

    def _changed(self) -> None:
        if self.ours and self._ledger.on_change is not None:
            self._ledger.on_change(self)


class Ledger:
    def __init__(self) -> None:
        self.table = Table()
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
        return Hints(None if prompt is None else hint_chain(prompt), self.table, prompt)

    def book(self, worker: str, tokens: int, uncached: int, hints: Hints, now: float) -> Booking:
        self.load(worker).last_booked = next(self._clock)
        work = Work(worker, tokens, uncached, b"" if hints.chain is None else hints.chain.keys())
        return Booking(self, work, hints.prompt, now, ours=True)

    def adopt(self, work: Work, now: float) -> Booking:
        """Book a request that another replica has sent."""
        self.load(work.worker).last_booked = next(self._clock)
        return Booking(self, work, None, now, ours=False)

    def prefilling(self, worker: str, limit: int) -> list[Booking]:
        """The oldest bookings whose prompts are not known to be computed."""
        return list(itertools.islice(self.load(worker).prefilling, limit))
