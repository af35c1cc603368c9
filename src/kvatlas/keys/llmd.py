"""This module computes llm-d's request keys: a 64-bit chain that starts at a root for the model."""

import struct
from collections.abc import Callable
from typing import Literal

from kvatlas.keys.dynamo import check_block_size
from kvatlas.scope import Prompt

Algorithm = Literal["cbor-fnv", "xxh64"]
_U64 = (1 << 64) - 1


def block_keys(
    prompt: Prompt,
    block_size: int = 16,
    *,
    seed: str = "",
    algorithm: Algorithm = "cbor-fnv",
    parent: int = 0,
) -> list[int]:
    """Return llm-d's key of each whole block.

    `seed` is llm-d's `hashSeed`. A `parent` other than 0 continues a chain. An adapter's name
    replaces the model's name. The salt is an extra of the first block, as in llm-d's router.
    """
    check_block_size(block_size)
    scope = prompt.scope
    model = scope.adapter.name if scope.adapter else scope.model
    hash_block: Callable[[int, list[int], list[str]], int]
    if algorithm == "cbor-fnv":
        hash_block = _cbor_fnv_block
        root = _cbor_fnv([_fnv(seed.encode()), None, model])
    elif algorithm == "xxh64":
        hash_block = _xxh64_block
        root = _xxh64_block(_xxh64(seed.encode()), [], [model])
    else:
        raise ValueError(f"algorithm must be cbor-fnv or xxh64, not {algorithm!r}")

    extras = _media_ids_by_block(prompt, block_size)
    if scope.salt and not parent:
        extras.setdefault(0, []).append(scope.salt)

    tokens = prompt.tokens.tolist()
    key = parent or root
    keys = []
    for block in range(len(tokens) // block_size):
        start = block * block_size
        key = hash_block(key, tokens[start : start + block_size], extras.get(block, []))
        keys.append(key)
    return keys


def _media_ids_by_block(prompt: Prompt, block_size: int) -> dict[int, list[str]]:
    ids: dict[int, list[str]] = {}
    for item in sorted(prompt.media, key=lambda item: item.offset):
        media_id = item.id if isinstance(item.id, str) else item.id.hex()
        for block in item.blocks(block_size):
            ids.setdefault(block, []).append(media_id)
    return ids


def _cbor_fnv_block(parent: int, tokens: list[int], extras: list[str]) -> int:
    described = [{"Hash": extra} for extra in extras] or None
    return _cbor_fnv([parent, tokens, described])


def _xxh64_block(parent: int, tokens: list[int], extras: list[str]) -> int:
    data = struct.pack(f"<Q{len(tokens)}I", parent, *tokens)
    for extra in map(str.encode, extras):
        data += struct.pack("<Q", len(extra)) + extra
    return _xxh64(data)


def _cbor_fnv(value: object) -> int:
    import cbor2

    return _fnv(cbor2.dumps(value, canonical=True))


def _fnv(data: bytes) -> int:
    """Return the 64-bit FNV-1a hash."""
    state = 0xCBF29CE484222325
    for byte in data:
        state = (state ^ byte) * 0x100000001B3 & _U64
    return state


def _xxh64(data: bytes) -> int:
    import xxhash

    return xxhash.xxh64_intdigest(data)
