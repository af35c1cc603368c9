"""This module computes the index's keys from Dynamo's `tokens_hash`.

A block's hash is XXH3 over its tokens and then its media ids. The adapter's name changes the seed.
A block's key chains its hash to the key before it, starting from a root for the model.

The function cannot be changed, because recovery dumps and queries by hash carry these hashes and
no tokens. It is not collision resistant, so it may steer traffic but must never decide what an
engine reuses.
"""

import re
from array import array
from collections.abc import Iterable, Sequence
from enum import StrEnum
from functools import lru_cache

from msgspec import Struct

from kvatlas._native import Chain, xxh3
from kvatlas.scope import WIDE_TOKEN, Prompt, Scope

MAX_BLOCK_SIZE = 1 << 20

_BASE_SEED = 1337
_U64 = (1 << 64) - 1
_HEX_DIGEST = re.compile(r"[0-9a-fA-F]{64}")
_FRONTEND_PREFIX = "dynamo-cache-salt:"


class SaltScheme(StrEnum):
    """A salt scheme says how a salt enters the hashes. The schemes agree on unsalted prompts."""

    DEEPINFRA = "deepinfra"
    """The salt's id is hashed into the first block, as if it were an image there."""
    DYNAMO = "dynamo"
    """The salt changes the seed of every block."""


class BlockSpec(Struct, frozen=True, gc=False):
    """A BlockSpec says how an engine cuts a prompt into blocks."""

    block_size: int
    bigram: bool = False
    """Each block also covers the first token of the next, as with EAGLE drafting."""
    lookahead: bool = False
    """The extra token may be the prompt's last, and media that begin at it count for the block."""


def check_block_size(block_size: int) -> None:
    if not isinstance(block_size, int) or not 1 <= block_size <= MAX_BLOCK_SIZE:
        raise ValueError(f"block_size must be from 1 to {MAX_BLOCK_SIZE}, not {block_size!r}")


def _text_hash(text: str, seed: int) -> int:
    return xxh3(text.encode("utf-8", "surrogatepass"), seed)


@lru_cache(maxsize=1024)
def model_root(model: str) -> int:
    """Return the parent key of a model's first blocks. It is also XORed into every key."""
    return _text_hash(model, 0)


def adapter_id(name: str) -> int:
    """Return the number that an adapter adds to the seed."""
    return _text_hash(name, 0)


def extra_id(identity: str | bytes | int) -> int:
    """Return the 64 bits that represent a salt or a media id in a block's hash."""
    if isinstance(identity, int):
        return identity & _U64
    if isinstance(identity, bytes):
        return int.from_bytes(identity[:8])
    if _HEX_DIGEST.fullmatch(identity):
        return int(identity[:16], 16)
    return _text_hash(identity, 0)


def published_scope(scope: Scope, scheme: SaltScheme) -> Scope:
    """Return an event's scope as the client gave it, without the prefix of Dynamo's frontend."""
    if scheme is SaltScheme.DYNAMO and scope.salt:
        return Scope(scope.model, scope.adapter, scope.salt.removeprefix(_FRONTEND_PREFIX))
    return scope


def block_chain(
    tokens: bytes,
    scope: Scope,
    media: Sequence[tuple[int, str | bytes | int]],
    spec: BlockSpec,
    scheme: SaltScheme,
    after: tuple[int, int] | None,
) -> tuple[Chain, int]:
    """Hash and chain the whole blocks of `tokens`. `media` pairs block numbers with ids.

    The second result is the salt's share of the seed, which later blocks inherit. To continue a
    sequence, pass its last key and that share as `after`. The scope's salt is then not used.
    """
    extras = [(block, extra_id(identity)) for block, identity in media] if media else []
    root = model_root(scope.model)
    if after is not None:
        parent_key, salt_seed = after
    else:
        parent_key = root
        salt_seed = 0
        if scope.salt and scheme is SaltScheme.DYNAMO:
            salt_seed = _text_hash(scope.salt, 1)
        elif scope.salt:
            extras.append((0, extra_id(scope.salt)))
    seed = _BASE_SEED + salt_seed
    if scope.adapter is not None and scope.adapter.name:
        seed += adapter_id(scope.adapter.name)
    chain = Chain(tokens, spec.block_size, spec.bigram, seed & _U64, extras, parent_key, root)
    return chain, salt_seed


def prompt_chain(prompt: Prompt, spec: BlockSpec, scheme: SaltScheme) -> Chain:
    """Hash and chain the whole blocks of a prompt."""
    media: list[tuple[int, str | bytes]] = []
    for item in prompt.media:
        # A bigram block hashes the next block's first token, so a wide token there counts too.
        overlap = spec.lookahead or (spec.bigram and prompt.tokens[item.offset] == WIDE_TOKEN)
        media += [(block, item.id) for block in item.blocks(spec.block_size, overlap)]
    return block_chain(bytes(prompt), prompt.scope, media, spec, scheme, None)[0]


def hash_chain(hashes: Iterable[int], model: str) -> Chain:
    """Chain block hashes that were computed elsewhere. They may be signed or unsigned."""
    root = model_root(model)
    return Chain.from_hashes(pack_hashes(hashes), root, root, False)


def block_hashes(
    prompt: Prompt,
    block_size: int,
    *,
    salt_scheme: SaltScheme | str = SaltScheme.DEEPINFRA,
    bigram: bool = False,
) -> list[int]:
    """Return Dynamo's `tokens_hash` of each whole block. The model is not part of the hash."""
    check_block_size(block_size)
    chain = prompt_chain(prompt, BlockSpec(block_size, bool(bigram)), SaltScheme(salt_scheme))
    return array("Q", chain.hashes()).tolist()


def sequence_hashes(hashes: Iterable[int]) -> list[int]:
    """Return Dynamo's rolling hashes, each of which covers a block hash and all before it."""
    packed = pack_hashes(hashes)
    first_key = int.from_bytes(packed[:8], "little")
    chain = Chain.from_hashes(packed, first_key, 0, True)
    return array("Q", chain.keys()).tolist()


def pack_hashes(hashes: Iterable[int]) -> bytes:
    """Pack signed or unsigned 64-bit hashes as an array of u64."""
    if isinstance(hashes, memoryview) and hashes.format == "Q":
        return hashes.tobytes()
    values = [int(value) for value in hashes]
    if values and not -(1 << 63) <= min(values) <= max(values) <= _U64:
        raise ValueError("block hashes must be 64-bit integers, signed or unsigned")
    return array("Q", [value & _U64 for value in values]).tobytes()
