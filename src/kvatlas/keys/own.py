"""How our own cache names a scope, and labels a prefix in its events."""

import dataclasses
import hashlib
from collections.abc import Iterable

from kvatlas._native import Chain, xxh3
from kvatlas.scope import Media, Prompt, Scope


def scope_digest(scope: Scope) -> bytes:
    return hashlib.sha256(tagged(scope)).digest()


def tagged(value: object) -> bytes:
    """An encoding in which no two values meet: None, 0, "" and b"" all differ.

    It takes a dataclass's fields as it finds them, so that it cannot forget a new one.
    """
    if value is None:
        return b"n"
    if isinstance(value, str):
        tag, body = b"s", value.encode("utf-8", "surrogatepass")
    elif isinstance(value, bytes):
        tag, body = b"b", value
    elif isinstance(value, int):
        tag, body = b"i", b"%x" % value
    elif dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        tag, body = b"d", b"".join([tagged(getattr(value, field.name)) for field in fields])
    else:
        raise TypeError(f"a scope cannot hold a {type(value).__name__}")
    return b"%b%d:%b" % (tag, len(body), body)


def root_label(digest: bytes) -> int:
    """What stands before the first unit of a scope with this digest."""
    return int.from_bytes(digest[:8])


def labels_after(
    before: int, tokens: bytes, start: int, media: Iterable[Media], unit: int
) -> bytes:
    """A u64 for each whole unit of `tokens`, which begin at `start` in their sequence."""
    extras = [
        ((item.offset - start) // unit, xxh3(tagged(item), 0))
        for item in media
        if item.offset >= start
    ]
    return Chain(tokens, unit, False, 0, extras, before, 0).keys()


def prompt_labels(prompt: Prompt, unit: int) -> bytes:
    root = root_label(scope_digest(prompt.scope))
    return labels_after(root, bytes(prompt), 0, prompt.media, unit)
