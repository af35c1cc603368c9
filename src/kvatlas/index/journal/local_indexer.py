"""`LocalIndexer` is a journal inside an engine. It replaces DeepInfra's `kv_local_indexer`."""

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
from kvatlas.index.journal.journal import DEFAULT_EVENTS, Dump, Journal, JournalEntry
from kvatlas.index.rank import Rank
from kvatlas.index.worker_blocks import WorkerBlocks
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
    """Return a salt's id, which belongs in the `block_extras` of a sequence's first block."""
    if not isinstance(salt, str):
        raise TypeError(f"a salt must be a string, not {type(salt).__name__}")
    return extra_id(salt)


class LocalIndexer:
    """This keeps an engine's blocks and its newest events, in order to answer `/kv_recover`.

    `seq` is the number of the ZMQ message that carries the event. Any thread may call any method.
    Bad arguments raise ValueError or TypeError, and change nothing.
    """

    def __init__(
        self, worker_id: int, kv_block_size: int, max_buffer_size: int = DEFAULT_EVENTS
    ) -> None:
        if not 0 < operator.index(kv_block_size) <= MAX_BLOCK_SIZE:
            # DeepInfra's wheel raises this type, so an engine may be catching it.
            raise RuntimeError(
                f"kv_block_size must be from 1 to {MAX_BLOCK_SIZE}, not {kv_block_size}"
            )
        self._block_size = operator.index(kv_block_size)
        capacity = _unsigned("max_buffer_size", max_buffer_size)
        self._journal = Journal(_unsigned("worker_id", worker_id), _SCHEME, capacity)
        self._blocks = WorkerBlocks(Table(), "", self._block_size, report=lambda warning: None)
        self._applier = EventApplier(self._blocks, _SCHEME)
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
        """Record a `BlockStored` event.

        `block_extras` has the image ids of each block. For the first block of a sequence, it also
        has the salt's id.
        """
        labels = pack_hashes(block_hashes)
        tokens = pack_tokens(token_ids)
        size = self._block_size
        count = len(labels) // 8
        bigram = bool(is_eagle)
        needed = count * size
        if bigram and count:
            needed += 1
        if len(tokens) // 4 != needed:
            raise ValueError(
                f"{count} blocks of {size} need {needed} tokens, not {len(tokens) // 4}"
            )
        extras = _flatten_extras(block_extras, count)
        scope = Scope("", None if lora_name is None else Adapter(lora_name), None)
        chain, _ = block_chain(tokens, scope, extras, BlockSpec(size, bigram), _SCHEME, None)
        parent = None
        if parent_hash is not None:
            parent = int.from_bytes(pack_hashes([parent_hash]), "little")
        window = kv_cache_spec_sliding_window
        if window:
            window = _unsigned("a window", window)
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
        """Record a `BlockRemoved` event."""
        group = _unsigned("group_idx", group_idx, 32)
        self._apply(seq, dp_rank, Removed(pack_hashes(block_hashes), _tier(storage_tier), group))

    def apply_cleared(self, seq: int, dp_rank: int = 0) -> None:
        """Record an `AllBlocksCleared` event, which empties every tier and group of the rank."""
        self._apply(seq, dp_rank, Cleared())

    def get_events_json(self, start: int | None = None, end: int | None = None) -> str:
        """Return the body of the answer to `GET /kv_recover`."""
        start = None if start is None else _unsigned("start", start)
        end = None if end is None else _unsigned("end", end)
        with self._lock:
            pieces = self._journal.answer(start, end, self._take_dump)
        return b"".join(pieces).decode()

    def shutdown(self) -> None:
        """Do nothing, since there is no thread to stop. DeepInfra's wheel has this method."""

    def _apply(self, seq: int, dp_rank: int, event: Hashed) -> None:
        seq = _unsigned("seq", seq)
        dp_rank = _unsigned("dp_rank", dp_rank, 32)
        with self._lock:
            if dp_rank not in self._ranks:
                self._add_rank(dp_rank)
            self._applier.apply(self._ranks[dp_rank], [event])
            self._journal.append(JournalEntry(seq, [(dp_rank, event)]))

    def _add_rank(self, number: int) -> None:
        if len(self._ranks) >= MAX_RANKS:
            raise ValueError(f"a worker may have at most {MAX_RANKS} ranks")
        rank = self._blocks.add_rank(number)
        rank.partial_reason = None  # The engine reports every event, from its first on.
        self._ranks[number] = rank

    def _take_dump(self) -> Dump:
        ranks = self._ranks.values()
        newest = self._journal.newest_seq
        watermark = Watermark(
            seq=-1 if newest is None else newest,
            exact=all(rank.partial_reason is None for rank in ranks),
            labels=self._journal.newest_labels_digest(),
        )
        return watermark, [self._blocks.snapshot(rank, watermark) for rank in ranks]


def _flatten_extras(
    block_extras: Sequence[Iterable[int] | None] | None, block_count: int
) -> list[tuple[int, int]]:
    """Check `block_extras`, and return each id paired with the number of its block."""
    if block_extras is None:
        return []
    if len(block_extras) != block_count:
        raise ValueError(f"block_extras needs {block_count} entries, not {len(block_extras)}")
    return [
        (block, _unsigned("each id in block_extras", identity))
        for block, ids in enumerate(block_extras)
        if ids is not None
        for identity in ids
    ]


def _unsigned(name: str, value: int, bits: int = 64) -> int:
    number = operator.index(value)
    if not 0 <= number < 1 << bits:
        raise ValueError(f"{name} must be an unsigned {bits}-bit integer, not {number}")
    return number


def _tier(name: str | None) -> Tier:
    tier = _TIERS.get(name.upper() if isinstance(name, str) else name)
    if tier is None:
        names = ", ".join(TIER_NAMES.values())
        raise ValueError(
            f"storage_tier must be one of {names}, or an engine's medium, not {name!r}"
        )
    return tier
