"""This module decodes vLLM's KV events.

A message has three ZMQ frames: a topic, a sequence number, and a batch in msgpack. An event is a
map since vLLM 0.24, and an array in earlier versions. The native core first packs the arrays of
tokens and hashes into bytes, so that no Python integer is made for them.
"""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Generic, TypeVar, cast

import msgspec
from msgspec import Meta, Raw, Struct

from kvatlas._native import pack_batch, pack_tokens
from kvatlas.events.model import (
    FULL_ATTENTION,
    SLIDING_WINDOW,
    Batch,
    Cleared,
    Event,
    MalformedError,
    Removed,
    Stored,
    Tier,
)
from kvatlas.events.vllm_keys import read_extra_keys
from kvatlas.scope import Adapter, Scope

_U64 = (1 << 64) - 1
_from_bytes = int.from_bytes  # The attribute lookup would cost as much as the call.
_Count = Annotated[int, Meta(ge=0, lt=1 << 32)]


class _TiersByMedium(dict[str | None, Tier]):
    def __missing__(self, medium: str) -> Tier:
        """Ignore case, and treat an unknown medium as external so that it is no device hit."""
        return self.get(medium.upper(), Tier.EXTERNAL)


MEDIA = _TiersByMedium(dict.fromkeys([None, "GPU", "DEVICE"], Tier.DEVICE))
MEDIA.update(dict.fromkeys(["CPU", "CPU_PINNED", "CPU_TIER1"], Tier.HOST))
MEDIA.update(dict.fromkeys(["CPU_TIER2", "DISK", "NVME", "STORAGE"], Tier.DISK))
MEDIA.update(dict.fromkeys(["EXTERNAL", "NETWORK", "REMOTE", "SHARED"], Tier.EXTERNAL))
_KINDS = dict.fromkeys(
    [None, FULL_ATTENTION, "mla_attention", "sink_full_attention"], FULL_ATTENTION
)
_KINDS["sliding_window_mla"] = SLIDING_WINDOW
_CONNECTOR_MEDIA = ("CPU", "STORAGE")


class _MediaObject(Struct):
    mm_hash: int


class _MediaInfo(Struct):
    mm_objects: list[_MediaObject]


class _StoredFields(Struct, gc=False):
    """These fields of `BlockStored` exist in both encodings, and have the order of the array."""

    block_hashes: bytes
    parent_block_hash: int | bytes | None
    token_ids: bytes | tuple[bytes]
    """The native core wraps the packed tokens in an array if they arrived as bigram pairs."""
    block_size: _Count
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: _Count | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: _Count | None = None

    # Only the map encoding has these fields. For an array, they are constants of the class.
    kv_cache_spec_sinks = kv_cache_groups = cast(Any, 0)
    locality = lookahead_token_ids = cache_salt = block_mm_infos = cast(Any, None)

    def event(self, base_scope: Scope) -> Stored:
        """Convert the event. `base_scope` is the worker's model without an adapter or a salt.

        This runs for every store, so it avoids helper calls and keyword arguments.
        """
        parent = self.parent_block_hash
        if parent is not None:
            parent = parent & _U64 if isinstance(parent, int) else _from_bytes(parent[-8:])

        adapter = self.lora_name
        salt = self.cache_salt
        media: list[tuple[int, str | bytes | int]] = []
        if self.extra_keys and any(self.extra_keys):
            keys = read_extra_keys(self.extra_keys, adapter, starts_sequence=parent is None)
            adapter = keys.adapter
            salt = salt or keys.salt
            media = keys.media
        if self.block_mm_infos and not media:
            for block, info in enumerate(self.block_mm_infos):
                if info:
                    media += [(block, item.mm_hash) for item in info.mm_objects]
        scope = base_scope
        if adapter or salt:
            lora = Adapter(adapter, None, self.lora_id) if adapter else None
            scope = Scope(scope.model, lora, salt)

        tokens = self.token_ids
        bigram = False
        if isinstance(tokens, tuple):
            tokens = tokens[0]
            bigram = True
        kind = self.kv_cache_spec_kind
        stored = Stored(
            self.block_hashes,
            parent,
            tokens,
            self.block_size,
            bigram,
            scope,
            media,
            MEDIA[self.medium] if self.locality != "REMOTE" else Tier.EXTERNAL,
            self.group_idx or 0,
            _KINDS.get(kind, kind),  # type: ignore[arg-type]
            "the adapter's name (vLLM before 0.14)" if self.lora_id and not adapter else None,
            self.kv_cache_spec_sliding_window,
            self.kv_cache_spec_sinks,
        )
        if self.kv_cache_groups:
            stored.groups = self.kv_cache_groups
        elif stored.tier:
            # Only vLLM's offloading connector is known to survive a cache reset.
            stored.lasting = self.medium in _CONNECTOR_MEDIA and self.group_idx is not None
        if self.lookahead_token_ids and any(self.lookahead_token_ids):
            _add_lookahead(stored, self.lookahead_token_ids)
        return stored


def _add_lookahead(stored: Stored, following: list[list[int] | None]) -> None:
    """Record that each block's hash also covers the following tokens, as with EAGLE drafting.

    The index can follow exactly one such token. Otherwise the blocks are marked as hidden.
    """
    if all(len(tokens or ()) == 1 for tokens in following) and not stored.bigram:
        stored.tokens += pack_tokens(following[-1] or ())
        stored.bigram = True
        stored.lookahead = True
    else:
        stored.hidden = "several tokens after them (speculative decoding)"


class _StoredMap(_StoredFields, tag="BlockStored"):
    locality: str | None = None
    lookahead_token_ids: list[list[_Count] | None] | None = None
    # Only `kvatlas worker` publishes the next two fields.
    kv_cache_spec_sinks: _Count = 0
    kv_cache_groups: _Count = 0
    # vLLM does not publish the next two fields, but Dynamo's indexer accepts them from others.
    cache_salt: str | None = None
    block_mm_infos: list[_MediaInfo | None] | None = None


class _StoredArray(_StoredFields, tag="BlockStored", array_like=True):
    pass


class _RemovedFields(Struct, gc=False):
    block_hashes: bytes
    medium: str | None = None
    group_idx: _Count | None = None

    locality = cast(Any, None)

    def event(self, _: Scope) -> Removed:
        tier = MEDIA[self.medium] if self.locality != "REMOTE" else Tier.EXTERNAL
        return Removed(self.block_hashes, tier, self.group_idx or 0)


class _RemovedMap(_RemovedFields, tag="BlockRemoved"):
    locality: str | None = None


class _RemovedArray(_RemovedFields, tag="BlockRemoved", array_like=True):
    pass


class _ClearedMap(Struct, tag="AllBlocksCleared"):
    def event(self, _: Scope) -> Cleared:
        return Cleared()


class _ClearedArray(_ClearedMap, tag="AllBlocksCleared", array_like=True):
    pass


class _TypeOfMap(Struct):
    type: str


class _TypeOfArray(Struct, array_like=True):
    type: str


_Map = _StoredMap | _RemovedMap | _ClearedMap
_Array = _StoredArray | _RemovedArray | _ClearedArray
_E = TypeVar("_E")


class _Payload(Struct, Generic[_E], array_like=True):
    timestamp: float
    events: list[_E]
    rank: _Count | None = None


_Decoder = msgspec.msgpack.Decoder
_MAPS: _Decoder[_Payload[Any]] = _Decoder(_Payload[_Map])
_ARRAYS: _Decoder[_Payload[Any]] = _Decoder(_Payload[_Array])
_RAW_EVENTS = _Decoder(_Payload[Raw])
_ONE_MAP = (_Decoder(_TypeOfMap), _Decoder(_Map))
_ONE_ARRAY = (_Decoder(_TypeOfArray), _Decoder(_Array))
# The native core replaces an invalid array with nil. This is msgspec's error for that nil.
_BAD_ARRAY_ERROR = re.compile(r"Expected `bytes[^`]*`, got `\w+`")
_KNOWN_TYPES = {"BlockStored", "BlockRemoved", "AllBlocksCleared"}


class VllmDecoder:
    """A decoder reads one worker's messages. It is given the model, which they do not name."""

    def __init__(self, model: str) -> None:
        self._base_scope = Scope(model, None, None)
        self._batch_decoder = _MAPS
        """This decoder fits the encoding of the latest event, so it is tried first."""

    @property
    def reads_arrays(self) -> bool:
        """Return whether the latest event was encoded as an array."""
        return self._batch_decoder is _ARRAYS

    def decode(self, frames: Sequence[bytes]) -> Batch:
        """Decode one message. Raises MalformedError if an event of a known type cannot be read."""
        if len(frames) != 3:
            raise MalformedError(f"expected 3 frames (topic, sequence, payload), got {len(frames)}")
        _, seq, payload = frames
        if len(seq) != 8:
            raise MalformedError(f"expected a sequence number of 8 bytes, got {len(seq)}")
        try:
            packed = pack_batch(payload)
            try:
                message = self._batch_decoder.decode(packed)
                unknown = 0
            except msgspec.ValidationError:
                message, unknown = self._parse_each(packed)
            # The events are converted in place, which saves a list for each batch.
            events: list[Event] = message.events
            for position, wire in enumerate(message.events):
                events[position] = wire.event(self._base_scope)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            reason = _BAD_ARRAY_ERROR.sub("Expected an array of hashes or token ids", str(error))
            raise MalformedError(reason) from None
        return Batch(_from_bytes(seq), message.rank, events, unknown, message.timestamp, frames)

    def _parse_each(self, packed: bytes) -> tuple[_Payload[Any], int]:
        """Decode a batch event by event, and also return the number of events of unknown types.

        This slow path is for a batch that has unknown types, or whose encoding has changed.
        """
        raw_batch = _RAW_EVENTS.decode(packed)
        known: list[_Map | _Array] = []
        for raw in raw_batch.events:
            marker = memoryview(raw)[0]
            # These markers start msgpack's fixarray, array 16 and array 32.
            is_array = marker >> 4 == 9 or marker in (0xDC, 0xDD)
            self._batch_decoder = _ARRAYS if is_array else _MAPS
            type_of, decoder = _ONE_ARRAY if is_array else _ONE_MAP
            if type_of.decode(raw).type in _KNOWN_TYPES:
                known.append(decoder.decode(raw))
        unknown = len(raw_batch.events) - len(known)
        return _Payload(raw_batch.timestamp, known, raw_batch.rank), unknown
