"""A worker that has the real cache and scheduler, and a formula in place of a model.

Prompts go through the scheduler step by step. Decoding would be millions of steps that differ in
nothing, so a sequence takes the pages for its whole answer with its first token, and leaves the
scheduler. From then on it rides along: it adds its cost to every step, and ends at a known one.
"""

import heapq
import itertools
import math
from dataclasses import dataclass

from kvatlas.cache import (
    FullAttention,
    Group,
    PrefixCache,
    RecurrentState,
    SlidingWindow,
    Step,
    Tier,
)
from kvatlas.cache.groups import MAX_PAGES
from kvatlas.routing.ledger import Booking
from kvatlas.scheduling.scheduler import Job, Scheduler
from kvatlas.simulate.settings import EngineConfig, FleetConfig, ModelLayout
from kvatlas.simulate.trace import TraceError


@dataclass(eq=False, kw_only=True)
class SimulatedSequence(Job):
    booking: Booking
    arrived: float
    decodes: int
    """Steps after the one that gives its first token."""
    first_token: float | None = None
    host_tokens: int | None = None
    """Of its hit. What comes back after a preemption is no hit."""

    @property
    def context(self) -> int:
        """Its mean length while it decodes."""
        return len(self.prompt) + self.decodes // 2


def make_cache(fleet: FleetConfig, engine: EngineConfig, enough: int) -> PrefixCache:
    """No tier gets more than `enough` pages, which stands in for unlimited."""
    block = engine.block_size

    def tiers(each: int) -> list[int]:
        sizes = fleet.cache_tokens, fleet.host_tokens
        return [enough if size is None else min(size // each, enough) for size in sizes]

    pages, host_pages = tiers(block)
    if not pages:
        raise TraceError(f"a block has {block} tokens; raise --cache-tokens")
    if max(pages, host_pages) > MAX_PAGES:
        raise TraceError(f"a tier can have {MAX_PAGES:,} pages; shrink it, or raise --block-size")
    groups: list[Group] = [FullAttention(block, pages, host_pages=host_pages)]
    if fleet.layout is ModelLayout.WINDOW:
        groups.append(SlidingWindow(engine.window, block, pages, host_pages=host_pages))
    elif fleet.layout is ModelLayout.MAMBA:
        slots, host_slots = tiers(max(engine.tokens_per_state, block))
        groups.append(RecurrentState(max(slots, 1), host_slots=host_slots, saves_within_steps=True))
    return PrefixCache(groups, events=True)


class SimulatedWorker:
    """Call `advance` at the time `due`, and `add` whenever a request comes."""

    def __init__(self, cache: PrefixCache, engine: EngineConfig) -> None:
        self.cache, self.due = cache, math.inf
        self.work_seconds = 0.0
        """It leaves out what a step costs by itself, which a fuller batch would share."""
        self._engine = engine
        self._scheduler = Scheduler[SimulatedSequence](
            cache, engine.batch_tokens, engine.batch_requests
        )
        self._decoding: list[tuple[int, int, SimulatedSequence]] = []
        """A heap, by the step at which each ends."""
        self._order, self._context, self._steps = itertools.count(), 0, 0
        # In progress: so many equal steps, of which there is only one if they have a batch.
        self._batch: list[tuple[SimulatedSequence, Step]] = []
        self._began, self._each, self._count = 0.0, 0.0, 0

    def add(self, sequence: SimulatedSequence, now: float) -> None:
        self._scheduler.add(sequence)
        if not self._count:
            self.due = now
        elif not self._batch:  # it joins the next step
            self._count = min(self._count, int((now - self._began) / self._each) + 1)
            self.due = self._began + self._count * self._each

    def advance(self) -> list[SimulatedSequence]:
        """Complete the steps in progress, and begin the next. Returns the sequences that ended."""
        now, batch, ended = self.due, self._batch, []
        self._steps += self._count
        self.work_seconds += self._count * (self._each - self._engine.step_seconds)
        for sequence, step in batch:
            assert sequence.lease is not None
            sequence.lease.commit(step)
        for sequence, step in batch:
            if step.end >= len(sequence.prompt):
                self._begin_decoding(sequence, now)
        while self._decoding and self._decoding[0][0] <= self._steps:
            ended.append(sequence := heapq.heappop(self._decoding)[2])
            assert sequence.lease is not None
            sequence.lease.close()
            sequence.booking.close()
            self._context -= sequence.context
        self._begin_steps(now)
        return ended

    def _begin_decoding(self, sequence: SimulatedSequence, now: float) -> None:
        """One that finds no pages stays with the scheduler, which makes room for it."""
        lease = sequence.lease
        assert lease is not None
        if sequence.first_token is None:
            sequence.first_token = now
            sequence.booking.prefilled(now)
            lease.stop_committing()  # a trace does not say which later prompt repeats an answer
            lease.append(memoryview(bytes(4 * sequence.decodes)).cast("I"))
        while lease.unplanned:
            if (step := lease.plan(lease.unplanned)) is None:
                return
            self.cache.take_offloads()
            lease.commit(step)
        self._scheduler.running.remove(sequence)
        self._context += sequence.context
        end = self._steps + sequence.decodes
        heapq.heappush(self._decoding, (end, next(self._order), sequence))

    def _begin_steps(self, now: float) -> None:
        engine, riders = self._engine, len(self._decoding)
        self._batch = self._scheduler.schedule(riders)
        self._each = engine.step_seconds + engine.decode_seconds(riders, self._context)
        for sequence, step in self._batch:
            loads = (c for c in step.copies if c.group == 0 and c.source_tier is Tier.HOST)
            loaded = sum(len(copy.sources) for copy in loads) * engine.block_size
            self._each += engine.prefill_seconds(step.start, step.end) + loaded / engine.host_rate
            if sequence.host_tokens is None:
                sequence.host_tokens = loaded
        self.cache.take_offloads()
        if self._batch:
            self._count = 1
        else:
            self._count = self._decoding[0][0] - self._steps if riders else 0
        self._began, self.due = now, now + self._count * self._each if self._count else math.inf
