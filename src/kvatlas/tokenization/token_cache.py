"""Reusing the tokens of a conversation's earlier turns.

A tokenizer first cuts its text at added tokens, and then encodes each piece on its own. So if a
text is cut just before such a token, the tokens of the two parts are those of the whole. `seams`
gives the added tokens for which nothing in the tokenizer's definition can change that.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

MAX_BYTES = 128 << 20
LEAST_LENGTH = 4096
_TRIED_SEAMS, _KEY_LENGTH = 16, 128


def seams(definition: dict[str, Any], text: str) -> list[str]:
    """Those that occur in `text`. `definition` is that of a tokenizer.json."""
    added = definition.get("added_tokens") or []
    if definition["model"].get("dropout"):
        return []

    def is_safe(token: dict[str, Any]) -> bool:
        ours = token["content"]
        if not ours.strip() == ours != "" or any(
            map(token.get, ("normalized", "lstrip", "single_word"))
        ):
            return False
        for other in added:
            theirs = other["content"]
            # One that starts before the cut could reach across it.
            tails = (theirs[at:] for at in range(1, len(theirs)))
            if any(tail.startswith(ours) or ours.startswith(tail) for tail in tails):
                return False
            # One that ends at the cut may look past it, and a longer one may win in its place.
            if other.get("single_word") or (theirs != ours and theirs.startswith(ours)):
                return False
        return True

    return [token["content"] for token in added if token["content"] in text and is_safe(token)]


class Turns:
    """Safe to use from several threads. `encode` gives packed tokens, and adds none of its own."""

    def __init__(self, seam: str, encode: Callable[[str], bytes]) -> None:
        self._seam, self._encode = seam, encode
        self._known: OrderedDict[Hashable, tuple[str, bytes]] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def encode(self, text: str, owner: Hashable) -> bytes:
        """Only the same `owner` gains time from an earlier text, so that time tells no secret."""
        if (cut := text.rfind(self._seam)) < LEAST_LENGTH:
            return self._encode(text)
        start, tokens = self._take(text, cut, owner)
        if start < cut:
            tokens += self._encode(text[start:cut])
        self._keep(_key(text, cut, owner), text[:cut], tokens)
        return tokens + self._encode(text[cut:])

    def _take(self, text: str, cut: int, owner: Hashable) -> tuple[int, bytes]:
        """The longest known beginning, which the longer one is about to replace."""
        with self._lock:
            for _ in range(_TRIED_SEAMS):
                known = self._known.get(key := _key(text, cut, owner))
                if known is not None and text.startswith(known[0]):
                    self._bytes -= _size(self._known.pop(key))
                    return cut, known[1]
                if (cut := text.rfind(self._seam, 0, cut)) < LEAST_LENGTH:
                    break
        return 0, b""

    def _keep(self, key: Hashable, text: str, tokens: bytes) -> None:
        with self._lock:
            if key in self._known:
                self._bytes -= _size(self._known.pop(key))
            self._known[key] = text, tokens
            self._bytes += _size(self._known[key])
            while self._bytes > MAX_BYTES:
                self._bytes -= _size(self._known.popitem(last=False)[1])


def _key(text: str, cut: int, owner: Hashable) -> Hashable:
    return owner, cut, hash(text[max(cut - _KEY_LENGTH, 0) : cut])


def _size(known: tuple[str, bytes]) -> int:
    text, tokens = known
    return len(text) * (1 if text.isascii() else 4) + len(tokens)
