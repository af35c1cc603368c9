"""This package exports the compiled core, which is built from native/. See `_core.pyi`."""

from kvatlas._native._core import (
    Chain,
    PagePool,
    Snapshot,
    Table,
    equal_tokens,
    hashes_from_json,
    json_end,
    json_shape,
    pack_batch,
    pack_tokens,
    tokens_from_json,
    xxh3,
)

__all__ = [
    "Chain",
    "PagePool",
    "Snapshot",
    "Table",
    "equal_tokens",
    "hashes_from_json",
    "json_end",
    "json_shape",
    "pack_batch",
    "pack_tokens",
    "tokens_from_json",
    "xxh3",
]
