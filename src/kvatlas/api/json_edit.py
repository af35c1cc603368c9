"""Changing some members of a JSON object, and not one byte of the rest.

Key order and the spelling of numbers can change a prompt's tokens, so bodies are never re-encoded.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kvatlas._native import json_end

_GAP = re.compile(rb"[\s:,]*")


class Member(NamedTuple):
    name: str
    """Without its escapes."""
    start: int
    value: int
    end: int


def members(body: bytes, start: int = 0) -> Iterator[Member]:
    """Of the first object from `start` on, which is known to be valid JSON."""
    at = _skip(body, body.index(b"{", start) + 1)
    while body[at] == ord('"'):
        name_end = json_end(body, at)
        value = _skip(body, name_end)
        yield Member(
            json.loads(body[at:name_end].decode(errors="replace"), strict=False),
            at,
            value,
            end := json_end(body, value),
        )
        at = _skip(body, end)


def elements(body: bytes, start: int) -> Iterator[int]:
    """Where each begins, of the array at `start`."""
    at = _skip(body, start + 1)
    while body[at] != ord("]"):
        yield at
        at = _skip(body, json_end(body, at))


def with_members(body: bytes, values: Mapping[str, Any]) -> bytes:
    """Each of these names loses all its members, and comes last unless its value is None."""
    found = list(members(body))
    added = [
        json.dumps({name: value}, separators=(",", ":"))[1:-1].encode()
        for name, value in values.items()
        if value is not None
    ]
    close = body.rindex(b"}")
    first, last = (found[0].start, found[-1].end) if found else (close, close)
    view, pieces, before = memoryview(body), list[bytes | memoryview](), first
    for member in found:
        if member.name not in values:
            pieces.append(view[before if pieces else member.start : member.end])  # with its comma
        before = member.end
    for text in added:
        pieces.append(b"," + text if pieces else text)
    return b"".join([view[:first], *pieces, view[last:]])


def with_new_member(body: bytes, member: bytes) -> bytes:
    """The same without a search, for an object that has members, but none of that name."""
    view, close = memoryview(body), body.rindex(b"}")
    return b"".join([view[:close], b",", member, view[close:]])


def _skip(body: bytes, at: int) -> int:
    gap = _GAP.match(body, at)
    assert gap is not None
    return gap.end()
