"""What a cached block belongs to, beyond its tokens."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kvatlas._native import pack_tokens

if TYPE_CHECKING:
    from typing_extensions import Buffer

MAX_MEDIA_DEPTH = 4
"""Media may overlap, as a video and its sound do, but not cover a prompt more often than this."""

WIDE_TOKEN = (1 << 32) - 1
"""Stands for an id beyond 32 bits, such as SGLang gives to media. A run of one is kept as Media."""


def _require(name: str, value: object, kinds: tuple[type, ...], expected: str) -> None:
    if not isinstance(value, kinds) or isinstance(value, bool):
        raise _wrong_type(name, expected, value)


def _wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, not {type(value).__name__}")


_NONE = type(None)
_set = object.__setattr__


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter.

    `version` names its weights, and `engine_id` is the integer that TensorRT-LLM hashes. vLLM's
    events carry neither, so the index tells adapters apart by name alone.
    """

    name: str
    version: str | None = None
    engine_id: int | None = None

    def __post_init__(self) -> None:
        _require("an adapter's name", self.name, (str,), "a string")
        _require("an adapter's version", self.version, (str, _NONE), "a string or None")
        _require("an adapter's engine_id", self.engine_id, (int, _NONE), "an integer or None")


@dataclass(frozen=True, slots=True)
class Scope:
    """Whose cache a prompt may use.

    No field has a default, so that none can be forgotten. The salt is a secret, and stays out of
    the `repr`.
    """

    model: str
    adapter: Adapter | None
    salt: str | None = field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.model, str):
            raise _wrong_type("model", "a string", self.model)
        if self.adapter is not None and not isinstance(self.adapter, Adapter):
            raise _wrong_type("adapter", "an Adapter or None", self.adapter)
        if self.salt is not None and not isinstance(self.salt, str):
            raise _wrong_type("salt", "a string or None", self.salt)


@dataclass(frozen=True, slots=True)
class Media:
    """An image, or other input, that stands behind `length` placeholder tokens from `offset` on."""

    id: str | bytes
    offset: int
    length: int

    def __post_init__(self) -> None:
        _require("a media id", self.id, (str, bytes), "a string or bytes")
        _require("a media offset", self.offset, (int,), "an integer")
        _require("a media length", self.length, (int,), "an integer")
        if self.offset < 0 or self.length < 1:
            raise ValueError(
                "media need an offset of 0 or more and a length of 1 or more, "
                f"not {self.offset} and {self.length}"
            )

    def blocks(self, size: int, overlap: bool = False) -> range:
        """The numbers of those that it is in. With `overlap`, each covers one more token."""
        return range(
            max(self.offset - overlap, 0) // size, (self.offset + self.length - 1) // size + 1
        )


def _pack_wide(tokens: Any, error: ValueError) -> tuple[bytes, list[Media]]:
    """Raises `error` unless the tokens' only fault is that some are wide."""
    values = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(values, list | tuple) or not all(isinstance(one, int) for one in values):
        raise error
    packed = pack_tokens([WIDE_TOKEN if WIDE_TOKEN < one < 1 << 64 else one for one in values])
    media, offset = [], 0
    for value, run in itertools.groupby(values):
        length = sum(1 for _ in run)
        if value > WIDE_TOKEN:
            media.append(Media(value.to_bytes(8), offset, length))
        offset += length
    if not media:
        raise error
    return packed, media


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Prompt:
    """Token ids with everything else that shapes their KV values.

    `tokens` is a list or any buffer of integers from 0 to 2**64 - 1, and is copied.
    """

    _packed: bytes
    scope: Scope
    media: tuple[Media, ...]

    def __init__(
        self, tokens: "Iterable[int] | Buffer", scope: Scope, media: Iterable[Media] = ()
    ) -> None:
        if not isinstance(scope, Scope):
            raise _wrong_type("scope", "a Scope", scope)
        try:
            _set(self, "_packed", pack_tokens(tokens))
        except ValueError as error:
            packed, wide = _pack_wide(tokens, error)
            _set(self, "_packed", packed)
            media = (*media, *wide)
        _set(self, "scope", scope)
        _set(self, "media", tuple(media))
        if self.media:
            self._check_media()

    def _check_media(self) -> None:
        for item in self.media:
            _require("each of media", item, (Media,), "a Media")
            if item.offset + item.length > len(self):
                raise ValueError(
                    f"media at offset {item.offset} with length {item.length} "
                    f"end beyond the prompt's {len(self)} tokens"
                )
        if sum(item.length for item in self.media) > MAX_MEDIA_DEPTH * len(self):
            raise ValueError(f"media cover the prompt more than {MAX_MEDIA_DEPTH} times over")

    @property
    def tokens(self) -> memoryview:
        """The token ids, as a read-only sequence of 32-bit integers."""
        return memoryview(self._packed).cast("I")

    def wide_tokens(self) -> list[int]:
        """The token ids, with those beyond 32 bits as they were given."""
        tokens: list[int] = self.tokens.tolist()
        for item in self.media:
            if (
                isinstance(item.id, bytes)
                and len(item.id) == 8
                and tokens[item.offset] == WIDE_TOKEN
            ):
                tokens[item.offset : item.offset + item.length] = [
                    int.from_bytes(item.id)
                ] * item.length
        return tokens

    def pieces(self, length: int) -> list["Prompt"]:
        """Consecutive slices of at most `length` tokens, each under the same scope."""
        if length < 1:
            raise ValueError(f"pieces need a length of 1 or more, not {length}")
        media: dict[int, list[Media]] = {}
        for item in self.media:
            number, offset = divmod(item.offset, length)
            if offset + item.length > length:
                raise ValueError(f"media at offset {item.offset} would be cut in two")
            media.setdefault(number, []).append(Media(item.id, offset, item.length))
        return [
            Prompt(self.tokens[start : start + length], self.scope, media.get(start // length, ()))
            for start in range(0, len(self), length)
        ]

    def __bytes__(self) -> bytes:
        """The token ids at four bytes each, little-endian, without a copy."""
        return self._packed

    def __len__(self) -> int:
        return len(self._packed) // 4

    def __repr__(self) -> str:
        return f"Prompt(<{len(self)} tokens>, {self.scope!r}, media={self.media!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Prompt, (self.tokens.tolist(), self.scope, self.media)
