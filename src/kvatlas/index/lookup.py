"""A `Lookup` holds one query, and the hashes that are computed for it once for all workers."""

from array import array
from collections import OrderedDict
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from kvatlas._native import Chain, Query, Table
from kvatlas.keys import SaltScheme, own, vllm
from kvatlas.keys.dynamo import BlockSpec, prompt_chain
from kvatlas.scope import Prompt

UNKNOWN_TAIL = bytes(8)
"""A label-only block has this key if its event did not give its last tokens."""

_MAX_CACHED_DIGESTS = 1 << 14


def tail_hashes(tokens: bytes, unit: int) -> bytes:
    """Return, for each `unit` tokens, the key of a label-only block that ends with those tokens."""
    return Chain(tokens, unit, False, 0, (), 0, 0).hashes()


class VllmDigestCache(OrderedDict[tuple[vllm.Algorithm, int, str | None, int], bytes]):
    """This LRU cache keeps vLLM's digest at the end of a block, so that hashing can resume there.

    An entry's key is the algorithm, the match unit, the salt and the block's index key. With the
    cache, the next turn of a conversation hashes little more than its new tokens.
    """


class Lookup(Struct, gc=False):
    """A lookup is a query that has been cut into blocks of one size.

    It remembers what it has found in the table, so it is valid only until the table changes.
    """

    table: Table
    chain: Chain
    query: Query
    block_size: int
    limit: int
    """An engine may take at most this many tokens from its cache."""
    prompt: Prompt | None
    """This is None for a query by hash."""
    scheme: SaltScheme
    vllm_digests: VllmDigestCache
    _labels: dict[Any, bytes] | None = None

    def of_other_scope(self, prompt: Prompt, block_spec: BlockSpec) -> "Lookup":
        """Return the lookup of a prompt that has the same tokens as this one."""
        chain = prompt_chain(prompt, block_spec, self.scheme)
        query = Query(self.table, chain, self.limit, True)
        return replace(self, chain=chain, query=query, prompt=prompt, _labels=None)

    def own_labels(self) -> bytes:
        """Return the labels that `kvatlas.cache` gives to the prompt's blocks."""
        assert self.prompt is not None
        if self._labels is None:
            self._labels = {}
        if None not in self._labels:
            self._labels[None] = own.prompt_labels(self.prompt, self.block_size)
        return self._labels[None]

    def vllm_labels(
        self, algorithm: vllm.Algorithm, unit: int, first_block: int, end: int
    ) -> bytes:
        """Return vLLM's label of each match unit from `first_block` up to the token `end`."""
        if self._labels is None:
            self._labels = {}
        key = (algorithm, unit, first_block, end)
        if key not in self._labels:
            self._labels[key] = self._compute_vllm_labels(*key)
        return self._labels[key]

    def _compute_vllm_labels(
        self, algorithm: vllm.Algorithm, unit: int, first_block: int, end: int
    ) -> bytes:
        prompt = self.prompt
        assert prompt is not None
        size = self.block_size
        cache = self.vllm_digests
        keys = array("Q", self.chain.keys())
        context = (algorithm, unit, prompt.scope.salt)

        # Hashing resumes after the last block whose digest is cached.
        block = first_block
        while block and (*context, keys[block - 1]) not in cache:
            block -= 1
        parent = cache[*context, keys[block - 1]] if block else vllm.first_parent(algorithm)
        digests = [parent, *vllm.digests(prompt, unit, algorithm, parent, block * size, end)]
        digests = digests[(first_block - block) * size // unit :]

        if first_block:
            cache_key = (*context, keys[first_block - 1])
            cache[cache_key] = digests[0]
            cache.move_to_end(cache_key)
            if len(cache) > _MAX_CACHED_DIGESTS:
                cache.popitem(last=False)
        # A label is the last 8 bytes of a digest, and labels are packed little-endian.
        return b"".join(digest[:-9:-1] for digest in digests[1:])


def look_up(
    table: Table,
    query: Prompt | Chain,
    block_spec: BlockSpec,
    scheme: SaltScheme,
    vllm_digests: VllmDigestCache,
) -> Lookup:
    """Prepare a prompt, or a chain of block hashes, for the workers that have one block spec."""
    size = block_spec.block_size
    if isinstance(query, Prompt):
        prompt = query
        chain = prompt_chain(query, block_spec, scheme)
        # The engine always computes the last token, to get its logits.
        limit = len(query) - 1
        if block_spec.bigram and not block_spec.lookahead:
            limit -= 1
    else:
        prompt = None
        chain = query
        limit = (len(query) - 1) * size
    limit = max(limit, 0)
    native = Query(table, chain, limit, prompt is not None)
    return Lookup(table, chain, native, size, limit, prompt, scheme, vllm_digests)
