"""Rewrites a tenant's request body so that it cannot reach another tenant's cache.

The salt, media ids and session ids all name something in an engine, so each is replaced by a value
derived from the tenant. Fields that could bypass those names are refused. The rest of the body
keeps its bytes.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from msgspec import Struct

from kvatlas._native import json_end
from kvatlas.api.json_edit import JsonMember, elements, members, with_members
from kvatlas.api.loose_types import loose_bool
from kvatlas.api.request import BodyError
from kvatlas.api.transfers import TRANSFER_FIELDS

MAX_MEMBERS = 256
MAX_PARTS = 50_000

Derive = Callable[[str, str | None], str]
"""A function that derives a tenant's own value from a purpose and the caller's value."""

REFUSED_FIELDS = frozenset(
    [
        # These fields name cache or requests in another engine or store.
        *TRANSFER_FIELDS,
        "ec_transfer_params",
        "disaggregated_params",
        "session_params",
        "conversation",
        "conversation_params",
        # These fields name media or adapters in ways that the gateway does not check.
        "mm_hashes",
        "multi_modal_uuids",
        "lora_path",
        "lora_request",
    ]
)
# `kv_cache_report_mode` changes the worker's events so that the index would miscount blocks.
_REFUSED_XARGS = REFUSED_FIELDS | {"kv_cache_report_mode", "session_id"}
_TOOL_FIELDS = ("tool_calls", "tool_call_id", "call_id", "tool_use_id")
_REMOVED_OR_REPLACED = ("cache_salt", "session_id", "request_id", "rid", "priority")
"""A tenant's `priority` is removed, since it would let the tenant jump an engine's queue."""
_CONTENT_FIELDS = frozenset(
    [
        *("messages", "input", "inputs", "system"),
        *("query", "queries", "documents", "items", "text_1", "text_2", "data_1", "data_2"),
    ]
)
"""The fields that can hold content parts, and so media ids."""
_ALLOWED_ONCE = ("model", "previous_response_id", "stream")
"""The gateway acts on these fields, so an engine must not be able to read another value."""
_BLANK_VALUES = (b"null", b"false", b"[]", b"{}")
_MAX_DEPTH = 8
_T = TypeVar("_T")


class ForbiddenFieldError(BodyError):
    """The body has something that a tenant may not send."""


@dataclass(slots=True, unsafe_hash=True)
class RequestFeatures:
    """The features that send a request through other code in an engine, and so need a canary."""

    stream: bool = False
    tools: bool = False
    media: bool = False


class IsolatedBody(Struct):
    """A rewritten body, and the features that were found in it."""

    body: bytes
    features: RequestFeatures


def isolate_body(body: bytes, derive: Derive) -> IsolatedBody:
    """Rewrite a body that is known to be a JSON object, or raise ForbiddenFieldError."""
    features = RequestFeatures()
    scanner = _MessageScanner(body, features)
    by_name: dict[str, JsonMember] = {}
    changes: dict[str, str | None] = {}
    for count, member in enumerate(members(body)):
        if count == MAX_MEMBERS:
            raise ForbiddenFieldError(f"the body may have at most {MAX_MEMBERS} fields")
        name = member.name.lower()  # Some servers ignore the case of field names.
        _check_allowed(body, member, name, repeated=name in by_name)
        by_name[name] = member
        if name in _REMOVED_OR_REPLACED:
            changes[member.name] = None
        elif name in _CONTENT_FIELDS:
            scanner.scan(member.value_start, depth=0)
        elif name == "stream":
            features.stream = _is_streamed(body, member)
        elif name == "tools" and not _is_blank(body, member):
            features.tools = True

    salt = _string_value(body, by_name.get("cache_salt"))
    changes["cache_salt"] = derive("salt", salt or None)
    session_id = _string_value(body, by_name.get("session_id"))
    if session_id:
        changes["session_id"] = derive("session", session_id)
    if scanner.media_ids:
        body = _with_derived_media_ids(body, scanner.media_ids, derive)
    return IsolatedBody(with_members(body, changes), features)


class _MessageScanner:
    """Walks through messages to find their media ids, and to note tools and media in `features`.

    A media id is the `uuid` of a content part. A `uuid` in a tool's arguments is only text, so the
    scanner enters only the fields that can hold content.
    """

    def __init__(self, body: bytes, features: RequestFeatures) -> None:
        self.media_ids: list[JsonMember] = []
        self._body = body
        self._features = features
        self._parts_left = MAX_PARTS

    def scan(self, start: int, depth: int) -> None:
        """Scan the JSON value that begins at the offset `start`."""
        body = self._body
        if body[start] not in b"[{":
            return
        if depth > _MAX_DEPTH:
            raise ForbiddenFieldError("the messages are nested too deeply")
        if body[start] == ord("["):
            # An array without objects, such as a list of token ids, is skipped in one step.
            if body.find(b"{", start, json_end(body, start)) >= 0:
                for element_start in self._counted(elements(body, start)):
                    self.scan(element_start, depth + 1)
            return
        for member in self._counted(members(body, start)):
            name = member.name.lower()
            holds_media = name == "source" or name.endswith(("_url", "_audio", "_embeds"))
            if holds_media:
                self._features.media = True
            if name in _TOOL_FIELDS and not _is_blank(body, member):
                self._features.tools = True
            if name == "uuid":
                self.media_ids.append(member)
            elif holds_media or name in ("content", "output"):
                self.scan(member.value_start, depth + 1)

    def _counted(self, items: Iterator[_T]) -> Iterator[_T]:
        for item in items:
            self._parts_left -= 1
            if self._parts_left < 0:
                raise ForbiddenFieldError(
                    f"the messages may have at most {MAX_PARTS} parts and fields"
                )
            yield item


def _with_derived_media_ids(body: bytes, media_ids: list[JsonMember], derive: Derive) -> bytes:
    pieces = []
    copied_to = 0
    for member in media_ids:
        media_id = _string_value(body, member)
        if media_id is not None:
            pieces.append(body[copied_to : member.value_start])
            pieces.append(b'"%b"' % derive("media", media_id).encode())
            copied_to = member.end
    pieces.append(body[copied_to:])
    return b"".join(pieces)


def _check_allowed(body: bytes, member: JsonMember, name: str, *, repeated: bool) -> None:
    """Raise ForbiddenFieldError if a tenant may not send this field. `name` is in lower case."""
    if name in REFUSED_FIELDS and not _is_blank(body, member):
        raise ForbiddenFieldError(f"{name} is internal to the engines, and a tenant may not set it")
    if name in _ALLOWED_ONCE and (repeated or name != member.name):
        raise ForbiddenFieldError(f"{name} may be given only once, and in lower case")
    if name == "vllm_xargs" and body[member.value_start] == ord("{"):
        for count, argument in enumerate(members(body, member.value_start)):
            if count == MAX_MEMBERS:
                raise ForbiddenFieldError(f"vllm_xargs may have at most {MAX_MEMBERS} fields")
            argument_name = argument.name.lower()
            if argument_name in _REFUSED_XARGS:
                raise ForbiddenFieldError(f"a tenant may not set {argument_name} in vllm_xargs")


def _is_streamed(body: bytes, member: JsonMember) -> bool:
    """Read `stream` as the engines do. It chooses the canary, so an unclear value is refused."""
    try:
        return bool(loose_bool(json.loads(body[member.value_start : member.end]), "stream"))
    except (ValueError, RecursionError):
        raise ForbiddenFieldError("stream must be true or false") from None


def _string_value(body: bytes, member: JsonMember | None) -> str | None:
    """Return a member's string, or None if it is missing or null. Any other type is refused."""
    if member is None:
        return None
    if body[member.value_start] not in b'"n':
        raise ForbiddenFieldError(f"{member.name.lower()} must be a string")
    try:
        text: str | None = json.loads(body[member.value_start : member.end])
    except ValueError:
        raise ForbiddenFieldError(f"{member.name.lower()} is not valid text") from None
    return text


def _is_blank(body: bytes, member: JsonMember) -> bool:
    """Tell whether a member has a value that means "not set". A long value is never copied."""
    size = member.end - member.value_start
    return size < 64 and body[member.value_start : member.end].strip() in _BLANK_VALUES
