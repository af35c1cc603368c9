"""One run of a shape, with a text and a salt of its own."""

from collections.abc import Mapping
from typing import NamedTuple

from kvatlas.probing.answers import largest_gap
from kvatlas.probing.integrity.completer import (
    AnsweredRequest,
    Completer,
    Endpoint,
    ProbePrompt,
    new_salt,
    random_letters,
)
from kvatlas.probing.integrity.shapes import Shape, ShapeStep, Via
from kvatlas.probing.variants import Body


class WarmAndCold(NamedTuple):
    """A warm answer beside the cold answer to the same prompt."""

    gap: float
    warm: AnsweredRequest
    cold: AnsweredRequest
    earlier: list[AnsweredRequest]
    """The requests that came before the warm one under its salt."""

    def reproduction(self) -> list[Body]:
        """Return the requests under salts that were never sent. The last is the cold one."""
        salt = new_salt()
        warm = [one.body | {"cache_salt": salt} for one in (*self.earlier, self.warm)]
        return [*warm, self.cold.body | {"cache_salt": new_salt()}]


class Trial:
    """Call `send_next` once for each step of the shape, and then `compare`."""

    def __init__(
        self,
        shape: Shape,
        completer: Completer,
        endpoints: Mapping[Via, Endpoint],
        letters: list[str] | None = None,
    ) -> None:
        self.shape = shape
        self.letters = letters or random_letters(shape.tokens)
        self._completer = completer
        self._endpoints = endpoints
        self._salt = new_salt()
        self._sent: list[tuple[ProbePrompt, AnsweredRequest]] = []
        self._is_abandoned = False

    async def send_next(self) -> None:
        if self._is_abandoned or len(self._sent) == len(self.shape.steps):
            return
        step = self.shape.steps[len(self._sent)]
        prompt = self._prompt_of(step)
        if prompt is None:
            self._is_abandoned = True
            return
        endpoint = self._endpoints.get(step.via)
        exchange = await self._completer.ask(prompt, self._salt, step.answer_tokens, endpoint)
        self._sent.append((prompt, exchange))

    async def compare(self) -> WarmAndCold | None:
        """Return the comparison with the largest gap, or None if a request has lacked its hit."""
        if self._is_abandoned:
            return None
        exchanges = [exchange for _, exchange in self._sent]
        steps = self.shape.steps
        if any(
            one.cached_tokens < step.least_hit for one, step in zip(exchanges, steps, strict=True)
        ):
            return None
        cold: dict[int, AnsweredRequest] = {}
        comparisons = []
        for number, step in enumerate(steps):
            if step.least_hit:
                prompt, warm = self._sent[number]
                if step.tokens not in cold:
                    cold[step.tokens] = await self._completer.ask_cold(prompt)
                gap = largest_gap(warm.answer.logprobs, cold[step.tokens].answer.logprobs)
                comparisons.append(WarmAndCold(gap, warm, cold[step.tokens], exchanges[:number]))
        return max(comparisons, key=lambda comparison: comparison.gap)

    def _prompt_of(self, step: ShapeStep) -> ProbePrompt | None:
        if step.continues:
            _, last = self._sent[-1]
            return self._completer.continued(last, step.tokens - last.prompt_tokens)
        letters = self.letters
        if step.branches_at is not None:
            shared = step.branches_at - self._completer.added_tokens
            letters = letters[:shared] + [letter.swapcase() for letter in letters[shared:]]
        return self._completer.prompt(letters, step.tokens)
