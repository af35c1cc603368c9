"""Changes some members of a JSON object, and leaves every other byte as it is.

The order of keys and the spelling of numbers can change a prompt's tokens, so a request's body is
never decoded and encoded again. Every function here needs a body that is known to be valid JSON.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kvatlas._native import json_end

_SEPARATORS = re.compile(rb"[\s:,]*")


class JsonMember(NamedTuple):
    """One `"name": value` pair of a JSON object, with its offsets in the body."""

    name: str
    """The name, with its escapes decoded."""
    start: int
    value_start: int
    end: int


def members(body: bytes, start: int = 0) -> Iterator[JsonMember]:
    """Yield the members of the first object that begins at or after the offset `start`."""
    offset = _skip_separators(body, body.index(b"{", start) + 1)
    while body[offset] == ord('"'):
        name_end = json_end(body, offset)
        name = json.loads(body[offset:name_end].decode(errors="replace"), strict=False)
        value_start = _skip_separators(body, name_end)
        end = json_end(body, value_start)
        yield JsonMember(name, offset, value_start, end)
        offset = _skip_separators(body, end)


def elements(body: bytes, start: int) -> Iterator[int]:
    """Yield the offset of each element of the array that begins at the offset `start`."""
    offset = _skip_separators(body, start + 1)
    while body[offset] != ord("]"):
        yield offset
        offset = _skip_separators(body, json_end(body, offset))


def with_members(body: bytes, values: Mapping[str, Any]) -> bytes:
    """Return the object with these members set. A value of None only removes the member.

    Every existing member with one of the names is removed, and the new members come last.
    """
    existing = list(members(body))
    if existing:
        members_start = existing[0].start
        members_end = existing[-1].end
    else:
        members_start = members_end = body.rindex(b"}")

    view = memoryview(body)
    pieces: list[bytes | memoryview] = []
    previous_end = members_start
    for member in existing:
        if member.name not in values:
            # Each member but the first is copied together with the comma before it.
            start = previous_end if pieces else member.start
            pieces.append(view[start : member.end])
        previous_end = member.end
    for name, value in values.items():
        if value is not None:
            encoded = json.dumps({name: value}, separators=(",", ":"))[1:-1].encode()
            pieces.append(b"," + encoded if pieces else encoded)
    return b"".join([view[:members_start], *pieces, view[members_end:]])


def with_new_member(body: bytes, member: bytes) -> bytes:
    """Append an encoded member, without the scan that `with_members` needs.

    The object must already have members, and none of them may have the new member's name.
    """
    view = memoryview(body)
    closing_brace = body.rindex(b"}")
    return b"".join([view[:closing_brace], b",", member, view[closing_brace:]])


def _skip_separators(body: bytes, offset: int) -> int:
    separators = _SEPARATORS.match(body, offset)
    assert separators is not None
    return separators.end()
