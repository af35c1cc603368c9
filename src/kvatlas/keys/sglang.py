"""SGLang's page hashes, as of 0.5.23: a SHA-256 chain over the tokens, from a root for the salt."""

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
    """What it publishes for each whole page, signed.

    It hashes an adapter's internal id: give that as the adapter's `version`.
    """
    if event_format not in ("default", "dynamo"):
        raise ValueError(f"event_format must be default or dynamo, not {event_format!r}")
    salt, key = prompt.scope.salt or None, _effective_key(prompt, extra_key)
    root = b"" if salt is None else _sha256(b"sglang-cache-salt-v1\0" + _utf8(salt))
    digests = _chain(prompt, page_size, bigram, root)
    shown = salt if event_format == "dynamo" else None
    if prompt.scope.adapter or (event_format == "dynamo" and (key is not None or salt)):
        seed = _namespace(b"sglang-kv-event-namespace-v1", key, shown)
        digests = (_sha256(seed + digest[:8]) for digest in digests)
    return [int.from_bytes(digest[:8], signed=True) for digest in digests]


def storage_hashes(
    prompt: Prompt, page_size: int, *, bigram: bool = False, extra_key: str | None = None
) -> list[str]:
    """The names of its whole pages in external storage."""
    salt, key = prompt.scope.salt or None, _effective_key(prompt, extra_key)
    root = b"" if key is None and not salt else _namespace(b"sglang-cache-namespace-v1", key, salt)
    return [digest.hex() for digest in _chain(prompt, page_size, bigram, root)]


def _effective_key(prompt: Prompt, extra_key: str | None) -> str | None:
    if (adapter := prompt.scope.adapter) is None:
        return extra_key
    if adapter.version is None:
        raise ValueError("SGLang hashes an adapter's id; give it as Adapter(name, version=id)")
    return (extra_key or "") + adapter.version


def _chain(prompt: Prompt, size: int, bigram: bool, digest: bytes) -> Iterator[bytes]:
    check_block_size(size)
    tokens = prompt.wide_tokens()
    for start in range(0, len(tokens) - bigram - size + 1, size):
        page = tokens[start : start + size]
        if bigram:
            pairs = zip(page, tokens[start + 1 : start + size + 1], strict=True)
            page = [token for pair in pairs for token in pair]
        mark, code = (b"\xff", "Q") if max(page) >> 32 else (b"", "I")
        yield (digest := _sha256(digest + mark + struct.pack(f"<{len(page)}{code}", *page)))


def _namespace(tag: bytes, *parts: str | None) -> bytes:
    for part in parts:
        text = _utf8(part or "")
        tag += b"\0" if part is None else b"\1" + len(text).to_bytes(8, "little") + text
    return _sha256(tag)


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
