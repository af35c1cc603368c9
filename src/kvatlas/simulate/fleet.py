"""The simulated workers together, with the transfers between them and their events."""

import heapq
import math
from collections import deque
from collections.abc import Callable
from functools import partial

from kvatlas.engines import REFERENCE_ENGINE
from kvatlas.events.model import Batch
from kvatlas.index import Index
from kvatlas.routing.router import Router
from kvatlas.routing.types import Abilities, Decision, Target, TransferKind
from kvatlas.simulate.network import Network
from kvatlas.simulate.settings import EngineConfig, FleetConfig
from kvatlas.simulate.worker import SimulatedSequence, SimulatedWorker, make_cache

MODEL = "simulated"


class SimulatedFleet:
    """Runs what the router has placed. Each worker's name is its position in `workers`."""

    def __init__(
        self,
        config: FleetConfig,
        engine: EngineConfig,
        index: Index,
        router: Router,
        enough_pages: int,
    ) -> None:
        self.workers = [
            SimulatedWorker(make_cache(config, engine, enough_pages), engine, router.first_token)
            for _ in range(config.workers)
        ]
        self.network = Network(config, engine)
        self._event_lag = engine.event_lag
        self._index = index
        self._router = router
        targets = [_target_of(number, config) for number in range(config.workers)]
        for target in targets:
            index.add_worker(
                target.name, model=MODEL, block_size=engine.block_size, engine=REFERENCE_ENGINE.name
            )
            index.worker(target.name).start_empty()
        router.set_targets(targets)
        self._due_times: list[tuple[float, int]] = []
        """A heap of the times at which workers are due. An entry may be out of date."""
        self._transfer_ends: list[tuple[float, int, Callable[[float], None]]] = []
        """A heap of the transfers under way: when each ends, its request, and what follows."""
        self._second_legs: dict[int, tuple[int, SimulatedSequence]] = {}
        """For each request that is on a prefiller, its decoder and its sequence there."""
        self._event_batches: deque[tuple[float, int, Batch]] = deque()
        """The batches on their way to the index, each with its time of arrival and its worker."""
        self._next_seq = [0] * config.workers

    @property
    def next_due(self) -> float:
        worker_due = self._due_times[0][0] if self._due_times else math.inf
        return min(worker_due, self._transfer_ends[0][0]) if self._transfer_ends else worker_due

    def deliver_events(self, now: float) -> None:
        while self._event_batches and self._event_batches[0][0] <= now:
            _, number, batch = self._event_batches.popleft()
            self._index.worker(str(number)).apply(batch)

    def send(self, sequence: SimulatedSequence, decision: Decision, now: float) -> None:
        number = int(decision.target.name)
        transfer = decision.transfer
        if transfer is None:
            self._add(number, sequence, now)
            return
        source = int(transfer.source.name)
        if transfer.kind is TransferKind.PULL:
            sequence.loadable = self.workers[source].cache.probe(sequence.prompt)
            self._transfer(source, number, sequence, now)
        else:
            sequence.loadable = len(sequence.prompt)
            sequence.first_leg = SimulatedSequence(
                prompt=sequence.prompt,
                request_id=sequence.request_id,
                decode_steps=0,
                is_first_leg=True,
            )
            self._second_legs[sequence.request_id] = number, sequence
            self._add(source, sequence.first_leg, now)

    def advance(self, *, publishes_events: bool) -> list[SimulatedSequence]:
        """Run what is due at `next_due`, and return the sequences whose answers have ended."""
        if not self._due_times or self.next_due < self._due_times[0][0]:
            now, _, on_end = heapq.heappop(self._transfer_ends)
            on_end(now)
            return []
        now, number = heapq.heappop(self._due_times)
        worker = self.workers[number]
        if worker.due != now:
            return []
        answered = []
        for sequence in worker.advance():
            if sequence.is_first_leg:
                self._router.hand_off(sequence.request_id, None, now)
                self._transfer(number, *self._second_legs.pop(sequence.request_id), now)
            else:
                answered.append(sequence)
        self._schedule(number)
        events = worker.cache.take_events()
        if events and publishes_events:
            batch = Batch(self._next_seq[number], 0, events)
            self._event_batches.append((now + self._event_lag, number, batch))
            self._next_seq[number] += 1
        return answered

    def _schedule(self, number: int) -> None:
        if self.workers[number].due < math.inf:
            heapq.heappush(self._due_times, (self.workers[number].due, number))

    def _add(self, number: int, sequence: SimulatedSequence, now: float) -> None:
        self.workers[number].add(sequence, now)
        self._schedule(number)

    def _transfer(
        self, sender: int, receiver: int, sequence: SimulatedSequence, now: float
    ) -> None:
        """Move the tokens that the receiver lacks. The sequence joins its queue after that."""
        lacking = max(sequence.loadable - self.workers[receiver].cache.probe(sequence.prompt), 0)
        ends_at = self.network.transfer(sender, receiver, lacking, now)
        on_end: Callable[[float], None] = partial(self._end_transfer, sender, receiver, sequence)
        heapq.heappush(self._transfer_ends, (ends_at, sequence.request_id, on_end))

    def _end_transfer(
        self, sender: int, receiver: int, sequence: SimulatedSequence, now: float
    ) -> None:
        self._add(receiver, sequence, now)
        if sequence.first_leg is not None:
            self.workers[sender].unpin(sequence.first_leg, now)
            self._schedule(sender)


def _target_of(number: int, config: FleetConfig) -> Target:
    """Describe a worker to the router. The first workers are the prefillers."""
    is_prefiller = number < config.prefill_workers
    has_peers = config.pull != "never"
    abilities = Abilities(
        generates=not is_prefiller,
        hands_off=is_prefiller,
        takes_handoffs=config.prefill_workers > 0 and not is_prefiller,
        pulls=has_peers,
        is_source=has_peers,
    )
    name = str(number)
    return Target(
        name, name, frozenset([MODEL]), abilities=abilities, cache_tokens=config.cache_tokens
    )
