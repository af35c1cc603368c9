"""Caches the tokens of a conversation's earlier turns, so that only the new turns are encoded.

A tokenizer first splits its text at added tokens, and then encodes each piece on its own. So if a
text is cut just before such a token, the tokens of the two parts are those of the whole.
`safe_separators` finds the added tokens for which nothing in the tokenizer can change that.
"""

from collections.abc import Callable, Hashable, Sequence

from msgspec import Struct

from kvatlas.tokenization.bounded_cache import BoundedCache

MAX_BYTES = 128 << 20
MIN_PREFIX_LENGTH = 4096
"""A prefix with fewer characters is not cached."""
_MAX_LOOKUPS = 16
"""A cached prefix is looked for at so many of a text's last separators."""
_KEY_LENGTH = 128
"""A key covers only so many of a prefix's last characters, so a hit is compared in full."""


class AddedToken(Struct):
    """An entry of `added_tokens` in a tokenizer.json."""

    content: str
    normalized: bool = False
    lstrip: bool = False
    single_word: bool = False


def safe_separators(added_tokens: Sequence[AddedToken], text: str) -> list[str]:
    """Return the added tokens in `text` before which any text can be cut and encoded in parts."""
    present = [token for token in added_tokens if token.content in text]
    return [token.content for token in present if _is_safe(token, added_tokens)]


def _is_safe(token: AddedToken, added_tokens: Sequence[AddedToken]) -> bool:
    separator = token.content
    if not separator or separator != separator.strip():
        return False
    if token.normalized or token.lstrip or token.single_word:
        return False
    for other in added_tokens:
        # A token that starts before the cut could reach across it.
        tails = (other.content[start:] for start in range(1, len(other.content)))
        if any(tail.startswith(separator) or separator.startswith(tail) for tail in tails):
            return False
        # A whole-word token that ends at the cut depends on the character after it.
        if other.single_word:
            return False
        # A longer token may match in the separator's place.
        if other.content != separator and other.content.startswith(separator):
            return False
    return True


class PrefixTokenCache:
    """Encodes rendered chats, and keeps the tokens of each up to its last `separator`.

    `encode` must return packed tokens, and add no special tokens. Threads may share the cache.
    """

    def __init__(self, separator: str, encode: Callable[[str], bytes]) -> None:
        self._separator = separator
        self._encode = encode
        self._prefixes: BoundedCache[tuple[str, bytes]] = BoundedCache(MAX_BYTES, _size)

    def encode(self, text: str, namespace: Hashable) -> bytes:
        """Return a text's tokens.

        Only texts of the same `namespace` share cached tokens, so the time that a call takes
        reveals nothing about another client's prompts.
        """
        cut = text.rfind(self._separator)
        if cut < MIN_PREFIX_LENGTH:
            return self._encode(text)
        cached_length, tokens = self._pop_longest_prefix(text, cut, namespace)
        if cached_length < cut:
            tokens += self._encode(text[cached_length:cut])
        self._prefixes.put(_key(text, cut, namespace), (text[:cut], tokens))
        return tokens + self._encode(text[cut:])

    def _pop_longest_prefix(self, text: str, cut: int, namespace: Hashable) -> tuple[int, bytes]:
        """Return the longest cached prefix's length and tokens. A longer one will replace it."""
        for _ in range(_MAX_LOOKUPS):
            key = _key(text, cut, namespace)
            cached = self._prefixes.get(key)
            if cached is not None and text.startswith(cached[0]):
                self._prefixes.discard(key)
                return cut, cached[1]
            cut = text.rfind(self._separator, 0, cut)
            if cut < MIN_PREFIX_LENGTH:
                break
        return 0, b""


def _key(text: str, cut: int, namespace: Hashable) -> Hashable:
    return namespace, cut, hash(text[max(cut - _KEY_LENGTH, 0) : cut])


def _size(cached: tuple[str, bytes]) -> int:
    text, tokens = cached
    return len(text) * (1 if text.isascii() else 4) + len(tokens)
