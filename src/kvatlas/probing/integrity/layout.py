"""Finds out from outside where a server's cache hits can end."""

import math
from typing import NamedTuple

from kvatlas.probing.integrity.completer import Completer, new_salt, random_letters
from kvatlas.probing.prober import ProbeError

MOST_REQUESTS = 44
"""This many requests find the layout, if prompts may have up to 4,096 tokens."""

_FIRST_LETTERS = 40
_BRANCH_STARTS = "xy"


class HitLayout(NamedTuple):
    block_size: int
    match_unit: int
    """Every hit is a multiple of this. In a hybrid model, it may be less than a block."""


async def learn_layout(completer: Completer, longest_prompt: int) -> HitLayout:
    """Return the layout, or raise ProbeError if no prompt hits.

    A repeated prompt hits up to its last match unit. A prompt that differs within that unit falls
    back to the last block's edge. Each size is the greatest common divisor of such hits. A cache
    that matches such a prompt by units too seems to have blocks of one unit.
    """
    repeats: list[int] = []
    branches: list[int] = []

    async def measure(tokens: int) -> None:
        letters = ["z" if one in _BRANCH_STARTS else one for one in random_letters(tokens)]
        salt = new_salt()
        prompt = completer.prompt(letters, tokens)
        await completer.ask(prompt, salt, 1)
        hit = (await completer.ask(prompt, salt, 1)).cached_tokens
        repeats.append(hit)
        if hit:
            shared = max(hit - completer.added_tokens - 1, 0)
            # A hybrid model may save a state at a branch only once it has seen that branch.
            for first in _BRANCH_STARTS:
                other = completer.prompt([*letters[:shared], first, *letters[shared + 1 :]], tokens)
                if branch_hit := (await completer.ask(other, salt, 1)).cached_tokens:
                    branches.append(branch_hit)
                    break

    tokens = min(completer.added_tokens + _FIRST_LETTERS, longest_prompt)
    await measure(tokens)
    while not branches and tokens < longest_prompt:
        tokens = min(2 * tokens, longest_prompt)
        await measure(tokens)
    if not any(repeats):
        raise ProbeError(
            f"no repeated prompt of up to {tokens:,} tokens shows a hit; the server may have no "
            "prefix cache, or report its hits neither in usage nor in counters"
        )
    # The last token is always computed, so a prompt of whole units hits all but one of them.
    await measure(max(repeats))
    unit = math.gcd(*repeats)
    for longer in tokens + unit, tokens + 2 * unit:
        if longer <= longest_prompt:
            await measure(longer)
    unit = math.gcd(*repeats, *branches)
    return HitLayout(math.gcd(*branches) or unit, unit)
