"""Fingerprints of a request's parts, by which a conversation is known whatever its shape.

The parts are the tools, the system text, and then each message or item. Their hashes need no
knowledge of roles, blocks or tool types, so they also work for those that clients invent next
month. A prompt that is plain text is cut into pieces instead. No text is kept.
"""

import struct
from collections.abc import Mapping
from typing import NamedTuple

from kvatlas._native import PartHasher, xxh3
from kvatlas.api.request import ParsedRequest
from kvatlas.keys.own import scope_digest
from kvatlas.scope import Scope

SESSION_HEADERS = (
    "x-session-id",
    "x-claude-code-session-id",
    "x-session-affinity",
    "session-id",
    "session_id",
    "conversation_id",
)
"""The headers in which clients name a conversation. The first that a request has counts."""

MAX_PARTS = 1024
"""The last part takes in all further ones, since the router must index and keep every key."""

_KEY_BYTES = 8
_WHOLE, _EACH_ELEMENT, _EACH_PIECE = range(3)
_MEMBERS = [
    ("tools", _WHOLE),
    ("system", _WHOLE),
    ("instructions", _WHOLE),
    ("messages", _EACH_ELEMENT),
    ("input", _EACH_ELEMENT),
    ("query", _WHOLE),
    ("prompt", _EACH_PIECE),
    ("text", _EACH_PIECE),
]
_TRAITS = struct.Struct("<QIHH")
_LAST_MEMBER = -4
"""This byte of the traits has the number of the last part's member."""
_HASHER = PartHasher(
    _MEMBERS,
    # Clients change these members of a message from one turn to the next, while its text stays.
    ["cache_control", "type", "role", "id", "status"],
    # Claude Code starts its system prompt with a block that changes with each request.
    "x-anthropic-billing-header",
    # These names, types and tags show that a message has reasoning.
    ["reasoning", "reasoning_content", "thinking", "redacted_thinking", "<think>"],
)


class Part(NamedTuple):
    """What is known of one part, apart from its hash."""

    unordered_hash: int
    """A hash that stays the same if the part's values change places."""
    element: int
    member: int
    has_reasoning: int

    @property
    def is_tools(self) -> bool:
        return _MEMBERS[self.member][0] == "tools"

    @property
    def is_message(self) -> bool:
        return _MEMBERS[self.member][1] == _EACH_ELEMENT

    @property
    def name(self) -> str:
        member, _ = _MEMBERS[self.member]
        return f"{member}[{self.element}]" if self.is_message else member


class Conversation(NamedTuple):
    """The fingerprints of one request under its scope."""

    keys: bytes
    """A u64 for each part, which covers that part and all parts before it."""
    ends: bytes
    """A u64 for each part, with the bytes of text up to its end. Inline media count as 4 KiB."""
    session: int | None
    """The hash of the session that the client has named, if it has."""
    is_named: bool = False
    """A header has named the session. A key in the body is often shared by many conversations."""
    hashes: bytes = b""
    """A u64 for each part by itself. It is empty for plain text, and beyond MAX_PARTS."""
    traits: bytes = b""

    @property
    def part_count(self) -> int:
        return len(self.keys) // _KEY_BYTES

    @property
    def part_hashes(self) -> "memoryview[int]":
        return memoryview(self.hashes).cast("Q")

    def part(self, position: int) -> Part:
        return Part._make(_TRAITS.unpack_from(self.traits, position * _TRAITS.size))

    def part_bytes(self, position: int) -> int:
        ends = memoryview(self.ends).cast("Q")
        return ends[position] - (ends[position - 1] if position else 0)

    @property
    def text_bytes(self) -> int:
        return int.from_bytes(self.ends[-_KEY_BYTES:], "little")


def fingerprint(
    body: bytes, request: ParsedRequest, headers: Mapping[str, str], scope: Scope
) -> Conversation:
    """Fingerprint a body that is valid JSON. Nothing in the result matches another scope's."""
    seed = xxh3(scope_digest(scope) + request.other_scope_fields, 0)
    keys, ends, hashes, traits = _HASHER.hash(body, seed)
    if len(keys) > MAX_PARTS * _KEY_BYTES:
        leading_bytes = (MAX_PARTS - 1) * _KEY_BYTES
        keys = keys[:leading_bytes] + keys[-_KEY_BYTES:]
        ends = ends[:leading_bytes] + ends[-_KEY_BYTES:]
        hashes = traits = b""
    elif traits and _MEMBERS[traits[_LAST_MEMBER]][1] != _EACH_ELEMENT:
        hashes = traits = b""
    named = [headers[name] for name in SESSION_HEADERS if name in headers]
    session = named[0] if request.session is None and named else request.session
    session_hash = xxh3(session.encode("utf-8", "surrogatepass"), seed) if session else None
    return Conversation(keys, ends, session_hash, bool(named), hashes, traits)
