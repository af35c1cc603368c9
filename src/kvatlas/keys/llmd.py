"""llm-d's request keys: a 64-bit chain over the tokens, from a root for the model."""

import struct
from collections.abc import Callable
from typing import Literal

import cbor2
import xxhash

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
    """Of each whole block. `seed` is its `hashSeed`, and a `parent` other than 0 continues a chain.

    An adapter's name takes the place of the model's, and the salt enters as its router adds it.
    """
    check_block_size(block_size)
    scope, tokens = prompt.scope, prompt.tokens.tolist()
    model = scope.adapter.name if scope.adapter else scope.model
    link: Callable[[int, list[int], list[str]], int]
    if algorithm == "cbor-fnv":
        root, link = (
            _fnv(cbor2.dumps([_fnv(seed.encode()), None, model], canonical=True)),
            _cbor_fnv,
        )
    elif algorithm == "xxh64":
        root, link = _xxh64(xxhash.xxh64_intdigest(seed.encode()), [], [model]), _xxh64
    else:
        raise ValueError(f"algorithm must be cbor-fnv or xxh64, not {algorithm!r}")
    extras: dict[int, list[str]] = {}
    for item in sorted(prompt.media, key=lambda item: item.offset):
        for block in item.blocks(block_size):
            extras.setdefault(block, []).append(
                item.id if isinstance(item.id, str) else item.id.hex()
            )
    if scope.salt and not parent:
        extras.setdefault(0, []).append(scope.salt)
    keys = [parent or root]
    for block in range(len(tokens) // block_size):
        start = block * block_size
        keys.append(link(keys[-1], tokens[start : start + block_size], extras.get(block, [])))
    return keys[1:]


def _fnv(data: bytes) -> int:
    state = 0xCBF29CE484222325
    for byte in data:
        state = (state ^ byte) * 0x100000001B3 & _U64
    return state


def _cbor_fnv(parent: int, tokens: list[int], extras: list[str]) -> int:
    described = [{"Hash": extra} for extra in extras] or None
    return _fnv(cbor2.dumps([parent, tokens, described], canonical=True))


def _xxh64(parent: int, tokens: list[int], extras: list[str]) -> int:
    data = struct.pack(f"<Q{len(tokens)}I", parent, *tokens)
    for extra in map(str.encode, extras):
        data += struct.pack("<Q", len(extra)) + extra
    return xxhash.xxh64_intdigest(data)
