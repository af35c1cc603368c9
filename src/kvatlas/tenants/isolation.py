"""Making a request's body its tenant's own.

Whatever names something in an engine gets a name that is derived from the tenant: the salt, media
ids and sessions. Fields that reach past those names are refused. All else keeps its bytes.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from kvatlas._native import json_end
from kvatlas.api.json_edit import Member, elements, members, with_members
from kvatlas.api.loose_types import loose_bool
from kvatlas.api.request import BodyError

MAX_MEMBERS, MAX_PARTS = 256, 50_000

Derive = Callable[[str, str | None], str]
"""From a purpose and what the caller gave."""

REFUSED = frozenset(
    [
        # They name cache, or requests, in another engine or store.
        *("kv_transfer_params", "ec_transfer_params", "disaggregated_params", "session_params"),
        *(
            "bootstrap_host",
            "bootstrap_port",
            "bootstrap_room",
            "conversation",
            "conversation_params",
        ),
        # They name media or adapters past our checks.
        *("mm_hashes", "multi_modal_uuids", "lora_path", "lora_request"),
    ]
)
# The first of these makes the events count wrong.
_REFUSED_XARGS = REFUSED | {"kv_cache_report_mode", "session_id"}
_TOOL_FIELDS = ("tool_calls", "tool_call_id", "call_id", "tool_use_id")
_REPLACED = ("cache_salt", "session_id", "request_id", "rid")
_ONCE = ("model", "previous_response_id", "stream")
_MAX_DEPTH = 8
_T = TypeVar("_T")


class ForbiddenFieldError(BodyError):
    """The body has something that a tenant may not send."""


@dataclass(slots=True)
class RequestFeatures:
    """What sends a request down another path in an engine."""

    stream: bool = False
    tools: bool = False
    media: bool = False


class IsolatedBody(NamedTuple):
    body: bytes
    traits: RequestFeatures


def isolate_body(body: bytes, derive: Derive) -> IsolatedBody:
    """Of a body that is known to be a JSON object."""
    found, parts = dict[str, Member](), _Parts(body)
    changes: dict[str, str | None] = {}
    for count, member in enumerate(members(body)):
        if count == MAX_MEMBERS:
            raise ForbiddenFieldError(f"the body may have at most {MAX_MEMBERS} fields")
        name = member.name.lower()  # some servers ignore the case
        _check(body, member, name, repeated=name in found)
        found[name] = member
        if name in _REPLACED:
            changes[member.name] = None
        elif name in ("messages", "input", "system"):
            parts.walk(member.value, 0)
        elif name == "stream":
            parts.traits.stream = _is_streamed(body, member)
        elif name == "tools" and not _is_blank(body, member):
            parts.traits.tools = True

    def given(name: str) -> str | None:
        return _text(body, found[name]) or None if name in found else None

    changes["cache_salt"] = derive("salt", given("cache_salt"))
    if session := given("session_id"):
        changes["session_id"] = derive("session", session)
    pieces, at = [], 0
    for member in parts.ids:
        if (identity := _text(body, member)) is not None:
            pieces += [body[at : member.value], b'"%b"' % derive("media", identity).encode()]
            at = member.end
    return IsolatedBody(with_members(b"".join([*pieces, body[at:]]), changes), parts.traits)


class _Parts:
    """Finds the `uuid` of each part of a message. Those in a tool's arguments are only text."""

    def __init__(self, body: bytes) -> None:
        self.ids, self.traits = list[Member](), RequestFeatures()
        self._body, self._left = body, MAX_PARTS

    def walk(self, at: int, depth: int) -> None:
        body = self._body
        if depth > _MAX_DEPTH and body[at] in b"[{":
            raise ForbiddenFieldError("the messages are nested too deeply")
        if body[at] == ord("[") and body.find(b"{", at, json_end(body, at)) >= 0:  # not just ids
            for start in self._counted(elements(body, at)):
                self.walk(start, depth + 1)
        for member in self._counted(members(body, at)) if body[at] == ord("{") else ():
            name = member.name.lower()
            holds_media = name == "source" or name.endswith(("_url", "_audio", "_embeds"))
            self.traits.media |= holds_media
            self.traits.tools |= name in _TOOL_FIELDS and not _is_blank(body, member)
            if name == "uuid":
                self.ids.append(member)
            elif holds_media or name in ("content", "output"):
                self.walk(member.value, depth + 1)

    def _counted(self, items: Iterator[_T]) -> Iterator[_T]:
        for item in items:
            self._left -= 1
            if self._left < 0:
                raise ForbiddenFieldError(
                    f"the messages may have at most {MAX_PARTS} parts and fields"
                )
            yield item


def _check(body: bytes, member: Member, name: str, *, repeated: bool) -> None:
    if name in REFUSED and not _is_blank(body, member):
        raise ForbiddenFieldError(f"{name} is internal to the engines, and a tenant may not set it")
    if name in _ONCE and (repeated or name != member.name):
        raise ForbiddenFieldError(f"{name} may be given only once, and in lower case")
    if name == "vllm_xargs" and body[member.value] == ord("{"):
        for count, inner in enumerate(members(body, member.value)):
            if count == MAX_MEMBERS:
                raise ForbiddenFieldError(f"vllm_xargs may have at most {MAX_MEMBERS} fields")
            if inner.name.lower() in _REFUSED_XARGS:
                raise ForbiddenFieldError(
                    f"a tenant may not set {inner.name.lower()} in vllm_xargs"
                )


def _is_streamed(body: bytes, member: Member) -> bool:
    """Refuse a value that an engine might read differently, since it chooses the canary."""
    try:
        return bool(loose_bool(json.loads(body[member.value : member.end]), "stream"))
    except (ValueError, RecursionError):
        raise ForbiddenFieldError("stream must be true or false") from None


def _text(body: bytes, member: Member) -> str | None:
    if body[member.value] not in b'"n':
        raise ForbiddenFieldError(f"{member.name.lower()} must be a string")
    try:
        text: str | None = json.loads(body[member.value : member.end])
    except ValueError:
        raise ForbiddenFieldError(f"{member.name.lower()} is not valid text") from None
    return text


def _is_blank(body: bytes, member: Member) -> bool:
    size = member.end - member.value
    return size < 64 and body[member.value : member.end].strip() in (
        b"null",
        b"false",
        b"[]",
        b"{}",
    )
