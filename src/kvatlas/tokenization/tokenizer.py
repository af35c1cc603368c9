"""Loads a model's tokenizer. The model's files decide which family's code is used."""

import json
import logging
from collections.abc import Hashable, Sequence
from typing import NoReturn

from kvatlas.api.inputs import ChatInput, TextInput
from kvatlas.tokenization import huggingface
from kvatlas.tokenization.codec import ChatEncoder, TextCodec
from kvatlas.tokenization.families import gpt_oss, kimi, mistral
from kvatlas.tokenization.files import ModelFiles, first_line
from kvatlas.tokenization.problems import MissingLibraryError, TokenizerError
from kvatlas.tokenization.template import ChatTemplate

_log = logging.getLogger(__name__)

_RENDERED_BY_ENGINE_CODE = {
    "DeepseekV32": "DeepSeek V3.2",
    "DeepseekV4": "DeepSeek V4",
    "Inkling": "Inkling",
    "KimiK3": "Kimi K3",
}
"""The families whose chats the engines render in code, by the start of the architecture's name."""


class LocalTokenizer:
    """Tokenizes one model's texts and chats in this process. Threads may share it."""

    def __init__(
        self,
        codec: TextCodec,
        encode_chat: ChatEncoder | None,
        *,
        template: ChatTemplate | None = None,
        mismatch_advice: str | None = None,
    ) -> None:
        self.template = template
        """The default chat template, if the model's chats are rendered with one."""
        self.mismatch_advice = mismatch_advice
        """What to do if the engine makes other tokens, where the model's family needs its own."""
        self.quick_bytes = codec.quick_bytes
        """The size of a request that is tokenized in a millisecond or two."""
        self.encodes_chats = encode_chat is not None
        """Chats can be tokenized as well as texts. Otherwise `limitation` says why not."""
        self.limitation: TokenizerError | None = None
        """The reason why chats are left to the workers, or may differ from the workers' own."""
        self._codec = codec
        self._encode_chat = encode_chat or self._refuse_chat

    def tokenize(self, item: TextInput | ChatInput, owner: Hashable = None) -> bytes | None:
        """Do as `encode` does, but return None if only the engine can make the tokens."""
        try:
            return self.encode(item, owner)
        except ValueError:
            return None

    def encode(self, item: TextInput | ChatInput, owner: Hashable = None) -> bytes:
        """Return the tokens as u32, or raise ValueError.

        `owner` identifies the client. If it is given, the tokens of a chat are cached, and are
        reused only for later chats of the same owner.
        """
        try:
            if isinstance(item, TextInput):
                return self._codec.encode(item.text, item.add_special_tokens)
            return self._encode_chat(item, owner)
        except Exception as error:  # A template is a program, and a chat may be malformed.
            cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
            raise ValueError(f"cannot make a prompt of this request: {cause}") from None

    def decode(self, tokens: Sequence[int], *, skip_special: bool) -> str:
        return self._codec.decode(tokens, skip_special)

    def _refuse_chat(self, chat: ChatInput, cache_namespace: Hashable) -> NoReturn:
        raise ValueError(str(self.limitation))


def load_tokenizer(source: str, template: ChatTemplate | None = None) -> LocalTokenizer:
    """Load a tokenizer from a folder or from Hugging Face. No code of the model is run.

    A `template` replaces the model's own chat format. The call blocks while it downloads, and
    raises TokenizerError, which is a ValueError, if the tokenizer cannot be loaded.
    """
    failure = f"cannot load the tokenizer of {source}"
    try:
        return _load(source, template)
    except TokenizerError as error:
        raise type(error)(f"{failure}: {error.cause}", error.remedy) from error
    except Exception as error:  # The libraries raise many kinds of error, even plain Exception.
        raise TokenizerError(f"{failure}: {first_line(error)}") from error


def _load(source: str, template: ChatTemplate | None) -> LocalTokenizer:
    files = ModelFiles(source)
    names = files.names()
    has_tokenizer_json = huggingface.TOKENIZER_FILE in names
    if has_tokenizer_json and template is not None:
        return _with_template(files, huggingface.load_codec(files), template)
    try:
        return _load_family(source, files, names, template)
    except MissingLibraryError as error:
        if not has_tokenizer_json:
            raise
        # The model's Jinja template renders at least plain chats as the library does.
        _log.warning("%s: %s. Until then, its workers may have to tokenize", source, error)
        tokenizer = _with_template(files, huggingface.load_codec(files), None)
        tokenizer.limitation = error
        return tokenizer


def _load_family(
    source: str, files: ModelFiles, names: list[str], template: ChatTemplate | None
) -> LocalTokenizer:
    mistral_file = mistral.choose_file(names)
    if mistral_file is not None:
        codec, encode_chat = mistral.load(files.required_path(mistral_file))
        return LocalTokenizer(codec, encode_chat, mismatch_advice=mistral.MISMATCH_ADVICE)
    is_kimi = kimi.VOCABULARY_FILE in names and huggingface.TOKENIZER_FILE not in names
    codec = kimi.load_codec(files) if is_kimi else huggingface.load_codec(files)
    if template is not None:
        return _with_template(files, codec, template)
    architecture = _architecture(files)
    for prefix, family in _RENDERED_BY_ENGINE_CODE.items():
        if architecture.startswith(prefix):
            cause = f"the engines render the chats of {family} in their own code, with no template"
            _log.info("%s: %s, so its workers will tokenize chats", source, cause)
            return _for_text_only(codec, TokenizerError(cause))
    if architecture == gpt_oss.ARCHITECTURE:
        with_template = _with_template(files, codec, None)
        return LocalTokenizer(
            codec,
            gpt_oss.load_chat_encoder(with_template.encode),
            template=with_template.template,
            mismatch_advice=gpt_oss.MISMATCH_ADVICE,
        )
    if is_kimi:
        encode_chat, template = kimi.load_chat_encoder(files, codec)
        return LocalTokenizer(codec, encode_chat, template=template)
    tokenizer = _with_template(files, codec, None)
    tokenizer.mismatch_advice = mistral.advice_if_unused(names)
    return tokenizer


def _architecture(files: ModelFiles) -> str:
    """Return the model's class from config.json, or "" if the source holds only a tokenizer."""
    match json.loads(files.text("config.json") or "{}"):
        case {"architectures": [str(name), *_]}:
            return name
    return ""


def _with_template(
    files: ModelFiles, codec: TextCodec, template: ChatTemplate | None
) -> LocalTokenizer:
    """Return a tokenizer that renders chats with `template`, or else with the model's own."""
    config = huggingface.read_config(files)
    if template is not None:
        templates = {"default": template}
    else:
        sources = huggingface.template_sources(files, config)
        templates = {name: ChatTemplate(text) for name, text in sources.items()}
    if not templates:
        problem = TokenizerError("the model has no chat template", "name one with --chat-template")
        return _for_text_only(codec, problem)
    encoder = huggingface.TemplateEncoder(codec, templates, huggingface.special_tokens_of(config))
    return LocalTokenizer(codec, encoder.encode, template=templates.get("default"))


def _for_text_only(codec: TextCodec, reason: TokenizerError) -> LocalTokenizer:
    tokenizer = LocalTokenizer(codec, None)
    tokenizer.limitation = reason
    return tokenizer
