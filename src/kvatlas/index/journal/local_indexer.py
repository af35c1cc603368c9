"""A journal inside an engine: a drop-in for DeepInfra's `kv_local_indexer` wheel."""

import operator
import threading
from collections.abc import Iterable, Sequence

from kvatlas._native import Table, pack_tokens
from kvatlas.events.dynamo import TIER_NAMES
from kvatlas.events.model import (
    FULL_ATTENTION,
    Cleared,
    Hashed,
    Layers,
    Removed,
    Run,
    Tier,
    Watermark,
)
from kvatlas.events.vllm import MEDIA
from kvatlas.index.event_applier import EventApplier
from kvatlas.index.journal.journal import DEFAULT_EVENTS, Dump, Entry, Journal
from kvatlas.index.rank import Rank
from kvatlas.index.worker_index import MAX_RANKS
from kvatlas.keys.dynamo import (
    MAX_BLOCK_SIZE,
    BlockSpec,
    SaltScheme,
    block_chain,
    extra_id,
    pack_hashes,
)
from kvatlas.scope import Adapter, Scope

_TIERS = (
    {name.upper(): tier for tier, name in TIER_NAMES.items()} | {"HOST": Tier.HOST} | dict(MEDIA)
)
_SCHEME = SaltScheme.DEEPINFRA


def cache_salt_extra_hash(salt: str) -> int:
    """A salt's id, to go into the `block_extras` of a sequence's first block."""
    if not isinstance(salt, str):
        raise TypeError(f"a salt must be a string, not {type(salt).__name__}")
    return extra_id(salt)


class LocalIndexer:
    """Keeps what an engine has stored, and its newest events, to answer `/kv_recover`.

    `seq` is the number of the ZMQ message that carries the event. Any thread may call any method.
    Bad arguments raise ValueError or TypeError, and change nothing.
    """

    def __init__(
        self, worker_id: int, kv_block_size: int, max_buffer_size: int = DEFAULT_EVENTS
    ) -> None:
        if not 0 < operator.index(kv_block_size) <= MAX_BLOCK_SIZE:
            # The wheel's error, which an engine may be catching.
            raise RuntimeError(
                f"kv_block_size must be from 1 to {MAX_BLOCK_SIZE}, not {kv_block_size}"
            )
        self._block_size = operator.index(kv_block_size)
        capacity = _unsigned("max_buffer_size", max_buffer_size)
        self._journal = Journal(_unsigned("worker_id", worker_id), _SCHEME, capacity)
        self._filer = EventApplier(Table(), _SCHEME, "", self._block_size, lambda _: None)
        self._ranks: dict[int, Rank] = {}
        self._lock = threading.Lock()

    def apply_stored(
        self,
        seq: int,
        token_ids: Iterable[int],
        block_hashes: Iterable[int],
        parent_hash: int | None = None,
        dp_rank: int = 0,
        lora_name: str | None = None,
        is_eagle: bool | None = None,
        block_extras: Sequence[Iterable[int] | None] | None = None,
        *,
        storage_tier: str | None = None,
        group_idx: int = 0,
        kv_cache_spec_kind: str = FULL_ATTENTION,
        kv_cache_spec_sliding_window: int | None = None,
    ) -> None:
        """`block_extras` has each block's image ids, and in the first block the salt's id."""
        labels, tokens, size = pack_hashes(block_hashes), pack_tokens(token_ids), self._block_size
        count, bigram = len(labels) // 8, bool(is_eagle)
        if len(tokens) // 4 != (needed := count * size + (bigram and count > 0)):
            raise ValueError(
                f"{count} blocks of {size} need {needed} tokens, not {len(tokens) // 4}"
            )
        if block_extras is not None and len(block_extras) != count:
            raise ValueError(f"block_extras needs {count} entries, not {len(block_extras)}")
        extras = [
            (block, _unsigned("each id in block_extras", identity))
            for block, ids in enumerate(block_extras or ())
            for identity in (() if ids is None else ids)
        ]
        scope = Scope("", None if lora_name is None else Adapter(lora_name), None)
        chain, _ = block_chain(tokens, scope, extras, BlockSpec(size, bigram), _SCHEME, None)
        parent = (
            None if parent_hash is None else int.from_bytes(pack_hashes([parent_hash]), "little")
        )
        window = kv_cache_spec_sliding_window and _unsigned(
            "a window", kv_cache_spec_sliding_window
        )
        layers = Layers(_unsigned("group_idx", group_idx, 32), str(kv_cache_spec_kind), window)
        run = Run(labels, chain.hashes(), parent, _tier(storage_tier), layers, size, bigram)
        run.extras = extras
        self._apply(seq, dp_rank, run)

    def apply_removed(
        self,
        seq: int,
        block_hashes: Iterable[int],
        dp_rank: int = 0,
        *,
        storage_tier: str | None = None,
        group_idx: int = 0,
    ) -> None:
        group = _unsigned("group_idx", group_idx, 32)
        self._apply(seq, dp_rank, Removed(pack_hashes(block_hashes), _tier(storage_tier), group))

    def apply_cleared(self, seq: int, dp_rank: int = 0) -> None:
        """Of every tier and group."""
        self._apply(seq, dp_rank, Cleared())

    def get_events_json(self, start: int | None = None, end: int | None = None) -> str:
        """The body of the answer to `GET /kv_recover`."""
        start = None if start is None else _unsigned("start", start)
        end = None if end is None else _unsigned("end", end)
        with self._lock:
            pieces = self._journal.answer(start, end, self._dump)
        return b"".join(pieces).decode()

    def shutdown(self) -> None:
        """There is no thread to stop, so this does nothing."""

    def _apply(self, seq: int, dp_rank: int, event: Hashed) -> None:
        seq, number = _unsigned("seq", seq), _unsigned("dp_rank", dp_rank, 32)
        with self._lock:
            if number not in self._ranks:
                if len(self._ranks) >= MAX_RANKS:
                    raise ValueError(f"a worker may have at most {MAX_RANKS} ranks")
                self._ranks[number] = self._filer.add_rank(number)
                self._ranks[number].doubt = None
            self._filer.apply(self._ranks[number], [event])
            self._journal.append(Entry(seq, [(number, event)]))

    def _dump(self) -> Dump:
        exact, newest = (
            all(rank.doubt is None for rank in self._ranks.values()),
            self._journal.newest,
        )
        watermark = Watermark(
            -1 if newest is None else newest, exact=exact, labels=self._journal.newest_labels()
        )
        return watermark, [self._filer.snapshot(rank, watermark) for rank in self._ranks.values()]


def _unsigned(name: str, value: int, bits: int = 64) -> int:
    if not 0 <= (number := operator.index(value)) < 1 << bits:
        raise ValueError(f"{name} must be an unsigned {bits}-bit integer, not {number}")
    return number


def _tier(name: str | None) -> Tier:
    if (tier := _TIERS.get(name.upper() if isinstance(name, str) else name)) is None:
        names = ", ".join(TIER_NAMES.values())
        raise ValueError(
            f"storage_tier must be one of {names}, or an engine's medium, not {name!r}"
        )
    return tier
