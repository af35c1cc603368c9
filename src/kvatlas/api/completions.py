"""OpenAI's completions route, whose prompts are text or token ids."""

from typing import Any

import msgspec
from msgspec import Raw

from kvatlas._native import pack_tokens, tokens_from_json
from kvatlas.api.inputs import Input, TextInput
from kvatlas.api.loose_types import loose_bool, loose_int
from kvatlas.api.request import RequestBody, body_parser
from kvatlas.api.route import Route, SampleRequest
from kvatlas.api.stream import CHOICE_CHUNKS

NULL = Raw(b"null")

_BATCH = msgspec.json.Decoder(list[Raw])
_LOOSE_TOKEN_IDS = msgspec.json.Decoder(list[float | bool | str])
_NOT_A_PROMPT = (ValueError, OverflowError, msgspec.DecodeError, RecursionError)


class _CompletionBody(RequestBody):
    prompt: Raw = NULL
    prompt_embeds: Any = None
    echo: Any = None
    logprobs: Any = None

    def inputs(self, data: bytes, max_inputs: int) -> list[Input]:
        if self.prompt_embeds is not None:
            raise ValueError("prompt_embeds are not supported")
        return read_prompts(self, "prompt", self.prompt, max_inputs)

    def wants_prompt_logprobs(self) -> bool:
        if loose_bool(self.echo, "echo") and loose_int(self.logprobs, "logprobs") is not None:
            return True
        return super().wants_prompt_logprobs()


def read_prompts(body: RequestBody, name: str, field: Raw, max_inputs: int) -> list[Input]:
    """Read a field that holds text or token ids, alone or in a list. Raise ValueError otherwise."""
    add_special_tokens = loose_bool(body.add_special_tokens, "add_special_tokens") is not False
    try:
        return [_read_prompt(field, add_special_tokens)]
    except _NOT_A_PROMPT:
        pass
    try:
        batch = _BATCH.decode(field)
        if len(batch) <= max_inputs:
            return [_read_prompt(item, add_special_tokens) for item in batch]
    except _NOT_A_PROMPT:
        pass
    raise ValueError(
        f"{name} must be text, a list of token ids (whole numbers from 0 on), "
        f"or a list of at most {max_inputs} of either"
    )


def _read_prompt(item: Raw, add_special_tokens: bool) -> Input:
    if memoryview(item)[0] == ord('"'):
        return TextInput(msgspec.json.decode(item, type=str), add_special_tokens)
    try:
        return tokens_from_json(item)[0]
    except ValueError:
        # The engines also take ids that are written as 1.0 or "1", unless all of them are text.
        values = _LOOSE_TOKEN_IDS.decode(item)
        if all(isinstance(value, str) for value in values):
            raise
        return pack_tokens([loose_int(value, "a token id") or 0 for value in values])


def _sample(text: str, image: str | None) -> dict[str, Any]:
    return {"prompt": text, "max_tokens": 1, "temperature": 0}


ROUTE = Route(
    path="/v1/completions",
    kind="generate",
    parser=body_parser(_CompletionBody),
    stream=CHOICE_CHUNKS,
    takes_batches=True,
    one_token={"max_tokens": 1, "min_tokens": None},
    samples=(SampleRequest("completions", _sample),),
)
