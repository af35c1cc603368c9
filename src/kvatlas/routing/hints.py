"""How much of a prompt is in flight on each worker.

A key stands for a whole prefix, so the ledger need not keep every block's. Beyond the first blocks
it keeps every eighth, which makes booking a long prompt several times cheaper.
"""

from collections import Counter

from kvatlas._native import Chain, Table
from kvatlas.keys.dynamo import BlockSpec, SaltScheme, prompt_chain
from kvatlas.scope import Prompt

HINT_BLOCKS = BlockSpec(16)
_BLOCK, _DENSE, _STRIDE = HINT_BLOCKS.block_size, 128, 8


def hint_chain(prompt: Prompt) -> Chain:
    return prompt_chain(prompt, HINT_BLOCKS, SaltScheme.DEEPINFRA)


def kept_keys(keys: bytes) -> bytes:
    sparse = memoryview(keys).cast("Q")[_DENSE + _STRIDE - 1 :: _STRIDE]
    return keys[: 8 * _DENSE] + sparse.tobytes()


def tokens_of(keys: int) -> int:
    """The length of the prefix that so many kept keys cover."""
    return _BLOCK * (keys if keys <= _DENSE else _DENSE + (keys - _DENSE) * _STRIDE)


def key_before(keys: bytes, position: int) -> bytes:
    """Of the kept keys, the last that ends at or before a position. Empty if there is none."""
    blocks = position // _BLOCK
    count = blocks if blocks <= _DENSE else _DENSE + (blocks - _DENSE) // _STRIDE
    return keys[8 * count - 8 : 8 * count] if count else b""


class Hints:
    """For one prompt, as the ledger stands right now."""

    def __init__(self, prompt: Prompt | None, table: Table, forks: Counter[bytes]) -> None:
        self.prompt, self.keys = prompt, b"" if prompt is None else hint_chain(prompt).keys()
        self._kept, self._forks = kept_keys(self.keys), forks
        self._leading = table.leading(Chain.from_keys(self._kept))

    def tokens(self, holder: int) -> int:
        return tokens_of(self._leading[holder]) if holder < len(self._leading) else 0

    def sharers(self, known: int) -> int:
        """How many requests in flight have reused just these leading tokens.

        Those that share a system prompt or a document do. A conversation's turns do not, since
        each reuses more than the one before.
        """
        return self._forks.get(key_before(self._kept, known), 0)
