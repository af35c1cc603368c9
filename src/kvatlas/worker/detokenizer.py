"""Turns a growing sequence of tokens into text that is safe to send."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

CONTEXT_TOKENS = 4
"""A token is decoded after this many of the tokens before it, because its text may depend on them.

For example, some tokenizers drop the leading space of the first token.
"""


class _StopMatch(NamedTuple):
    stop: str
    start: int
    end: int


class IncrementalDetokenizer:
    """Decodes tokens one at a time, and finds stop strings.

    Text is held back while it ends in an incomplete character, or may begin a stop string.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        *,
        include_stop: bool = False,
    ) -> None:
        self.stopped_by: str | None = None
        """The stop string that has ended the text, if any."""
        self._decode = decode
        self._stops = stops
        self._include_stop = include_stop
        self._tokens = list(prompt[-CONTEXT_TOKENS:])
        """The tokens that serve as context, followed by the tokens that have not become text."""
        if decode(self._tokens).endswith("\ufffd"):
            self._tokens = []
        self._context_length = len(self._tokens)
        self._held_text = ""

    def add(self, token: int, *, may_stop: bool = True) -> str:
        """Take the next token, and return the text that can now be sent."""
        self._tokens.append(token)
        new_text = self._pending_text()
        if not new_text or new_text.endswith("\ufffd"):
            return ""
        self._tokens = self._tokens[self._context_length :]
        self._context_length = len(self._tokens)
        text = self._held_text + new_text
        match = self._find_stop(text, len(self._held_text)) if may_stop else None
        if match is not None:
            self.stopped_by = match.stop
            self._held_text = ""
            return text[: match.end if self._include_stop else match.start]
        safe_length = self._safe_length(text)
        self._held_text = text[safe_length:]
        return text[:safe_length]

    def finish(self) -> str:
        """Return all text that has been held back."""
        return self._held_text + self._pending_text()

    def _pending_text(self) -> str:
        context = self._decode(self._tokens[: self._context_length])
        return self._decode(self._tokens)[len(context) :]

    def _find_stop(self, text: str, searched: int) -> _StopMatch | None:
        """Return the first stop string to end after the first `searched` characters."""
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, searched + 1 - len(stop)))
            if start >= 0:
                matches.append(_StopMatch(stop, start, start + len(stop)))
        return min(matches, key=lambda match: match.end, default=None)

    def _safe_length(self, text: str) -> int:
        """Return the length of the text without the longest ending that begins a stop string."""
        for length in range(len(text)):
            if any(stop.startswith(text[length:]) for stop in self._stops):
                return length
        return len(text)
