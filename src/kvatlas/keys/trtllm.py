"""This module computes TensorRT-LLM's block hashes: V1's 64-bit mix, and V2's SHA-256 chain.

Both versions hash the adapter as an integer, its `engine_id`, and the salt as a 64-bit id. An id
of 0 hashes differently from no id. A final partial block has a hash too. The model is not hashed.
"""

import hashlib
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, get_args

from kvatlas.keys.dynamo import check_block_size
from kvatlas.scope import Media, Prompt, Scope

SaltIds = Literal["blake3", "sha256", "libstdcxx"]
Layout = Literal["reuse_scope_u32", "reuse_scope_u64", "tree_task_id"]
SALT_IDS: tuple[SaltIds, ...] = get_args(SaltIds)
LAYOUTS: tuple[Layout, ...] = get_args(Layout)

MediaKey = tuple[bytes, int]
"""A MediaKey is a media item's digest, and the offset in that item at which a block begins."""

_U32 = (1 << 32) - 1
_U64 = (1 << 64) - 1
_GOLDEN = 0x9E3779B9
_MIX_A = 0xBF58476D1CE4E5B9
_MIX_B = 0x94D049BB133111EB
_HEX_DIGEST = re.compile(r"[0-9a-fA-F]{64}")


def salt_id(salt: str, scheme: SaltIds) -> int:
    """Return the 64-bit id that TensorRT-LLM hashes in place of a salt.

    Its router and older engines use `blake3`. Newer engines use `sha256` (V2) or `libstdcxx` (V1).
    """
    _check_salt_scheme(scheme)
    data = salt.encode("utf-8", "surrogatepass")
    if scheme == "libstdcxx":
        return _murmur64a(data, 0xC70F6907)
    if scheme == "blake3":
        from blake3 import blake3

        digest = blake3(data).digest()
    else:
        digest = hashlib.sha256(data).digest()
    return int.from_bytes(digest[:8], "little")


def _check_salt_scheme(scheme: str) -> None:
    if scheme not in SALT_IDS:
        raise ValueError(f"a salt's id must be one of {', '.join(SALT_IDS)}, not {scheme!r}")


def v1_hashes(
    prompt: Prompt,
    block_size: int,
    *,
    salt: SaltIds | int = "blake3",
    extra_ids: Sequence[int] | None = None,
) -> list[int]:
    """Return the V1 hash of each block.

    `salt` is either the scheme that turns the scope's salt into an id, or the id itself.
    `extra_ids` has one entry for each token.
    """
    check_block_size(block_size)
    if extra_ids is not None and len(extra_ids) != len(prompt):
        raise ValueError(f"extra_ids needs {len(prompt)} entries, not {len(extra_ids)}")
    ids = scope_ids(prompt.scope, salt)
    hashes = [0]
    for start in range(0, len(prompt), block_size):
        end = start + block_size
        extras = None if extra_ids is None else extra_ids[start:end]
        keys = media_keys(prompt.media, start, end)
        hashes.append(v1_block(prompt.tokens[start:end], hashes[-1], *ids, extras, keys))
    return hashes[1:]


def v2_hashes(
    prompt: Prompt,
    block_size: int,
    *,
    layout: Layout = "reuse_scope_u32",
    salt: SaltIds | int = "sha256",
) -> list[bytes]:
    """Return the V2 digest of each block.

    Events carry a digest in hex, or its first 8 bytes as a big-endian integer. A media item's
    digest replaces the item's first token. The engine numbers the item's other tokens upwards from
    the size of the vocabulary, and the prompt must number them in the same way.
    """
    check_block_size(block_size)
    keys = [v2_root(*scope_ids(prompt.scope, salt), layout)]
    tokens = with_digests(prompt.tokens, prompt.media, 0)
    for start in range(0, len(prompt), block_size):
        keys.append(v2_block(tokens[start : start + block_size], keys[-1], layout))
    return keys[1:]


def scope_ids(scope: Scope, salt: SaltIds | int) -> tuple[int | None, int | None]:
    """Return the id of the scope's adapter and the id of its salt, or None for a missing one."""
    if scope.adapter is not None and scope.adapter.engine_id is None:
        raise ValueError("TensorRT-LLM hashes an adapter's number; give it as engine_id")
    adapter = None if scope.adapter is None else scope.adapter.engine_id
    if isinstance(salt, str):
        _check_salt_scheme(salt)
        salt = 0 if scope.salt is None else salt_id(scope.salt, salt)
    if not 0 <= salt <= _U64 or not 0 <= (adapter or 0) <= _U64:
        raise ValueError("the ids of an adapter and a salt must be unsigned 64-bit integers")
    return adapter, None if scope.salt is None else salt


def v1_block(
    tokens: Sequence[int],
    parent: int,
    adapter: int | None,
    salt: int | None,
    extra_ids: Sequence[int] | None = None,
    media: Iterable[MediaKey] = (),
) -> int:
    """Return the V1 hash of one block. `parent` is 0 for the first block of a sequence."""
    terms = [_mix64(salt)] if salt is not None and not parent else []
    for position, token in enumerate(tokens):
        terms.append(_mix32(token))
        if extra_ids is not None:
            terms.append(_mix64(extra_ids[position]))
    if adapter is not None:
        terms.append(_mix64(adapter))
    for digest, start in media:
        terms += [*map(_mix32, struct.unpack("<8I", digest)), _mix64(start)]
    state = len(tokens) ^ (parent * _MIX_A & _U64)
    for term in terms:
        state ^= (term + (state << 6) + (state >> 2)) & _U64
    return state


def v2_root(adapter: int | None, salt: int | None, layout: Layout = "reuse_scope_u32") -> bytes:
    """Return the digest from which V2 chains the first block of a sequence."""
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
    data = b"".join(one.to_bytes(8, "little") for one in (adapter, salt) if one is not None)
    if layout != "tree_task_id":
        adapter_bit = 0 if adapter is None else 1
        salt_bit = 0 if salt is None else 2
        data = bytes([adapter_bit | salt_bit]) + data
    elif salt is not None:
        if adapter is None:
            data = b"\xff" * 8 + data
        data = hashlib.sha256(data).digest()
    return hashlib.sha256(data).digest()


def v2_block(
    tokens: Iterable[int | bytes], parent: bytes, layout: Layout = "reuse_scope_u32"
) -> bytes:
    """Return the V2 digest of one block. A token that is bytes is a media item's digest."""
    width = 4 if layout == "reuse_scope_u32" else 8
    parts = (one if isinstance(one, bytes) else one.to_bytes(width, "little") for one in tokens)
    return hashlib.sha256(parent + b"".join(parts)).digest()


def first_labels(
    tokens: Sequence[int | bytes],
    scope: Scope,
    extra_ids: Sequence[int] | None,
    media: Sequence[MediaKey],
) -> Iterator[int]:
    """Yield the label that each known version would publish for a sequence's first block."""
    plain = [token for token in tokens if isinstance(token, int)]
    schemes = SALT_IDS[:1] if scope.salt is None else SALT_IDS
    for scheme in schemes:
        adapter, salt = scope_ids(scope, scheme)
        for layout in LAYOUTS:
            yield int.from_bytes(v2_block(tokens, v2_root(adapter, salt, layout), layout)[:8])
        if len(plain) == len(tokens):
            yield v1_block(plain, 0, adapter, salt, extra_ids, media)


def media_digest(identity: str | bytes) -> bytes:
    """Return a media id as a 32-byte digest. An id that is not such a digest is hashed."""
    if isinstance(identity, str):
        is_hex = _HEX_DIGEST.fullmatch(identity)
        identity = bytes.fromhex(identity) if is_hex else identity.encode("utf-8", "surrogatepass")
    return identity if len(identity) == 32 else hashlib.sha256(identity).digest()


def media_keys(media: Iterable[Media], start: int, end: int) -> list[MediaKey]:
    """Return the keys of the media in the block that spans the positions `start` to `end`."""
    within = (item for item in media if item.offset < end and item.offset + item.length > start)
    ordered = sorted(within, key=lambda item: item.offset)
    return [(media_digest(item.id), max(start - item.offset, 0)) for item in ordered]


def with_digests(tokens: Sequence[int], media: Iterable[Media], start: int) -> list[int | bytes]:
    """Return the tokens with each media item's first token replaced by the item's digest.

    `start` is the position of the first token in its sequence.
    """
    result: list[int | bytes] = list(tokens)
    for item in media:
        if 0 <= item.offset - start < len(result):
            result[item.offset - start] = media_digest(item.id)
    return result


def _mix32(value: int) -> int:
    for _ in range(2):
        value = (value ^ value >> 16) * 0x45D9F3B & _U32
    return (value ^ value >> 16) + _GOLDEN & _U32


def _mix64(value: int) -> int:
    value = (value ^ value >> 30) * _MIX_A & _U64
    value = (value ^ value >> 27) * _MIX_B & _U64
    return (value ^ value >> 31) + _GOLDEN & _U64


def _murmur64a(data: bytes, seed: int) -> int:
    """Return MurmurHash64A, which is `std::hash<std::string>` in libstdc++."""
    factor = 0xC6A4A7935BD1E995
    whole = len(data) // 8 * 8
    state = seed ^ (len(data) * factor & _U64)
    for (word,) in struct.iter_unpack("<Q", data[:whole]):
        word = word * factor & _U64
        state = (state ^ ((word ^ word >> 47) * factor & _U64)) * factor & _U64
    if data[whole:]:
        state = (state ^ int.from_bytes(data[whole:], "little")) * factor & _U64
    state = (state ^ state >> 47) * factor & _U64
    return state ^ state >> 47
