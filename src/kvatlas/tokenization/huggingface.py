"""Hugging Face's format, which most models use: tokenizer.json and a Jinja chat template."""

import json
import os.path
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import tokenizers
from msgspec import Struct

from kvatlas._native import pack_tokens
from kvatlas.api.inputs import ChatInput
from kvatlas.tokenization.codec import TextCodec
from kvatlas.tokenization.files import ModelFiles
from kvatlas.tokenization.template import ChatTemplate
from kvatlas.tokenization.token_cache import AddedToken, PrefixTokenCache, safe_separators

TOKENIZER_FILE = "tokenizer.json"
_MAX_LISTED_TOKENS = 1024
"""Beyond so many tokens, an int object for each costs more than a call of NumPy."""


class _Model(Struct):
    dropout: float | None = None


class _Definition(Struct):
    """The parts of a tokenizer.json that matter to the token cache. The vocabulary is skipped."""

    model: _Model
    added_tokens: list[AddedToken] | None = None


def load_codec(files: ModelFiles) -> TextCodec:
    """Load tokenizer.json. Like the engines, ignore any padding or truncation that it asks for."""
    text = files.required_text(TOKENIZER_FILE)
    tokenizer = tokenizers.Tokenizer.from_str(text)
    codec = _codec_v1(tokenizer) if hasattr(tokenizer, "compile") else _codec_v0(tokenizer)
    definition = msgspec.json.decode(text, type=_Definition)
    if definition.model.dropout:
        return codec  # The tokens are random, so none may be cached.
    return codec._replace(added_tokens=definition.added_tokens or ())


def _codec_v1(tokenizer: Any) -> TextCodec:
    """Wrap a tokenizer of the library's versions 1.x."""
    # Its thread pool spins after each long text, and would take every core from the event loop.
    tokenizers.set_max_threads(1)
    tokenizer.padding = None
    tokenizer.truncation = None
    compiled = tokenizer.compile()

    def encode(text: str, add_special_tokens: bool) -> bytes:
        encoding = compiled.encode(text, add_special_tokens=add_special_tokens)
        is_long = len(encoding) > _MAX_LISTED_TOKENS
        return pack_tokens(np.from_dlpack(encoding.ids_dlpack) if is_long else encoding.ids)

    def decode(tokens: Sequence[int], skip_special: bool) -> str:
        text: str = compiled.decode(tokens, skip_special_tokens=skip_special)
        return text

    return TextCodec(encode, decode, quick_bytes=64 << 10)


def _codec_v0(tokenizer: Any) -> TextCodec:
    """Wrap a tokenizer of the library's versions 0.2x, which engines' environments hold."""
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def encode(text: str, add_special_tokens: bool) -> bytes:
        # Only the batch form releases the GIL.
        [encoding] = tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        return pack_tokens(encoding.ids)

    return TextCodec(encode, tokenizer.decode, quick_bytes=8 << 10)


def read_config(files: ModelFiles) -> dict[str, Any]:
    """Return tokenizer_config.json, with the special tokens that older models keep beside it."""
    special_tokens = json.loads(files.text("special_tokens_map.json") or "{}")
    return {**special_tokens, **json.loads(files.text("tokenizer_config.json") or "{}")}


def special_tokens_of(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the variables such as `bos_token` that a chat template may use."""
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def template_sources(files: ModelFiles, config: Mapping[str, Any]) -> dict[str, str]:
    """Return the texts of a model's chat templates by name. Most have only `default`."""
    sources = files.text("chat_template.jinja") or config.get("chat_template") or []
    if isinstance(sources, str):
        return {"default": sources}
    return {entry["name"]: entry["template"] for entry in sources}


class TemplateEncoder:
    """Encodes a chat by rendering a chat template, and encoding the text."""

    def __init__(
        self, codec: TextCodec, templates: Mapping[str, ChatTemplate], variables: Mapping[str, Any]
    ) -> None:
        self._encode_text = codec.encode
        self._templates = templates
        self._variables = variables
        self._cache = None
        separator = self._find_separator(codec.added_tokens)
        if separator is not None:
            self._cache = PrefixTokenCache(separator, lambda text: codec.encode(text, False))

    def encode(self, chat: ChatInput, cache_namespace: Hashable) -> bytes:
        text = self._render(chat)
        if cache_namespace is None or self._cache is None or chat.add_special_tokens:
            return self._encode_text(text, chat.add_special_tokens)
        return self._cache.encode(text, cache_namespace)

    def _render(self, chat: ChatInput) -> str:
        template = self._templates.get("tool_use") if chat.tools else None
        template = template or self._templates.get("default")
        if template is None:
            raise ValueError("the model has no chat template; name one with --chat-template")
        if chat.template is not None or chat.continue_final_message:
            raise ValueError("chat_template and continue_final_message are not supported")
        return template.render(chat, self._variables)

    def _find_separator(self, added_tokens: Sequence[AddedToken]) -> str | None:
        """Return the last safe added token of a chat that is still in its place one turn later."""
        messages = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
        try:
            texts = [self._render(ChatInput(messages[:1])), self._render(ChatInput(messages))]
        except Exception:  # A template is a program, and may raise anything.
            return None
        common = os.path.commonprefix(texts)  # noqa: RUF071
        return max(safe_separators(added_tokens, common), key=common.rfind, default=None)
