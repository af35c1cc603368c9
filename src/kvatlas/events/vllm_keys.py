"""This module reads vLLM's `extra_keys`, which list what a block's hash covers besides tokens.

A block's entry has the adapter's name, the media, the salt (in the first block only) and a digest
of prompt embeddings, in that order. Released engines publish bare values. Patched engines tag each
value with its source. An unrecognised key counts as a media id, so that its block cannot match a
plain prompt.
"""

from typing import Any, NamedTuple

import msgspec

from kvatlas._native import xxh3


class ExtraKeys(NamedTuple):
    adapter: str | None
    salt: str | None
    media: list[tuple[int, str | bytes | int]]


def read_extra_keys(
    entries: list[list[Any] | None], adapter: str | None, *, starts_sequence: bool
) -> ExtraKeys:
    """Split one event's keys into adapter, salt and media. `adapter` is its `lora_name`."""
    salt = None
    media: list[tuple[int, str | bytes | int]] = []
    name_only = [adapter] if adapter else None
    for block, keys in enumerate(entries):
        if not keys or keys == name_only:
            continue
        # A salt may equal the adapter's name, so only one leading string is the adapter.
        if adapter and keys[0] == adapter:
            keys = keys[1:]
        salt_at = _salt_position(keys) if starts_sequence and block == 0 else None
        for position, key in enumerate(keys):
            match key:
                case str(text) | ["cache_salt", str(text)]:
                    # `kvatlas.cache` tells an empty salt from no salt, so "" counts as an id.
                    if position == salt_at and text:
                        salt = text
                    else:
                        media.append((block, text))
                case ["lora", str(name), *_] if adapter in (None, name):
                    adapter = name
                case (
                    [str(identity), int()]
                    | ["mm", str(identity), int()]
                    | ["prompt_embeds", bytes(identity)]
                    | bytes(identity)
                ):
                    media.append((block, identity))
                case _:
                    media.append((block, xxh3(msgspec.msgpack.encode(key), 0)))
    return ExtraKeys(adapter, salt, media)


def _salt_position(keys: list[Any]) -> int | None:
    """Return the position of the last string, which is the salt.

    vLLM 0.17 to 0.19 also write media ids as bare strings, but put them before the salt.
    """
    for position in reversed(range(len(keys))):
        match keys[position]:
            case str() | ["cache_salt", str()]:
                return position
    return None
