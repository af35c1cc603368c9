"""The bodies that the indexer takes. Unknown fields are ignored, as Dynamo ignores them."""

import secrets
from collections.abc import Callable
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from kvatlas._native import hashes_from_json, tokens_from_json
from kvatlas.scope import Adapter, Media, Prompt, Scope
from kvatlas.web.http import BOM, HttpError, Request

MAX_BODY_BYTES = 8 << 20
DEFAULT_GROUP = "default"

_Unsigned = Annotated[int, Meta(ge=0)]
_Rank = Annotated[int, Meta(ge=0, lt=1 << 32)]
_T = TypeVar("_T")
_TOKEN_IDS = b'"token_ids":'
_MARKER = b'"%s"' % secrets.token_hex().encode()
_RAW_MARKER = Raw(_MARKER)


class UnreadableError(HttpError):
    """Dynamo answers these in plain text, and every other error in JSON."""


class Register(Struct, frozen=True):
    instance_id: _Unsigned
    endpoint: str
    model_name: str
    block_size: _Unsigned
    dp_rank: _Rank | None = None
    routing_group: str | None = None
    replay_endpoint: str | None = None
    engine: str | None = None
    match_unit: Annotated[int, Meta(ge=1)] | None = None
    recover_endpoint: str | None = None
    pod_name: str | None = None

    def __post_init__(self) -> None:
        if self.instance_id >> 64:
            raise ValueError("instance_id must fit in 64 bits")


class Unregister(Struct):
    instance_id: _Unsigned
    model_name: str
    routing_group: str | None = None
    dp_rank: _Rank | None = None


class Peer(Struct):
    url: str


class _Media(Struct):
    id: str
    offset: int
    length: int


class Query(Struct):
    token_ids: Raw
    model_name: str
    routing_group: str | None = None
    lora_name: str | None = None
    cache_salt: str | None = None
    media: list[_Media] | None = None
    lora_id: _Unsigned | None = None


_QUERY = msgspec.json.Decoder(Query)


class QueryByHash(Struct):
    block_hashes: Raw
    model_name: str
    routing_group: str | None = None
    cache_salt: str | None = None

    def hashes(self) -> memoryview:
        if self.cache_salt is not None:
            raise HttpError(
                400,
                "cache_salt is not accepted by /query_by_hash; "
                "block_hashes must already include the intended cache salt",
            )
        return memoryview(_read_array("block_hashes", hashes_from_json, self.block_hashes)).cast(
            "Q"
        )


def read(request: Request, shape: type[_T]) -> _T:
    try:
        return msgspec.json.decode(_json_body(request), type=shape)
    except msgspec.ValidationError as error:
        raise _wrong_shape(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UnreadableError(400, f"Failed to parse the request body as JSON: {error}") from None


def read_query(request: Request, takes_wide_tokens: Callable[[str], bool]) -> tuple[Query, Prompt]:
    query, tokens = _read_query_in_one_pass(_json_body(request))
    if query is None:
        query = read(request, Query)
        wide = takes_wide_tokens(query.model_name) and b"-" not in bytes(query.token_ids)
        reader, width = (hashes_from_json, "Q") if wide else (tokens_from_json, "I")
        ids = memoryview(_read_array("token_ids", reader, query.token_ids)).cast(width)  # type: ignore[call-overload]
    else:
        ids = memoryview(tokens).cast("I")
    adapter = None
    if query.lora_name or query.lora_id is not None:
        adapter = Adapter(query.lora_name or f"#{query.lora_id}", None, query.lora_id)
    scope = Scope(query.model_name, adapter, query.cache_salt)
    try:
        media = [Media(m.id, m.offset, m.length) for m in query.media] if query.media else ()
        return query, Prompt(ids, scope, media)
    except ValueError as error:
        raise _wrong_shape(str(error)) from None


def _read_query_in_one_pass(body: bytes) -> tuple[Query | None, bytes]:
    """msgspec takes longer to pass over the tokens than the core takes to read them.

    So the core reads what looks like the tokens, and msgspec gets the body with a marker in their
    place. Only if the marker comes back as `token_ids` was the guess right.
    """
    start = body.find(_TOKEN_IDS) + len(_TOKEN_IDS)
    try:
        tokens, length = tokens_from_json(memoryview(body)[start:])
        query = _QUERY.decode(body[:start] + _MARKER + body[start + length :])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None, b""
    return (query, tokens) if query.token_ids == _RAW_MARKER else (None, b"")


def _json_body(request: Request) -> bytes:
    if (stated := request.headers.get("content-type", "")) != "application/json":
        media_type = stated.partition(";")[0].strip().lower()
        if media_type != "application/json" and not media_type.endswith("+json"):
            raise UnreadableError(415, "Expected request with `Content-Type: application/json`")
    return request.body.removeprefix(BOM)


def _read_array(field: str, reader: Callable[[Raw], tuple[bytes, int]], raw: Raw) -> bytes:
    try:
        return reader(raw)[0]
    except ValueError as error:
        raise _wrong_shape(f"{field}: {error}") from None


def _wrong_shape(why: str) -> UnreadableError:
    return UnreadableError(422, f"Failed to deserialize the JSON body into the target type: {why}")
