"""The messages with which one worker fetches KV cache from another."""

import numpy as np
import safetensors.numpy
from msgspec import Struct
from safetensors import SafetensorError

from kvatlas.keys.own import scope_digest
from kvatlas.scope import Prompt
from kvatlas.worker.memory import ExportedPrefix

READ_PATH = "/kv_transfer/read"
RELEASE_PATH = "/kv_transfer/release"
PULL_PATH = "/kv_transfer/pull"


class FetchError(Exception):
    """The blocks could not be fetched, or are not the ones that the request needs."""


class HandoffName(Struct):
    """Names a pinned handoff. The name cannot be guessed, so knowing it is the permission."""

    request_id: str


class PullQuery(Struct):
    """Asks for the longest cached prefix of a prompt."""

    model: str
    salt: str | None
    tokens: list[int]


def pack_export(export: ExportedPrefix) -> bytes:
    """Return an export as a safetensors file, with its tokens and the digest of its scope."""
    tensors: dict[str, np.ndarray] = {
        "tokens": np.frombuffer(bytes(export.prefix), np.uint32),
        "scope": np.frombuffer(scope_digest(export.prefix.scope), np.uint8),
    }
    for group, blocks in enumerate(export.blocks):
        tensors |= {f"{group}/{number}": page for number, page in blocks.items()}
    return safetensors.numpy.save(tensors)


def unpack_export(
    data: bytes, prompt: Prompt, page_shapes: list[tuple[int, ...]]
) -> ExportedPrefix:
    """Read an export, or raise ValueError unless it is for a prefix of `prompt` on this model."""
    try:
        tensors = safetensors.numpy.load(data)
        tokens = tensors.pop("tokens").tobytes()
        scope = tensors.pop("scope").tobytes()
    except (SafetensorError, KeyError):
        raise ValueError("the other worker has not sent KV cache") from None
    if scope != scope_digest(prompt.scope):
        raise ValueError("the blocks are for another model, adapter or salt")
    if len(tokens) >= len(bytes(prompt)) or not bytes(prompt).startswith(tokens):
        raise ValueError("the blocks are for other tokens")
    blocks: list[dict[int, np.ndarray]] = [{} for _ in page_shapes]
    for name, page in tensors.items():
        group, number = map(int, name.split("/"))
        if not 0 <= group < len(page_shapes) or page.shape != page_shapes[group]:
            raise ValueError("the other worker has another model or block size")
        blocks[group][number] = page
    return ExportedPrefix(Prompt(prompt.tokens[: len(tokens) // 4], prompt.scope), blocks)
