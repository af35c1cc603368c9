"""This module parses the answers of `/dump` and `/kv_recover` as they arrive, event by event.

Both answers are a JSON object whose members are called sections here. A section is an object in
which only the array `events` is large.
"""

import re
from array import array
from collections.abc import Generator, Iterator
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from kvatlas._native import json_end
from kvatlas.events.dynamo import TIER_NAMES
from kvatlas.events.model import (
    Cleared,
    Hashed,
    Layers,
    MalformedError,
    Removed,
    Run,
    Tier,
    Watermark,
)

MAX_VALUE_BYTES = 128 << 20
MAX_ID = (1 << 63) - 1

_RESCAN_BYTES = 1 << 20
_U64 = (1 << 64) - 1
_TIERS = {name: tier for tier, name in TIER_NAMES.items()}
_SPACE = re.compile(rb"(?:\s|\xef\xbb\xbf)*")
_Count = Annotated[int, Meta(ge=0, lt=1 << 32)]
_Id = Annotated[int, Meta(ge=0, le=MAX_ID)]


class _DumpedBlock(Struct, gc=False):
    block_hash: int
    tokens_hash: int
    copies: _Count = 1


class _DumpedStore(Struct):
    blocks: list[_DumpedBlock]
    parent_hash: int | None = None
    key: int | None = None
    salt_seed: int = 0
    block_size: _Count | None = None
    bigram: bool = False
    layers: Layers = Layers()
    lookahead: bool = False
    adapter: int = 0
    loose: bool = False
    loaded_as: tuple[int, ...] = ()
    lasting: _Count = 0
    outlasted: bool = False


class _DumpedRemoval(Struct):
    block_hashes: list[int]
    group: _Count = 0


class _DumpedChange(Struct):
    stored: _DumpedStore | None = None
    removed: _DumpedRemoval | None = None


class _KvCacheEvent(Struct):
    event_id: _Id
    data: _DumpedChange | Literal["cleared"]
    dp_rank: _Count = 0


class _RouterEvent(Struct):
    event: _KvCacheEvent
    worker_id: int = 0
    storage_tier: str = "device"
    digest: int | None = None
    incomplete: bool = False


class _WatermarkJson(Struct):
    seq: Annotated[int, Meta(ge=-1, le=MAX_ID)] | None
    labels: int | None = None
    digest: int | None = None
    since: _Id | None = None


class _WatermarkFields(Struct):
    view: str
    watermark: _WatermarkJson


_EVENT = msgspec.json.Decoder(_RouterEvent)


class SectionEvent(NamedTuple):
    """A SectionEvent is one element of a section's `events`, with the stream it came from."""

    section: str
    event: Hashed
    worker_id: int
    rank: int
    event_id: int
    digest: int | None
    incomplete: bool


class Field(NamedTuple):
    """A Field is one member of a section.

    The member `events` has the value None, and its elements follow as SectionEvents. A section
    that is not an object becomes a single field with an empty name.
    """

    section: str
    name: str
    value: Any


def read_watermark(fields: object) -> Watermark | None:
    """Return the watermark in a section's fields, or None. Only kvatlas writes a watermark."""
    try:
        found = msgspec.convert(fields, _WatermarkFields)
    except msgspec.ValidationError:
        return None
    stated = found.watermark
    return Watermark(stated.seq, stated.digest, stated.since, found.view == "exact", stated.labels)


class SectionReader:
    """A SectionReader parses one answer from chunks of any size.

    Its private methods are generators, which yield None whenever they need more text.
    """

    def __init__(self) -> None:
        self._text = bytearray()
        self._position = 0
        self._awaited_bytes = 0
        """Parsing resumes only when the unparsed text has this length."""
        self._items = self._document()
        self._done = False

    def feed(self, chunk: bytes) -> Iterator[SectionEvent | Field]:
        """Yield the items that this chunk completes. An empty chunk marks the end of the answer.

        Raises MalformedError if the answer cannot be read.
        """
        del self._text[: self._position]
        self._text += chunk
        self._position = 0
        if chunk and len(self._text) < self._awaited_bytes:
            return
        try:
            while (item := next(self._items, None)) is not None:
                yield item
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise MalformedError(str(error)) from None
        if not chunk and not self._done:
            raise MalformedError("the answer breaks off before the end of its JSON")

    def _document(self) -> Iterator[SectionEvent | Field | None]:
        more = yield from self._enter(b"{}")
        while more:
            section = yield from self._name()
            first_byte = yield from self._peek()
            if first_byte == ord("{"):
                yield from self._section(section)
            else:
                value = yield from self._value()
                yield Field(section, "", msgspec.json.decode(value))
            more = yield from self._has_next(b"}")
        self._done = True

    def _section(self, section: str) -> Generator[SectionEvent | Field | None, None, None]:
        more = yield from self._enter(b"{}")
        while more:
            name = yield from self._name()
            if name == "events":
                yield Field(section, name, None)
                more_events = yield from self._enter(b"[]")
                while more_events:
                    value = yield from self._value()
                    yield _section_event(section, _EVENT.decode(value))
                    more_events = yield from self._has_next(b"]")
            else:
                value = yield from self._value()
                yield Field(section, name, msgspec.json.decode(value))
            more = yield from self._has_next(b"}")

    def _peek(self) -> Generator[None, None, int]:
        """Skip white space, and return the next byte without consuming it."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space is not None
            self._position = space.end()
            if self._position < len(self._text):
                return self._text[self._position]
            yield None

    def _expect(self, allowed: bytes) -> Generator[None, None, int]:
        """Consume and return the next byte, which must be one of `allowed`."""
        byte = yield from self._peek()
        if byte not in allowed:
            raise MalformedError(
                f"expected one of {allowed.decode()} in the JSON, not {chr(byte)!r}"
            )
        self._position += 1
        return byte

    def _enter(self, brackets: bytes) -> Generator[None, None, bool]:
        """Enter an object or array, and return whether it has members. An empty one is consumed."""
        yield from self._expect(brackets[:1])
        byte = yield from self._peek()
        if byte != brackets[1]:
            return True
        self._position += 1
        return False

    def _has_next(self, closing: bytes) -> Generator[None, None, bool]:
        """Consume a comma or the closing bracket, and return whether another member follows."""
        byte = yield from self._expect(b"," + closing)
        return byte == ord(",")

    def _name(self) -> Generator[None, None, str]:
        value = yield from self._value()
        name = msgspec.json.decode(value, type=str)
        yield from self._expect(b":")
        return name

    def _value(self) -> Generator[None, None, bytearray]:
        """Consume one JSON value, and return its text."""
        yield from self._peek()
        while not (end := json_end(self._text, self._position)):
            size = len(self._text) - self._position
            if size > MAX_VALUE_BYTES:
                raise MalformedError(f"an event has more than {MAX_VALUE_BYTES >> 20} MiB")
            # A large value must grow by half before its next scan, which keeps the cost linear.
            self._awaited_bytes = size + size // 2 if size > _RESCAN_BYTES else 0
            yield None
        start = self._position
        self._position = end
        self._awaited_bytes = 0
        return self._text[start:end]


def _section_event(section: str, wire: _RouterEvent) -> SectionEvent:
    inner = wire.event
    tier = _TIERS.get(wire.storage_tier, Tier.EXTERNAL)
    event: Hashed
    if isinstance(inner.data, str):
        event = Cleared()
    elif inner.data.stored is not None:
        event = _to_run(inner.data.stored, tier)
    elif inner.data.removed is not None:
        event = Removed(
            _pack_hashes(inner.data.removed.block_hashes), tier, inner.data.removed.group
        )
    else:
        raise MalformedError("an event is neither stored, removed nor cleared")
    return SectionEvent(
        section, event, wire.worker_id, inner.dp_rank, inner.event_id, wire.digest, wire.incomplete
    )


def _to_run(stored: _DumpedStore, tier: Tier) -> Run:
    blocks = stored.blocks
    parent = stored.parent_hash
    key = stored.key
    copies = [block.copies for block in blocks]
    # The arguments are positional because a dump has very many runs, and keywords cost time.
    return Run(
        _pack_hashes([block.block_hash for block in blocks]),
        _pack_hashes([block.tokens_hash for block in blocks]),
        None if parent is None else parent & _U64,
        tier,
        stored.layers,
        stored.block_size,
        stored.bigram,
        None if key is None else key & _U64,
        stored.salt_seed & _U64,
        array("I", copies).tobytes() if copies.count(1) < len(copies) else b"",
        (),  # `extras` is only informative, so it is not read.
        stored.lookahead,
        stored.adapter & _U64,
        stored.loaded_as,
        stored.loose,
        stored.lasting,
        stored.outlasted,
    )


def _pack_hashes(values: list[int]) -> bytes:
    try:
        return array("Q", values).tobytes()
    except OverflowError:  # Some of the hashes are signed.
        return array("Q", [value & _U64 for value in values]).tobytes()
