"""Every wire format decodes to these values, which say how an engine's cache has changed.

A label is the engine's own hash of a block, cut to 64 bits. Labels name parents and removed blocks
within one rank of one worker. The labels of different ranks or workers are never compared.
"""

from collections.abc import Sequence
from enum import IntEnum

from msgspec import Struct

from kvatlas.scope import Media, Scope

# These are the kinds of layer groups.
FULL_ATTENTION = "full_attention"
SLIDING_WINDOW = "sliding_window"
MAMBA = "mamba"
TOKENS_ONLY = "tokens_only"
"""A group of this kind holds no KV values. Its events only say which tokens a label covers."""


class Tier(IntEnum):
    """A tier is a kind of memory that holds blocks. The fastest has the lowest number."""

    DEVICE = 0
    HOST = 1
    DISK = 2
    EXTERNAL = 3


class Stored(Struct, gc=False):
    """The engine has stored one more copy of each of some consecutive blocks."""

    labels: bytes
    """Each block has one label, packed as a u64."""
    parent: int | None
    """This is the label of the preceding block, or None at the start of a sequence."""
    tokens: bytes
    """The token ids are packed as u32. Some events have none, or more than their labels cover."""
    block_size: int
    bigram: bool
    """Each block also covers the first token of the next block."""
    scope: Scope
    """Engines may state the salt only where a sequence starts."""
    media: Sequence[tuple[int, str | bytes | int]]
    """Each pair is a block's number in this event, and the id of a media item or other input."""
    tier: Tier
    group: int
    kind: str
    """This is the kind of the group's layers, such as FULL_ATTENTION."""
    hidden: str | None
    """If the engine hashed something that the event does not reveal, this text names it."""
    window: int | None = None
    sinks: int = 0
    """A sliding window always attends to this many leading tokens. `window` is in tokens too."""
    placed: tuple[int, Sequence[Media]] | None = None
    """This is the first token's position in its sequence, and the media items with their offsets.

    It is set only if the blocks have media and the source knows where the items are.
    """
    lookahead: bool = False
    """This has the meaning of `kvatlas.keys.dynamo.BlockSpec.lookahead`."""
    groups: int = 0
    """The model has this many layer groups. It is 0 if the source does not say."""
    lasting: bool = False
    """The blocks are offloaded to a tier that may survive a cache reset."""


class Removed(Struct, gc=False):
    """The engine has removed one copy of each of some blocks."""

    labels: bytes
    tier: Tier
    group: int


class Cleared(Struct, gc=False):
    """The engine has reset its cache."""


class Layers(Struct, frozen=True, gc=False):
    """A Layers value describes one group of a model's layers, which share a block table."""

    group: int = 0
    kind: str = FULL_ATTENTION
    window: int | None = None
    sinks: int = 0
    block_size: int | None = None
    """This is set only if the group's block size differs from the index's."""
    unit: int | None = None
    """The group's partial blocks grow in steps of this size. It is None until one is published."""
    groups: int = 0
    """The model has this many layer groups. It is 0 unless the engine says that it has several."""


class Run(Struct, gc=False):
    """A Run is a store in the form that journals and dumps keep: hashes without tokens or scope."""

    labels: bytes
    hashes: bytes
    """Each block has one label and one `tokens_hash`, both packed as u64."""
    parent: int | None
    tier: Tier = Tier.DEVICE
    layers: Layers = Layers()
    block_size: int | None = None
    bigram: bool = False
    key: int | None = None
    """This is the first block's key, without the model's root.

    It lets the index place the run even if the parent has been evicted.
    """
    salt_seed: int = 0
    """This is the salt's share of the hash seed, which later blocks inherit."""
    copies: bytes = b""
    """Each block's number of copies is packed as a u32. It is empty if every block has one copy."""
    extras: Sequence[tuple[int, int]] = ()
    """Each pair is a block's number and an id that is in its hash. They are only informative."""
    lookahead: bool = False
    adapter: int = 0
    """This is the `adapter_id` of the adapter's name, or 0 without an adapter."""
    loaded_as: Sequence[int] = ()
    """These are the integer ids that the engine has given the adapter."""
    loose: bool = False
    """Only labels identify the blocks. Each hash then covers the block's last tokens, or is 0."""
    lasting: int = 0
    """If the tier may survive a cache reset, this is how many blocks it loads at once, else 0."""
    outlasted: bool = False
    """The tier was kept through a cache reset that may have emptied it, so blocks may be gone."""


Event = Stored | Removed | Cleared
"""Engines publish these events."""
Hashed = Run | Removed | Cleared
"""Journals and dumps hold these events."""


class Batch(Struct, gc=False):
    """A batch holds the events of one engine step, in order."""

    seq: int
    rank: int | None
    events: Sequence[Event | Run]
    unknown: int = 0
    """This many events were left out because their types are unknown."""
    timestamp: float | None = None
    frames: Sequence[bytes] = ()
    """These are the frames of the original message, if the batch arrived as a message."""
    digest: int | None = None
    """This is a digest of the message's payload, from a journal that saw the message."""
    labels: int | None = None
    """This is a digest of the events' labels, in a placeholder for a batch without its events."""
    incomplete: bool = False
    """A journal has left out stores that it could not place."""
    lost: bool = False
    """The message has a sequence number, but its payload cannot be read."""
    unconfirmed: bool = False
    """Some hashes depend on a scope that the events do not state."""
    interleaved: bool = False
    """The batch comes from a source that carries the batches of every rank."""


class Watermark(Struct, frozen=True):
    """A watermark says at which point of an event stream a dump was taken."""

    seq: int | None
    """This is the last batch in the dump. It is -1 before the first batch, and None if unknown."""
    digest: int | None = None
    """This is the digest of the last batch's payload."""
    since: int | None = 0
    """This is the first batch that the dump's source has seen, or None if it has seen none."""
    exact: bool = True
    """The source's view was exact."""
    labels: int | None = None
    """This is the digest of the last batch's labels."""


class MalformedError(ValueError):
    """A message could not be read. The error's text never quotes tokens or salts."""
