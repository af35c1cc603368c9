"""This module parses the indexer's request bodies. As in Dynamo, unknown fields are ignored."""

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


class RequestBodyError(HttpError):
    """A body cannot be read. Dynamo sends this error in plain text, and other errors in JSON."""


class Register(Struct, frozen=True):
    """This is the body of `/register`, which describes one rank of an engine."""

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


class _QueryMedia(Struct):
    id: str
    offset: int
    length: int


class Query(Struct):
    token_ids: Raw
    model_name: str
    routing_group: str | None = None
    lora_name: str | None = None
    cache_salt: str | None = None
    media: list[_QueryMedia] | None = None
    lora_id: _Unsigned | None = None


_QUERY = msgspec.json.Decoder(Query)


class QueryByHash(Struct):
    block_hashes: Raw
    model_name: str
    routing_group: str | None = None
    cache_salt: str | None = None

    def hashes(self) -> memoryview:
        """Return the block hashes as u64. Raises HttpError if the query is invalid."""
        if self.cache_salt is not None:
            raise HttpError(
                400,
                "cache_salt is not accepted by /query_by_hash; "
                "block_hashes must already include the intended cache salt",
            )
        packed = _read_array("block_hashes", hashes_from_json, self.block_hashes)
        return memoryview(packed).cast("Q")


def read(request: Request, shape: type[_T]) -> _T:
    """Parse a JSON body. Raises RequestBodyError with the status and text that Dynamo gives."""
    try:
        return msgspec.json.decode(_json_body(request), type=shape)
    except msgspec.ValidationError as error:
        raise _wrong_shape(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestBodyError(400, f"Failed to parse the request body as JSON: {error}") from None


def read_query(request: Request, takes_wide_tokens: Callable[[str], bool]) -> tuple[Query, Prompt]:
    """Parse the body of `/query`. `takes_wide_tokens` says whether a model has 64-bit ids."""
    query, tokens = _read_query_in_one_pass(_json_body(request))
    if query is None:
        query = read(request, Query)
        ids = _read_token_ids(query.token_ids, allow_wide=takes_wide_tokens(query.model_name))
    else:
        ids = memoryview(tokens).cast("I")
    adapter = None
    if query.lora_name or query.lora_id is not None:
        adapter = Adapter(query.lora_name or f"#{query.lora_id}", None, query.lora_id)
    scope = Scope(query.model_name, adapter, query.cache_salt)
    try:
        media = (
            [Media(item.id, item.offset, item.length) for item in query.media]
            if query.media
            else ()
        )
        return query, Prompt(ids, scope, media)
    except ValueError as error:
        raise _wrong_shape(str(error)) from None


def _read_query_in_one_pass(body: bytes) -> tuple[Query | None, bytes]:
    """Return a query and its packed tokens. The query is None if this fast path does not apply.

    msgspec takes longer to skip the tokens than the native core takes to read them. The core
    therefore reads the array after the first `"token_ids":`, and msgspec gets the body with a
    random marker in that place. The array was the right one only if the parsed query has the
    marker as its `token_ids`.
    """
    start = body.find(_TOKEN_IDS) + len(_TOKEN_IDS)
    try:
        tokens, length = tokens_from_json(memoryview(body)[start:])
        query = _QUERY.decode(body[:start] + _MARKER + body[start + length :])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None, b""
    return (query, tokens) if query.token_ids == _RAW_MARKER else (None, b"")


def _read_token_ids(raw: Raw, *, allow_wide: bool) -> memoryview:
    # The 64-bit reader accepts negative numbers, so any array with one goes to the strict reader.
    if allow_wide and b"-" not in bytes(raw):
        return memoryview(_read_array("token_ids", hashes_from_json, raw)).cast("Q")
    return memoryview(_read_array("token_ids", tokens_from_json, raw)).cast("I")


def _json_body(request: Request) -> bytes:
    stated = request.headers.get("content-type", "")
    if stated != "application/json":
        media_type = stated.partition(";")[0].strip().lower()
        if media_type != "application/json" and not media_type.endswith("+json"):
            raise RequestBodyError(415, "Expected request with `Content-Type: application/json`")
    return request.body.removeprefix(BOM)


def _read_array(field: str, reader: Callable[[Raw], tuple[bytes, int]], raw: Raw) -> bytes:
    try:
        return reader(raw)[0]
    except ValueError as error:
        raise _wrong_shape(f"{field}: {error}") from None


def _wrong_shape(reason: str) -> RequestBodyError:
    message = f"Failed to deserialize the JSON body into the target type: {reason}"
    return RequestBodyError(422, message)
