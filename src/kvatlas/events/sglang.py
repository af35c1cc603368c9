"""SGLang's KV events. They have vLLM's framing and fields, with three differences.

Older salted stores have a map where vLLM has the adapter's name. Tokens that stand for media may be
wider than 32 bits. And a request's `extra_key` shows, if at all, only in its hashes.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import msgspec

from kvatlas.events.model import Batch, MalformedError, Stored
from kvatlas.events.vllm import VllmDecoder
from kvatlas.keys import sglang
from kvatlas.keys.dynamo import MAX_BLOCK_SIZE
from kvatlas.scope import Media, Prompt, Scope

_U64 = (1 << 64) - 1
_FIELDS = (
    "type",
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
)


class SglangDecoder(VllmDecoder):
    def decode(self, frames: Sequence[bytes]) -> Batch:
        try:
            batch = super().decode(frames)
        except MalformedError as error:
            try:
                payload, arrays, wide = _narrowed(frames[2])
            except (ValueError, TypeError, LookupError, msgspec.DecodeError, RecursionError):
                raise error from None
            batch = super().decode([*frames[:2], payload, *frames[3:]])
            batch.frames, stores = frames, (one for one in batch.events if type(one) is Stored)
            for store, media in zip(stores, wide, strict=False):
                store.placed = (0, media) if media else None
        else:
            arrays = self.reads_arrays
        # The releases that wrote arrays had other hashes.
        for event in () if arrays else batch.events:
            if type(event) is Stored and event.parent is None and _has_extra_key(event):
                event.media = [*event.media, (0, int.from_bytes(event.labels[:8], "little"))]
                batch.unconfirmed = True
        return batch


def _has_extra_key(event: Stored) -> bool:
    """Whether its tokens and salt give another first hash. With an adapter, we cannot tell."""
    size, tokens = event.block_size, memoryview(event.tokens).cast("I")
    if event.scope.adapter or not 0 < size <= min(len(tokens) - event.bigram, MAX_BLOCK_SIZE):
        return False
    ids = tokens[: size + event.bigram].tolist()
    if event.placed is not None:
        ids = Prompt(tokens, event.scope, event.placed[1]).wide_tokens()[: len(ids)]
    page, label = Prompt(ids, event.scope), event.labels[:8]
    formats: tuple[sglang.Format, ...] = "default", "dynamo"
    hashes = (sglang.event_hashes(page, size, bigram=event.bigram, event_format=f) for f in formats)
    return all((found & _U64).to_bytes(8, "little") != label for (found,) in hashes)


def _narrowed(payload: bytes) -> tuple[bytes, bool, list[tuple[Media, ...]]]:
    """As vLLM could have written it; whether any store was an array; and each one's wide tokens."""
    timestamp, events, *rest = msgspec.msgpack.decode(payload)
    arrays, wide = False, []
    for position, event in enumerate(events):
        if isinstance(event, list) and event[0] == "BlockStored":
            arrays, metadata = True, dict(event[7] or {}) if len(event) > 7 else {}
            if metadata.keys() - {"cache_salt", "lora_name", "session_id"}:
                raise ValueError("unknown metadata")
            event = events[position] = dict(zip(_FIELDS, event, strict=False)) | metadata
        if isinstance(event, dict) and event["type"] == "BlockStored":
            wide.append(_narrow(event))
    return msgspec.msgpack.encode([timestamp, events, *rest]), arrays, wide


def _narrow(event: dict[str, Any]) -> tuple[Media, ...]:
    tokens, size = event["token_ids"], event["block_size"]
    if bigram := bool(tokens) and isinstance(tokens[0], list):
        if any(one[1] != other[0] for one, other in pairwise(tokens)):
            raise ValueError("pairs that do not overlap")
        tokens = [*(first for first, _ in tokens), tokens[-1][1]]
    prompt = Prompt(tokens, Scope("", None, None))
    if prompt.media and size > 0:
        narrow = prompt.tokens.tolist()
        event["token_ids"] = list(pairwise(narrow)) if bigram else narrow
        keys = event["extra_keys"] = [[] for _ in range(len(tokens) // size + 1)]
        for item in prompt.media:
            for block in item.blocks(size, bigram):
                keys[block].append(item.id)
    return prompt.media
