"""The compiled core has the loops over tokens and blocks. Its source is in native/.

Arrays are passed as little-endian `bytes`. Token ids are u32, and labels, hashes and keys are u64.
A function that reads an array raises ValueError if the input is anything else.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray
from typing_extensions import Buffer

def xxh3(data: bytes, seed: int, /) -> int: ...
def pack_tokens(tokens: Iterable[int] | Buffer) -> bytes: ...
def equal_tokens(one: Buffer, in_one: int, other: Buffer, in_other: int, count: int, /) -> int:
    """Return how many consecutive tokens, up to `count`, are equal from a position in each."""

def pack_batch(payload: Buffer, /) -> bytes:
    """Return the msgpack batch with its integer arrays packed, as native/batch.hpp describes."""

def tokens_from_json(raw: Raw | Buffer, /) -> tuple[bytes, int]:
    """Return the token ids of the JSON array at the start of `raw`, and its length as text."""

def hashes_from_json(raw: Raw | Buffer, /) -> tuple[bytes, int]: ...
def json_end(text: Buffer, start: int, /) -> int:
    """Return where the value at `start` ends, or 0 if it is cut short. Syntax is not checked."""

def json_shape(text: bytes, /) -> tuple[int, int, int]:
    """Return the deepest nesting, the count of strings, objects and arrays, and that of commas."""

_Floats = NDArray[np.float64]
_Hit = TypeVar("_Hit")
_Score = TypeVar("_Score")

def fill_scoreboard(
    cells: _Floats,
    cached: _Floats | bytes,
    in_flight: _Floats | bytes,
    uncertain: _Floats | bytes,
    loads: Buffer,
    slots: NDArray[np.int64],
    last_token: float,
    max_requests: float,
    /,
) -> None:
    """Fill in the rows that follow the hits. An empty array stands for the usual values."""

def summarize_scoreboard(cells: _Floats, /) -> tuple[int, float, float, float]:
    """Return the closed targets' count, and the open ones' least and most tokens and requests."""

def rank_targets(
    cells: _Floats,
    costs: _Floats,
    count: int,
    names: list[str],
    views: tuple[str, ...],
    new_score: Callable[[str, float | None, int, int, int, int, str], _Score],
    /,
) -> tuple[int, int, int, bool, int, int, list[_Score]]:
    """Return the fields of `kvatlas.routing.scoreboard.Ranking`."""

def count_leading_keys(
    table: Table, keys: bytes, slots: NDArray[np.int64], counts: _Floats, /
) -> bool:
    """Write how many leading keys the holder in each slot has. Tell whether any has some."""

class SampledPrefixes:
    """The keys of some of a prompt's prefixes. `media` has each item's offset and hash."""

    def __init__(self, tokens: bytes, scope: int, media: Sequence[tuple[int, int]], /) -> None: ...
    @property
    def longest(self) -> int:
        """The length of the longest sampled prefix, which is 0 if the prompt is too short."""

class PrefixHistory:
    """A table of fixed size with the prefixes that have been sent."""

    def find(self, prompt: SampledPrefixes, /) -> tuple[int, int, int]:
        """Return the longest length under the same scope, its stamp, and the longest under any."""
    def record(self, prompt: SampledPrefixes, stamp: int, /) -> None: ...

class PartHasher:
    """Fingerprints the parts of a JSON request. native/parts.hpp has the details."""

    def __init__(
        self,
        members: Sequence[tuple[str, int]],
        ignored: Sequence[str],
        ignored_prefix: str,
        markers: Sequence[str],
        /,
    ) -> None: ...
    def hash(self, text: bytes, seed: int, /) -> tuple[bytes, bytes, bytes, bytes]:
        """Return each part's key, the bytes up to its end, its own hash and its traits."""

class Chain:
    """A chain has the hashes and keys of consecutive blocks, and computes them on demand."""

    def __init__(
        self,
        tokens: bytes,
        block_size: int,
        bigram: bool,
        seed: int,
        extras: Sequence[tuple[int, int]],
        parent_key: int,
        root: int,
        /,
    ) -> None: ...
    @staticmethod
    def from_hashes(hashes: bytes, key: int, root: int, anchored: bool, /) -> Chain: ...
    @staticmethod
    def from_keys(keys: bytes, /) -> Chain: ...
    def __len__(self) -> int: ...
    def hashes(self) -> bytes: ...
    def keys(self) -> bytes: ...

class PagePool:
    """A page pool has pin counts and eviction queues. native/pool.hpp explains the methods.

    Arrays must be contiguous. A `rank` here is an eviction class, as in kvatlas/cache/pool.py.
    """

    def __init__(self, records: NDArray[np.void], size: int, host_size: int, /) -> None: ...
    def free(self, host: bool, /) -> int: ...
    def idle(self, host: bool, /) -> int: ...
    def idle_below(self, rank: int, /) -> int: ...
    def available(self) -> int:
        """Return how many of the device's pages are free or idle."""

    def take(self, host: bool, out: NDArray[np.intp], /) -> None: ...
    def pin(self, pages: NDArray[np.intp], /) -> None: ...
    def release(self, pages: NDArray[np.intp], rank: int, /) -> None: ...
    def assign(self, pages: NDArray[np.intp], owner: int, block: int, end: int, /) -> None: ...
    def disown(self, pages: NDArray[np.intp], /) -> None: ...
    def victims(self, host: bool, limit: int, highest: int, block: int, /) -> tuple[int, int]: ...

class Snapshot:
    """A snapshot has a holder's blocks at one moment. See native/snapshot.hpp."""

    def next_run(
        self, limit: int, /
    ) -> tuple[bytes, bytes, int | None, int, int, int, bytes] | None:
        """Return the next run of up to `limit` consecutive blocks, or None at the end.

        A run has the labels, the hashes, the parent's label, the first block's key, seed and tag,
        and the u32 copy counts. The counts are empty unless some block has several copies.
        """

class Table:
    """The table records which holders have which keys. native/table.hpp explains the methods."""

    def add_holder(self) -> int: ...
    def drop_holder(self, holder: int, /) -> None: ...
    def clear(self, holder: int, /) -> None: ...
    def tidy(self, changes: int, /) -> bool: ...
    def store(
        self, holder: int, labels: bytes, parent: int | None, chain: Chain, seed: int
    ) -> int: ...
    def store_from(self, holder: int, sources: Sequence[int], labels: bytes, /) -> int: ...
    def multiply(self, holder: int, labels: bytes, copies: bytes, /) -> None: ...
    def labels_of(
        self, holder: int, chain: Chain, start: int, end: int, copies: int, /
    ) -> bytes: ...
    def describe(self, holder: int, label: int, /) -> tuple[int | None, int, int, int, int] | None:
        """Return the block's parent label, hash, key, seed and tag, or None if it is not held."""

    def tag(self, holder: int, labels: bytes, tag: int, /) -> None: ...
    def tagged(self, holder: int, tag: int, /) -> bytes: ...
    def has_keys(self, holders: Sequence[int], chain: Chain, end: int, /) -> bytes: ...
    def has_labels(self, holders: Sequence[int], labels: bytes, /) -> bytes: ...
    def remove(self, holder: int, labels: bytes, /) -> int: ...
    def lineage(self, holder: int, label: int, /) -> tuple[int, int] | None: ...
    def leading(self, chain: Chain, /) -> list[int]: ...
    def reach(self, holder: int, chain: Chain, start: int, /) -> int: ...
    def snapshot(self, holder: int, root: int, /) -> Snapshot: ...
    def size(self, holder: int, /) -> int: ...
    def bytes_used(self) -> int: ...

def short_block_keys(chain: Chain, /) -> bytes:
    """Return the key that a new chain's first block would have at each length from 1 on."""

class Query:
    """A query finds a chain's keys in a table, and is valid until that table changes."""

    def __init__(self, table: Table, chain: Chain, limit: int, knows_length: bool, /) -> None: ...

class FleetHits:
    """This has every rank's hit for the latest query. See native/fleet_hits.hpp.

    `ids` has an i64 for each worker, which is negative if the worker's cache is unknown.
    """

    def set_worker(
        self, worker: int, view: int, rank_count: int, ranks: Sequence[tuple[int, int]], /
    ) -> None:
        """Describe a worker. `ranks` has the number and the id of each rank that queries see."""

    def fill_matches(
        self,
        ids: dict[str, int],
        matches: dict[str, Any],
        match_type: type,
        hit_type: type,
        views: tuple[object, ...],
        /,
    ) -> None:
        """Put each worker's `Match` into `matches`, under the name that it has in `ids`."""

    def write_hits(self, ids: bytes, hits: _Floats, /) -> tuple[bool, bool]:
        """Write an array of hits. Return whether all are exact, and whether any needs a load."""

    def write_views(self, ids: bytes, hits: _Floats, /) -> None:
        """Write an array of hits that has only the workers' views."""

    def write_loaded(self, ids: bytes, loaded: _Floats, /) -> None:
        """Write a row like `Hit.loaded` for each worker."""

    wants_host_tier_hits: bool
    """Queries also work out what a peer could pull from each rank's host tier."""

    def write_host_tier_hits(self, ids: bytes, tokens: _Floats, /) -> None:
        """Write that number of tokens for each worker."""

class RankSet:
    """A rank set has ranks of one shape. native/rank_set.hpp explains the methods."""

    def __init__(
        self,
        table: Table,
        hits: FleetHits,
        *,
        groups: Sequence[tuple[bool, bool, int, int, int]],
        roles: Sequence[tuple[int | None, int, bool]],
        block_size: int,
        hit_step: int,
        chunk_blocks: int,
        hybrid: bool,
        is_predictable: bool,
        has_key_group: bool,
        has_label_only: bool,
        loads_after_device: bool,
        kept_through_clear: bool,
    ) -> None: ...
    def __len__(self) -> int: ...
    def ids(self) -> list[int]: ...
    def empty_copy(self) -> RankSet: ...
    def add(self, rank: int, holders: Sequence[int], /) -> None: ...
    def remove(self, rank: int, /) -> None: ...
    def predict(self, query: Query, /) -> None: ...
    def predict_by_labels(self, query: Query, labels: bytes, /) -> None: ...
    def add_label_only_blocks(
        self, query: Query, labels: bytes, unit: int, first_block: int, /
    ) -> None: ...
    def set_certain(self, is_certain: bool, /) -> None: ...
    def set_hit(self, fields: tuple[Any, ...], only_if_longer: bool, /) -> None: ...
    def split_by_prediction(
        self, hit_type: Callable[..., _Hit], /
    ) -> list[tuple[_Hit, int, RankSet]]:
        """Return each distinct hit and bound in blocks, with the ranks that have them."""

    def split_by_keys(
        self, selections: Sequence[Sequence[int]], chain: Chain, /
    ) -> list[tuple[list[bytes], RankSet]]: ...
    def split_by_labels(
        self, roles: Sequence[int], labels: bytes, /
    ) -> tuple[RankSet, RankSet]: ...
    def split_by_blocks(self, roles: Sequence[int], /) -> tuple[RankSet, RankSet]: ...

class QueryAnswer:
    """This writes the indexer's answer to a query. native/query_answer.hpp has the details."""

    def add_listener(self, instance: int, worker: int, more_fields: str, /) -> None: ...
    def remove_listener(self, worker: int, /) -> None: ...
    def write(self, hits: FleetHits, /) -> bytes: ...
