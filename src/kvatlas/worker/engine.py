"""The engine's loop, without I/O: plan a batch, compute it, commit it.

Only `compute` takes long. It leaves the cache and the queues alone, so it may run in another thread
while sequences are added and cancelled.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvatlas.cache import Copy, PrefixCache, Step
from kvatlas.scheduling.scheduler import Job, Scheduler
from kvatlas.scope import Prompt
from kvatlas.worker.memory import Export, Memory
from kvatlas.worker.model.layers import Lora
from kvatlas.worker.model.network import Network, Work
from kvatlas.worker.model.weights import Array
from kvatlas.worker.sampling import Logprobs, Sampler, logprobs_of


@dataclass(eq=False, kw_only=True)
class Sequence(Job):
    sampler: Sampler | None
    """Without one, the prompt is embedded."""
    lora: Lora | None = None
    export: Export | None = None
    """A prefix of the prompt that another engine has computed."""
    on_progress: Callable[["Sequence"], None] = lambda _: None
    """Called after each token, and when it is done. It may set `done`."""
    tokens: "array[int]" = field(init=False)
    logprobs: list[Logprobs] = field(init=False, default_factory=list)
    prompt_logprobs: list[Logprobs] = field(init=False, default_factory=list)
    """From the second token on."""
    embedding: Array | None = field(init=False, default=None)
    done: bool = field(init=False, default=False)
    failed: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.tokens = array("I", bytes(self.prompt))
        if self.export is not None:
            prefix = self.export.prefix
            if len(prefix) >= len(self.prompt) or prefix != self.prompt.pieces(len(prefix))[0]:
                raise ValueError("the export is not of a prefix of this prompt, under its scope")
            self.loadable = len(prefix)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)


class Batch(NamedTuple):
    offloads: list[Copy]
    steps: list[tuple[Sequence, Step]]


@dataclass
class Counts:
    """In tokens."""

    prompts: int = 0
    queried: int = 0
    hit: int = 0
    generated: int = 0


class Engine:
    def __init__(self, network: Network, cache: PrefixCache, budget: int, max_running: int) -> None:
        self.network, self.cache = network, cache
        self.scheduler = Scheduler[Sequence](cache, budget, max_running)
        self.counts = Counts()
        self._memory = Memory(network, cache.groups)
        self._counted: set[Sequence] = set()
        self._in_flight: set[Sequence] = set()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if not sequence.done:
            sequence.done = True
            if sequence not in self._in_flight:
                self._remove(sequence)

    def step(self) -> None:
        batch = self.plan()
        self.commit(batch, self.compute(batch))

    def plan(self) -> Batch:
        steps = self.scheduler.schedule()
        self._in_flight = {sequence for sequence, _ in steps}
        for sequence in self._in_flight - self._counted:
            self._counted.add(sequence)
            self.counts.prompts += len(sequence.prompt)
            self.counts.queried += len(sequence.prompt) * sequence.reuse
            self.counts.hit += sequence.cached_tokens or 0
        return Batch(self.cache.take_offloads(), steps)

    def compute(self, batch: Batch) -> dict[Sequence, int | None]:
        """For each sequence that has reached its end, the token sampled there, if any."""
        memory = self._memory
        memory.copy(batch.offloads)
        work = {}
        for sequence, step in batch.steps:
            memory.copy(step.copies)
            if step.load:
                assert sequence.export is not None
                memory.fill(step, sequence.export, self.cache.groups)
            else:
                work[sequence] = Work(step, sequence.tokens[step.start : step.end], sequence.lora)
        hidden = self.network.forward(list(work.values()), memory.device) if work else []
        for _, step in batch.steps:
            memory.save(step)
        last = {}
        for (sequence, (step, _, _)), states in zip(work.items(), hidden, strict=True):
            self._score_prompt(sequence, step, states)
            if step.end == len(sequence.tokens):
                last[sequence] = states[-1]
        return self._conclude(last)

    def commit(self, batch: Batch, sampled: dict[Sequence, int | None]) -> None:
        for sequence, step in batch.steps:
            assert sequence.lease is not None
            sequence.lease.commit(step)
            if sequence in sampled and not sequence.done:
                self._advance(sequence, sampled[sequence])
            if sequence.done:
                self._remove(sequence)
        self._in_flight = set()

    def abandon(self, batch: Batch) -> None:
        """Drop the sequences of a batch that could not be computed."""
        self._in_flight = set()
        for sequence, _ in batch.steps:
            sequence.done = sequence.failed = True
            self._remove(sequence)
            sequence.on_progress(sequence)

    def export(self, prefix: Prompt) -> Export | None:
        """The pages and states after `prefix`, if that is a hit here. Not while a batch runs."""
        lease = self.cache.open(Prompt([*prefix.tokens, 0], prefix.scope, prefix.media))
        if lease is None:
            return None
        with lease:
            step = lease.plan(1) if lease.cached_tokens == len(prefix) else None
            if step is None:
                return None
            self._memory.copy([*self.cache.take_offloads(), *step.copies])
            return Export(prefix, self._memory.read(step))

    def _score_prompt(self, sequence: Sequence, step: Step, hidden: Array) -> None:
        count = sequence.sampler.sampling.prompt_logprobs if sequence.sampler else None
        if count is not None:
            # After a preemption, some of the step's tokens have been scored already.
            first, end = len(sequence.prompt_logprobs), min(step.end, len(sequence.prompt) - 1)
            if first < end:
                rows = self.network.logits(hidden[first - step.start : end - step.start])
                for logits, token in zip(rows, sequence.tokens[first + 1 : end + 1], strict=True):
                    sequence.prompt_logprobs.append(logprobs_of(logits, token, count))

    def _conclude(self, last: dict[Sequence, Array]) -> dict[Sequence, int | None]:
        sampled: dict[Sequence, int | None] = dict.fromkeys(last)
        samplers = {sequence: sequence.sampler for sequence in last if sequence.sampler}
        for sequence in last.keys() - samplers.keys():
            sequence.embedding = last[sequence].copy()
        if samplers:
            rows = self.network.logits(np.stack([last[sequence] for sequence in samplers]))
            for (sequence, sampler), logits in zip(samplers.items(), rows, strict=True):
                token = sampled[sequence] = sampler.sample(logits)
                if (count := sampler.sampling.logprobs) is not None:
                    sequence.logprobs.append(logprobs_of(logits, token, count))
        return sampled

    def _advance(self, sequence: Sequence, token: int | None) -> None:
        sampling = sequence.sampler.sampling if sequence.sampler else None
        if token is None or sampling is None or not sampling.max_tokens:
            sequence.done = True
        else:
            assert sequence.lease is not None
            sequence.tokens.append(token)
            sequence.lease.append(token)
            self.counts.generated += 1
            sequence.done = (
                token in sampling.stop_tokens or sequence.generated >= sampling.max_tokens
            )
        sequence.on_progress(sequence)

    def _remove(self, sequence: Sequence) -> None:
        self._counted.discard(sequence)
        self.scheduler.remove(sequence)
