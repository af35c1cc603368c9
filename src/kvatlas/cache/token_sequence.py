"""This module compares sequences. Within a scope, they share cache while tokens and media agree."""

from kvatlas._native import equal_tokens
from kvatlas.keys.own import tagged
from kvatlas.scope import Media, Prompt

RangeKey = bytes | tuple[bytes, tuple[Media, ...]]
"""A range key has the tokens of a range of positions, and any media that begin in that range."""


def _media_order(item: Media) -> tuple[int, bytes]:
    return item.offset, tagged(item)


class TokenSequence:
    """A token sequence has a lease's verified tokens, packed as u32, and its sorted media."""

    __slots__ = ("length", "media", "tokens")

    def __init__(self, prompt: Prompt) -> None:
        self.tokens: bytes | bytearray = bytes(prompt)
        self.length = len(prompt)
        self.media = tuple(sorted(prompt.media, key=_media_order))

    def extend(self, packed: bytes) -> None:
        """Append packed tokens. The prompt's bytes are copied only when the first are appended."""
        if isinstance(self.tokens, bytes):
            self.tokens = bytearray(self.tokens)
        self.tokens += packed
        self.length += len(packed) // 4

    def key(self, start: int, end: int) -> RangeKey:
        """Return the key of the positions from `start` up to `end`.

        Two sequences that agree up to `start` also agree up to `end` if their keys are equal.
        """
        tokens = bytes(self.tokens[4 * start : 4 * end])
        if not self.media:
            return tokens
        media = tuple(item for item in self.media if start <= item.offset < end)
        return (tokens, media) if media else tokens

    def first_mismatch(
        self, start: int, end: int, tokens: bytearray, offset: int, media: tuple[Media, ...]
    ) -> int:
        """Return the first position from `start` at which another sequence differs, or `end`.

        `tokens` are the other sequence's tokens from the position `offset` on, and `media` are all
        of its media.
        """
        if self.media or media:
            end = min(end, _first_media_mismatch(self.media, media, end))
        if end <= start:
            return start
        return start + equal_tokens(self.tokens, start, tokens, start - offset, end - start)


def _first_media_mismatch(left: tuple[Media, ...], right: tuple[Media, ...], default: int) -> int:
    """Return the offset of the first item that only one side has, or `default` if there is none."""
    for left_item, right_item in zip(left, right, strict=False):
        if left_item != right_item:
            return min(left_item.offset, right_item.offset)
    if len(left) > len(right):
        return left[len(right)].offset
    if len(right) > len(left):
        return right[len(left)].offset
    return default
