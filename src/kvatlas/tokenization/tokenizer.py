"""A model's own tokenizer and chat template, from a folder or from Hugging Face."""

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, TypedDict

import msgspec
import numpy as np
import tokenizers

from kvatlas._native import pack_tokens
from kvatlas.api.inputs import ChatInput, TextInput
from kvatlas.tokenization.files import ModelFiles, first_line
from kvatlas.tokenization.template import ChatTemplate
from kvatlas.tokenization.token_cache import Turns, seams

_LISTED_TOKENS = 1024
"""Beyond so many, an int object for each costs more than a call of NumPy."""


class _Codec(NamedTuple):
    encode: Callable[[str, bool], bytes]
    """To u32, with or without the special tokens that the tokenizer adds."""
    decode: Callable[..., str]
    quick_bytes: int
    """What it encodes in a millisecond or two."""


class _Model(TypedDict, total=False):
    dropout: float | None


class _Definition(TypedDict, total=False):
    """What `seams` reads. The vocabulary is passed over."""

    added_tokens: list[dict[str, Any]] | None
    model: _Model


class LocalTokenizer:
    """Safe to use from several threads."""

    def __init__(
        self,
        codec: _Codec,
        templates: Mapping[str, ChatTemplate],
        special_tokens: Mapping[str, str],
        definition: dict[str, Any],
    ) -> None:
        self._codec, self._templates, self._special_tokens = codec, templates, special_tokens
        self.quick_bytes, seam = codec.quick_bytes, self._last_seam(definition)
        self._turns = seam and Turns(seam, lambda text: codec.encode(text, False))

    def tokenize(self, item: TextInput | ChatInput, owner: Hashable = None) -> bytes | None:
        """The tokens as u32, or None for what only the engine can do."""
        try:
            return self.encode(item, owner)
        except ValueError:
            return None

    def encode(self, item: TextInput | ChatInput, owner: Hashable = None) -> bytes:
        """The tokens as u32. Raises ValueError. With an `owner`, its earlier turns are reused."""
        try:
            text = item.text if isinstance(item, TextInput) else self._render(item)
            if owner is not None and self._turns and not item.add_special_tokens:
                return self._turns.encode(text, owner)
            return self._codec.encode(text, item.add_special_tokens)
        except Exception as error:  # a template is a program, and the chat is a stranger's
            cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
            raise ValueError(f"cannot make a prompt of this request: {cause}") from None

    def decode(self, tokens: Sequence[int], *, skip_special: bool) -> str:
        return self._codec.decode(tokens, skip_special_tokens=skip_special)

    def _last_seam(self, definition: dict[str, Any]) -> str | None:
        """The last that the template still has in its place one turn later."""
        turns = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
        try:
            texts = [
                self._render(ChatInput(turns[:n], None, True, {}, False, True, False, None))
                for n in (1, 3)
            ]
            shared = "".join(
                a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*texts, strict=False))
            )
            return max(seams(definition, shared), key=shared.rfind, default=None)
        except Exception:  # a template is a program
            return None

    def _render(self, chat: ChatInput) -> str:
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
        codec = _codec(text := files.required_text("tokenizer.json"))
        definition = msgspec.to_builtins(msgspec.json.decode(text, type=_Definition))
        config = json.loads(files.text("tokenizer_config.json") or "{}")
        named = {**json.loads(files.text("special_tokens_map.json") or "{}"), **config}
        special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in named.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        if template is not None:
            return LocalTokenizer(codec, {"default": template}, special_tokens, definition)
        sources = files.text("chat_template.jinja") or config.get("chat_template") or []
        if isinstance(sources, str):
            sources = [{"name": "default", "template": sources}]
        templates = {entry["name"]: ChatTemplate(entry["template"]) for entry in sources}
        return LocalTokenizer(codec, templates, special_tokens, definition)
    except Exception as error:  # tokenizers raises plain Exception
        raise ValueError(f"cannot load the tokenizer of {source}: {first_line(error)}") from error


def _codec(definition: str) -> _Codec:
    """Engines ignore the padding and truncation that a tokenizer.json may ask for."""
    tokenizer: Any = tokenizers.Tokenizer.from_str(definition)
    if hasattr(tokenizer, "compile"):  # tokenizers 1.x
        # Its pool spins after each long text, and would take every core from the event loop.
        tokenizers.set_max_threads(1)
        tokenizer.padding = tokenizer.truncation = None
        compiled = tokenizer.compile()

        def encode(text: str, special: bool) -> bytes:
            found = compiled.encode(text, add_special_tokens=special)
            many = len(found) > _LISTED_TOKENS
            return pack_tokens(np.from_dlpack(found.ids_dlpack) if many else found.ids)

        return _Codec(encode, compiled.decode, 64 << 10)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # Only the batch form lets go of the GIL.
    return _Codec(
        lambda text, special: pack_tokens(
            tokenizer.encode_batch([text], add_special_tokens=special)[0].ids
        ),
        tokenizer.decode,
        8 << 10,
    )
