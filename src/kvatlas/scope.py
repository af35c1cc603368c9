"""These values identify a prompt: its tokens, its media, and its scope.

A scope is a model, a LoRA adapter and a cache salt. Two prompts share cached blocks only if their
scopes are equal.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kvatlas._native import pack_tokens

if TYPE_CHECKING:
    from typing_extensions import Buffer

MAX_MEDIA_DEPTH = 4
"""The lengths of a prompt's media may add up to this many times the prompt's length.

It is above 1 because media may overlap, as a video and its sound do.
"""

WIDE_TOKEN = (1 << 32) - 1
"""This id replaces a wide token, which is one whose id needs more than 32 bits.

SGLang gives such ids to media. A prompt keeps each run of equal wide tokens as a `Media` item.
"""


def _require(name: str, value: object, kinds: tuple[type, ...], expected: str) -> None:
    if not isinstance(value, kinds) or isinstance(value, bool):
        raise _wrong_type(name, expected, value)


def _wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, not {type(value).__name__}")


_NONE = type(None)
_set = object.__setattr__


@dataclass(frozen=True, slots=True)
class Adapter:
    """An Adapter identifies a LoRA adapter.

    `version` names the adapter's weights, and `engine_id` is the integer that TensorRT-LLM hashes.
    vLLM's events carry neither, so the index tells adapters apart by name alone.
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
    """A scope says which cached blocks a prompt may reuse: those stored under an equal scope.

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

    def __reduce__(self) -> tuple[Any, ...]:
        return Scope, (self.model, self.adapter, self.salt)  # A dataclass's own way is slower.


@dataclass(frozen=True, slots=True)
class Media:
    """A Media item is an image or other input, whose `length` placeholders start at `offset`."""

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
        """Return the numbers of the blocks of `size` tokens that contain part of this item.

        With `overlap`, each block also covers the first token of the next block.
        """
        first_token = max(self.offset - 1, 0) if overlap else self.offset
        last_token = self.offset + self.length - 1
        return range(first_token // size, last_token // size + 1)


def _pack_wide(tokens: Any, error: ValueError) -> tuple[bytes, list[Media]]:
    """Pack tokens that `pack_tokens` refused, and return a Media item for each run of wide ones.

    `error` is that refusal. It is raised again if the tokens have another fault.
    """
    values = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(values, list | tuple) or not all(isinstance(one, int) for one in values):
        raise error
    packed = pack_tokens([WIDE_TOKEN if WIDE_TOKEN < one < 1 << 64 else one for one in values])
    media = []
    offset = 0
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
    """A prompt holds token ids, and everything else that determines their KV values.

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
            _require("each item of media", item, (Media,), "a Media")
            if item.offset + item.length > len(self):
                raise ValueError(
                    f"media at offset {item.offset} with length {item.length} "
                    f"end beyond the prompt's {len(self)} tokens"
                )
        if sum(item.length for item in self.media) > MAX_MEDIA_DEPTH * len(self):
            raise ValueError(f"media cover the prompt more than {MAX_MEDIA_DEPTH} times over")

    @property
    def tokens(self) -> memoryview:
        """Return the token ids, as a read-only sequence of 32-bit integers."""
        return memoryview(self._packed).cast("I")

    def wide_tokens(self) -> list[int]:
        """Return the token ids as they were given, including those beyond 32 bits."""
        tokens: list[int] = self.tokens.tolist()
        for item in self.media:
            if not isinstance(item.id, bytes) or len(item.id) != 8:
                continue
            if tokens[item.offset] == WIDE_TOKEN:
                wide_id = int.from_bytes(item.id)
                tokens[item.offset : item.offset + item.length] = [wide_id] * item.length
        return tokens

    def pieces(self, length: int) -> list["Prompt"]:
        """Split the prompt into consecutive prompts of at most `length` tokens, in its scope."""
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
        """Return the token ids at four bytes each, little-endian, without copying them."""
        return self._packed

    def __len__(self) -> int:
        return len(self._packed) // 4

    def __repr__(self) -> str:
        return f"Prompt(<{len(self)} tokens>, {self.scope!r}, media={self.media!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_prompt, (self._packed, self.scope, self.media)


def _unpickle_prompt(packed: bytes, scope: Scope, media: tuple[Media, ...]) -> Prompt:
    return Prompt(memoryview(packed).cast("I"), scope, media)
