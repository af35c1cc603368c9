"""Telling noise from faults. The gaps are like those that real vLLM gave."""

import json

import numpy as np
import pytest

from kvatlas.probing.answers import Logprobs, largest_gap, read_answer
from kvatlas.probing.integrity.tolerance import logit_step, tolerance_for

FLOAT32 = tolerance_for([0, 0.00001, 0], 0, 1)
QUIET_BFLOAT16 = tolerance_for([0, 0, 0], 0.0625, 1)
NOISY_BFLOAT16 = tolerance_for([0.07, 0.13, 0.18], 0.0625, 1)


@pytest.mark.parametrize(
    ("limits", "gaps", "verdict"),
    [
        (FLOAT32, [0, 0.00001, 0], "sound"),
        (FLOAT32, [0.004, 0.011, 0.008], "corrupt"),
        (FLOAT32, [0, 0, 1.2, 0.9, 0, 0, 0, 0], "corrupt"),
        (FLOAT32, [0, 0, 1.2, 0, 0, 0, 0, 0], "inconclusive"),
        (QUIET_BFLOAT16, [0.06, 0.18, 0.13], "sound"),
        (QUIET_BFLOAT16, [0.36, 0.5, 1.8, 0.4, 0.9, 0.3, 0.7, 0.6], "corrupt"),
        (QUIET_BFLOAT16, [0.25, 0.3, 0.22, 0.31, 0.25, 0.28, 0.19, 0.4], "inconclusive"),
        (NOISY_BFLOAT16, [0.13, 0.4, 0.11, 0.43, 0.07, 0.18, 0.13, 0.12], "sound"),
        (NOISY_BFLOAT16, [0.13, 2.1, 0.11, 0.1, 0.07, 0.18, 0.13, 0.12], "inconclusive"),
        (NOISY_BFLOAT16, [1.5, 2.3, 1.9], "corrupt"),
    ],
)
def test_gaps_are_judged_by_the_servers_arithmetic(limits, gaps, verdict):
    assert limits.judge(gaps) == verdict


def test_float32_is_believed_only_with_measured_quiet_and_unrounded_logits():
    assert FLOAT32.is_float32
    assert not QUIET_BFLOAT16.is_float32
    assert not tolerance_for([], 0, 1).is_float32
    assert not tolerance_for([0, 0.02, 0], 0, 1).is_float32


@pytest.mark.parametrize("step", [0, 0.0625, 0.25, 2**-7])
def test_the_rounding_of_logits_shows_in_the_logprobs(step):
    logits = np.random.default_rng(1).uniform(8, 16, (18, 5)).astype(np.float32)
    logits = np.round(logits / step) * step if step else logits
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    tops = [dict(zip("abcde", row.tolist(), strict=True)) for row in logprobs]
    assert logit_step([Logprobs(["a"] * len(tops), tops)]) == step


def test_a_logprob_that_is_not_a_number_is_a_large_gap():
    def answer(value):
        logprobs = {"tokens": ["a"], "top_logprobs": [{"a": value}]}
        return read_answer(json.dumps({"choices": [{"logprobs": logprobs}]}).encode()).logprobs

    assert largest_gap(answer(None), answer(-1.0)) > 100
