"""What an engine says about its cache, whatever the wire format.

A label is the engine's own hash of a block, cut to 64 bits. It names parents and removals within
one rank of one worker, and is never compared with another's.
"""

from collections.abc import Sequence
from enum import IntEnum

from msgspec import Struct

from kvatlas.scope import Media, Scope

FULL_ATTENTION = "full_attention"
SLIDING_WINDOW = "sliding_window"
MAMBA = "mamba"
TOKENS_ONLY = "tokens_only"
"""Kinds of groups. The last holds nothing, and is there to say what its labels stand for."""


class Tier(IntEnum):
    """Where a block is kept, fastest first."""

    DEVICE = 0
    HOST = 1
    DISK = 2
    EXTERNAL = 3


class Stored(Struct, gc=False):
    """One more copy of each of some consecutive blocks."""

    labels: bytes
    """u64 each."""
    parent: int | None
    """The label of the block before them, or None at the start of a sequence."""
    tokens: bytes
    """u32 each. Some events have none, or more than their labels cover."""
    block_size: int
    bigram: bool
    scope: Scope
    """Engines may state the salt only where a sequence starts."""
    media: Sequence[tuple[int, str | bytes | int]]
    """Pairs of a block's number in this event and the id of anything else that shaped it."""
    tier: Tier
    group: int
    kind: str
    """The kind of layers in the group."""
    hidden: str | None
    """Names a part of the blocks' identity that the engine hashed, but that cannot be read."""
    window: int | None = None
    sinks: int = 0
    """Of a sliding window, in tokens."""
    placed: tuple[int, Sequence[Media]] | None = None
    """If `media` has any, and the source knows: the first token's position, and the items."""


class Removed(Struct, gc=False):
    """One copy fewer of each block."""

    labels: bytes
    tier: Tier
    group: int


class Cleared(Struct, gc=False):
    """Everything has gone."""


Event = Stored | Removed | Cleared


class Batch(Struct):
    """The events of one engine step, in order."""

    seq: int
    rank: int | None
    events: list[Event]
    unknown: int
    """How many events of unknown types were left out."""


class Run(Struct):
    """Consecutive blocks as a dump has them: hashed already, without tokens or scope."""

    parent: int | None
    key: int
    """Of the first block, which places the run even if its parent has been removed."""
    salt_seed: int
    blocks: list[tuple[int, int, int]]
    """The label, hash and number of copies of each."""


class MalformedError(ValueError):
    """A message could not be read. Its text never quotes tokens or salts."""
