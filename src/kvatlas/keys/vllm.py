"""This module computes vLLM's block hashes, as of version 0.32.

A block's digest is the SHA-256 of its parent's digest, its tokens and its extra keys. Events carry
only the last 8 bytes, so a chain can be recomputed from its start but not continued from an event.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from typing import Literal

from kvatlas.keys.dynamo import check_block_size
from kvatlas.scope import Prompt

Algorithm = Literal["sha256", "sha256_cbor"]
DEFAULT_SEED = "vllm-none-hash"


def _pickle(value: object) -> bytes:
    return pickle.dumps(value, 5)


def _cbor(value: object) -> bytes:
    import cbor2

    return cbor2.dumps(value, canonical=True)


SERIALIZERS: dict[Algorithm, Callable[[object], bytes]] = {"sha256": _pickle, "sha256_cbor": _cbor}


def block_hashes(
    prompt: Prompt, block_size: int, *, algorithm: Algorithm = "sha256", seed: str = DEFAULT_SEED
) -> list[int]:
    """Return the hash that vLLM publishes for each whole block.

    If the engine has a match unit, pass that as `block_size`. If it runs with PYTHONHASHSEED, pass
    that as `seed`. vLLM hashes an adapter's path, so pass the path as the adapter's `version`.
    """
    check_block_size(block_size)
    if algorithm not in SERIALIZERS:
        raise ValueError(f"algorithm must be one of {', '.join(SERIALIZERS)}, not {algorithm!r}")
    adapter = prompt.scope.adapter
    if adapter is not None and adapter.version is None:
        raise ValueError("vLLM hashes an adapter's path; give it as Adapter(name, version=path)")
    chain = digests(prompt, block_size, algorithm, first_parent(algorithm, seed), 0, len(prompt))
    return [int.from_bytes(digest[-8:]) for digest in chain]


def first_parent(algorithm: Algorithm, seed: str = DEFAULT_SEED) -> bytes:
    """Return the digest from which a first block is chained. vLLM calls it `NONE_HASH`."""
    return hashlib.sha256(SERIALIZERS[algorithm](seed)).digest()


def digests(
    prompt: Prompt, unit: int, algorithm: Algorithm, parent: bytes, start: int, end: int
) -> Iterator[bytes]:
    """Yield the digest of each whole match unit between the positions `start` and `end`.

    `parent` is the digest of the unit before `start`.
    """
    serialize = SERIALIZERS[algorithm]
    sha256 = hashlib.sha256
    scope = prompt.scope
    lora_keys = (("lora", scope.adapter.name, scope.adapter.version),) if scope.adapter else ()
    # This maps a unit's first position to its extra keys, if it has more than the adapter's.
    extras: dict[int, tuple[object, ...]] = {}
    for item in sorted(prompt.media, key=lambda item: item.offset):
        first = max(item.offset // unit * unit, start)
        for at in range(first, min(item.offset + item.length, end), unit):
            extras[at] = (*extras.get(at, lora_keys), ("mm", item.id, item.offset - at))
    if scope.salt:
        extras[0] = (*extras.get(0, lora_keys), ("cache_salt", scope.salt))
    units = zip(*[iter(prompt.tokens[start:end].tolist())] * unit, strict=False)
    for at, tokens in zip(range(start, end, unit), units, strict=False):
        extra_keys = extras.get(at, lora_keys or None)
        parent = sha256(serialize((parent, tokens, extra_keys))).digest()
        yield parent
