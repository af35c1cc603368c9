"""TensorRT-LLM's KV events: JSON from `/kv_cache_events`, or vLLM's shape over ZMQ.

Neither states the adapter, and only some state the salt. Both enter the hash of a sequence's first
block, so that hash is recomputed here. If it does not come out, the sequence is filed under that
very hash and no scope: only a query that recomputes it from its own scope can then find it.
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
_LAYER_GROUPS = 1 << 31
"""V1 names a group by its window, and V2 by a number, to which this is added."""
_NO_WINDOW = (1 << 31) - 1
_Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
_Hash = int | Annotated[str, Meta(pattern="^[0-9a-fA-F]{16,}$")]
_Digest = Annotated[str, Meta(pattern="^[0-9a-fA-F]{64}$")]


class _Token(Struct, gc=False):
    token_id: Annotated[int, Meta(ge=0, lt=1 << 32)] | _Digest
    token_extra_id: int | None = None


class _MediaKey(Struct):
    hash: str
    start_offset: _Count = 0


class _Block(Struct):
    block_hash: _Hash
    tokens: list[_Token]
    cache_level: _Count | None = None
    mm_keys: list[_MediaKey] | None = None
    cache_salt: str | None = None


class _Change(Struct):
    old_value: _Count
    new_value: _Count


class _Data(Struct):
    type: str
    parent_hash: _Hash | None = None
    blocks: list[_Block] | None = None
    block_hashes: list[_Hash] | None = None
    block_hash: _Hash | None = None
    cache_level: _Change | None = None


class _Place(Struct):
    event_id: Annotated[int, Meta(ge=0)]
    attention_dp_rank: _Count | None = None


class _Envelope(_Place, kw_only=True):
    data: _Data
    window_size: Annotated[int, Meta(lt=1 << 31)] | None = None
    layer_group_id: _Count | None = None
    num_layer_groups: _Count = 0  # our own worker's


_ENVELOPE, _PLACE = msgspec.json.Decoder(_Envelope), msgspec.json.Decoder(_Place)
_UNREADABLE = (ValueError, OverflowError, msgspec.DecodeError, RecursionError)


def split_events(answer: bytes) -> Iterator[list[bytes]]:
    """An answer of `/kv_cache_events` as messages, one for each event. Raises MalformedError."""
    try:
        for event in msgspec.json.decode(answer.removeprefix(b"\xef\xbb\xbf"), type=list[Raw]):
            yield [b"", _PLACE.decode(event).event_id.to_bytes(8), bytes(event)]
    except _UNREADABLE as error:
        raise MalformedError(str(error)) from None


class TrtllmDecoder(VllmDecoder):
    def decode(self, frames: Sequence[bytes]) -> Batch:
        if len(frames) == 3 and frames[2][:1] == b"{":
            try:
                return self._from_json(_ENVELOPE.decode(frames[2]), frames)
            except _UNREADABLE as error:
                raise MalformedError(str(error)) from None
        batch = super().decode(frames)
        for event in batch.events:
            if type(event) is Stored and event.parent is None and event.labels:
                tokens = memoryview(event.tokens).cast("I")[: event.block_size]
                batch.unconfirmed |= not self._confirm(event, tokens, None, ())
        return batch

    def _from_json(self, wire: _Envelope, frames: Sequence[bytes]) -> Batch:
        data, window = wire.data, max(wire.window_size or 0, 0) or _NO_WINDOW
        group = window if wire.layer_group_id is None else _LAYER_GROUPS + wire.layer_group_id
        events: list[Event] = []
        batch = Batch(
            wire.event_id, wire.attention_dp_rank or 0, events, frames=frames, interleaved=True
        )

        def stored(labels: bytes, tier: Tier) -> Stored:
            kind = (group, SLIDING_WINDOW, None, window)
            event = Stored(labels, None, b"", 0, False, self._plain, [], tier, *kind)
            event.groups = wire.num_layer_groups
            events.append(event)
            return event

        if data.type == "created":
            events.append(Cleared())
        elif data.type == "removed" and data.block_hashes is not None:
            labels = _labels(data.block_hashes)
            events += [Removed(labels, tier, group) for tier in (Tier.DEVICE, Tier.HOST, Tier.DISK)]
        elif data.type == "updated" and data.block_hash is not None:
            move, labels = data.cache_level, _labels([data.block_hash])
            if move is not None and _tier(move.old_value) != _tier(move.new_value):
                stored(labels, _tier(move.new_value))
                events.append(Removed(labels, _tier(move.old_value), group))
        elif data.type == "stored" and data.blocks is not None:
            parent = None if data.parent_hash is None else _label(data.parent_hash)
            for (size, tier), run in groupby(
                data.blocks, lambda b: (len(b.tokens), _tier(b.cache_level))
            ):
                blocks = list(run)
                event = stored(_labels([block.block_hash for block in blocks]), tier)
                event.parent, event.block_size = parent, size
                batch.unconfirmed |= not self._fill(event, blocks)
                parent = _label(blocks[-1].block_hash)
        elif data.type in ("removed", "updated", "stored"):
            raise ValueError(f"an event of the type {data.type} names no blocks")
        else:
            batch.unknown = 1
        return batch

    def _fill(self, event: Stored, blocks: list[_Block]) -> bool:
        """Returns False if it starts a sequence whose scope is not confirmed."""
        tokens, media = array("I"), list[tuple[int, str | bytes | int]]()
        for number, block in enumerate(blocks):
            ids = [token.token_id for token in block.tokens]
            tokens.extend(one if isinstance(one, int) else WIDE_TOKEN for one in ids)
            named = [key.hash for key in block.mm_keys or ()]
            media += [
                (number, one) for one in named or [one for one in ids if isinstance(one, str)]
            ]
            if any(token.token_extra_id for token in block.tokens):  # no query has such ids
                media.append((number, _label(block.block_hash)))
        event.tokens, event.media = tokens.tobytes(), media
        if event.parent is not None:
            return True
        first = blocks[0]
        event.scope = Scope(self._plain.model, None, first.cache_salt or None)
        extra_ids = [(token.token_extra_id or 0) & _U64 for token in first.tokens]
        hashed = [
            t.token_id if isinstance(t.token_id, int) else bytes.fromhex(t.token_id)
            for t in first.tokens
        ]
        keys = [(trtllm.media_digest(key.hash), key.start_offset) for key in first.mm_keys or ()]
        return self._confirm(event, hashed, extra_ids if any(extra_ids) else None, keys)

    def _confirm(
        self,
        event: Stored,
        tokens: Sequence[int | bytes],
        extra_ids: Sequence[int] | None,
        media: Sequence[trtllm.MediaKey],
    ) -> bool:
        label = int.from_bytes(event.labels[:8], "little")
        stated = Scope(self._plain.model, None, event.scope.salt)
        confirmed = label in trtllm.first_labels(tokens, stated, extra_ids, media)
        event.scope = stated if confirmed else self._plain
        if not confirmed:
            event.media = [*event.media, (0, label)]
        return confirmed


def _tier(level: int | None) -> Tier:
    return Tier(min(level or 0, Tier.DISK))


def _label(block_hash: int | str) -> int:
    return block_hash & _U64 if isinstance(block_hash, int) else int(block_hash[:16], 16)


def _labels(hashes: Sequence[int | str]) -> bytes:
    return array("Q", map(_label, hashes)).tobytes()
