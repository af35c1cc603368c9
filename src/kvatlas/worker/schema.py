"""The parameters of requests, apart from the fields that make up the prompts.

A field that is null has its default. Booleans and integers are read as loosely as vLLM reads them.
"""

import functools
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType, inspect

from kvatlas.api.loose_types import loose_bool, loose_int
from kvatlas.api.transfer_params import PARAMS, TransferParams, read_transfer_params
from kvatlas.web.http import HttpError

MAX_CHOICES = 128
MAX_LOGPROBS = 20

_TokenCount = Annotated[int, Meta(ge=0, lt=1 << 31)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_LogprobCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
_StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
_T = TypeVar("_T")
_Params = TypeVar("_Params", bound=Struct)

_NEVER_TEXT = ("logprobs", "prompt_logprobs", "top_logprobs")
"""vLLM takes `"1"` for most integers, but refuses text for these."""


def bad_request(message: str, code: str = "invalid_request") -> HttpError:
    return HttpError(400, message, code)


def decode_fields(body: bytes) -> dict[str, Raw]:
    """Split a body into its fields without decoding their values, or raise HttpError."""
    return decode_json(body, dict[str, Raw])


def decode_params(body: bytes, params_type: type[_Params]) -> _Params:
    """Read the fields that `params_type` declares from a body, or raise HttpError."""
    field_types = _field_types(params_type)
    try:
        fields = {
            name: _coerce(decode_json(value, object), field_types[name], name)
            for name, value in decode_fields(body).items()
            if name in field_types
        }
        return msgspec.convert(fields, params_type, str_keys=True)
    except (msgspec.ValidationError, ValueError) as error:
        raise bad_request(str(error)) from None


def decode_transfer_params(body: bytes) -> TransferParams | None:
    """Return a request's `kv_transfer_params` if it has any, or raise HttpError."""
    value = decode_json(decode_fields(body).get(PARAMS, b"null"), object)
    try:
        return None if value is None else read_transfer_params(value)
    except ValueError as error:
        raise bad_request(str(error)) from None


def decode_json(data: bytes | Raw, expected: type[_T]) -> _T:
    try:
        return msgspec.json.decode(data, type=expected)
    except msgspec.ValidationError as error:
        raise bad_request(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise bad_request(f"the body is not valid JSON: {error}", "invalid_json") from None


@functools.cache
def _field_types(params_type: type[Struct]) -> dict[str, inspect.Type]:
    return {
        field.name: inspect.type_info(field.type) for field in msgspec.structs.fields(params_type)
    }


def _coerce(value: Any, expected: inspect.Type, name: str) -> Any:
    """Turn a loose boolean or integer, such as `1` or `1.0`, into the type that a field expects."""
    match expected:
        case inspect.UnionType(types):
            for member in types:
                value = _coerce(value, member, name)
        case inspect.BoolType():
            return loose_bool(value, name)
        case inspect.IntType() if not (isinstance(value, str) and name in _NEVER_TEXT):
            return loose_int(value, name)
        case inspect.ListType(item_type) if isinstance(value, list):
            return [_coerce(item, item_type, name) for item in value]
        case inspect.StructType(struct_type) if isinstance(value, dict):
            return {
                key: _coerce(value[key], field_type, key)
                for key, field_type in _field_types(struct_type).items()
                if key in value
            }
    return value


class _ModelTunedParams(Struct, kw_only=True):
    """The sampling parameters whose defaults a model can set."""

    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None


MODEL_TUNED_FIELDS = _ModelTunedParams.__struct_fields__


class GenerationConfig(_ModelTunedParams, kw_only=True):
    """The defaults in a model's generation_config.json."""

    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None
    eos_token_id: int | list[int] = []


def read_generation_config(fields: dict[str, Any]) -> GenerationConfig:
    try:
        return msgspec.convert(fields, GenerationConfig)
    except msgspec.ValidationError as error:
        raise ValueError(f"generation_config.json: {error}") from None


class StreamOptions(Struct):
    include_usage: bool | None = None


class GenerationParams(_ModelTunedParams, kw_only=True):
    """The parameters that completions and chats have in common."""

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    max_tokens: _TokenCount | UnsetType | None = UNSET
    min_tokens: _TokenCount | None = None
    seed: int | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[int, float] | None = None
    stop: _StopString | Annotated[list[_StopString], Meta(max_length=64)] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: _LogprobCount | None = None
    echo: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # The worker refuses these features, because an answer that ignored them would be wrong.
    response_format: dict[str, Any] | None = None
    structured_outputs: Any = None
    use_beam_search: bool | None = None
    allowed_token_ids: Any = None
    bad_words: Any = None
    suffix: Any = None

    @property
    def stop_strings(self) -> list[str]:
        if isinstance(self.stop, str):
            return [self.stop]
        return self.stop or []

    def unsupported_feature(self) -> str | None:
        """Name a feature that the request uses and the worker lacks, if there is one."""
        if self.response_format and self.response_format.get("type") != "text":
            return "response_format"
        names = "structured_outputs", "use_beam_search", "allowed_token_ids", "bad_words", "suffix"
        return next((name for name in names if getattr(self, name)), None)


class CompletionParams(GenerationParams, kw_only=True):
    logprobs: _LogprobCount | None = None

    @property
    def top_logprob_count(self) -> int | None:
        """The number of likeliest tokens to report, or None if no logprobs are wanted."""
        return self.logprobs


class ChatParams(GenerationParams, kw_only=True):
    max_completion_tokens: _TokenCount | None = None
    logprobs: bool | None = None
    top_logprobs: _LogprobCount | None = None
    tool_choice: Any = None

    @property
    def top_logprob_count(self) -> int | None:
        """The number of likeliest tokens to report, or None if no logprobs are wanted."""
        if not self.logprobs:
            return None
        return self.top_logprobs or 0

    def unsupported_feature(self) -> str | None:
        if self.tool_choice not in (None, "none", "auto"):
            return "a tool_choice other than auto and none"
        return "echo in a chat" if self.echo else super().unsupported_feature()


class EmbeddingParams(Struct):
    """The parameters of an embeddings request."""

    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    normalize: bool | None = None
    use_activation: bool | None = None
    embed_dtype: Literal["float32"] | None = None
    endianness: Literal["native", "little"] | None = None
