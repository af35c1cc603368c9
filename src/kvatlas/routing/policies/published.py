"""Reimplementations of other routers' rules, with their default settings.

None of the originals counts a prompt in flight as cached. LMetric and Dynamo do better if it
counts, so here they are told about such prompts. The rules of llm-d and TensorRT-LLM would pile a
burst on one worker, so they are not told.
"""

import numpy as np

from kvatlas.routing.ledger import Floats
from kvatlas.routing.policies.candidates import Candidates

_LLMD_AFFINITY = 0.8
_LLMD_MAX_LAG_SECONDS = 18.0
_LLMD_PREFILL_RATE = 15_926
"""The figure in llm-d's guide, which is used until a worker's rate has been measured."""
_TRTLLM_BLOCK_SIZE = 32
_TRTLLM_LOAD_WEIGHT = 0.25


def round_robin(candidates: Candidates) -> Floats:
    """Prefer the target that was chosen longest ago, which also works if the candidates change."""
    last_chosen = candidates.load.last_chosen
    return last_chosen - float(last_chosen.min())


def least_load(candidates: Candidates) -> Floats:
    return candidates.load.requests


def lmetric(candidates: Candidates) -> Floats:
    """Multiply the tokens to prefill by the batch size that the request would join."""
    return _tokens_to_prefill(candidates) * (candidates.load.requests + 1)


def dynamo(candidates: Candidates) -> Floats:
    """Add the tokens to prefill, and the distinct tokens in flight once this request joins them."""
    added_tokens = candidates.prompt_tokens - candidates.in_flight_tokens
    return _tokens_to_prefill(candidates) + candidates.load.active_tokens + added_tokens


def llm_d(candidates: Candidates) -> Floats:
    """Take the least token load among targets with most of the prompt, unless they lag badly."""
    queued = candidates.load.queued_tokens
    costs: Floats = queued + np.maximum(candidates.prompt_tokens - candidates.cached_tokens, 0)
    sticky = candidates.cached_tokens >= _LLMD_AFFINITY * candidates.prompt_tokens
    if sticky.all() or not sticky.any():
        return costs
    # llm-d takes one peak rate for the whole fleet, from a calibration.
    rate = candidates.load.prefill_rate.max() or _LLMD_PREFILL_RATE
    lag = queued[sticky].min() - queued[~sticky].min()
    if lag > _LLMD_MAX_LAG_SECONDS * rate:
        return costs
    return np.where(sticky, costs, costs + costs.max() + 1)


def trtllm(candidates: Candidates) -> Floats:
    """Negate TensorRT-LLM's score. Its pin by a chat's first messages is left out."""
    cached_blocks = candidates.cached_tokens // _TRTLLM_BLOCK_SIZE
    return _TRTLLM_LOAD_WEIGHT * candidates.load.requests - cached_blocks


def _tokens_to_prefill(candidates: Candidates) -> Floats:
    uncached = candidates.prompt_tokens - candidates.effective_cached_tokens
    return candidates.load.queued_tokens + uncached
