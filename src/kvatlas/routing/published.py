"""Other routers' rules, with their default settings. docs/routing.md compares them.

None of the originals counts a prompt in flight as cached. LMetric and Dynamo do better if it does,
so here they are told. The other two would pile a burst on one worker, so they are not.
"""

from collections.abc import Sequence

from kvatlas.routing.policy import Option

_LLMD_AFFINITY, _LLMD_PATIENCE_SECONDS = 0.8, 18.0
_LLMD_PREFILL_RATE = 15_926
"""Its guide's figure, until ours is measured."""
_TRTLLM_BLOCK, _TRTLLM_LOAD_WEIGHT = 32, 0.25


def round_robin(options: Sequence[Option], now: float) -> list[float]:
    """Whoever was chosen longest ago, which also holds when the candidates change."""
    oldest = min(option.load.last_booked for option in options)
    return [option.load.last_booked - oldest for option in options]


def least_load(options: Sequence[Option], now: float) -> list[float]:
    return [option.requests for option in options]


def lmetric(options: Sequence[Option], now: float) -> list[float]:
    return [_token_load(option) * (option.requests + 1) for option in options]


def dynamo(options: Sequence[Option], now: float) -> list[float]:
    """Tokens to prefill, plus the distinct tokens in flight if this request joined them."""
    return [
        _token_load(o) + o.load.active_tokens + o.candidate.tokens - o.hints.tokens(o.load.holder)
        for o in options
    ]


def llm_d(options: Sequence[Option], now: float) -> list[float]:
    """The least token load, of the workers that have most of the prompt unless they lag badly."""
    loads = [
        o.load.queued_tokens + max(o.candidate.tokens - o.candidate.cached, 0) for o in options
    ]
    sticky = [o.candidate.cached >= _LLMD_AFFINITY * o.candidate.tokens for o in options]
    if all(sticky) or not any(sticky):
        return [*loads]
    # It takes one peak rate for the whole fleet, from a calibration.
    rate = max(option.load.pace.per_second for option in options) or _LLMD_PREFILL_RATE
    queues = [(option.load.queued_tokens, s) for option, s in zip(options, sticky, strict=True)]
    lag = min(n for n, s in queues if s) - min(n for n, s in queues if not s)
    barred = 0 if lag > _LLMD_PATIENCE_SECONDS * rate else max(loads) + 1
    return [load if s else load + barred for load, s in zip(loads, sticky, strict=True)]


def trtllm(options: Sequence[Option], now: float) -> list[float]:
    """Its score, negated. Its pin by a chat's first messages is left out: routing sees tokens."""
    return [_TRTLLM_LOAD_WEIGHT * o.requests - o.candidate.cached // _TRTLLM_BLOCK for o in options]


def _token_load(option: Option) -> int:
    return option.load.queued_tokens + option.candidate.tokens - option.known
