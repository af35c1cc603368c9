"""This module encodes KV events in the format of vLLM 0.33."""

from array import array
from collections.abc import Iterable
from typing import Any

import msgspec

from kvatlas.events.model import Event, Removed, Stored, Tier

_MEDIA = {Tier.DEVICE: "GPU", Tier.HOST: "CPU", Tier.DISK: "STORAGE", Tier.EXTERNAL: "EXTERNAL"}


def encode_batch(events: Iterable[Event], timestamp: float, rank: int = 0) -> bytes:
    """Return the payload of a message, which is the last of its three frames."""
    return msgspec.msgpack.encode([timestamp, [_encode(event) for event in events], rank])


def _encode(event: Event) -> dict[str, Any]:
    if not isinstance(event, Stored | Removed):
        return {"type": "AllBlocksCleared"}
    shared = {
        "block_hashes": array("Q", event.labels).tolist(),
        "medium": _MEDIA[event.tier],
        "group_idx": event.group,
    }
    if isinstance(event, Removed):
        return {"type": "BlockRemoved", **shared}
    adapter = event.scope.adapter
    encoded = {
        "type": "BlockStored",
        **shared,
        "parent_block_hash": event.parent,
        "token_ids": array("I", event.tokens).tolist(),
        "block_size": event.block_size,
        "lora_id": adapter.engine_id if adapter else None,
        "lora_name": adapter.name if adapter else None,
        "extra_keys": _extra_keys(event),
        "kv_cache_spec_kind": event.kind,
    }
    if event.window is not None:
        encoded["kv_cache_spec_sliding_window"] = event.window
    if event.sinks:
        encoded["kv_cache_spec_sinks"] = event.sinks
    # On an offloaded block, this field also tells the decoder that a cache reset removes the block.
    if event.groups > 1 or event.tier:
        encoded["kv_cache_groups"] = event.groups
    return encoded


def _extra_keys(event: Stored) -> list[list[Any] | None]:
    """Return each block's extra keys: the adapter's name, the media, and then the salt."""
    scope = event.scope
    size = event.block_size
    count = len(event.labels) // 8
    keys: list[list[Any]] = [[scope.adapter.name] if scope.adapter else [] for _ in range(count)]
    start, items = event.placed or (0, ())
    for item in items:
        first = (item.offset - start) // size
        last = (item.offset + item.length - 1 - start) // size
        for block in range(max(first, 0), min(last + 1, count)):
            offset = item.offset - start - block * size
            keys[block].append(item.id if isinstance(item.id, bytes) else [item.id, offset])
    if event.parent is None and scope.salt is not None:
        keys[0].append(scope.salt)
    return [entry or None for entry in keys]
