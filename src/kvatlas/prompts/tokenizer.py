"""A model's own tokenizer and chat template, from a folder or from Hugging Face."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from kvatlas._native import pack_tokens
from kvatlas.prompts.inputs import Chat, Text
from kvatlas.prompts.template import ChatTemplate


class LocalTokenizer:
    """Safe to use from several threads."""

    def __init__(
        self,
        encode: Callable[[str, bool], list[int]],
        templates: Mapping[str, ChatTemplate],
        special_tokens: Mapping[str, str],
    ) -> None:
        self._encode, self._templates, self._special_tokens = encode, templates, special_tokens

    def tokenize(self, item: Text | Chat) -> bytes | None:
        """The tokens as u32, or None for what only the engine can do."""
        try:
            text = item.text if isinstance(item, Text) else self._render(item)
            if text is None:
                return None
            return pack_tokens(self._encode(text, item.add_special_tokens))
        except Exception:  # a template is a program, and the chat is a stranger's
            return None

    def _render(self, chat: Chat) -> str | None:
        template = self._templates.get("tool_use") if chat.tools else None
        template = template or self._templates.get("default")
        if template is None or chat.template is not None or chat.continue_final_message:
            return None
        return template.render(chat, self._special_tokens)


def load_tokenizer(source: str, template: ChatTemplate | None = None) -> LocalTokenizer:
    """Blocks while it downloads. Raises ValueError, with the cause, if it cannot be loaded."""
    try:
        read = _reader(source)
        if (definition := read("tokenizer.json")) is None:
            raise ValueError("it has no tokenizer.json")
        config = json.loads(read("tokenizer_config.json") or "{}")
        named = {**json.loads(read("special_tokens_map.json") or "{}"), **config}
        special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in named.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        if template is not None:
            return LocalTokenizer(_encoder(definition), {"default": template}, special_tokens)
        sources = read("chat_template.jinja") or config.get("chat_template") or []
        if isinstance(sources, str):
            sources = [{"name": "default", "template": sources}]
        templates = {entry["name"]: ChatTemplate(entry["template"]) for entry in sources}
        return LocalTokenizer(_encoder(definition), templates, special_tokens)
    except Exception as error:  # tokenizers raises plain Exception, and the hub many kinds
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load the tokenizer of {source}: {cause}") from error


def _reader(source: str) -> Callable[[str], str | None]:
    folder = Path(source).expanduser()
    if not folder.is_dir() and source.startswith(("/", ".", "~")):
        raise ValueError("there is no such folder on this machine")

    def read(name: str) -> str | None:
        path = folder / name if folder.is_dir() else _download(source, name)
        return path.read_text("utf-8-sig") if path is not None and path.is_file() else None

    return read


def _download(repository: str, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download  # slow to import, and often not needed
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(repository, name))
    except EntryNotFoundError:
        if name == "tokenizer.json":
            raise
        return None


def _encoder(definition: str) -> Callable[[str, bool], list[int]]:
    """Engines ignore the padding and truncation that a tokenizer.json may ask for."""
    tokenizer: Any = tokenizers.Tokenizer.from_str(definition)
    if hasattr(tokenizer, "compile"):  # tokenizers 1.x
        tokenizer.padding = tokenizer.truncation = None
        compiled = tokenizer.compile()
        return lambda text, special: compiled.encode(text, add_special_tokens=special).ids
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # Only the batch form lets go of the GIL.
    return lambda text, special: tokenizer.encode_batch([text], add_special_tokens=special)[0].ids
