"""This module computes SGLang's page hashes, as of version 0.5.23.

They form a SHA-256 chain over the tokens, which starts at a root for the salt.
"""

import hashlib
import struct
from collections.abc import Iterator
from typing import Literal

from kvatlas.keys.dynamo import check_block_size
from kvatlas.scope import Prompt

Format = Literal["default", "dynamo"]


def event_hashes(
    prompt: Prompt,
    page_size: int,
    *,
    bigram: bool = False,
    extra_key: str | None = None,
    event_format: Format = "default",
) -> list[int]:
    """Return the signed hash that SGLang publishes for each whole page.

    SGLang hashes an adapter's internal id, so pass that id as the adapter's `version`.
    """
    if event_format not in ("default", "dynamo"):
        raise ValueError(f"event_format must be default or dynamo, not {event_format!r}")
    salt = prompt.scope.salt or None
    key = _effective_extra_key(prompt, extra_key)
    root = b"" if salt is None else _sha256(b"sglang-cache-salt-v1\0" + _utf8(salt))
    digests = _page_digests(prompt, page_size, bigram, root)

    if event_format == "dynamo":
        has_namespace = key is not None or salt is not None
        namespace_salt = salt
    else:
        has_namespace = prompt.scope.adapter is not None
        namespace_salt = None
    if has_namespace:
        seed = _namespace(b"sglang-kv-event-namespace-v1", key, namespace_salt)
        digests = (_sha256(seed + digest[:8]) for digest in digests)
    return [int.from_bytes(digest[:8], signed=True) for digest in digests]


def storage_hashes(
    prompt: Prompt, page_size: int, *, bigram: bool = False, extra_key: str | None = None
) -> list[str]:
    """Return the name under which SGLang keeps each whole page in external storage."""
    salt = prompt.scope.salt or None
    key = _effective_extra_key(prompt, extra_key)
    root = b""
    if key is not None or salt is not None:
        root = _namespace(b"sglang-cache-namespace-v1", key, salt)
    return [digest.hex() for digest in _page_digests(prompt, page_size, bigram, root)]


def _effective_extra_key(prompt: Prompt, extra_key: str | None) -> str | None:
    """Return the request's `extra_key` with the adapter's id appended, as SGLang does."""
    adapter = prompt.scope.adapter
    if adapter is None:
        return extra_key
    if adapter.version is None:
        raise ValueError("SGLang hashes an adapter's id; give it as Adapter(name, version=id)")
    return (extra_key or "") + adapter.version


def _page_digests(prompt: Prompt, size: int, bigram: bool, root: bytes) -> Iterator[bytes]:
    check_block_size(size)
    tokens = prompt.wide_tokens()
    page_span = size + 1 if bigram else size
    digest = root
    for start in range(0, len(tokens) - page_span + 1, size):
        page = tokens[start : start + size]
        if bigram:
            pairs = zip(page, tokens[start + 1 : start + size + 1], strict=True)
            page = [token for pair in pairs for token in pair]
        if max(page) >> 32:  # A page with a wide token is marked, and has 8 bytes for each token.
            packed = b"\xff" + struct.pack(f"<{len(page)}Q", *page)
        else:
            packed = struct.pack(f"<{len(page)}I", *page)
        digest = _sha256(digest + packed)
        yield digest


def _namespace(tag: bytes, *parts: str | None) -> bytes:
    data = tag
    for part in parts:
        if part is None:
            data += b"\0"
        else:
            text = _utf8(part)
            data += b"\1" + len(text).to_bytes(8, "little") + text
    return _sha256(data)


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
