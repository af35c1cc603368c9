"""The fields of requests, other than those that make up the prompts. Null means the default."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from kvatlas.web.http import HttpError

MAX_CHOICES = 128
MAX_LOGPROBS = 20

_Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Top = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]
_Body = TypeVar("_Body")


def invalid(message: str, code: str = "invalid_request") -> HttpError:
    return HttpError(400, message, code)


def decode(data: bytes, shape: type[_Body]) -> _Body:
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.ValidationError as error:
        raise invalid(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid(f"the body is not valid JSON: {error}", "invalid_json") from None


class _Tunable(Struct, kw_only=True):
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None


TUNABLE = _Tunable.__struct_fields__


class Defaults(_Tunable, kw_only=True):
    """From a model's generation_config.json."""

    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None
    eos_token_id: int | list[int] = []


def read_defaults(fields: dict[str, Any]) -> Defaults:
    try:
        return msgspec.convert(fields, Defaults)
    except msgspec.ValidationError as error:
        raise ValueError(f"generation_config.json: {error}") from None


class StreamOptions(Struct):
    include_usage: bool | None = None


class Generation(_Tunable, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    max_tokens: _Count | UnsetType | None = UNSET
    min_tokens: _Count | None = None
    seed: int | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[int, float] | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: _Top | None = None
    echo: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # An answer that ignored one of these would be wrong.
    response_format: dict[str, Any] | None = None
    structured_outputs: Any = None
    use_beam_search: Any = None
    allowed_token_ids: Any = None
    bad_words: Any = None
    suffix: Any = None

    def unsupported(self) -> str | None:
        if self.response_format and self.response_format.get("type") != "text":
            return "response_format"
        names = "structured_outputs", "use_beam_search", "allowed_token_ids", "bad_words", "suffix"
        return next((name for name in names if getattr(self, name)), None)


class Completion(Generation, kw_only=True):
    logprobs: _Top | None = None


class Chat(Generation, kw_only=True):
    max_completion_tokens: _Count | None = None
    logprobs: bool | None = None
    top_logprobs: _Top | None = None
    tool_choice: Any = None

    def unsupported(self) -> str | None:
        if self.tool_choice not in (None, "none", "auto"):
            return "a tool_choice other than auto and none"
        return "echo in a chat" if self.echo else super().unsupported()


class Embedding(Struct):
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    normalize: bool | None = None
    use_activation: bool | None = None
    embed_dtype: Literal["float32"] | None = None
    endianness: Literal["native", "little"] | None = None


class Tokenize(Struct):
    messages: msgspec.Raw | UnsetType = UNSET
