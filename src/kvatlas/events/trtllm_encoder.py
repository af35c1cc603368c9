"""This module converts the events of `kvatlas.cache` to TensorRT-LLM's JSON and block hashes."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from kvatlas.events.model import (
    FULL_ATTENTION,
    MAMBA,
    TOKENS_ONLY,
    Event,
    Removed,
    Stored,
    Tier,
)
from kvatlas.keys import trtllm
from kvatlas.keys.dynamo import adapter_id
from kvatlas.scope import Adapter, Scope

HashAlgorithm = Literal["v1_block_key", "v2_sha256", "v2_sha256_64"]
ALGORITHMS: tuple[HashAlgorithm, ...] = get_args(HashAlgorithm)
_NO_WINDOW = (1 << 31) - 1
_PRIORITY = 35
_Json = dict[str, Any]


@dataclass(slots=True)
class _PublishedBlock:
    """This holds a block's TensorRT-LLM hash, and counts its copies by layer group and tier."""

    key: int | bytes
    parent: int | bytes | None
    copies: Counter[tuple[int, Tier]] = field(default_factory=Counter)

    def fastest_tier(self, group: int) -> Tier | None:
        return min((tier for holder, tier in self.copies if holder == group), default=None)


class TrtllmEvents:
    """This converter turns the events of one cache into TensorRT-LLM's events.

    It must be given every event of that cache, in order. Each match unit becomes one block.

    `salt_id` turns a salt into the id that is hashed. The default is what TensorRT-LLM's router
    uses with `hash_algo`. An adapter without an `engine_id` is identified by a hash of its name.
    """

    def __init__(
        self,
        hash_algo: HashAlgorithm = "v1_block_key",
        *,
        salt_id: trtllm.SaltIds | Callable[[str], int] | None = None,
    ) -> None:
        if hash_algo not in ALGORITHMS:
            raise ValueError(f"hash_algo must be one of {', '.join(ALGORITHMS)}, not {hash_algo!r}")
        self.hash_algo = hash_algo
        self._v1 = hash_algo == "v1_block_key"
        self._salt_id = salt_id or ("blake3" if self._v1 else "sha256")
        self._blocks: dict[int, _PublishedBlock] = {}
        """The keys are the labels in the cache's own events."""
        self._group_fields: dict[int, _Json] = {}
        self._next_event_id = 0

    def created(self, blocks_per_level: Iterable[int]) -> _Json:
        """Return the "created" event, which an engine publishes first."""
        data = {"type": "created", "num_blocks_per_cache_level": [*blocks_per_level]}
        return self._event(0, data)

    def convert(self, events: Iterable[Event]) -> list[_Json]:
        """Return TensorRT-LLM's events for these events, as values that `json.dumps` accepts."""
        converted: list[_Json] = []
        for event in events:
            if isinstance(event, Stored):
                converted += self._stored(event)
            elif isinstance(event, Removed):
                converted += self._removed(event)
            else:
                converted += self._cleared()
        return converted

    def _cleared(self) -> Iterator[_Json]:
        """Remove every block, children first, since TensorRT-LLM has no event for a cache reset."""
        for group in self._group_fields:
            newest_first = reversed(self._blocks.values())
            held = [block for block in newest_first if block.fastest_tier(group) is not None]
            yield from self._removal(group, held)
        self._blocks.clear()

    def _stored(self, event: Stored) -> Iterator[_Json]:
        if event.kind == TOKENS_ONLY:
            raise ValueError("TensorRT-LLM's events need a model with full attention")
        self._group_fields[event.group] = _describe_group(event)
        parent_block = None if event.parent is None else self._blocks.get(event.parent)
        parent = parent_block.key if parent_block else None
        size = event.block_size
        first_position, media = event.placed or (0, ())
        # This is the `blocks` list of the latest "stored" event. It grows after the event is
        # yielded, for as long as the blocks are new.
        run: list[_Json] = []
        for number, label in enumerate(array("Q", event.labels)):
            tokens = array("I", event.tokens[4 * number * size : 4 * (number + 1) * size])
            start = first_position + number * size
            hashed = tokens if self._v1 else trtllm.with_digests(tokens, media, start)
            keys = trtllm.media_keys(media, start, start + size)
            if label not in self._blocks:
                key = self._block_key(event.scope, parent, hashed, keys)
                self._blocks[label] = _PublishedBlock(key, parent)
            block = self._blocks[label]
            parent = block.key
            before = block.fastest_tier(event.group)
            block.copies[event.group, event.tier] += 1
            if before is not None:
                run = []
                yield from self._tier_change(event.group, block, before)
                continue
            if not run:
                parent_hash = None if block.parent is None else self._wire_hash(block.parent)
                data = {"type": "stored", "parent_hash": parent_hash, "blocks": run}
                yield self._event(event.group, data)
            run.append(self._describe_block(event, block, hashed, keys))

    def _describe_block(
        self, event: Stored, block: _PublishedBlock, tokens: Any, keys: list[trtllm.MediaKey]
    ) -> _Json:
        ids = (token.hex() if isinstance(token, bytes) else token for token in tokens)
        return {
            "type": "stored_block",
            "block_hash": self._wire_hash(block.key),
            "tokens": [
                {"type": "unique_token", "token_id": one, "token_extra_id": 0} for one in ids
            ],
            "cache_salt": event.scope.salt,
            "cache_level": int(event.tier),
            "priority": _PRIORITY,
            "mm_keys": [
                {"type": "mm_key", "hash": digest.hex(), "start_offset": offset}
                for digest, offset in keys
            ],
        }

    def _removed(self, event: Removed) -> Iterator[_Json]:
        gone = []
        for label in array("Q", event.labels):
            block = self._blocks[label]
            before = block.fastest_tier(event.group)
            block.copies -= Counter([(event.group, event.tier)])
            if block.fastest_tier(event.group) is None:
                gone.append(block)
            else:
                yield from self._tier_change(event.group, block, before)
            if not block.copies:
                del self._blocks[label]
        yield from self._removal(event.group, gone)

    def _removal(self, group: int, blocks: list[_PublishedBlock]) -> Iterator[_Json]:
        if blocks:
            hashes = [self._wire_hash(block.key) for block in blocks]
            yield self._event(group, {"type": "removed", "block_hashes": hashes})

    def _tier_change(
        self, group: int, block: _PublishedBlock, before: Tier | None
    ) -> Iterator[_Json]:
        """Yield an "updated" event if the block's fastest tier is no longer `before`."""
        after = block.fastest_tier(group)
        if after == before:
            return
        change = {"type": "event_diff", "old_value": int(before or 0), "new_value": int(after or 0)}
        data = {
            "type": "updated",
            "block_hash": self._wire_hash(block.key),
            "cache_level": change,
            "priority": None,
        }
        yield self._event(group, data)

    def _block_key(
        self, scope: Scope, parent: Any, tokens: Any, media: list[trtllm.MediaKey]
    ) -> int | bytes:
        adapter = None if scope.adapter is None else _adapter_number(scope.adapter)
        salt = None
        if scope.salt is not None and parent is None:
            if callable(self._salt_id):
                salt = self._salt_id(scope.salt)
            else:
                salt = trtllm.salt_id(scope.salt, self._salt_id)
        if self._v1:
            return trtllm.v1_block(tokens, parent or 0, adapter, salt, None, media)
        return trtllm.v2_block(tokens, parent or trtllm.v2_root(adapter, salt))

    def _wire_hash(self, key: int | bytes) -> int | str:
        if isinstance(key, int):
            return key
        return key.hex() if self.hash_algo == "v2_sha256" else int.from_bytes(key[:8])

    def _event(self, group: int, data: _Json) -> _Json:
        event_id = self._next_event_id
        self._next_event_id += 1
        group_fields = self._group_fields.get(group, {"window_size": _NO_WINDOW})
        return {"event_id": event_id, "data": data, **group_fields, "hash_algo": self.hash_algo}


def _describe_group(event: Stored) -> _Json:
    """Return the fields with which TensorRT-LLM identifies the layer group of a store."""
    window = event.window
    if event.kind == FULL_ATTENTION or event.sinks:
        # The format cannot describe sinks, so a window with sinks claims to need all its blocks.
        window = _NO_WINDOW
    elif event.kind == MAMBA:
        window = 2  # A state needs only the block at which it was saved, as this window does.
    fields: _Json = {"window_size": window}
    if event.groups > 1:
        fields["layer_group_id"] = event.group
        fields["num_layer_groups"] = event.groups
    return fields


def _adapter_number(adapter: Adapter) -> int:
    if adapter.engine_id is None:
        return adapter_id(adapter.name) >> 1
    return adapter.engine_id % (1 << 64)
