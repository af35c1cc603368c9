"""Remembering the tokens that workers made of inline images, so that they need not be asked again.

An image is known by its content and by the scope that sent it. An image behind a URL is never
remembered, since it may change.
"""

import hashlib
from array import array
from typing import Any, NamedTuple

import msgspec

from kvatlas.api.inputs import ChatInput, Rendered, RenderInput
from kvatlas.keys.own import scope_digest
from kvatlas.scope import Media, Scope
from kvatlas.tokenization.bounded_cache import BoundedCache

MAX_BYTES = 64 << 20
_OVERHEAD_BYTES = 512
_TOKEN_BYTES = 4


class RememberedRendering(NamedTuple):
    rendered: Rendered
    """The tokens of a whole chat, or of one image alone."""
    placeholder: int = 0
    """For an image, the one token that the chat template writes in its place."""


def new_image_cache() -> BoundedCache[RememberedRendering]:
    def size_of(entry: RememberedRendering) -> int:
        return len(entry.rendered.tokens) + _OVERHEAD_BYTES * (1 + len(entry.rendered.media))

    return BoundedCache(MAX_BYTES, size_of)


class MultimodalChat:
    """A chat with images, and what the cache knows about them."""

    def __init__(
        self,
        cache: BoundedCache[RememberedRendering],
        item: RenderInput,
        chat: ChatInput,
        scope: Scope,
        text_tokens: bytes | None,
    ) -> None:
        """`text_tokens` is the chat with one placeholder for each image, if that could be made."""
        owner = scope_digest(scope)

        def key_of(content: Any) -> bytes:
            described = msgspec.json.encode([item.media_options, content])
            return hashlib.sha256(owner + described).digest()

        self._cache = cache
        self._text_tokens = text_tokens
        self._image_keys = [key_of(one) if _is_inline_image(one) else None for one in chat.media()]
        self._chat_key = None
        if all(self._image_keys):
            self._chat_key = key_of([item.path, chat.tokenize_body(), chat.may_call_tools])

    def remembered(self) -> Rendered | None:
        """Return what a worker has rendered for this very chat."""
        entry = self._cache.get(self._chat_key)
        return None if entry is None else entry.rendered

    def assemble(self) -> Rendered | None:
        """Replace each placeholder in the text by its image's tokens, if all of those are known."""
        entries = [self._cache.get(key) for key in self._image_keys]
        images = [entry for entry in entries if entry is not None]
        if self._text_tokens is None or len(images) < len(entries):
            return None
        text = array("I", self._text_tokens)
        placeholders = {image.placeholder for image in images}
        if len(placeholders) > 1 or sum(map(text.count, placeholders)) != len(images):
            return None
        tokens = array("I")
        media = []
        start = 0
        for (image_tokens, (item,)), placeholder in images:
            position = text.index(placeholder, start)
            tokens += text[start:position]
            media.append(Media(item.id, len(tokens), item.length))
            tokens.frombytes(image_tokens)
            start = position + 1
        return Rendered((tokens + text[start:]).tobytes(), tuple(media))

    def learn(self, rendered: Rendered) -> None:
        """Remember a worker's rendering of the chat, and of each image if they can be cut out."""
        if self._chat_key is not None:
            self._cache.put(self._chat_key, RememberedRendering(rendered))
        if self._text_tokens is None or len(rendered.media) != len(self._image_keys):
            return
        text = bytearray()
        images = []
        image_end = 0
        for item in rendered.media:
            image_start = _TOKEN_BYTES * item.offset
            text += rendered.tokens[image_end:image_start]
            image_end = image_start + _TOKEN_BYTES * item.length
            placeholder = self._text_tokens[len(text) : len(text) + _TOKEN_BYTES]
            text += placeholder
            alone = Rendered(
                rendered.tokens[image_start:image_end], (Media(item.id, 0, item.length),)
            )
            images.append(RememberedRendering(alone, int.from_bytes(placeholder, "little")))
        # The images count only if all the rest is the gateway's own text.
        if text + rendered.tokens[image_end:] == self._text_tokens:
            for key, image in zip(self._image_keys, images, strict=True):
                if key is not None:
                    self._cache.put(key, image)


def _is_inline_image(part: Any) -> bool:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return url.startswith("data:")
    return False
