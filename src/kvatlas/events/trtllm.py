"""This module decodes TensorRT-LLM's KV events: JSON from `/kv_cache_events`, or vLLM's over ZMQ.

No event states the adapter, and only some state the salt. The adapter and the salt both enter the
hash of a sequence's first block, so the decoder recomputes that hash from what the event states.
If the result differs, the sequence is indexed under the published hash, without adapter or salt.
Only a query that computes the same hash from its own scope can then find the sequence.
"""

from array import array
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from kvatlas.events.model import (
    SLIDING_WINDOW,
    Batch,
    Cleared,
    Event,
    MalformedError,
    Removed,
    Stored,
    Tier,
)
from kvatlas.events.vllm import VllmDecoder
from kvatlas.keys import trtllm
from kvatlas.scope import WIDE_TOKEN, Scope

_U64 = (1 << 64) - 1
_V2_GROUP_OFFSET = 1 << 31
"""V1 identifies a layer group by its window size. V2's group numbers are shifted above those."""
_NO_WINDOW = (1 << 31) - 1
_Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
_Hash = int | Annotated[str, Meta(pattern="^[0-9a-fA-F]{16,}$")]
_Digest = Annotated[str, Meta(pattern="^[0-9a-fA-F]{64}$")]


class _UniqueToken(Struct, gc=False):
    token_id: Annotated[int, Meta(ge=0, lt=1 << 32)] | _Digest
    token_extra_id: int | None = None


class _MediaKey(Struct):
    hash: str
    start_offset: _Count = 0


class _StoredBlock(Struct):
    block_hash: _Hash
    tokens: list[_UniqueToken]
    cache_level: _Count | None = None
    mm_keys: list[_MediaKey] | None = None
    cache_salt: str | None = None


class _LevelChange(Struct):
    old_value: _Count
    new_value: _Count


class _EventData(Struct):
    type: str
    parent_hash: _Hash | None = None
    blocks: list[_StoredBlock] | None = None
    block_hashes: list[_Hash] | None = None
    block_hash: _Hash | None = None
    cache_level: _LevelChange | None = None


class _EventHeader(Struct):
    event_id: Annotated[int, Meta(ge=0)]
    attention_dp_rank: _Count | None = None


class _Envelope(_EventHeader, kw_only=True):
    data: _EventData
    window_size: Annotated[int, Meta(lt=1 << 31)] | None = None
    layer_group_id: _Count | None = None
    num_layer_groups: _Count = 0
    """Only `kvatlas worker` publishes this field."""


_ENVELOPE = msgspec.json.Decoder(_Envelope)
_HEADER = msgspec.json.Decoder(_EventHeader)
_DECODE_ERRORS = (ValueError, OverflowError, msgspec.DecodeError, RecursionError)


def split_events(answer: bytes) -> Iterator[list[bytes]]:
    """Split an answer of `/kv_cache_events` into one three-frame message for each event.

    Raises MalformedError if the answer cannot be read.
    """
    try:
        for event in msgspec.json.decode(answer.removeprefix(b"\xef\xbb\xbf"), type=list[Raw]):
            yield [b"", _HEADER.decode(event).event_id.to_bytes(8), bytes(event)]
    except _DECODE_ERRORS as error:
        raise MalformedError(str(error)) from None


class TrtllmDecoder(VllmDecoder):
    """This decoder reads both of TensorRT-LLM's formats, and checks the scope of each sequence."""

    def decode(self, frames: Sequence[bytes]) -> Batch:
        if len(frames) == 3 and frames[2][:1] == b"{":
            try:
                return self._from_json(_ENVELOPE.decode(frames[2]), frames)
            except _DECODE_ERRORS as error:
                raise MalformedError(str(error)) from None
        batch = super().decode(frames)
        for event in batch.events:
            if type(event) is Stored and event.parent is None and event.labels:
                tokens = memoryview(event.tokens).cast("I")[: event.block_size]
                if not self._confirm_scope(event, tokens, extra_ids=None, media=()):
                    batch.unconfirmed = True
        return batch

    def _from_json(self, wire: _Envelope, frames: Sequence[bytes]) -> Batch:
        data = wire.data
        window = wire.window_size if wire.window_size and wire.window_size > 0 else _NO_WINDOW
        group = window if wire.layer_group_id is None else _V2_GROUP_OFFSET + wire.layer_group_id
        events: list[Event] = []
        rank = wire.attention_dp_rank or 0
        batch = Batch(wire.event_id, rank, events, frames=frames, interleaved=True)

        def add_store(labels: bytes, tier: Tier) -> Stored:
            """Append a store that has no parent and no tokens yet."""
            event = Stored(
                labels=labels,
                parent=None,
                tokens=b"",
                block_size=0,
                bigram=False,
                scope=self._base_scope,
                media=[],
                tier=tier,
                group=group,
                kind=SLIDING_WINDOW,
                hidden=None,
                window=window,
                groups=wire.num_layer_groups,
            )
            events.append(event)
            return event

        if data.type == "created":
            events.append(Cleared())
        elif data.type == "removed" and data.block_hashes is not None:
            # A removal does not name the tier, so it applies to all of them.
            labels = _labels(data.block_hashes)
            events += [Removed(labels, tier, group) for tier in (Tier.DEVICE, Tier.HOST, Tier.DISK)]
        elif data.type == "updated" and data.block_hash is not None:
            move = data.cache_level
            if move is not None and _tier(move.old_value) != _tier(move.new_value):
                labels = _labels([data.block_hash])
                add_store(labels, _tier(move.new_value))
                events.append(Removed(labels, _tier(move.old_value), group))
        elif data.type == "stored" and data.blocks is not None:
            parent = None if data.parent_hash is None else _label(data.parent_hash)
            for (size, tier), run in groupby(data.blocks, _size_and_tier):
                blocks = list(run)
                event = add_store(_labels([block.block_hash for block in blocks]), tier)
                event.parent = parent
                event.block_size = size
                _fill_tokens_and_media(event, blocks)
                if parent is None and not self._confirm_first_block(event, blocks[0]):
                    batch.unconfirmed = True
                parent = _label(blocks[-1].block_hash)
        elif data.type in ("removed", "updated", "stored"):
            raise ValueError(f"an event of the type {data.type} names no blocks")
        else:
            batch.unknown = 1
        return batch

    def _confirm_first_block(self, event: Stored, first: _StoredBlock) -> bool:
        """Call `_confirm_scope` for a JSON event whose block `first` starts a sequence."""
        event.scope = Scope(self._base_scope.model, None, first.cache_salt or None)
        tokens = [
            token.token_id if isinstance(token.token_id, int) else bytes.fromhex(token.token_id)
            for token in first.tokens
        ]
        extra_ids = [(token.token_extra_id or 0) & _U64 for token in first.tokens]
        keys = [(trtllm.media_digest(key.hash), key.start_offset) for key in first.mm_keys or ()]
        return self._confirm_scope(event, tokens, extra_ids if any(extra_ids) else None, keys)

    def _confirm_scope(
        self,
        event: Stored,
        tokens: Sequence[int | bytes],
        extra_ids: Sequence[int] | None,
        media: Sequence[trtllm.MediaKey],
    ) -> bool:
        """Return whether the stated salt, without an adapter, gives the event's first label.

        If it does not, the event loses its salt, and gets that label as a media id instead.
        """
        label = int.from_bytes(event.labels[:8], "little")
        stated = Scope(self._base_scope.model, None, event.scope.salt)
        if label in trtllm.first_labels(tokens, stated, extra_ids, media):
            event.scope = stated
            return True
        event.scope = self._base_scope
        event.media = [*event.media, (0, label)]
        return False


def _fill_tokens_and_media(event: Stored, blocks: list[_StoredBlock]) -> None:
    tokens = array("I")
    media: list[tuple[int, str | bytes | int]] = []
    for number, block in enumerate(blocks):
        # A token id that is a string is the digest of a media item.
        ids = [token.token_id for token in block.tokens]
        tokens.extend(one if isinstance(one, int) else WIDE_TOKEN for one in ids)
        if block.mm_keys:
            media += [(number, key.hash) for key in block.mm_keys]
        else:
            media += [(number, one) for one in ids if isinstance(one, str)]
        if any(token.token_extra_id for token in block.tokens):
            # No query has extra ids, so the block gets its own label as an id and matches none.
            media.append((number, _label(block.block_hash)))
    event.tokens = tokens.tobytes()
    event.media = media


def _size_and_tier(block: _StoredBlock) -> tuple[int, Tier]:
    return len(block.tokens), _tier(block.cache_level)


def _tier(level: int | None) -> Tier:
    return Tier(min(level or 0, Tier.DISK))


def _label(block_hash: int | str) -> int:
    return block_hash & _U64 if isinstance(block_hash, int) else int(block_hash[:16], 16)


def _labels(hashes: Sequence[int | str]) -> bytes:
    return array("Q", map(_label, hashes)).tobytes()
