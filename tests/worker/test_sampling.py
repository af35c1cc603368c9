"""Tests of sampling, penalties and logprobs."""

from collections import Counter

import numpy as np
import pytest

from kvatlas.worker.sampling import Sampler, SamplingParams, compute_logprobs

ODDS = [0.1, 0.5, 0.15, 0.25]
LOGITS = np.log(np.array(ODDS, np.float32)) + 5


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, ODDS),
        ({"temperature": 0.5}, np.square(ODDS)),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 0.5, 0.15, 0.25]),
        ({"top_p": 0.7}, [0, 0.5, 0, 0.25]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.25}, [0, 0.5, 0.15, 0.25]),
        ({"logit_bias": {0: np.log(9)}}, [0.9, 0.5, 0.15, 0.25]),
    ],
)
def test_tokens_are_drawn_with_the_right_odds(fields, weights):
    sampler = Sampler(SamplingParams(max_tokens=1, seed=-1, **fields), [])
    counts = Counter(sampler.sample(LOGITS) for _ in range(4000))
    assert counts.keys() == set(np.flatnonzero(weights))
    shares = [counts[token] / 4000 for token in range(4)]
    assert shares == pytest.approx(np.divide(weights, np.sum(weights)), abs=0.025)


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"presence_penalty": 1}, [1, 3, 1, 1]),
        ({"frequency_penalty": 0.5}, [1, 1, 3, 1]),
        ({"repetition_penalty": 2}, [3, 2, 0, 1]),  # The prompt's tokens count too.
    ],
)
def test_each_penalty_steers_away_from_repeated_tokens(fields, tokens):
    sampler = Sampler(SamplingParams(max_tokens=4, temperature=0, **fields), [1])
    assert [sampler.sample(LOGITS) for _ in range(4)] == tokens


def test_logprobs_are_normalised_and_ranked():
    found = compute_logprobs(LOGITS, 2, 2)
    assert (found.value, found.rank) == (pytest.approx(np.log(0.15)), 3)
    assert [token for token, _ in found.top] == [1, 3]
