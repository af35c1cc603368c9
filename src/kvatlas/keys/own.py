"""This module has the hashes of `kvatlas.cache`: scope digests, and the labels in its events."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable

from kvatlas._native import Chain, xxh3
from kvatlas.scope import Media, Prompt, Scope

_LONGEST_CACHED_SALT = 256


def scope_digest(scope: Scope) -> bytes:
    """Return a SHA-256 that covers every field of the scope."""
    if len(scope.salt or "") > _LONGEST_CACHED_SALT:
        return _scope_digest.__wrapped__(scope)
    return _scope_digest(scope)


@functools.lru_cache(maxsize=1024)
def _scope_digest(scope: Scope) -> bytes:
    """Remember the latest digests, since a gateway needs one several times for each request."""
    return hashlib.sha256(tagged(scope)).digest()


def tagged(value: object) -> bytes:
    """Encode a value with its type and length, so that None, 0, "" and b"" all differ.

    A dataclass's fields are found by reflection, so that a new field cannot be forgotten.
    """
    if value is None:
        return b"n"
    if isinstance(value, str):
        tag = b"s"
        body = value.encode("utf-8", "surrogatepass")
    elif isinstance(value, bytes):
        tag = b"b"
        body = value
    elif isinstance(value, int):
        tag = b"i"
        body = b"%x" % value
    elif dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        tag = b"d"
        body = b"".join([tagged(getattr(value, field.name)) for field in fields])
    else:
        raise TypeError(f"a scope cannot hold a {type(value).__name__}")
    return b"%b%d:%b" % (tag, len(body), body)


def root_label(digest: bytes) -> int:
    """Return the label from which the first match unit of a scope is chained."""
    return int.from_bytes(digest[:8])


def labels_after(
    before: int, tokens: bytes, start: int, media: Iterable[Media], unit: int
) -> bytes:
    """Return a u64 label for each whole match unit of `tokens`, chained from the label `before`.

    `start` is the position of the first token in its sequence.
    """
    extras = [
        ((item.offset - start) // unit, xxh3(tagged(item), 0))
        for item in media
        if item.offset >= start
    ]
    return Chain(tokens, unit, False, 0, extras, before, 0).keys()


def prompt_labels(prompt: Prompt, unit: int) -> bytes:
    """Return a u64 label for each whole match unit of a prompt."""
    root = root_label(scope_digest(prompt.scope))
    return labels_after(root, bytes(prompt), 0, prompt.media, unit)
