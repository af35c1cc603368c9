"""Tokenizes for Mistral's models with mistral-common, as vLLM does in its `mistral` mode."""

from collections.abc import Hashable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from kvatlas._native import pack_tokens
from kvatlas.api.inputs import ChatInput
from kvatlas.tokenization.codec import ChatEncoder, TextCodec
from kvatlas.tokenization.huggingface import TOKENIZER_FILE
from kvatlas.tokenization.problems import require_library

MISMATCH_ADVICE = (
    "install the engine's version of mistral-common for kvatlas; if the engine uses the model's "
    "Jinja template instead, give kvatlas that with --chat-template"
)

_TEKKEN_FILE = "tekken.json"
_CALL_ID_LENGTH = 9
"""vLLM keeps only so many of the last characters of a tool call's id."""
_FIRST_VERSION_WITH_EFFORT = 15


def choose_file(names: Sequence[str]) -> str | None:
    """Return the file for mistral-common among a model's files, or None if it is not to be used.

    A model may have tokenizer.json as well. vLLM then uses mistral-common only if the weights are
    there in Mistral's own format too.
    """
    has_mistral_weights = any(fnmatchcase(name, "consolidated*.safetensors") for name in names)
    if TOKENIZER_FILE in names and not has_mistral_weights:
        return None
    if _TEKKEN_FILE in names:
        return _TEKKEN_FILE
    return max((name for name in names if name.startswith("tokenizer.model.v")), default=None)


def advice_if_unused(names: Sequence[str]) -> str | None:
    """Say how to make kvatlas use a model's file for mistral-common, if the model has one."""
    name = choose_file([name for name in names if name != TOKENIZER_FILE])
    if name is None:
        return None
    return (
        "if the engine uses mistral-common, as vLLM does with --tokenizer-mode mistral, give "
        f"kvatlas --tokenizer with a folder that holds only the model's {name}"
    )


def load(path: Path) -> tuple[TextCodec, ChatEncoder]:
    require_library("mistral_common", "mistral-common")
    if path.name != _TEKKEN_FILE:
        require_library("sentencepiece", "sentencepiece")
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    tokenizer = MistralTokenizer.from_file(path)
    vocabulary = tokenizer.instruct_tokenizer.tokenizer
    takes_effort = int(vocabulary.version.value.removeprefix("v")) >= _FIRST_VERSION_WITH_EFFORT

    def encode(text: str, add_special_tokens: bool) -> bytes:
        return pack_tokens(vocabulary.encode(text, bos=add_special_tokens, eos=False))

    def decode(tokens: Sequence[int], skip_special: bool) -> str:
        policy = SpecialTokenPolicy.IGNORE if skip_special else SpecialTokenPolicy.KEEP
        return vocabulary.decode(list(tokens), special_token_policy=policy)

    def encode_chat(chat: ChatInput, cache_namespace: Hashable) -> bytes:
        if chat.continue_final_message:
            raise ValueError("continue_final_message is not supported")
        options = {}
        if takes_effort and chat.variables.get("reasoning_effort") is not None:
            options["reasoning_effort"] = chat.variables["reasoning_effort"]
        request = ChatCompletionRequest.from_openai(
            [_message(message) for message in chat.messages],
            None if chat.tools is None else [_tool(tool) for tool in chat.tools],
            **options,
        )
        return pack_tokens(tokenizer.encode_chat_completion(request).tokens)

    return TextCodec(encode, decode, quick_bytes=8 << 10), encode_chat


def _message(sent: dict[str, Any]) -> dict[str, Any]:
    """Copy the fields of a message that reach the prompt, and shorten the ids of tool calls."""
    role = "system" if sent["role"] == "developer" else sent["role"]
    message = {"role": role, "content": sent.get("content")}
    if isinstance(message["content"], list):
        message["content"] = [_text_part(part) for part in message["content"]]
    if role == "assistant":
        message["reasoning"] = sent.get("reasoning")
        message["tool_calls"] = [_tool_call(call) for call in sent.get("tool_calls") or ()]
    elif role == "tool":
        message["name"] = sent.get("name")
        message["tool_call_id"] = sent["tool_call_id"][-_CALL_ID_LENGTH:]
    return message


def _text_part(sent: dict[str, Any]) -> dict[str, Any]:
    # The library would download an image or a sound from any URL that a client names.
    if sent["type"] == "text":
        return {"type": "text", "text": sent["text"]}
    if sent["type"] == "thinking":
        return sent
    raise ValueError("only text is supported")


def _tool_call(sent: dict[str, Any]) -> dict[str, Any]:
    function = {name: sent["function"][name] for name in ("name", "arguments")}
    return {"id": sent["id"][-_CALL_ID_LENGTH:], "function": function}


def _tool(sent: dict[str, Any]) -> dict[str, Any]:
    given = sent["function"]
    function = {
        "name": given["name"],
        "description": given.get("description") or "",
        "parameters": given.get("parameters") or {},
    }
    return {"type": "function", "function": function}
