"""Reading a request's body as vLLM will, one reader per route.

Judging a request is the engine's job. For the gateway, whatever a reader cannot follow leaves the
request without inputs; it is then routed by load, and the engine answers it or says what is wrong.
Our own worker uses the same readers, and refuses such a request with their reason.
"""

import json
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import msgspec
from msgspec import UNSET, Raw, Struct

from kvatlas._native import tokens_from_json
from kvatlas.prompts import dialects
from kvatlas.prompts.inputs import Chat, Input, Opaque, Text

MAX_INPUTS = 64
"""A larger batch is routed by load."""

_ABSENT = Raw(b"null")
_ONLY_TEXT = "a message can have only text; images, audio and files are not supported"


class BodyError(ValueError):
    """The body is not a JSON object with a usable `model`."""


class UnreadableError(ValueError):
    """The prompts cannot be known from the body."""


class Inference(Struct):
    model: str | None
    salt: str | None
    inputs: list[Input]
    """Empty if the prompts cannot be known."""
    reads_cache: bool = True
    truncate: int | None = None
    truncate_side: Literal["left", "right"] | None = None
    stream_without_options: bool = False
    previous_response: str | None = None
    names_response: bool = False
    """The client has chosen the id of its response."""
    pooled: bool = False
    streamed: bool = False


class _Body(Struct):
    model: str | None = None
    cache_salt: str | None = None
    stream: bool | None = None
    stream_options: Any = UNSET
    prompt: Raw = _ABSENT
    input: Raw = _ABSENT
    messages: list[dict[str, Any]] | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    documents: Any = None
    reasoning_effort: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    prompt_embeds: Any = None
    kv_transfer_params: dict[str, Raw] | None = None
    prompt_logprobs: int | None = None
    echo: bool | None = None
    logprobs: int | bool | None = None
    top_logprobs: int | None = 0
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None
    # Parts of the scope in SGLang and TensorRT-LLM.
    extra_key: Any = None
    lora_path: Any = None
    lora_request: Any = None
    # Of the Responses API, and then of the Messages API.
    instructions: Any = None
    previous_response_id: str | None = None
    request_id: Any = None
    reasoning: Any = None
    truncation: Any = None
    system: Any = None
    thinking: Any = None
    output_config: Any = None


def _completion(body: _Body, limit: int) -> tuple[list[Input], bool]:
    if body.prompt_embeds is not None:
        raise UnreadableError("prompt_embeds are not supported")
    inputs = _prompts("prompt", body.prompt, body, limit)
    return inputs, not (body.echo and body.logprobs is not None)


def _chat(body: _Body, _: int) -> tuple[list[Input], bool]:
    reads_cache = not (body.echo and body.top_logprobs is not None)
    return [_messages(body, generates=True)], reads_cache


def _embedding(body: _Body, limit: int) -> tuple[list[Input], bool]:
    if body.messages is not None:
        if (chat := _messages(body, generates=False)).media():
            raise UnreadableError(_ONLY_TEXT)
        return [chat], True
    return _prompts("input", body.input, body, limit), True


def _response(body: _Body, _: int) -> tuple[list[Input], bool]:
    if body.previous_response_id is not None:
        raise UnreadableError("only the worker knows the earlier turns")
    try:
        body.messages = dialects.from_responses(body.instructions, msgspec.json.decode(body.input))
        body.tools = dialects.responses_tools(body.tools) if body.tools else None
        body.reasoning_effort = (body.reasoning or {}).get("effort")
        return [_messages(body, generates=True)], True
    except (*dialects.UNFOLLOWABLE, msgspec.DecodeError):
        return [], True


def _message(body: _Body, _: int) -> tuple[list[Input], bool]:
    try:
        body.messages = dialects.from_messages(body.system, body.messages or [])
        body.tools = None if body.tools is None else dialects.messages_tools(body.tools)
        body.tool_choice = (body.tool_choice or {}).get("type")
        body.reasoning_effort = (body.output_config or {}).get("effort")
        if (body.thinking or {}).get("type") == "disabled":
            body.reasoning_effort = "none"
        return [_messages(body, generates=True)], True
    except dialects.UNFOLLOWABLE:
        return [], True


# Each reader gives the inputs, and whether the engine will look for them in its cache. It does not
# when it has to give log-probabilities for the prompt.
ROUTES: dict[str, Callable[[_Body, int], tuple[list[Input], bool]]] = {
    "/v1/completions": _completion,
    "/v1/chat/completions": _chat,
    "/v1/embeddings": _embedding,
    "/v1/responses": _response,
    "/v1/messages": _message,
}
_DIALECTS = ("/v1/responses", "/v1/messages")

_BODY = msgspec.json.Decoder(_Body)
_OBJECT = msgspec.json.Decoder(dict[str, Raw])
_BATCH = msgspec.json.Decoder(list[Raw])
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def read_inference(route: str, data: bytes) -> Inference:
    try:
        body = _BODY.decode(data)
    except _UNDECODABLE:
        return _barely(route, data)
    try:
        inputs, reads_cache = _inputs(route, body, MAX_INPUTS)
    except UnreadableError:
        return _inference(route, body, [], reads_cache=False)
    chat = inputs[0] if inputs and isinstance(inputs[0], Chat) else None
    if route in _DIALECTS or (chat and chat.media()):
        cut = body.truncate_prompt_tokens, body.truncation_side, body.truncation
        inputs = [Opaque(route, data, chat, [body.mm_processor_kwargs, body.media_io_kwargs, *cut])]
    return _inference(route, body, inputs, reads_cache)


def require_object(data: bytes) -> None:
    """Raises BodyError unless it is a JSON object."""
    try:
        _OBJECT.decode(data)
    except _UNDECODABLE:
        _barely("", data)


def require_inference(route: str, data: bytes, limit: int) -> Inference:
    """Raises UnreadableError unless there are from 1 to `limit` inputs."""
    try:
        body = _BODY.decode(data)
    except _UNDECODABLE as error:
        raise UnreadableError(str(error)) from None
    inputs, reads_cache = _inputs(route, body, limit)
    if any(isinstance(one, Chat) and one.media() for one in inputs):
        raise UnreadableError(_ONLY_TEXT)
    return _inference(route, body, inputs, reads_cache)


def _inputs(route: str, body: _Body, limit: int) -> tuple[list[Input], bool]:
    if "prompt_token_ids" in (body.kv_transfer_params or ()):  # these replace the prompt
        raise UnreadableError("kv_transfer_params are not supported")
    if (body.extra_key, body.lora_path, body.lora_request) != (None, None, None):
        raise UnreadableError("extra_key, lora_path and lora_request are not supported")
    return ROUTES[route](body, limit)


def _inference(route: str, body: _Body, inputs: list[Input], reads_cache: bool) -> Inference:
    return Inference(
        body.model,
        body.cache_salt,
        inputs,
        reads_cache and body.prompt_logprobs is None,
        body.truncate_prompt_tokens,
        body.truncation_side,
        bool(body.stream) and body.stream_options is UNSET and route.endswith("completions"),
        body.previous_response_id if route == "/v1/responses" else None,
        body.request_id is not None,
        route == "/v1/embeddings",
        bool(body.stream),
    )


def _barely(route: str, data: bytes) -> Inference:
    """Read as the engine reads, which also takes half of a surrogate pair."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        body = json.loads(data.decode(), parse_constant=refuse)
    except ValueError as error:
        raise BodyError(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise BodyError("the body's JSON is nested too deeply") from None
    if not isinstance(body, dict) or not isinstance(model := body.get("model"), str | None):
        raise BodyError("the body must be a JSON object whose model is a string")
    inference = Inference(model and model.encode("utf-8", "replace").decode(), None, [])
    if route == "/v1/responses" and body.get("previous_response_id") is not None:
        inference.previous_response = str(body["previous_response_id"])
    inference.names_response = body.get("request_id") is not None
    inference.pooled = route == "/v1/embeddings"
    return inference


def _prompts(name: str, raw: Raw, body: _Body, limit: int) -> list[Input]:
    """Text or token ids, alone or in a list."""
    special = body.add_special_tokens is not False

    def one(item: Raw) -> Input:
        if memoryview(item)[0] == ord('"'):
            return Text(msgspec.json.decode(item, type=str), special)
        return tokens_from_json(item)[0]

    try:
        return [one(raw)]
    except (ValueError, msgspec.DecodeError, RecursionError):
        pass
    try:
        items = _BATCH.decode(raw)
        if len(items) <= limit:
            return [one(item) for item in items]
    except (ValueError, msgspec.DecodeError, RecursionError):
        pass
    raise UnreadableError(
        f"{name} must be text, a list of token ids (whole numbers from 0 on), "
        f"or a list of at most {limit} of either"
    )


def _messages(body: _Body, *, generates: bool) -> Chat:
    if not body.messages:
        raise UnreadableError("messages must be a list with at least one message")
    for message in body.messages:
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or not isinstance(content, str | list | None):
            raise UnreadableError("each message needs a role, and text or a list as its content")
    # The chat route makes these changes, and /tokenize does not.
    variables = dict(body.chat_template_kwargs or {})
    if generates:
        for message in body.messages:
            reasoning = message.pop("reasoning_content", None)
            if reasoning is not None and message.get("reasoning") is None:
                message["reasoning"] = reasoning
        if body.documents is not None:
            variables["documents"] = body.documents
        if body.reasoning_effort is not None:
            variables["reasoning_effort"] = body.reasoning_effort
            variables.setdefault("enable_thinking", body.reasoning_effort != "none")
    return Chat(
        body.messages,
        body.tools,
        body.tool_choice != "none",
        variables,
        bool(body.add_special_tokens),
        generates if body.add_generation_prompt is None else body.add_generation_prompt,
        body.continue_final_message,
        body.chat_template,
    )
