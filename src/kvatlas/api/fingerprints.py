"""Fingerprints of a request's parts, by which a conversation is known whatever its shape.

The parts are the tools, the system text, and then each message or item. Their hashes need no
knowledge of roles, blocks or tool types, so they also work for those that clients invent next
month. A prompt that is plain text is cut into pieces instead. No text is kept.
"""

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
_HASHER = PartHasher(
    [
        ("tools", _WHOLE),
        ("system", _WHOLE),
        ("instructions", _WHOLE),
        ("messages", _EACH_ELEMENT),
        ("input", _EACH_ELEMENT),
        ("query", _WHOLE),
        ("prompt", _EACH_PIECE),
        ("text", _EACH_PIECE),
    ],
    # Clients change these members of a message from one turn to the next, while its text stays.
    ["cache_control", "type", "role", "id", "status"],
    # Claude Code starts its system prompt with a block that changes with each request.
    "x-anthropic-billing-header",
)


class Conversation(NamedTuple):
    """The fingerprints of one request under its scope."""

    keys: bytes
    """A u64 for each part, which covers that part and all parts before it."""
    ends: bytes
    """A u64 for each part, with the bytes of text up to its end. Inline media count as 4 KiB."""
    session: int | None
    """The hash of the session that the client has named, if it has."""

    @property
    def text_bytes(self) -> int:
        return int.from_bytes(self.ends[-_KEY_BYTES:], "little")


def fingerprint(
    body: bytes, request: ParsedRequest, headers: Mapping[str, str], scope: Scope
) -> Conversation:
    """Fingerprint a body that is valid JSON. Nothing in the result matches another scope's."""
    seed = xxh3(scope_digest(scope) + request.other_scope_fields, 0)
    keys, ends = _HASHER.hash(body, seed)
    if len(keys) > MAX_PARTS * _KEY_BYTES:
        leading_bytes = (MAX_PARTS - 1) * _KEY_BYTES
        keys = keys[:leading_bytes] + keys[-_KEY_BYTES:]
        ends = ends[:leading_bytes] + ends[-_KEY_BYTES:]
    session = request.session
    if session is None:
        named = [headers[name] for name in SESSION_HEADERS if name in headers]
        session = named[0] if named else None
    if not session:
        return Conversation(keys, ends, None)
    return Conversation(keys, ends, xxh3(session.encode("utf-8", "surrogatepass"), seed))
