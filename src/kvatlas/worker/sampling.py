"""From logits to the next token, in vLLM's order of operations."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvatlas.worker.model.weights import Array

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    """How many of the likeliest tokens to report, beside the one that was taken."""


class Logprobs(NamedTuple):
    """The model's own, before penalties and temperature."""

    token: int
    value: float
    rank: int
    top: list[tuple[int, float]]


def logprobs_of(logits: Array, token: int, count: int) -> Logprobs:
    shifted = logits - logits.max()
    values = shifted - np.log(np.exp(shifted).sum())
    count = min(count, len(values))
    best = np.argpartition(-values, count - 1)[:count] if count else np.empty(0, np.intp)
    top = sorted(zip(best.tolist(), values[best].tolist(), strict=True), key=lambda pair: -pair[1])
    return Logprobs(token, float(values[token]), int((values > values[token]).sum()) + 1, top)


class Sampler:
    """For one sequence. A seed gives the same tokens whatever else is in the batch."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self.sampling = sampling
        self._prompt = prompt
        self._counts: Counter[int] = Counter()

    @cached_property
    def _rng(self) -> np.random.Generator:
        seed = self.sampling.seed
        return np.random.default_rng(None if seed is None else seed % 2**64)

    def sample(self, logits: Array) -> int:
        scores = self._penalised(logits.astype(np.float64))
        if self.sampling.temperature < _GREEDY_BELOW:
            token = int(scores.argmax())
        else:
            token = self._draw(np.exp((scores - scores.max()) / self.sampling.temperature))
        self._counts[token] += 1
        return token

    def _penalised(self, scores: np.ndarray) -> np.ndarray:
        sampling, counts = self.sampling, self._counts
        scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.zeros(len(scores), bool)
            seen[np.asarray(self._prompt, np.intp)] = seen[list(counts)] = True
            scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
        if sampling.frequency_penalty or sampling.presence_penalty:
            times = np.array(list(counts.values()))
            scores[list(counts)] -= sampling.frequency_penalty * times + sampling.presence_penalty
        if sampling.min_tokens and counts.total() < sampling.min_tokens:
            scores[list(sampling.stop_tokens)] = np.finfo(np.float32).min
        return scores

    def _draw(self, weights: np.ndarray) -> int:
        """The likeliest token has the weight 1."""
        sampling, least = self.sampling, self.sampling.min_p
        if 0 < sampling.top_k < len(weights):
            least = max(least, np.partition(weights, -sampling.top_k)[-sampling.top_k])
        if sampling.top_p < 1:
            ordered = np.sort(weights[weights >= least])[::-1]
            mass = np.cumsum(ordered)
            least = ordered[np.searchsorted(mass, sampling.top_p * mass[-1])]
        mass = np.cumsum(np.where(weights >= least, weights, 0) if least else weights)
        return int(np.searchsorted(mass, (1 - self._rng.random()) * mass[-1]))
