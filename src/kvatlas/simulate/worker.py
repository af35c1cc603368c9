"""A worker that has the real cache and scheduler, and a formula in place of a model.

Prompts go through the scheduler step by step. Decoding would be millions of steps that differ in
nothing, so a sequence takes the pages for its whole answer with its first token, and leaves the
scheduler. From then on it only adds its cost to every step, until the step at which it ends.
"""

import heapq
import itertools
import math
from collections.abc import Callable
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
from kvatlas.scheduling.scheduler import Job, Scheduler
from kvatlas.simulate.requests import TraceError
from kvatlas.simulate.settings import EngineConfig, FleetConfig, ModelLayout


@dataclass(eq=False, kw_only=True)
class SimulatedSequence(Job):
    request_id: int
    decode_steps: int
    """The steps after the one that gives the first token."""
    first_token: float | None = None
    host_tokens: int | None = None
    """The part of the hit that came from the host. A reload after a preemption does not count."""
    is_first_leg: bool = False
    """The sequence ends with its prefill, and keeps its pages until `unpin` is called."""
    first_leg: "SimulatedSequence | None" = None
    """The sequence that has computed this one's prompt on a prefiller."""

    @property
    def reported_hit(self) -> int:
        """The tokens that the answer reports as cached, as vLLM does after a transfer."""
        if self.first_leg is not None:
            return self.first_leg.reported_hit
        return max(self.cached_tokens or 0, self.loadable)

    @property
    def context(self) -> int:
        """The sequence's mean length while it decodes."""
        return len(self.prompt) + self.decode_steps // 2


def make_cache(fleet: FleetConfig, engine: EngineConfig, enough: int) -> PrefixCache:
    """Make one worker's cache. No tier gets more than `enough` pages, which means unlimited."""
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
    """One simulated engine. Call `add` when a request comes, and `advance` at the time `due`."""

    def __init__(
        self, cache: PrefixCache, engine: EngineConfig, on_first_token: Callable[[int, float], None]
    ) -> None:
        self.cache = cache
        self.due = math.inf
        self._on_first_token = on_first_token
        self.work_seconds = 0.0
        """The time spent working, without a step's fixed cost, which a fuller batch would share."""
        self._engine = engine
        self._scheduler = Scheduler[SimulatedSequence](
            cache, engine.batch_tokens, engine.batch_requests
        )
        self._decoding: list[tuple[int, int, SimulatedSequence]] = []
        """A heap of the decoding sequences, by the step at which each ends."""
        self._order = itertools.count()
        self._decoding_tokens = 0
        self._steps_done = 0
        # A run of equal steps is in progress. A run that has a batch of prefills has one step.
        self._batch: list[tuple[SimulatedSequence, Step]] = []
        self._began = 0.0
        self._step_seconds = 0.0
        self._step_count = 0

    def add(self, sequence: SimulatedSequence, now: float) -> None:
        self._scheduler.add(sequence)
        self._wake(now)

    def running_and_waiting(self) -> tuple[int, int]:
        """Return the two counts that an engine's metrics would give."""
        return len(self._scheduler.running) + len(self._decoding), len(self._scheduler.waiting)

    def unpin(self, sequence: SimulatedSequence, now: float) -> None:
        """Free the pages of a first leg that has ended, since its decoder has read them."""
        assert sequence.lease is not None
        sequence.lease.close()
        if self._scheduler.waiting:
            self._wake(now)

    def _wake(self, now: float) -> None:
        if not self._step_count:
            self.due = now
        elif not self._batch:  # A waiting sequence joins the next step.
            self._step_count = min(
                self._step_count, int((now - self._began) / self._step_seconds) + 1
            )
            self.due = self._began + self._step_count * self._step_seconds

    def advance(self) -> list[SimulatedSequence]:
        """Complete the steps in progress, and begin the next. Return the sequences that ended."""
        now = self.due
        batch = self._batch
        ended = []
        self._steps_done += self._step_count
        self.work_seconds += self._step_count * (self._step_seconds - self._engine.step_seconds)
        for sequence, step in batch:
            assert sequence.lease is not None
            sequence.lease.commit(step)
        for sequence, step in batch:
            if step.end < len(sequence.prompt):
                continue
            if sequence.is_first_leg:
                self._scheduler.running.remove(sequence)
                ended.append(sequence)
            else:
                self._begin_decoding(sequence, now)
        while self._decoding and self._decoding[0][0] <= self._steps_done:
            sequence = heapq.heappop(self._decoding)[2]
            ended.append(sequence)
            assert sequence.lease is not None
            sequence.lease.close()
            self._decoding_tokens -= sequence.context
        self._begin_steps(now)
        return ended

    def _begin_decoding(self, sequence: SimulatedSequence, now: float) -> None:
        """Take the pages for a whole answer. Without them, the scheduler keeps the sequence."""
        lease = sequence.lease
        assert lease is not None
        if sequence.first_token is None:
            sequence.first_token = now
            self._on_first_token(sequence.request_id, now)
            lease.stop_committing()  # A trace does not say which prompt repeats an answer.
            lease.append(memoryview(bytes(4 * sequence.decode_steps)).cast("I"))
        while lease.unplanned:
            step = lease.plan(lease.unplanned)
            if step is None:
                return
            self.cache.take_offloads()
            lease.commit(step)
        self._scheduler.running.remove(sequence)
        self._decoding_tokens += sequence.context
        end = self._steps_done + sequence.decode_steps
        heapq.heappush(self._decoding, (end, next(self._order), sequence))

    def _begin_steps(self, now: float) -> None:
        engine = self._engine
        external_decodes = len(self._decoding)
        self._batch = self._scheduler.schedule(external_decodes)
        self._step_seconds = engine.step_seconds + engine.decode_seconds(
            external_decodes, self._decoding_tokens
        )
        for sequence, step in self._batch:
            loads = (c for c in step.copies if c.group == 0 and c.source_tier is Tier.HOST)
            loaded = sum(len(copy.sources) for copy in loads) * engine.block_size
            self._step_seconds += loaded / engine.host_rate
            if not step.load:  # The time of a transfer has passed before its sequence is added.
                self._step_seconds += engine.prefill_seconds(step.start, step.end)
            if sequence.host_tokens is None:
                sequence.host_tokens = loaded
        self.cache.take_offloads()
        if self._batch:
            self._step_count = 1
        else:
            self._step_count = self._decoding[0][0] - self._steps_done if external_decodes else 0
        self._began = now
        self.due = now + self._step_count * self._step_seconds if self._step_count else math.inf
