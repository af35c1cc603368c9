"""This module decodes SGLang's KV events.

The events have vLLM's framing and fields, with three differences:

- In older versions, a salted store has a map of metadata where vLLM has the adapter's name.
- Tokens that stand for media may be wider than 32 bits.
- A request's `extra_key` is not published, and can at most be detected from the block hashes.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec

from kvatlas.events.model import Batch, MalformedError, Stored
from kvatlas.events.vllm import VllmDecoder
from kvatlas.keys import sglang
from kvatlas.keys.dynamo import MAX_BLOCK_SIZE
from kvatlas.scope import Media, Prompt, Scope

_U64 = (1 << 64) - 1
_ARRAY_FIELDS = (
    "type",
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
)
_METADATA_FIELDS = {"cache_salt", "lora_name", "session_id"}
_EVENT_FORMATS: tuple[sglang.Format, ...] = ("default", "dynamo")


class _RewrittenPayload(NamedTuple):
    """This is a batch of SGLang's, rewritten into a form that vLLM's decoder accepts."""

    payload: bytes
    had_arrays: bool
    """At least one store was encoded as an array."""
    wide_media: list[tuple[Media, ...]]
    """Each store has one entry, with a Media item for each of its runs of wide tokens."""


class SglangDecoder(VllmDecoder):
    """This decoder tries vLLM's format first, and rewrites only the messages that do not fit it."""

    def decode(self, frames: Sequence[bytes]) -> Batch:
        try:
            batch = super().decode(frames)
        except MalformedError as error:
            try:
                rewritten = _rewrite_payload(frames[2])
            except (ValueError, TypeError, LookupError, msgspec.DecodeError, RecursionError):
                raise error from None
            batch = super().decode([*frames[:2], rewritten.payload, *frames[3:]])
            batch.frames = frames
            stores = (event for event in batch.events if type(event) is Stored)
            for store, media in zip(stores, rewritten.wide_media, strict=False):
                store.placed = (0, media) if media else None
            had_arrays = rewritten.had_arrays
        else:
            had_arrays = self.reads_arrays
        if had_arrays:
            # The versions that wrote arrays had other hashes, which cannot be checked.
            return batch
        for event in batch.events:
            if type(event) is Stored and event.parent is None and _has_extra_key(event):
                # With its own label as a media id, the sequence matches no plain prompt.
                first_label = int.from_bytes(event.labels[:8], "little")
                event.media = [*event.media, (0, first_label)]
                batch.unconfirmed = True
        return batch


def _has_extra_key(event: Stored) -> bool:
    """Return whether the first label differs from the hash of the stated tokens and salt.

    The result is False for a store with an adapter, whose hash cannot be recomputed.
    """
    size = event.block_size
    tokens = memoryview(event.tokens).cast("I")
    page_span = size + 1 if event.bigram else size
    if event.scope.adapter or not 0 < size <= MAX_BLOCK_SIZE or len(tokens) < page_span:
        return False
    if event.placed is None:
        ids = tokens[:page_span].tolist()
    else:
        ids = Prompt(tokens, event.scope, event.placed[1]).wide_tokens()[:page_span]
    page = Prompt(ids, event.scope)
    for event_format in _EVENT_FORMATS:
        [expected] = sglang.event_hashes(page, size, bigram=event.bigram, event_format=event_format)
        if (expected & _U64).to_bytes(8, "little") == event.labels[:8]:
            return False
    return True


def _rewrite_payload(payload: bytes) -> _RewrittenPayload:
    timestamp, events, *rest = msgspec.msgpack.decode(payload)
    had_arrays = False
    wide_media = []
    for position, event in enumerate(events):
        if isinstance(event, list) and event[0] == "BlockStored":
            had_arrays = True
            event = _array_to_map(event)
            events[position] = event
        if isinstance(event, dict) and event["type"] == "BlockStored":
            wide_media.append(_replace_wide_tokens(event))
    rewritten = msgspec.msgpack.encode([timestamp, events, *rest])
    return _RewrittenPayload(rewritten, had_arrays, wide_media)


def _array_to_map(store: list[Any]) -> dict[str, Any]:
    """Name the fields of a store that is an array, and merge in the metadata that follows them."""
    metadata = {}
    if len(store) > len(_ARRAY_FIELDS):
        metadata = dict(store[len(_ARRAY_FIELDS)] or {})
    if metadata.keys() - _METADATA_FIELDS:
        raise ValueError("a store has unknown metadata")
    return dict(zip(_ARRAY_FIELDS, store, strict=False)) | metadata


def _replace_wide_tokens(store: dict[str, Any]) -> tuple[Media, ...]:
    """Move a store's wide token ids into its `extra_keys`, and return them as Media items."""
    tokens = store["token_ids"]
    size = store["block_size"]
    bigram = bool(tokens) and isinstance(tokens[0], list)
    if bigram:
        if any(pair[1] != following[0] for pair, following in pairwise(tokens)):
            raise ValueError("consecutive token pairs do not overlap")
        tokens = [*(first for first, _ in tokens), tokens[-1][1]]
    prompt = Prompt(tokens, Scope("", None, None))
    if prompt.media and size > 0:
        narrow = prompt.tokens.tolist()
        store["token_ids"] = list(pairwise(narrow)) if bigram else narrow
        extra_keys: list[list[str | bytes]] = [[] for _ in range(len(tokens) // size + 1)]
        for item in prompt.media:
            for block in item.blocks(size, bigram):
                extra_keys[block].append(item.id)
        store["extra_keys"] = extra_keys
    return prompt.media
