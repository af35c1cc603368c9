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
    lookahead: bool = False
    """See Geometry."""
    groups: int = 0
    """How many groups the model has, if the source says."""
    lasting: bool = False
    """They are offloaded, and a clear of the device need not take them."""


class Removed(Struct, gc=False):
    """One copy fewer of each block."""

    labels: bytes
    tier: Tier
    group: int


class Cleared(Struct, gc=False):
    """Everything has gone."""


class Layers(Struct, frozen=True, gc=False):
    """A group of layers."""

    group: int = 0
    kind: str = FULL_ATTENTION
    window: int | None = None
    sinks: int = 0
    block_size: int | None = None
    """If it differs from the index's."""
    unit: int | None = None
    """The size of its partial blocks' steps, if it has published any."""
    groups: int = 0
    """How many the model has, if the engine says, and it has several."""


class Run(Struct, gc=False):
    """A store as journals and dumps have it: hashed already, so without tokens or scope."""

    labels: bytes
    hashes: bytes
    """u64 each."""
    parent: int | None
    tier: Tier = Tier.DEVICE
    layers: Layers = Layers()
    block_size: int | None = None
    bigram: bool = False
    key: int | None = None
    """The first block's, without the model's root. It places the run even if its parent is gone."""
    salt_seed: int = 0
    copies: bytes = b""
    """u32 each, if any block is held more than once."""
    extras: Sequence[tuple[int, int]] = ()
    """Pairs of a block's number and an id that is in its hash. For information only."""
    lookahead: bool = False
    adapter: int = 0
    """The id of the adapter's name, if there is one."""
    loaded_as: Sequence[int] = ()
    """The numbers that the engine has given that adapter."""
    loose: bool = False
    """Only their labels identify them. Each hash is that of the block's last tokens, or 0."""
    lasting: int = 0
    """If a clear need not take them: how many blocks their tier loads at a time."""
    outlasted: bool = False
    """Their tier has been kept through a clear, which may in truth have emptied it."""


Event = Stored | Removed | Cleared
Hashed = Run | Removed | Cleared


class Batch(Struct, gc=False):
    """The events of one engine step, in order."""

    seq: int
    rank: int | None
    events: Sequence[Event | Run]
    unknown: int = 0
    """How many events of unknown types were left out."""
    timestamp: float | None = None
    frames: Sequence[bytes] = ()
    """The message, if it came as one."""
    digest: int | None = None
    """Of that message's payload, if it came from a journal that saw it."""
    labels: int | None = None
    """A digest of its events' labels, if it stands for a batch without having them."""
    incomplete: bool = False
    """A journal has left out stores that it could not place."""
    lost: bool = False
    """It has a number, but cannot be read."""
    unconfirmed: bool = False
    """Some of its hashes show a scope that it does not state."""
    interleaved: bool = False
    """Its source has every rank's batches."""


class Watermark(Struct, frozen=True):
    """Where in its stream a dump was taken."""

    seq: int | None
    """The last batch in it; -1 before the first. None if that is not known."""
    digest: int | None = None
    since: int | None = 0
    """The first batch that it has seen, if any."""
    exact: bool = True
    labels: int | None = None
    """This and `digest` are those of the last batch."""


class MalformedError(ValueError):
    """A message could not be read. Its text never quotes tokens or salts."""
