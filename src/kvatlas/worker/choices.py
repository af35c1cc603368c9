"""One generated answer, as it grows."""

import asyncio
from dataclasses import dataclass, field
from functools import partial

from kvatlas.worker.engine import Sequence
from kvatlas.worker.sampling import Logprobs
from kvatlas.worker.schema import Generation
from kvatlas.worker.served import Served
from kvatlas.worker.text import TextStream


@dataclass
class Delta:
    """What a choice has gained since it was last taken."""

    first: bool
    position: int
    """Of its first token in the sequence."""
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class Choice:
    """Puts itself on `ready` when it has news. A slow reader gets more at a time."""

    def __init__(
        self,
        index: int,
        sequence: Sequence,
        prompt_text: str | None,
        served: Served,
        body: Generation,
        ready: "asyncio.Queue[Choice]",
    ) -> None:
        self.index, self.sequence, self.prompt_text = index, sequence, prompt_text
        self.offset = 0
        """For `text_offset`: the length of the tokens' text so far."""
        self._body, self._ready = body, ready
        self._text = TextStream(
            partial(served.tokenizer.decode, skip_special=body.skip_special_tokens is not False),
            sequence.tokens,
            [body.stop] if isinstance(body.stop, str) else body.stop or (),
            include_stop=bool(body.include_stop_str_in_output),
        )
        self._delta, self._queued = Delta(True, len(sequence.prompt)), False
        sequence.on_progress = self._progress

    def take(self) -> Delta:
        delta, self._queued = self._delta, False
        self._delta = Delta(False, len(self.sequence.tokens))
        return delta

    def leave(self) -> None:
        """Let the news pile up, and hear of the next."""
        self._queued = False

    def _progress(self, sequence: Sequence) -> None:
        if sequence.generated and not sequence.failed:
            self._add_token(sequence)
        elif sequence.done:
            self._delta.finish_reason = "length"
        if not self._queued:
            self._queued = True
            self._ready.put_nowait(self)

    def _add_token(self, sequence: Sequence) -> None:
        assert sequence.sampler is not None
        delta, token, sampling = self._delta, sequence.tokens[-1], sequence.sampler.sampling
        delta.tokens.append(token)
        delta.logprobs += sequence.logprobs[-1:]
        ends = token in sampling.stop_tokens
        if not ends or self._body.include_stop_str_in_output:
            delta.text += self._text.add(token, may_stop=sequence.generated > sampling.min_tokens)
        if self._text.stopped_by is not None:
            sequence.done = True
            delta.finish_reason, delta.stop_reason = "stop", self._text.stopped_by
        elif sequence.done:
            delta.text += self._text.finish()
            delta.finish_reason = "stop" if ends else "length"
            delta.stop_reason = token if token in (self._body.stop_token_ids or ()) else None
