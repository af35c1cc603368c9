"""vLLM's own block hashes, as of 0.32.

Each is the SHA-256 of the one before it, the block's tokens and its extra keys. Events carry only
the last 8 bytes, so a chain can be recomputed from its start but not continued from an event.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from typing import Literal

import cbor2

from kvatlas.keys.dynamo import check_block_size
from kvatlas.scope import Prompt

Algorithm = Literal["sha256", "sha256_cbor"]
DEFAULT_SEED = "vllm-none-hash"

SERIALIZERS: dict[Algorithm, Callable[[object], bytes]] = {
    "sha256": lambda value: pickle.dumps(value, 5),
    "sha256_cbor": lambda value: cbor2.dumps(value, canonical=True),
}


def block_hashes(
    prompt: Prompt, block_size: int, *, algorithm: Algorithm = "sha256", seed: str = DEFAULT_SEED
) -> list[int]:
    """What vLLM publishes for each whole block. With a match unit, give that as the size.

    `seed` is its PYTHONHASHSEED, if it has one. It hashes an adapter's path: give that as the
    adapter's `version`.
    """
    check_block_size(block_size)
    if algorithm not in SERIALIZERS:
        raise ValueError(f"algorithm must be one of {', '.join(SERIALIZERS)}, not {algorithm!r}")
    if (adapter := prompt.scope.adapter) is not None and adapter.version is None:
        raise ValueError("vLLM hashes an adapter's path; give it as Adapter(name, version=path)")
    chain = digests(prompt, block_size, algorithm, first_parent(algorithm, seed), 0, len(prompt))
    return [int.from_bytes(digest[-8:]) for digest in chain]


def first_parent(algorithm: Algorithm, seed: str = DEFAULT_SEED) -> bytes:
    return hashlib.sha256(SERIALIZERS[algorithm](seed)).digest()


def digests(
    prompt: Prompt, unit: int, algorithm: Algorithm, parent: bytes, start: int, end: int
) -> Iterator[bytes]:
    """Of the whole units between two positions. `parent` is the digest of the one before."""
    serialize, sha256, scope = SERIALIZERS[algorithm], hashlib.sha256, prompt.scope
    always = (("lora", scope.adapter.name, scope.adapter.version),) if scope.adapter else ()
    extras: dict[int, tuple[object, ...]] = {}
    for item in sorted(prompt.media, key=lambda item: item.offset):
        first = max(item.offset // unit * unit, start)
        for at in range(first, min(item.offset + item.length, end), unit):
            extras[at] = (*extras.get(at, always), ("mm", item.id, item.offset - at))
    if scope.salt:
        extras[0] = (*extras.get(0, always), ("cache_salt", scope.salt))
    units = zip(*[iter(prompt.tokens[start:end].tolist())] * unit, strict=False)
    for at, tokens in zip(range(start, end, unit), units, strict=False):
        parent = sha256(serialize((parent, tokens, extras.get(at, always or None)))).digest()
        yield parent
