"""Tokenizes for Kimi's models with tiktoken.

Kimi's repositories hold a vocabulary, and a Python class that the engines run with
`--trust-remote-code`. kvatlas never runs a repository's code, so this module states the class's
rules. Their tokens are trusted, like all local tokens, only while the workers agree with them.
"""

import base64
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from kvatlas._native import pack_tokens
from kvatlas.api.inputs import ChatInput
from kvatlas.tokenization import huggingface
from kvatlas.tokenization.codec import ChatEncoder, TextCodec
from kvatlas.tokenization.files import ModelFiles
from kvatlas.tokenization.problems import require_library
from kvatlas.tokenization.template import ChatTemplate
from kvatlas.tokenization.token_cache import AddedToken

VOCABULARY_FILE = "tiktoken.model"

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORD_PATTERN = (
    r"\p{Han}+"
    f"|{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}"
    f"|{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""Splits a text into words as o200k does, except that Chinese characters form their own words."""

_SPECIAL_TOKEN_COUNT = 256
_MAX_TEXT_LENGTH = 400_000
_MAX_RUN_LENGTH = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_MAX_RUN_LENGTH + 1},}}|(?<!\S)\S{{{_MAX_RUN_LENGTH + 1},}}")

_SORT_TOOLS = "{% set tools = with_sorted_keys(tools) %}"
_TYPESCRIPT_TOOLS = "tools_ts_str"
"""The variable in which the code of newer repositories gives a template the tools as TypeScript."""


def load_codec(files: ModelFiles) -> TextCodec:
    require_library("tiktoken", "tiktoken")
    import tiktoken

    # tiktoken's own reader would keep a copy of the file, and use it after the file has changed.
    lines = (line.split() for line in files.required_text(VOCABULARY_FILE).splitlines() if line)
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    added = huggingface.read_config(files).get("added_tokens_decoder") or {}
    named_ids = {token["content"]: int(token_id) for token_id, token in added.items()}
    if not named_ids:
        raise ValueError("its tokenizer_config.json names no special tokens")
    unnamed = set(range(len(ranks), len(ranks) + _SPECIAL_TOKEN_COUNT)) - set(named_ids.values())
    special_ids = {f"<|reserved_token_{token_id}|>": token_id for token_id in unnamed} | named_ids
    encoding = tiktoken.Encoding(
        "kimi", pat_str=_WORD_PATTERN, mergeable_ranks=ranks, special_tokens=special_ids
    )
    longest_first = sorted(named_ids, key=len, reverse=True)
    named_token = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def encode(text: str, add_special_tokens: bool) -> bytes:
        """Return a text's tokens. Kimi adds no special tokens to a text, even if it is asked to."""
        tokens = []
        for piece in named_token.split(text):
            if piece in named_ids:
                tokens.append(named_ids[piece])
            elif "<|reserved_token_" in piece:
                for chunk in _chunks(piece):
                    tokens += encoding.encode(chunk, allowed_special="all")
            else:  # Allowing special tokens costs more than encoding a short message.
                for chunk in _chunks(piece):
                    tokens += encoding.encode_ordinary(chunk)
        return pack_tokens(tokens)

    def decode(tokens: Sequence[int], skip_special: bool) -> str:
        end = len(ranks) if skip_special else encoding.n_vocab
        return encoding.decode([token for token in tokens if token < end])

    added_tokens = [AddedToken(name) for name in special_ids]
    return TextCodec(encode, decode, quick_bytes=8 << 10, added_tokens=added_tokens)


def _chunks(text: str) -> Iterator[str]:
    """Cut a text where Kimi does to protect tiktoken: in long texts, and in long runs.

    A run consists only of white space, or has none at all.
    """
    for offset in range(0, len(text), _MAX_TEXT_LENGTH):
        part = text[offset : offset + _MAX_TEXT_LENGTH]
        start = 0
        for run in _LONG_RUN.finditer(part) if len(part) > _MAX_RUN_LENGTH else ():
            for cut in range(run.start() + _MAX_RUN_LENGTH, run.end(), _MAX_RUN_LENGTH):
                yield part[start:cut]
                start = cut
        yield part[start:]


def load_chat_encoder(
    files: ModelFiles, codec: TextCodec
) -> tuple[ChatEncoder, ChatTemplate | None]:
    """Return an encoder that gives the template what Kimi's class would, and that template."""
    config = huggingface.read_config(files)
    sources = huggingface.template_sources(files, config)
    templates = {name: ChatTemplate(_SORT_TOOLS + text) for name, text in sources.items()}
    variables = {
        **huggingface.special_tokens_of(config),
        "thinking": True,
        "preserve_thinking": False,
        "with_sorted_keys": _with_sorted_keys,
    }
    encoder = huggingface.TemplateEncoder(codec, templates, variables)
    needs_typescript = any(_TYPESCRIPT_TOOLS in text for text in sources.values())

    def encode_chat(chat: ChatInput, cache_namespace: Hashable) -> bytes:
        if chat.tools and needs_typescript:
            raise ValueError("only the model's own code can render its tools")
        return encoder.encode(chat, cache_namespace)

    return encode_chat, templates.get("default")


def _with_sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_sorted_keys(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_with_sorted_keys(item) for item in value]
    return value
