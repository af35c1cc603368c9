"""The engine's core, which plans a batch, computes it and commits it, without any I/O.

Only `compute` takes long. It touches neither the cache's bookkeeping nor the scheduler's queues, so
it may run in another thread while sequences are added and cancelled.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvatlas.cache import Copy, PrefixCache, Step
from kvatlas.scheduling.scheduler import Job, Scheduler
from kvatlas.scope import Prompt
from kvatlas.worker.memory import ExportedPrefix, KvTensors
from kvatlas.worker.model.language_model import LanguageModel, ModelInput
from kvatlas.worker.model.layers import LoraWeights
from kvatlas.worker.model.weights import Array
from kvatlas.worker.sampling import Sampler, TokenLogprobs, compute_logprobs


@dataclass(eq=False, kw_only=True)
class EngineSequence(Job):
    """One prompt that the engine runs, with the output that it has produced so far."""

    sampler: Sampler | None
    """A sequence without a sampler generates nothing, and gets an `embedding`."""
    lora: LoraWeights | None = None
    export: ExportedPrefix | None = None
    """The KV cache of a prefix of the prompt, to be loaded instead of computed."""
    on_progress: Callable[["EngineSequence"], None] = lambda _: None
    """The engine calls this after each token, and at the end. The callback may set `done`."""
    tokens: "array[int]" = field(init=False)
    """The prompt's tokens, followed by the generated tokens."""
    logprobs: list[TokenLogprobs] = field(init=False, default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(init=False, default_factory=list)
    """The logprobs of the prompt, beginning with its second token."""
    embedding: Array | None = field(init=False, default=None)
    done: bool = field(init=False, default=False)
    failed: bool = field(init=False, default=False)
    hands_off: bool = field(init=False, default=False)
    snapshot: ExportedPrefix | None = field(init=False, default=None)
    """The KV cache of all of the prompt but its last token, if the sequence hands it off."""
    prefillers_hit: int | None = field(init=False, default=None)
    is_pull: bool = field(init=False, default=False)
    """The export is from a peer, and not from a prefiller."""

    def __post_init__(self) -> None:
        self.tokens = array("I", bytes(self.prompt))
        if self.export is not None:
            self.load(self.export)

    def load(self, export: ExportedPrefix) -> None:
        """Have the engine load a prefix. Raise ValueError unless it is one of this prompt."""
        prefix = export.prefix
        if len(prefix) >= len(self.prompt) or prefix != self.first_tokens(len(prefix)):
            raise ValueError("the export is not of a prefix of this prompt, under its scope")
        self.export = export
        self.loadable = len(prefix)

    def keep_for_handoff(self) -> None:
        """Have the engine take a `snapshot`, and keep the sequence's pages until `unpin`."""
        self.hands_off = True
        self.stop_at = len(self.prompt) - 1

    def first_tokens(self, count: int) -> Prompt:
        return self.prompt.pieces(count)[0] if count else Prompt([], self.prompt.scope)

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.sampler is not None and self.sampler.params.prompt_logprobs is not None

    @property
    def reported_hit(self) -> int:
        """The `cached_tokens` of the answer, which follow vLLM's rules after a transfer."""
        if self.prefillers_hit is not None:
            return self.prefillers_hit
        return max(self.cached_tokens or 0, self.loadable)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)


class ScheduledBatch(NamedTuple):
    """The work of one forward pass."""

    offloads: list[Copy]
    """The copies to the host tier, which must run before the steps overwrite their pages."""
    steps: list[tuple[EngineSequence, Step]]


@dataclass
class TokenCounters:
    """The tokens that the engine has handled since it started."""

    prompt: int = 0
    queried: int = 0
    hit: int = 0
    loaded: int = 0
    pulled: int = 0
    """The part of `loaded` that came from peers."""
    generated: int = 0


class EngineCore:
    """Runs sequences on a model in continuous batches, and reuses their cached prefixes."""

    def __init__(
        self,
        model: LanguageModel,
        cache: PrefixCache,
        max_num_batched_tokens: int,
        max_num_seqs: int,
    ) -> None:
        self.model = model
        self.cache = cache
        self.scheduler = Scheduler[EngineSequence](cache, max_num_batched_tokens, max_num_seqs)
        self.token_counters = TokenCounters()
        self.tensors = KvTensors(model, cache.groups)
        self._counted: set[EngineSequence] = set()
        """The sequences whose prompts have been counted, so that a preemption counts none twice."""
        self.pinned: set[EngineSequence] = set()
        """The sequences that have ended, but keep their pages for a decoder."""
        self._in_flight: set[EngineSequence] = set()
        """The sequences of the batch that has been planned, but not committed."""

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, sequence: EngineSequence) -> None:
        self.scheduler.add(sequence)

    def cancel(self, sequence: EngineSequence) -> None:
        """End a sequence. If it is in the running batch, `commit` removes it."""
        if not sequence.done:
            sequence.done = True
            sequence.hands_off = False
            if sequence not in self._in_flight:
                self._remove(sequence)

    def unpin(self, sequence: EngineSequence) -> None:
        """Free the pages that a sequence has kept for a decoder, if it has."""
        if sequence in self.pinned:
            assert sequence.lease is not None
            self.pinned.remove(sequence)
            sequence.lease.close()

    def step(self) -> None:
        """Plan, compute and commit one batch in the calling thread."""
        batch = self.plan()
        self.commit(batch, self.compute(batch))

    def plan(self) -> ScheduledBatch:
        """Choose the next batch, and allocate its pages."""
        steps = self.scheduler.schedule()
        self._in_flight = {sequence for sequence, _ in steps}
        for sequence in self._in_flight - self._counted:
            self._counted.add(sequence)
            self.token_counters.prompt += len(sequence.prompt)
            if sequence.reuse:
                self.token_counters.queried += len(sequence.prompt)
            self.token_counters.hit += sequence.cached_tokens or 0
            loaded = max(sequence.loadable - (sequence.cached_tokens or 0), 0)
            self.token_counters.loaded += loaded
            self.token_counters.pulled += loaded if sequence.is_pull else 0
        return ScheduledBatch(self.cache.take_offloads(), steps)

    def compute(self, batch: ScheduledBatch) -> dict[EngineSequence, int | None]:
        """Run the forward pass, and return the next token of each sequence that has caught up.

        A sequence that is still in its prefill is left out, and an embedded one maps to None.
        """
        tensors = self.tensors
        tensors.copy(batch.offloads)
        inputs = {}
        for sequence, step in batch.steps:
            tensors.copy(step.copies)
            if sequence.hands_off and step.start == sequence.stop_at:
                prefix = sequence.first_tokens(step.start)
                sequence.snapshot = ExportedPrefix(prefix, tensors.read(step))
            if step.load:
                assert sequence.export is not None
                tensors.load(step, sequence.export, self.cache.groups)
            else:
                tokens = sequence.tokens[step.start : step.end]
                inputs[sequence] = ModelInput(step, tokens, sequence.lora)
        hidden = self.model.forward(list(inputs.values()), tensors.device) if inputs else []
        for _, step in batch.steps:
            tensors.save_states(step)
        last_hidden = {}
        for (sequence, (step, _, _)), states in zip(inputs.items(), hidden, strict=True):
            self._score_prompt(sequence, step, states)
            if step.end == len(sequence.tokens):
                last_hidden[sequence] = states[-1]
        return self._sample_or_embed(last_hidden)

    def commit(self, batch: ScheduledBatch, sampled: dict[EngineSequence, int | None]) -> None:
        """Record a computed batch in the cache, and give each sequence its new token."""
        for sequence, step in batch.steps:
            assert sequence.lease is not None
            sequence.lease.commit(step)
            if sequence in sampled and not sequence.done:
                self._advance(sequence, sampled[sequence])
            if sequence.done:
                self._remove(sequence)
        self._in_flight = set()

    def abandon(self, batch: ScheduledBatch) -> None:
        """Fail the sequences of a batch that could not be computed."""
        self._in_flight = set()
        for sequence, _ in batch.steps:
            sequence.done = True
            sequence.failed = True
            self._remove(sequence)
            sequence.on_progress(sequence)

    def export(self, prefix: Prompt) -> ExportedPrefix | None:
        """Copy out the KV cache of `prefix`, or return None unless all of it is cached.

        This must not be called while a batch is being computed.
        """
        # A prompt's last token is never a hit, so a dummy token follows the prefix.
        lease = self.cache.open(Prompt([*prefix.tokens, 0], prefix.scope, prefix.media))
        if lease is None:
            return None
        with lease:
            step = lease.plan(1) if lease.cached_tokens == len(prefix) else None
            if step is None:
                return None
            self.tensors.copy([*self.cache.take_offloads(), *step.copies])
            return ExportedPrefix(prefix, self.tensors.read(step))

    def _score_prompt(self, sequence: EngineSequence, step: Step, hidden: Array) -> None:
        """Record the logprobs of the prompt tokens that a step predicts, if they are wanted."""
        count = sequence.sampler.params.prompt_logprobs if sequence.sampler else None
        if count is None:
            return
        # After a preemption, some of the step's tokens have been scored already.
        start = len(sequence.prompt_logprobs)
        end = min(step.end, len(sequence.prompt) - 1)
        if start < end:
            rows = self.model.logits(hidden[start - step.start : end - step.start])
            for logits, token in zip(rows, sequence.tokens[start + 1 : end + 1], strict=True):
                sequence.prompt_logprobs.append(compute_logprobs(logits, token, count))

    def _sample_or_embed(
        self, last_hidden: dict[EngineSequence, Array]
    ) -> dict[EngineSequence, int | None]:
        sampled: dict[EngineSequence, int | None] = dict.fromkeys(last_hidden)
        samplers = {sequence: sequence.sampler for sequence in last_hidden if sequence.sampler}
        for sequence in last_hidden.keys() - samplers.keys():
            sequence.embedding = last_hidden[sequence].copy()
        if samplers:
            rows = self.model.logits(np.stack([last_hidden[sequence] for sequence in samplers]))
            for (sequence, sampler), logits in zip(samplers.items(), rows, strict=True):
                token = sampler.sample(logits)
                sampled[sequence] = token
                if sampler.params.logprobs is not None:
                    sequence.logprobs.append(
                        compute_logprobs(logits, token, sampler.params.logprobs)
                    )
        return sampled

    def _advance(self, sequence: EngineSequence, token: int | None) -> None:
        """Append the sampled token, and decide whether the sequence is done."""
        sampling = sequence.sampler.params if sequence.sampler else None
        if token is None or sampling is None or not sampling.max_tokens:
            sequence.done = True
        else:
            assert sequence.lease is not None
            sequence.tokens.append(token)
            sequence.lease.append(token)
            self.token_counters.generated += 1
            sequence.done = (
                token in sampling.stop_tokens or sequence.generated >= sampling.max_tokens
            )
        sequence.on_progress(sequence)

    def _remove(self, sequence: EngineSequence) -> None:
        self._counted.discard(sequence)
        if sequence.hands_off and not sequence.failed:
            self.scheduler.running.remove(sequence)
            self.pinned.add(sequence)
        else:
            self.scheduler.remove(sequence)
