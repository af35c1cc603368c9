"""Writing our cache's events as TensorRT-LLM's JSON, with its hashes."""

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
from kvatlas.scope import Scope

HashAlgorithm = Literal["v1_block_key", "v2_sha256", "v2_sha256_64"]
ALGORITHMS: tuple[HashAlgorithm, ...] = get_args(HashAlgorithm)
_NO_WINDOW = (1 << 31) - 1
_PRIORITY = 35
_Json = dict[str, Any]


@dataclass(slots=True)
class _Block:
    key: int | bytes
    parent: int | bytes | None
    copies: Counter[tuple[int, Tier]] = field(default_factory=Counter)

    def level(self, group: int) -> Tier | None:
        return min((tier for one, tier in self.copies if one == group), default=None)


class TrtllmEvents:
    """Give it every event of one cache, in order. A block is one of the cache's match units.

    `salt_id` turns a salt into the id that is hashed; the default is what TensorRT-LLM's router
    uses with that algorithm. An adapter without an `engine_id` counts by a hash of its name.
    """

    def __init__(
        self,
        hash_algo: HashAlgorithm = "v1_block_key",
        *,
        salt_id: trtllm.SaltIds | Callable[[str], int] | None = None,
    ) -> None:
        if hash_algo not in ALGORITHMS:
            raise ValueError(f"hash_algo must be one of {', '.join(ALGORITHMS)}, not {hash_algo!r}")
        self.hash_algo, self._v1 = hash_algo, hash_algo == "v1_block_key"
        self._salt_id = salt_id or ("blake3" if self._v1 else "sha256")
        self._blocks: dict[int, _Block] = {}  # by the cache's label
        self._groups: dict[int, _Json] = {}
        self._next = 0

    def created(self, blocks_per_level: Iterable[int]) -> _Json:
        """The event with which an engine begins."""
        return self._event(
            0, {"type": "created", "num_blocks_per_cache_level": [*blocks_per_level]}
        )

    def convert(self, events: Iterable[Event]) -> list[_Json]:
        """Each result is ready for `json.dumps`."""
        converted: list[_Json] = []
        for event in events:
            if isinstance(event, Stored):
                converted += self._stored(event)
            elif isinstance(event, Removed):
                converted += self._removed(event)
            else:  # it has no event for that
                for group in self._groups:
                    held = [one for one in self._blocks.values() if one.level(group) is not None]
                    converted += self._gone(group, held[::-1])
                self._blocks.clear()
        return converted

    def _stored(self, event: Stored) -> Iterator[_Json]:
        if event.kind == TOKENS_ONLY:
            raise ValueError("TensorRT-LLM's events need a model with full attention")
        window = {FULL_ATTENTION: _NO_WINDOW, MAMBA: 2}.get(event.kind, event.window)
        # It cannot say that a window has sinks, so such a group claims to need all its blocks.
        self._groups[event.group] = {"window_size": _NO_WINDOW if event.sinks else window}
        if event.groups > 1:
            self._groups[event.group] |= {
                "layer_group_id": event.group,
                "num_layer_groups": event.groups,
            }
        known = None if event.parent is None else self._blocks.get(event.parent)
        parent, run = known.key if known else None, list[_Json]()
        for number, label in enumerate(array("Q", event.labels)):
            size, (start, media) = event.block_size, event.placed or (0, ())
            tokens = array("I", event.tokens[4 * number * size : 4 * (number + 1) * size])
            start += number * size
            hashed = tokens if self._v1 else trtllm.with_digests(tokens, media, start)
            keys = trtllm.media_keys(media, start, start + size)
            if label not in self._blocks:
                self._blocks[label] = _Block(self._key(event.scope, parent, hashed, keys), parent)
            block = self._blocks[label]
            before, parent = block.level(event.group), block.key
            block.copies[event.group, event.tier] += 1
            if before is not None:
                run = []
                yield from self._moved(event.group, block, before)
                continue
            if not run:
                above = None if block.parent is None else self._published(block.parent)
                yield self._event(
                    event.group, {"type": "stored", "parent_hash": above, "blocks": run}
                )
            run.append(self._describe(event, block, hashed, keys))

    def _describe(
        self, event: Stored, block: _Block, tokens: Any, keys: list[trtllm.MediaKey]
    ) -> _Json:
        ids = (token.hex() if isinstance(token, bytes) else token for token in tokens)
        return {
            "type": "stored_block",
            "block_hash": self._published(block.key),
            "tokens": [
                {"type": "unique_token", "token_id": one, "token_extra_id": 0} for one in ids
            ],
            "cache_salt": event.scope.salt,
            "cache_level": int(event.tier),
            "priority": _PRIORITY,
            "mm_keys": [{"type": "mm_key", "hash": h.hex(), "start_offset": at} for h, at in keys],
        }

    def _removed(self, event: Removed) -> Iterator[_Json]:
        gone = []
        for label in array("Q", event.labels):
            block = self._blocks[label]
            before = block.level(event.group)
            block.copies -= Counter([(event.group, event.tier)])
            if block.level(event.group) is None:
                gone.append(block)
            else:
                yield from self._moved(event.group, block, before)
            if not block.copies:
                del self._blocks[label]
        yield from self._gone(event.group, gone)

    def _gone(self, group: int, blocks: list[_Block]) -> Iterator[_Json]:
        if blocks:
            hashes = [self._published(block.key) for block in blocks]
            yield self._event(group, {"type": "removed", "block_hashes": hashes})

    def _moved(self, group: int, block: _Block, before: Tier | None) -> Iterator[_Json]:
        if (level := block.level(group)) != before:
            change = {
                "type": "event_diff",
                "old_value": int(before or 0),
                "new_value": int(level or 0),
            }
            data = {
                "block_hash": self._published(block.key),
                "cache_level": change,
                "priority": None,
            }
            yield self._event(group, {"type": "updated", **data})

    def _key(
        self, scope: Scope, parent: Any, tokens: Any, media: list[trtllm.MediaKey]
    ) -> int | bytes:
        adapter, salt, derive = None, None, self._salt_id
        if scope.adapter is not None:
            adapter = scope.adapter.engine_id
            adapter = (
                adapter_id(scope.adapter.name) >> 1 if adapter is None else adapter % (1 << 64)
            )
        if scope.salt is not None and parent is None:
            salt = derive(scope.salt) if callable(derive) else trtllm.salt_id(scope.salt, derive)
        if self._v1:
            return trtllm.v1_block(tokens, parent or 0, adapter, salt, None, media)
        return trtllm.v2_block(tokens, parent or trtllm.v2_root(adapter, salt))

    def _published(self, key: int | bytes) -> int | str:
        if isinstance(key, int):
            return key
        return key.hex() if self.hash_algo == "v2_sha256" else int.from_bytes(key[:8])

    def _event(self, group: int, data: _Json) -> _Json:
        self._next += 1
        where = self._groups.get(group, {"window_size": _NO_WINDOW})
        return {"event_id": self._next - 1, "data": data, **where, "hash_algo": self.hash_algo}
