"""The compiled core, built from native/. `_core.pyi` describes it."""

from kvatlas._native._core import (
    Chain,
    PagePool,
    Table,
    equal_tokens,
    hashes_from_json,
    pack_batch,
    pack_tokens,
    tokens_from_json,
    xxh3,
)

__all__ = [
    "Chain",
    "PagePool",
    "Table",
    "equal_tokens",
    "hashes_from_json",
    "pack_batch",
    "pack_tokens",
    "tokens_from_json",
    "xxh3",
]
