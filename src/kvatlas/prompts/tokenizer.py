"""A model's own tokenizer and chat template, from a folder or from Hugging Face."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers

from kvatlas._native import pack_tokens
from kvatlas.prompts.files import ModelFiles, first_line
from kvatlas.prompts.inputs import Chat, Text
from kvatlas.prompts.template import ChatTemplate


class _Codec(NamedTuple):
    encode: Callable[[str, bool], list[int]]
    decode: Callable[..., str]


class LocalTokenizer:
    """Safe to use from several threads."""

    def __init__(
        self,
        codec: _Codec,
        templates: Mapping[str, ChatTemplate],
        special_tokens: Mapping[str, str],
    ) -> None:
        self._codec, self._templates, self._special_tokens = codec, templates, special_tokens

    def tokenize(self, item: Text | Chat) -> bytes | None:
        """The tokens as u32, or None for what only the engine can do."""
        try:
            return self.encode(item)
        except ValueError:
            return None

    def encode(self, item: Text | Chat) -> bytes:
        """The tokens as u32. Raises ValueError with the cause."""
        try:
            text = item.text if isinstance(item, Text) else self._render(item)
            return pack_tokens(self._codec.encode(text, item.add_special_tokens))
        except Exception as error:  # a template is a program, and the chat is a stranger's
            cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
            raise ValueError(f"cannot make a prompt of this request: {cause}") from None

    def decode(self, tokens: Sequence[int], *, skip_special: bool) -> str:
        return self._codec.decode(tokens, skip_special_tokens=skip_special)

    def _render(self, chat: Chat) -> str:
        template = self._templates.get("tool_use") if chat.tools else None
        template = template or self._templates.get("default")
        if template is None:
            raise ValueError("the model has no chat template; name one with --chat-template")
        if chat.template is not None or chat.continue_final_message:
            raise ValueError("chat_template and continue_final_message are not supported")
        return template.render(chat, self._special_tokens)


def load_tokenizer(source: str, template: ChatTemplate | None = None) -> LocalTokenizer:
    """Blocks while it downloads. Raises ValueError, with the cause, if it cannot be loaded."""
    try:
        files = ModelFiles(source)
        codec = _codec(files.required_text("tokenizer.json"))
        config = json.loads(files.text("tokenizer_config.json") or "{}")
        named = {**json.loads(files.text("special_tokens_map.json") or "{}"), **config}
        special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in named.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        if template is not None:
            return LocalTokenizer(codec, {"default": template}, special_tokens)
        sources = files.text("chat_template.jinja") or config.get("chat_template") or []
        if isinstance(sources, str):
            sources = [{"name": "default", "template": sources}]
        templates = {entry["name"]: ChatTemplate(entry["template"]) for entry in sources}
        return LocalTokenizer(codec, templates, special_tokens)
    except Exception as error:  # tokenizers raises plain Exception
        raise ValueError(f"cannot load the tokenizer of {source}: {first_line(error)}") from error


def _codec(definition: str) -> _Codec:
    """Engines ignore the padding and truncation that a tokenizer.json may ask for."""
    tokenizer: Any = tokenizers.Tokenizer.from_str(definition)
    if hasattr(tokenizer, "compile"):  # tokenizers 1.x
        tokenizer.padding = tokenizer.truncation = None
        compiled = tokenizer.compile()
        return _Codec(
            lambda text, special: compiled.encode(text, add_special_tokens=special).ids,
            compiled.decode,
        )
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # Only the batch form lets go of the GIL.
    return _Codec(
        lambda text, special: tokenizer.encode_batch([text], add_special_tokens=special)[0].ids,
        tokenizer.decode,
    )
