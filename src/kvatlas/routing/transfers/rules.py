"""The rules that say when a possible transfer is made.

Operators choose among `MODES`. The simulator also has the thresholds of other routers, which are
our reimplementations with those routers' usual settings.
"""

from collections.abc import Callable
from enum import StrEnum

from msgspec import Struct

_LLMD_UNCACHED_TOKENS = 16
_DYNAMO_UNCACHED_TOKENS = 2048
_DYNAMO_UNCACHED_SHARE = 0.7


class TransferMode(StrEnum):
    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


Threshold = Callable[[float, float], bool]
"""Tells whether to transfer, from the prompt's length and the tokens that the transfer would save.

Like the routers that use them, thresholds apply only after the policy has chosen the worker that
generates.
"""
TransferRule = TransferMode | Threshold


class TransferRules(Struct, frozen=True):
    remote_prefill: TransferRule = TransferMode.AUTO
    pull: TransferRule = TransferMode.AUTO


def _llm_d_prefill(prompt_tokens: float, uncached_tokens: float) -> bool:
    return uncached_tokens >= _LLMD_UNCACHED_TOKENS


def _llm_d_pull(prompt_tokens: float, gained_tokens: float) -> bool:
    return gained_tokens >= 1


def _dynamo_prefill(prompt_tokens: float, uncached_tokens: float) -> bool:
    is_short = uncached_tokens < _DYNAMO_UNCACHED_TOKENS
    return not (is_short and uncached_tokens < _DYNAMO_UNCACHED_SHARE * prompt_tokens)


MODES: dict[str, TransferRule] = {mode.value: mode for mode in TransferMode}
REMOTE_PREFILL_RULES = {**MODES, "llm-d": _llm_d_prefill, "dynamo": _dynamo_prefill}
PULL_RULES = {**MODES, "llm-d": _llm_d_pull}
