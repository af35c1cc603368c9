"""Turning a growing sequence of tokens into text that is safe to send."""

from collections.abc import Callable, Sequence

CONTEXT = 4
"""A token's text may depend on those before it, as when a first one loses its space."""


class TextStream:
    """Holds back half a character, and whatever may yet turn out to begin a stop string."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        *,
        include_stop: bool = False,
    ) -> None:
        self.stopped_by: str | None = None
        self._decode, self._stops, self._include_stop = decode, stops, include_stop
        self._tokens = list(prompt[-CONTEXT:])
        if decode(self._tokens).endswith("\ufffd"):
            self._tokens = []
        self._read = len(self._tokens)
        self._held = ""

    def add(self, token: int, *, may_stop: bool = True) -> str:
        self._tokens.append(token)
        new = self._unread()
        if not new or new.endswith("\ufffd"):
            return ""
        self._tokens, self._read = self._tokens[self._read :], len(self._tokens) - self._read
        text, old = self._held + new, len(self._held)
        places = [
            (at + len(stop), at, stop)
            for stop in (self._stops if may_stop else ())
            if (at := text.find(stop, max(0, old + 1 - len(stop)))) >= 0
        ]
        if places:
            end, start, self.stopped_by = min(places, key=lambda place: place[0])
            self._held = ""
            return text[: end if self._include_stop else start]
        cut = next((at for at in range(len(text)) if self._may_begin_stop(text[at:])), len(text))
        self._held = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        return self._held + self._unread()

    def _unread(self) -> str:
        return self._decode(self._tokens)[len(self._decode(self._tokens[: self._read])) :]

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
