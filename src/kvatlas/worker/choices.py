"""Collects the tokens and the text of one choice while the engine generates it."""

import asyncio
from dataclasses import dataclass, field
from functools import partial

from kvatlas.tokenization.tokenizer import LocalTokenizer
from kvatlas.worker.detokenizer import IncrementalDetokenizer
from kvatlas.worker.engine import EngineSequence
from kvatlas.worker.sampling import TokenLogprobs
from kvatlas.worker.schema import GenerationParams


@dataclass
class ChoiceDelta:
    """The output that a choice has gained since its last delta was taken."""

    is_first: bool
    position: int
    """The position of the delta's first token in the sequence."""
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class ChoiceOutput:
    """Follows one sequence, and puts itself on the queue `updated` when it has new output.

    A choice is on the queue at most once, so a slow client gets fewer and larger deltas.
    """

    def __init__(
        self,
        index: int,
        sequence: EngineSequence,
        prompt_text: str | None,
        tokenizer: LocalTokenizer,
        params: GenerationParams,
        updated: "asyncio.Queue[ChoiceOutput]",
    ) -> None:
        self.index = index
        self.sequence = sequence
        self.prompt_text = prompt_text
        self.text_offset = 0
        """The length of the text of all tokens whose logprobs have been reported."""
        self._params = params
        self._updated = updated
        self._detokenizer = IncrementalDetokenizer(
            partial(tokenizer.decode, skip_special=params.skip_special_tokens is not False),
            sequence.tokens,
            params.stop_strings,
            include_stop=bool(params.include_stop_str_in_output),
        )
        self._delta = ChoiceDelta(is_first=True, position=len(sequence.prompt))
        self._queued = False
        sequence.on_progress = self._on_progress

    def take_delta(self) -> ChoiceDelta:
        """Return the output so far, and begin a new delta."""
        delta = self._delta
        self._delta = ChoiceDelta(is_first=False, position=len(self.sequence.tokens))
        self._queued = False
        return delta

    def keep_delta(self) -> None:
        """Let the current delta grow further, and queue the choice again on its next update."""
        self._queued = False

    def _on_progress(self, sequence: EngineSequence) -> None:
        if sequence.generated and not sequence.failed:
            self._add_last_token(sequence)
        elif sequence.done:
            self._delta.finish_reason = "length"
        if not self._queued:
            self._queued = True
            self._updated.put_nowait(self)

    def _add_last_token(self, sequence: EngineSequence) -> None:
        """Add the new token to the delta, and end the sequence if it completes a stop string."""
        assert sequence.sampler is not None
        sampling = sequence.sampler.params
        delta = self._delta
        token = sequence.tokens[-1]
        delta.tokens.append(token)
        delta.logprobs += sequence.logprobs[-1:]
        is_stop_token = token in sampling.stop_tokens
        if not is_stop_token or self._params.include_stop_str_in_output:
            may_stop = sequence.generated > sampling.min_tokens
            delta.text += self._detokenizer.add(token, may_stop=may_stop)
        if self._detokenizer.stopped_by is not None:
            sequence.done = True
            delta.finish_reason = "stop"
            delta.stop_reason = self._detokenizer.stopped_by
        elif sequence.done:
            delta.text += self._detokenizer.finish()
            delta.finish_reason = "stop" if is_stop_token else "length"
            delta.stop_reason = token if token in (self._params.stop_token_ids or ()) else None
