"""The compiled core, built from native/. `_core.pyi` describes it."""

from kvatlas._native._core import (
    Chain,
    Table,
    hashes_from_json,
    pack_batch,
    pack_tokens,
    tokens_from_json,
    xxh3,
)

__all__ = [
    "Chain",
    "Table",
    "hashes_from_json",
    "pack_batch",
    "pack_tokens",
    "tokens_from_json",
    "xxh3",
]
