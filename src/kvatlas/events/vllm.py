"""vLLM's KV events: three ZMQ frames, the last a msgpack batch.

Events are maps since vLLM 0.24 and arrays before. The native core first packs their token and hash
arrays into bytes, so no Python integer is made for those.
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
_from_bytes = int.from_bytes  # looking it up costs as much as calling it
_Count = Annotated[int, Meta(ge=0, lt=1 << 32)]


class _Tiers(dict[str | None, Tier]):
    def __missing__(self, medium: str) -> Tier:
        """One that is not known must not pass for the device."""
        return self.get(medium.upper(), Tier.EXTERNAL)


MEDIA = _Tiers(dict.fromkeys([None, "GPU", "DEVICE"], Tier.DEVICE))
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
    """The fields that both shapes have, in the order of the array."""

    block_hashes: bytes
    parent_block_hash: int | bytes | None
    token_ids: bytes | tuple[bytes]
    block_size: _Count
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: _Count | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: _Count | None = None

    # Only a map has these.
    kv_cache_spec_sinks = kv_cache_groups = cast(Any, 0)
    locality = lookahead_token_ids = cache_salt = block_mm_infos = cast(Any, None)

    def event(self, plain: Scope) -> Stored:
        parent = self.parent_block_hash
        if parent is not None:
            parent = parent & _U64 if isinstance(parent, int) else _from_bytes(parent[-8:])

        adapter, salt = self.lora_name, self.cache_salt
        media: list[tuple[int, str | bytes | int]] = []
        if self.extra_keys and any(self.extra_keys):
            keys = read_extra_keys(self.extra_keys, adapter, starts_sequence=parent is None)
            adapter, salt, media = keys.adapter, salt or keys.salt, keys.media
        if self.block_mm_infos and not media:
            for block, info in enumerate(self.block_mm_infos):
                media += [(block, item.mm_hash) for item in info.mm_objects] if info else []
        scope = plain
        if adapter or salt:
            scope = Scope(
                scope.model, Adapter(adapter, None, self.lora_id) if adapter else None, salt
            )

        tokens, bigram, kind = self.token_ids, False, self.kv_cache_spec_kind
        if isinstance(tokens, tuple):
            tokens, bigram = tokens[0], True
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
            # Only vLLM's offloading connector is known to outlast a reset.
            stored.lasting = self.medium in _CONNECTOR_MEDIA and self.group_idx is not None
        if self.lookahead_token_ids and any(self.lookahead_token_ids):
            _add_lookahead(stored, self.lookahead_token_ids)
        return stored


def _add_lookahead(stored: Stored, following: list[list[int] | None]) -> None:
    """With EAGLE-style drafting, each block's hash also covers the tokens after it."""
    if all(len(tokens or ()) == 1 for tokens in following) and not stored.bigram:
        stored.tokens += pack_tokens(following[-1] or ())
        stored.bigram = stored.lookahead = True
    else:
        stored.hidden = "several tokens after them (speculative decoding)"


class _StoredMap(_StoredFields, tag="BlockStored"):
    locality: str | None = None
    lookahead_token_ids: list[list[_Count] | None] | None = None
    # Our own worker's.
    kv_cache_spec_sinks: _Count = 0
    kv_cache_groups: _Count = 0
    # Not vLLM's own, but Dynamo's indexer takes them from other publishers.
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
_UNREAD = _Decoder(_Payload[Raw])
_ONE_MAP = (_Decoder(_TypeOfMap), _Decoder(_Map))
_ONE_ARRAY = (_Decoder(_TypeOfArray), _Decoder(_Array))
# What msgspec says of the nil that packing leaves in place of a bad array.
_UNPACKED = re.compile(r"Expected `bytes[^`]*`, got `\w+`")
_KNOWN_TYPES = {"BlockStored", "BlockRemoved", "AllBlocksCleared"}


class VllmDecoder:
    """Reads the messages of one worker. They do not name its model, so that is given."""

    def __init__(self, model: str) -> None:
        self._plain = Scope(model, None, None)
        self._shape = _MAPS  # the one that fitted last

    @property
    def reads_arrays(self) -> bool:
        """Whether the last event was one."""
        return self._shape is _ARRAYS

    def decode(self, frames: Sequence[bytes]) -> Batch:
        """Raises MalformedError unless every event of a known type can be read."""
        if len(frames) != 3:
            raise MalformedError(f"expected 3 frames (topic, sequence, payload), got {len(frames)}")
        _, seq, payload = frames
        if len(seq) != 8:
            raise MalformedError(f"expected a sequence number of 8 bytes, got {len(seq)}")
        try:
            packed = pack_batch(payload)
            try:
                message, unknown = self._shape.decode(packed), 0
            except msgspec.ValidationError:
                message, unknown = self._parse_each(packed)
            events: list[Event] = message.events
            for position, wire in enumerate(message.events):
                events[position] = wire.event(self._plain)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            why = _UNPACKED.sub("Expected an array of hashes or token ids", str(error))
            raise MalformedError(why) from None
        return Batch(_from_bytes(seq), message.rank, events, unknown, message.timestamp, frames)

    def _parse_each(self, packed: bytes) -> tuple[_Payload[Any], int]:
        """For a batch with events of another shape than the last, or of unknown types."""
        unread = _UNREAD.decode(packed)
        known: list[_Map | _Array] = []
        for raw in unread.events:
            marker = memoryview(raw)[0]
            is_array = marker >> 4 == 9 or marker in (0xDC, 0xDD)
            self._shape = _ARRAYS if is_array else _MAPS
            type_of, decoder = _ONE_ARRAY if is_array else _ONE_MAP
            if type_of.decode(raw).type in _KNOWN_TYPES:
                known.append(decoder.decode(raw))
        return _Payload(unread.timestamp, known, unread.rank), len(unread.events) - len(known)
