"""How much of a prompt is already in flight on each target.

Routing hashes prompts in blocks of 16 tokens, whatever the workers' block size. A block's key
stands for the whole prefix up to it, so the ledger need not keep every key. It keeps all of the
first 128, and then every eighth, which makes reserving a long prompt several times cheaper.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from kvatlas._native import Chain, Table, count_leading_keys
from kvatlas.keys.dynamo import BlockSpec, SaltScheme, prompt_chain
from kvatlas.scope import Prompt

ROUTING_BLOCK_SIZE = 16
KEY_BYTES = 8

_BLOCK_SPEC = BlockSpec(ROUTING_BLOCK_SIZE)
_DENSE_KEYS = 128
_SPARSE_STRIDE = 8


def routing_keys(prompt: Prompt | None) -> bytes:
    """Return the keys of all of a prompt's routing blocks. An unknown prompt has none."""
    if prompt is None:
        return b""
    return prompt_chain(prompt, _BLOCK_SPEC, SaltScheme.DEEPINFRA).keys()


def sampled_keys(keys: bytes) -> bytes:
    """Return the routing keys that the ledger keeps."""
    if len(keys) <= KEY_BYTES * _DENSE_KEYS:
        return keys
    sparse = memoryview(keys).cast("Q")[_DENSE_KEYS + _SPARSE_STRIDE - 1 :: _SPARSE_STRIDE]
    return keys[: KEY_BYTES * _DENSE_KEYS] + sparse.tobytes()


def tokens_covered(count: int) -> int:
    """Return the length of the prefix that the first `count` sampled keys cover."""
    return ROUTING_BLOCK_SIZE * (count + max(count - _DENSE_KEYS, 0) * (_SPARSE_STRIDE - 1))


def key_before(sampled: bytes, position: int) -> bytes:
    """Return the last sampled key that ends at or before a position, or b"" if there is none."""
    count = position // ROUTING_BLOCK_SIZE
    if count > _DENSE_KEYS:
        count = _DENSE_KEYS + (count - _DENSE_KEYS) // _SPARSE_STRIDE
    return sampled[KEY_BYTES * (count - 1) : KEY_BYTES * count] if count else b""


class InFlightPrefixes:
    """The prompts of the requests in flight, by the slot of the target that has each.

    A target is about to hold such a prompt, although its events cannot say so yet. That is only a
    hint for routing: it ends with the request, and never enters the index.
    """

    def __init__(self) -> None:
        self._table = Table()
        self._branch_points: Counter[bytes] = Counter()
        """The requests in flight, counted by the key of the last block that each found cached."""

    def add_slot(self) -> int:
        """Return the lowest slot that is not in use."""
        return self._table.add_holder()

    def remove_slot(self, slot: int) -> None:
        self._table.drop_holder(slot)

    def add(self, slot: int, sampled: bytes, cached_tokens: int) -> int:
        """Add a prompt. Return how many of its tokens were already in flight on that target."""
        chain = Chain.from_keys(sampled)
        shared = self._table.reach(slot, chain, 0)
        self._table.store(slot, sampled, None, chain, 0)
        if branch_point := key_before(sampled, cached_tokens):
            self._branch_points[branch_point] += 1
        return tokens_covered(shared)

    def remove(self, slot: int, sampled: bytes, cached_tokens: int) -> int:
        """Undo `add`. Return how many of the prompt's tokens are still in flight on that target."""
        self._table.remove(slot, sampled)
        branch_point = key_before(sampled, cached_tokens)
        others = self._branch_points.pop(branch_point, 1) - 1
        if others:
            self._branch_points[branch_point] = others
        return tokens_covered(self._table.reach(slot, Chain.from_keys(sampled), 0))

    def tokens(self, sampled: bytes, slots: NDArray[np.int64]) -> NDArray[np.float64] | None:
        """Return how many of a prompt's tokens are in flight in each slot, or None if none are."""
        blocks = np.empty(len(slots))
        if not count_leading_keys(self._table, sampled, slots, blocks):
            return None
        if len(sampled) > KEY_BYTES * _DENSE_KEYS:
            blocks += np.maximum(blocks - _DENSE_KEYS, 0.0) * (_SPARSE_STRIDE - 1)
        return blocks * float(ROUTING_BLOCK_SIZE)

    def sharers(self, keys: bytes, cached_tokens: int) -> int:
        """Return how many requests in flight have reused exactly these leading tokens.

        Requests that share a system prompt or a document do. The turns of a conversation do not,
        since each reuses more than the one before.
        """
        return self._branch_points.get(key_before(sampled_keys(keys), cached_tokens), 0)
