"""Samples the next token from logits, in vLLM's order of operations."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvatlas.worker.model.weights import Array

_MIN_TEMPERATURE = 1e-5
"""Below this temperature, sampling is greedy."""


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The settings for sampling one sequence, with all defaults filled in."""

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
    """The number of likeliest tokens to report beside each generated token. None reports none."""
    prompt_logprobs: int | None = None
    """The number of likeliest tokens to report beside each prompt token."""


class TokenLogprobs(NamedTuple):
    """The model's log-probabilities at one position, before penalties and temperature."""

    token: int
    value: float
    rank: int
    top: list[tuple[int, float]]
    """The likeliest tokens with their log-probabilities, the likeliest first."""


def compute_logprobs(logits: Array, token: int, count: int) -> TokenLogprobs:
    """Return the log-probability and the rank of `token`, and the `count` likeliest tokens."""
    shifted = logits - logits.max()
    values = shifted - np.log(np.exp(shifted).sum())
    count = min(count, len(values))
    best = np.argpartition(-values, count - 1)[:count] if count else np.empty(0, np.intp)
    top = sorted(zip(best.tolist(), values[best].tolist(), strict=True), key=lambda pair: -pair[1])
    rank = int((values > values[token]).sum()) + 1
    return TokenLogprobs(token, float(values[token]), rank, top)


class Sampler:
    """Samples one sequence's tokens. A seed gives the same tokens whatever else is in the batch."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int]) -> None:
        self.params = params
        self._prompt = prompt
        self._generated_counts: Counter[int] = Counter()

    @cached_property
    def _rng(self) -> np.random.Generator:
        seed = self.params.seed
        return np.random.default_rng(None if seed is None else seed % 2**64)

    def sample(self, logits: Array) -> int:
        scores = self._apply_penalties(logits.astype(np.float64))
        if self.params.temperature < _MIN_TEMPERATURE:
            token = int(scores.argmax())
        else:
            token = self._draw(np.exp((scores - scores.max()) / self.params.temperature))
        self._generated_counts[token] += 1
        return token

    def _apply_penalties(self, scores: np.ndarray) -> np.ndarray:
        """Apply the logit bias, the penalties and `min_tokens` to the scores, in place."""
        params = self.params
        counts = self._generated_counts
        scores[list(params.logit_bias)] += list(params.logit_bias.values())
        penalty = params.repetition_penalty
        if penalty != 1:
            seen = np.zeros(len(scores), bool)
            seen[np.asarray(self._prompt, np.intp)] = True
            seen[list(counts)] = True
            scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
        if params.frequency_penalty or params.presence_penalty:
            times = np.array(list(counts.values()))
            scores[list(counts)] -= params.frequency_penalty * times + params.presence_penalty
        if params.min_tokens and counts.total() < params.min_tokens:
            scores[list(params.stop_tokens)] = np.finfo(np.float32).min
        return scores

    def _draw(self, weights: np.ndarray) -> int:
        """Draw a token in proportion to its weight, after applying min-p, top-k and top-p.

        The likeliest token must have the weight 1. Each filter then sets a threshold on the weight.
        """
        params = self.params
        threshold = params.min_p
        if 0 < params.top_k < len(weights):
            threshold = max(threshold, np.partition(weights, -params.top_k)[-params.top_k])
        if params.top_p < 1:
            ordered = np.sort(weights[weights >= threshold])[::-1]
            mass = np.cumsum(ordered)
            threshold = ordered[np.searchsorted(mass, params.top_p * mass[-1])]
        mass = np.cumsum(np.where(weights >= threshold, weights, 0) if threshold else weights)
        return int(np.searchsorted(mass, (1 - self._rng.random()) * mass[-1]))
