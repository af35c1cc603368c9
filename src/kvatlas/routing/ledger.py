"""The work in flight on each worker.

The start and the end of a request change it, and the workers' own reports add what others send.
It also remembers the prompts in flight, since a worker is about to hold those although its events
cannot say so yet. That is a hint for routing: it ends with the request, and never enters the index.
"""

import itertools
from dataclasses import dataclass, field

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

    def __init__(self, prompt: Prompt | None, table: Table) -> None:
        self.prompt = prompt
        self.chain: Chain | None = None
        self._leading: list[int] = []
        if prompt is not None:
            self.chain = hint_chain(prompt)
            self._leading = table.leading(self.chain)

    def tokens(self, load: Load) -> int:
        if load.holder >= len(self._leading):
            return 0
        return self._leading[load.holder] * HINT_BLOCKS.block_size


class Booking:
    """One request on one worker. Leaving its `with` block releases it."""

    def __init__(self, worker: str, load: Load, tokens: int, hints: Hints, table: Table) -> None:
        self.worker, self.prompt = worker, hints.prompt
        self._load, self._tokens, self._table = load, tokens, table
        self._keys = b""
        if hints.chain is not None:
            self._keys = hints.chain.keys()
            table.store(load.holder, self._keys, None, hints.chain, 0)
        load.requests += 1
        load.recent = max(load.recent, load.requests)
        load.queued_tokens += tokens
        load.prefilling[self] = None

    def prefilled(self) -> None:
        if self in self._load.prefilling:
            del self._load.prefilling[self]
            self._load.queued_tokens -= self._tokens

    def __enter__(self) -> "Booking":
        return self

    def __exit__(self, *_: object) -> None:
        self.prefilled()
        self._load.requests -= 1
        self._table.remove(self._load.holder, self._keys)


class Ledger:
    def __init__(self) -> None:
        self._table = Table()
        self._loads: dict[str, Load] = {}
        self._clock = itertools.count(1)

    def load(self, worker: str) -> Load:
        if worker not in self._loads:
            self._loads[worker] = Load(self._table.add_holder())
        return self._loads[worker]

    def reported(self, worker: str, requests: int) -> None:
        """A report lags, so it may count as many of ours as there have been since the last."""
        load = self.load(worker)
        load.foreign, load.recent = max(requests - load.recent, 0), load.requests

    def hints(self, prompt: Prompt | None) -> Hints:
        return Hints(prompt, self._table)

    def book(self, worker: str, uncached_tokens: int, hints: Hints) -> Booking:
        load = self.load(worker)
        load.last_booked = next(self._clock)
        return Booking(worker, load, uncached_tokens, hints, self._table)

    def prefilling(self, worker: str, limit: int) -> list[Booking]:
        """The oldest bookings whose prompts are not known to be computed."""
        return list(itertools.islice(self.load(worker).prefilling, limit))
