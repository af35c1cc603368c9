"""What two sequences must have in common to share cache within a scope: tokens and media."""

from kvatlas._native import equal_tokens
from kvatlas.keys.own import tagged
from kvatlas.scope import Media, Prompt

Key = bytes | tuple[bytes, tuple[Media, ...]]


def _order(item: Media) -> tuple[int, bytes]:
    return item.offset, tagged(item)


class Content:
    """The tokens and media of a sequence that may grow."""

    __slots__ = ("length", "media", "tokens")

    def __init__(self, prompt: Prompt) -> None:
        self.tokens: bytes | bytearray = bytes(prompt)
        self.length = len(prompt)
        self.media = tuple(sorted(prompt.media, key=_order))

    def extend(self, packed: bytes) -> None:
        if isinstance(self.tokens, bytes):
            self.tokens = bytearray(self.tokens)
        self.tokens += packed
        self.length += len(packed) // 4

    def key(self, start: int, end: int) -> Key:
        """Tells whether two sequences that agree up to `start` also do up to `end`."""
        tokens = bytes(self.tokens[4 * start : 4 * end])
        media = self.media and tuple(item for item in self.media if start <= item.offset < end)
        return (tokens, media) if media else tokens

    def agreement(
        self, start: int, end: int, tokens: bytearray, offset: int, media: tuple[Media, ...]
    ) -> int:
        """Where, from `start` to `end`, it parts from another sequence.

        That one has all of `media`, and `tokens` from the position `offset` on.
        """
        if self.media or media:
            end = min(end, _first_difference(self.media, media, end))
        if end <= start:
            return start
        return start + equal_tokens(self.tokens, start, tokens, start - offset, end - start)


def _first_difference(ours: tuple[Media, ...], theirs: tuple[Media, ...], otherwise: int) -> int:
    for one, other in zip(ours, theirs, strict=False):
        if one != other:
            return min(one.offset, other.offset)
    rest = ours[len(theirs) :] or theirs[len(ours) :]
    return rest[0].offset if rest else otherwise
