"""Making a request's body its tenant's own.

Whatever names something in an engine gets a name that is derived from the tenant: the salt, media
ids and sessions. Fields that reach past those names are refused. All else keeps its bytes.
"""

import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvatlas._native import json_end
from kvatlas.prompts.members import Member, elements, members, with_members
from kvatlas.prompts.routes import BodyError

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
_REFUSED_XARGS = REFUSED | {"kv_cache_report_mode"}  # which makes the events count wrong
_REPLACED = ("cache_salt", "session_id", "request_id", "rid")
_ONCE = ("model", "previous_response_id", "stream")
_MAX_DEPTH = 8


class SealError(BodyError):
    """The body has something that a tenant may not send."""


class Sealed(NamedTuple):
    body: bytes
    stream: bool
    tools: bool


def seal(body: bytes, derive: Derive) -> Sealed:
    """Of a body that is known to be a JSON object."""
    found, edits = dict[str, Member](), list[Member]()
    changes: dict[str, str | None] = {}
    for member in members(body):
        name = member.name.lower()  # some servers ignore the case
        _check(body, member, name, repeated=name in found)
        found[name] = member
        if name in _REPLACED:
            changes[member.name] = None
        elif name in ("messages", "input", "system"):
            edits += _media_ids(body, member.value, 0)

    def given(name: str) -> str | None:
        return _text(body, found[name]) or None if name in found else None

    changes["cache_salt"] = derive("salt", given("cache_salt"))
    if session := given("session_id"):
        changes["session_id"] = derive("session", session)
    pieces, at = [], 0
    for member in edits:
        if (identity := _text(body, member)) is not None:
            pieces += [body[at : member.value], b'"%b"' % derive("media", identity).encode()]
            at = member.end
    stream, tools = (
        name in found and not _is_blank(body, found[name]) for name in ("stream", "tools")
    )
    return Sealed(with_members(b"".join([*pieces, body[at:]]), changes), stream, tools)


def _check(body: bytes, member: Member, name: str, *, repeated: bool) -> None:
    if name in REFUSED and not _is_blank(body, member):
        raise SealError(f"{name} is internal to the engines, and a tenant may not set it")
    if name in _ONCE and (repeated or name != member.name):
        raise SealError(f"{name} may be given only once, and in lower case")
    if name == "stream" and body[member.value] not in b"tfn":
        raise SealError("stream must be true or false")
    if name == "vllm_xargs" and body[member.value] == ord("{"):
        for inner in members(body, member.value):
            if inner.name.lower() in _REFUSED_XARGS:
                raise SealError(f"a tenant may not set {inner.name.lower()} in vllm_xargs")


def _media_ids(body: bytes, at: int, depth: int) -> Iterator[Member]:
    """The `uuid` of each part of a message. Those in a tool's arguments are only text."""
    if body[at] not in b"[{":
        return
    if depth > _MAX_DEPTH:
        raise SealError("the messages are nested too deeply")
    if body[at] == ord("["):
        if body.find(b"{", at, json_end(body, at)) >= 0:  # not just token ids
            for start in elements(body, at):
                yield from _media_ids(body, start, depth + 1)
        return
    for member in members(body, at):
        name = member.name.lower()
        if name == "uuid":
            yield member
        elif name in ("content", "output", "source") or name.endswith(
            ("_url", "_audio", "_embeds")
        ):
            yield from _media_ids(body, member.value, depth + 1)


def _text(body: bytes, member: Member) -> str | None:
    if body[member.value] not in b'"n':
        raise SealError(f"{member.name.lower()} must be a string")
    try:
        text: str | None = json.loads(body[member.value : member.end])
    except ValueError:
        raise SealError(f"{member.name.lower()} is not valid text") from None
    return text


def _is_blank(body: bytes, member: Member) -> bool:
    size = member.end - member.value
    return size < 64 and body[member.value : member.end].strip() in (
        b"null",
        b"false",
        b"[]",
        b"{}",
    )
