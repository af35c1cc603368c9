"""Reading `/dump` and `/kv_recover` as they arrive, an event at a time.

Both are an object of sections, each an object whose `events` is the only large value.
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

_U64 = (1 << 64) - 1
_TIERS = {name: tier for tier, name in TIER_NAMES.items()}
_SPACE = re.compile(rb"(?:\s|\xef\xbb\xbf)*")
_Count = Annotated[int, Meta(ge=0, lt=1 << 32)]
_Id = Annotated[int, Meta(ge=0, le=MAX_ID)]


class _Block(Struct, gc=False):
    block_hash: int
    tokens_hash: int
    copies: _Count = 1


class _Stored(Struct):
    blocks: list[_Block]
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


class _Removed(Struct):
    block_hashes: list[int]
    group: _Count = 0


class _Data(Struct):
    stored: _Stored | None = None
    removed: _Removed | None = None


class _Inner(Struct):
    event_id: _Id
    data: _Data | Literal["cleared"]
    dp_rank: _Count = 0


class _RouterEvent(Struct):
    event: _Inner
    worker_id: int = 0
    storage_tier: str = "device"
    digest: int | None = None
    incomplete: bool = False


class _Position(Struct):
    seq: Annotated[int, Meta(ge=-1, le=MAX_ID)] | None
    labels: int | None = None
    digest: int | None = None
    since: _Id | None = None


class _Watermarked(Struct):
    view: str
    watermark: _Position


_EVENT = msgspec.json.Decoder(_RouterEvent)


class Entry(NamedTuple):
    section: str
    event: Hashed
    worker_id: int
    rank: int
    event_id: int
    digest: int | None
    incomplete: bool


class Field(NamedTuple):
    """Of a section. A section that is not an object is one field without a name."""

    section: str
    name: str
    value: Any


def read_watermark(fields: object) -> Watermark | None:
    """From the fields that only we write."""
    try:
        found = msgspec.convert(fields, _Watermarked)
    except msgspec.ValidationError:
        return None
    at = found.watermark
    return Watermark(at.seq, at.digest, at.since, found.view == "exact", at.labels)


class SectionReader:
    """Its calls raise MalformedError."""

    def __init__(self) -> None:
        self._text, self._at, self._wanted = bytearray(), 0, 0
        self._walk, self._done = self._document(), False

    def feed(self, chunk: bytes) -> Iterator[Entry | Field]:
        """The empty chunk is the end."""
        del self._text[: self._at]
        self._text += chunk
        self._at = 0
        if chunk and len(self._text) < self._wanted:
            return
        try:
            while (item := next(self._walk, None)) is not None:
                yield item
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise MalformedError(str(error)) from None
        if not chunk and not self._done:
            raise MalformedError("the answer breaks off")

    def _document(self) -> Iterator[Entry | Field | None]:
        """Yields None when it needs more text."""
        more = yield from self._open(b"{}")
        while more:
            section = yield from self._name()
            if (yield from self._peek()) == ord("{"):
                yield from self._section(section)
            else:
                yield Field(section, "", msgspec.json.decode((yield from self._value())))
            more = yield from self._go_on(b"}")
        self._done = True

    def _section(self, section: str) -> Generator[Entry | Field | None, None, None]:
        more = yield from self._open(b"{}")
        while more:
            name = yield from self._name()
            if name == "events":
                yield Field(section, name, None)
                another = yield from self._open(b"[]")
                while another:
                    yield _entry(section, _EVENT.decode((yield from self._value())))
                    another = yield from self._go_on(b"]")
            else:
                yield Field(section, name, msgspec.json.decode((yield from self._value())))
            more = yield from self._go_on(b"}")

    def _peek(self) -> Generator[None, None, int]:
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space is not None
            self._at = space.end()
            if self._at < len(self._text):
                return self._text[self._at]
            yield None

    def _take(self, allowed: bytes) -> Generator[None, None, int]:
        if (byte := (yield from self._peek())) not in allowed:
            raise MalformedError(
                f"expected one of {allowed.decode()} in its JSON, not {chr(byte)!r}"
            )
        self._at += 1
        return byte

    def _open(self, brackets: bytes) -> Generator[None, None, bool]:
        """Returns whether there is anything inside."""
        yield from self._take(brackets[:1])
        empty = (yield from self._peek()) == brackets[1]
        self._at += empty
        return not empty

    def _go_on(self, closing: bytes) -> Generator[None, None, bool]:
        return (yield from self._take(b"," + closing)) == ord(",")

    def _name(self) -> Generator[None, None, str]:
        name = msgspec.json.decode((yield from self._value()), type=str)
        yield from self._take(b":")
        return name

    def _value(self) -> Generator[None, None, bytearray]:
        yield from self._peek()
        while not (end := json_end(self._text, self._at)):
            if (size := len(self._text) - self._at) > MAX_VALUE_BYTES:
                raise MalformedError(f"an event has more than {MAX_VALUE_BYTES >> 20} MiB")
            self._wanted = (
                size + size // 2 if size > 1 << 20 else 0
            )  # so as not to scan it over and over
            yield None
        start, self._at, self._wanted = self._at, end, 0
        return self._text[start:end]


def _entry(section: str, wire: _RouterEvent) -> Entry:
    inner, tier = wire.event, _TIERS.get(wire.storage_tier, Tier.EXTERNAL)
    event: Hashed
    if isinstance(inner.data, str):
        event = Cleared()
    elif inner.data.stored is not None:
        event = _run(inner.data.stored, tier)
    elif inner.data.removed is not None:
        event = Removed(_packed(inner.data.removed.block_hashes), tier, inner.data.removed.group)
    else:
        raise MalformedError("an event is neither stored, removed nor cleared")
    return Entry(
        section, event, wire.worker_id, inner.dp_rank, inner.event_id, wire.digest, wire.incomplete
    )


def _run(stored: _Stored, tier: Tier) -> Run:
    blocks, parent, key = stored.blocks, stored.parent_hash, stored.key
    copies = [block.copies for block in blocks]
    return Run(
        _packed([block.block_hash for block in blocks]),
        _packed([block.tokens_hash for block in blocks]),
        None if parent is None else parent & _U64,
        tier,
        stored.layers,
        stored.block_size,
        stored.bigram,
        None if key is None else key & _U64,
        stored.salt_seed & _U64,
        array("I", copies).tobytes() if copies.count(1) < len(copies) else b"",
        (),
        stored.lookahead,
        stored.adapter & _U64,
        stored.loaded_as,
        stored.loose,
        stored.lasting,
        stored.outlasted,
    )


def _packed(values: list[int]) -> bytes:
    try:
        return array("Q", values).tobytes()
    except OverflowError:  # signed
        return array("Q", [value & _U64 for value in values]).tobytes()
