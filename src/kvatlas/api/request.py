"""Reading a request's body as the engine will read it.

Judging a request is the engine's job. If the prompts cannot be worked out from a body, the parsed
request has no inputs and says why. The gateway then routes it by load, and the engine answers it or
refuses it. `kvatlas worker` uses the same parsers, and refuses such a request with that reason.
"""

import json
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeVar

import msgspec
from msgspec import UNSET, Raw, Struct

from kvatlas.api.inputs import Input
from kvatlas.api.loose_types import loose_bool, loose_int
from kvatlas.api.transfer_params import TransferParams, read_transfer_params, refuse_smuggled_params

MAX_INPUTS = 64
"""A batch with more prompts than this is routed by load."""

_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_ANY_OBJECT = msgspec.json.Decoder(dict[str, Raw])


class BodyError(ValueError):
    """The body is not a JSON object with a usable `model`, so no worker can be chosen for it."""


class ParsedRequest(Struct, kw_only=True):
    """What routing needs to know about a request."""

    model: str | None
    salt: str | None = None
    other_scope_fields: bytes = b""
    """The fields besides the salt with which some engines separate caches, if any are set."""
    session: str | None = None
    """The name that the client has given its conversation in the body."""
    max_output_tokens: int = 0
    """The output tokens that the client has asked room for, or 0 if it has set no limit."""
    samples: int = 1
    """The number of answers that the client wants for each prompt."""
    inputs: list[Input] = []
    """The request's prompts. The list is empty if they cannot be known."""
    unreadable_reason: str | None = None
    """Why the prompts cannot be known."""
    reads_cache: bool = True
    """The engine will look the prompts up. It does not if it must return their logprobs."""
    truncate_to: int | None = None
    truncate_side: Literal["left", "right"] | None = None
    streamed: bool = False
    stream_options: Any = UNSET
    previous_response_id: str | None = None
    has_request_id: bool = False
    """The client has chosen the id of its response."""
    transfer_params: TransferParams | None = None
    transfer_problem: str | None = None
    """Why the body's `kv_transfer_params` must not reach an engine."""


class RequestHead(Struct):
    """The fields that decide where a request goes and how it is answered.

    They are read even if the rest of the body makes no sense. Fields of type Any may be given
    loosely, as `loose_types` describes.
    """

    model: str | None = None
    stream: Any = None
    stream_options: Any = UNSET
    previous_response_id: Any = None
    request_id: Any = None
    cache_salt: Any = None
    # SGLang and TensorRT-LLM make these three fields part of the cache's scope.
    extra_key: Any = None
    lora_path: Any = None
    lora_request: Any = None
    prompt_cache_key: Any = None
    session_id: Any = None
    max_tokens: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None
    n: Any = None
    kv_transfer_params: Any = None
    vllm_xargs: Any = None
    sampling_params: Any = None


class RequestBody(RequestHead):
    """The fields that shape a prompt on every route. Each route adds its own in a subclass."""

    add_special_tokens: Any = None
    truncate_prompt_tokens: Any = None
    truncation_side: Literal["left", "right"] | None = None
    prompt_logprobs: Any = None

    def inputs(self, data: bytes, max_inputs: int) -> list[Input]:
        """Return the prompts, or raise ValueError with the reason why they cannot be known.

        `data` is the whole body, for prompts that a worker must render.
        """
        raise NotImplementedError

    def wants_prompt_logprobs(self) -> bool:
        return loose_int(self.prompt_logprobs, "prompt_logprobs") is not None

    def read_sampling(self, request: ParsedRequest) -> None:
        """Set the output limit and the number of samples, on a route that has its own names."""


BodyParser = Callable[[bytes, int], ParsedRequest]
"""Parses a body with at most so many prompts. It raises BodyError, and nothing else."""

_Body = TypeVar("_Body", bound=RequestBody)


def body_parser(body_type: type[_Body]) -> BodyParser:
    """Return the parser for a route whose fields `body_type` declares."""
    decoder = msgspec.json.Decoder(body_type)

    def parse(data: bytes, max_inputs: int) -> ParsedRequest:
        try:
            body = decoder.decode(data)
        except _UNDECODABLE as error:
            request = _from_head(_read_head_leniently(data))
            request.unreadable_reason = str(error)
            return request
        request = _from_head(body)
        try:
            _read_prompts(request, body, data, max_inputs)
        except ValueError as error:
            request.unreadable_reason = str(error)
        return request

    return parse


def parse_without_prompts(data: bytes, max_inputs: int) -> ParsedRequest:
    """Parse the body of a route whose prompts kvatlas does not work out."""
    try:
        head = _HEAD.decode(data)
    except _UNDECODABLE:
        head = _read_head_leniently(data)
    request = _from_head(head)
    request.unreadable_reason = "the prompts of this route are not worked out"
    return request


def require_object(data: bytes) -> None:
    """Raise BodyError unless the body is a JSON object."""
    try:
        _ANY_OBJECT.decode(data)
    except _UNDECODABLE:
        _read_head_leniently(data)


def _from_head(head: RequestHead) -> ParsedRequest:
    request = ParsedRequest(
        model=head.model,
        stream_options=head.stream_options,
        has_request_id=head.request_id is not None,
    )
    if head.previous_response_id is not None:
        request.previous_response_id = str(head.previous_response_id)
    salt = head.cache_salt
    if isinstance(salt, str):
        request.salt = salt
        salt = None
    other_scope_fields = (salt, head.extra_key, head.lora_path, head.lora_request)
    if other_scope_fields != (None, None, None, None):
        request.other_scope_fields = ascii(other_scope_fields).encode()
    session = head.prompt_cache_key or head.session_id
    if isinstance(session, str):
        request.session = session
    if head.kv_transfer_params is not None or head.vllm_xargs or head.sampling_params:
        _check_transfer_params(request, head)
    output_limit = head.max_completion_tokens or head.max_output_tokens or head.max_tokens
    try:
        request.streamed = bool(loose_bool(head.stream, "stream"))
        request.max_output_tokens = max(loose_int(output_limit, "max_tokens") or 0, 0)
        request.samples = loose_int(head.n, "n") or 1
    except ValueError:
        pass  # The engine will refuse the request.
    return request


def _check_transfer_params(request: ParsedRequest, head: RequestHead) -> None:
    try:
        refuse_smuggled_params(head.vllm_xargs)
        if isinstance(head.sampling_params, dict):
            refuse_smuggled_params(head.sampling_params.get("extra_args"))
        if head.kv_transfer_params is not None:
            request.transfer_params = read_transfer_params(head.kv_transfer_params)
    except ValueError as error:
        request.transfer_problem = str(error)


def _read_prompts(request: ParsedRequest, body: RequestBody, data: bytes, max_inputs: int) -> None:
    if isinstance(body.kv_transfer_params, dict) and "prompt_token_ids" in body.kv_transfer_params:
        raise ValueError("kv_transfer_params are not supported")  # They replace the prompt.
    if not isinstance(body.cache_salt, str | None):
        raise ValueError("cache_salt must be a string")
    if request.other_scope_fields:
        raise ValueError("extra_key, lora_path and lora_request are not supported")
    request.truncate_to = loose_int(body.truncate_prompt_tokens, "truncate_prompt_tokens")
    request.truncate_side = body.truncation_side
    body.read_sampling(request)
    request.reads_cache = not body.wants_prompt_logprobs()
    request.inputs = body.inputs(data, max_inputs)


def _read_head_leniently(data: bytes) -> RequestHead:
    """Read with the engines' own JSON parser, which also takes half of a surrogate pair."""

    def refuse_constant(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        fields = json.loads(data.decode(), parse_constant=refuse_constant)
    except ValueError as error:
        raise BodyError(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise BodyError("the body's JSON is nested too deeply") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("model"), str | None):
        raise BodyError("the body must be a JSON object whose model is a string")
    head = RequestHead(**{name: fields[name] for name in fields.keys() & _HEAD_FIELDS})
    if head.model is not None:
        head.model = head.model.encode("utf-8", "replace").decode()
    return head


_HEAD = msgspec.json.Decoder(RequestHead)
_HEAD_FIELDS = frozenset(RequestHead.__struct_fields__)
