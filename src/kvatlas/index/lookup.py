"""One query, and what is worked out for it once for all workers."""

from array import array
from collections import OrderedDict
from typing import Any

from msgspec import Struct

from kvatlas._native import Chain
from kvatlas.keys import SaltScheme, own, vllm
from kvatlas.scope import Prompt

UNKNOWN_TAIL = bytes(8)
_REMEMBERED_DIGESTS = 1 << 14


def tail_hashes(tokens: bytes, unit: int) -> bytes:
    """The keys under which loose blocks that end in each of these units would be filed."""
    return Chain(tokens, unit, False, 0, (), 0, 0).hashes()


class Digests(OrderedDict[tuple[vllm.Algorithm, int, str | None, int], bytes]):
    """vLLM's digests at the ends of blocks, so that a conversation's next turn can go on there."""


class Lookup(Struct, gc=False):
    """A query, cut into blocks of one size."""

    chain: Chain
    leading: list[int]
    """For each holder, how many of the first blocks it has."""
    block_size: int
    limit: int
    """How many tokens an engine may take from its cache."""
    prompt: Prompt | None
    """None for a query by hash."""
    scheme: SaltScheme
    shared: dict[Any, Any]
    digests: Digests
    _labels: dict[Any, bytes] | None = None

    def own_labels(self) -> bytes:
        assert self.prompt is not None
        self._labels = self._labels or {}
        if None not in self._labels:
            self._labels[None] = own.prompt_labels(self.prompt, self.block_size)
        return self._labels[None]

    def vllm_labels(self, algorithm: vllm.Algorithm, unit: int, first: int, end: int) -> bytes:
        """Of the units from the start of block `first` up to the position `end`."""
        self._labels = self._labels or {}
        if (key := (algorithm, unit, first, end)) not in self._labels:
            self._labels[key] = self._recompute(*key)
        return self._labels[key]

    def _recompute(self, algorithm: vllm.Algorithm, unit: int, first: int, end: int) -> bytes:
        prompt, size, known = self.prompt, self.block_size, self.digests
        assert prompt is not None
        keys, context = array("Q", self.chain.keys()), (algorithm, unit, prompt.scope.salt)
        block = first
        while block and (*context, keys[block - 1]) not in known:
            block -= 1
        parent = known[*context, keys[block - 1]] if block else vllm.first_parent(algorithm)
        digests = [parent, *vllm.digests(prompt, unit, algorithm, parent, block * size, end)]
        digests = digests[(first - block) * size // unit :]
        if first:
            known[*context, keys[first - 1]] = digests[0]
            known.move_to_end((*context, keys[first - 1]))
            if len(known) > _REMEMBERED_DIGESTS:
                known.popitem(last=False)
        return b"".join(digest[:-9:-1] for digest in digests[1:])
