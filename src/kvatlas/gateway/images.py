"""What workers have made of inline images, so that they need not be asked again.

An image is known by its content and the scope that sent it. One behind a URL is never remembered,
since it may change.
"""

import hashlib
import threading
from array import array
from collections import OrderedDict
from typing import Any, NamedTuple

import msgspec

from kvatlas.api.inputs import ChatInput, Rendered, RenderInput
from kvatlas.keys.own import scope_digest
from kvatlas.scope import Media, Scope

MAX_BYTES = 64 << 20
_ENTRY_BYTES = 512


class _Entry(NamedTuple):
    rendered: Rendered
    """Of a whole chat, or of one image alone."""
    marker: int = 0
    """The token that the template writes for the image."""


class Images:
    """Safe to use from several threads."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._bytes = 0

    def get(self, name: bytes) -> _Entry | None:
        with self._lock:
            if name in self._entries:
                self._entries.move_to_end(name)
            return self._entries.get(name)

    def put(self, name: bytes, entry: _Entry) -> None:
        with self._lock:
            if name in self._entries:
                self._bytes -= _size(self._entries.pop(name))
            self._entries[name] = entry
            self._bytes += _size(entry)
            while self._bytes > MAX_BYTES:
                self._bytes -= _size(self._entries.popitem(last=False)[1])


def _size(entry: _Entry) -> int:
    return len(entry.rendered.tokens) + _ENTRY_BYTES * (1 + len(entry.rendered.media))


class Illustrated:
    """A chat with images. `text` has its tokens with one marker for each, if we can make those."""

    def __init__(
        self, images: Images, item: RenderInput, chat: ChatInput, scope: Scope, text: bytes | None
    ) -> None:
        def name(content: Any) -> bytes:
            return hashlib.sha256(
                context + msgspec.json.encode([item.media_options, content])
            ).digest()

        context, parts = scope_digest(scope), chat.media()
        self._images, self._text = images, text
        self._names = [name(part) if _is_inline_image(part) else None for part in parts]
        self._whole = name([item.path, chat]) if all(self._names) else None

    def repeated(self) -> Rendered | None:
        """What a worker has said of this very chat."""
        entry = self._whole and self._images.get(self._whole)
        return entry.rendered if entry else None

    def assembled(self) -> Rendered | None:
        """The text, with what a worker has said of each image in the place of its marker."""
        known = [entry for name in self._names if name and (entry := self._images.get(name))]
        if self._text is None or len(known) < len(self._names):
            return None
        text, tokens, media = array("I", self._text), array("I"), []
        markers = {entry.marker for entry in known}
        if sum(map(text.count, markers)) != len(known) or len(markers) > 1:
            return None
        start = 0
        for (image, (item,)), marker in known:
            tokens += text[start : (at := text.index(marker, start))]
            media.append(Media(item.id, len(tokens), item.length))
            tokens.frombytes(image)
            start = at + 1
        return Rendered((tokens + text[start:]).tobytes(), tuple(media))

    def learn(self, rendered: Rendered) -> None:
        if self._whole is not None:
            self._images.put(self._whole, _Entry(rendered))
        if self._text is None or len(rendered.media) != len(self._names):
            return
        # It counts only if all else is our own text, with one token of it for each image.
        tokens, text, start, entries = rendered.tokens, bytearray(), 0, []
        for item in rendered.media:
            text += tokens[start : 4 * item.offset]
            marker, start = self._text[len(text) : len(text) + 4], 4 * (item.offset + item.length)
            alone = Rendered(tokens[4 * item.offset : start], (Media(item.id, 0, item.length),))
            entries.append(_Entry(alone, int.from_bytes(marker, "little")))
            text += marker
        if text + tokens[start:] == self._text:
            for name, entry in zip(self._names, entries, strict=True):
                if name is not None:
                    self._images.put(name, entry)


def _is_inline_image(part: Any) -> bool:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return url.startswith("data:")
    return False
