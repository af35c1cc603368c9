"""Tokenizing one prompt: locally where that has proved right, and otherwise by asking a worker."""

import asyncio
import contextlib
import hashlib
import logging
from collections import Counter

from msgspec import Struct

from kvatlas.api.inputs import ChatInput, Input, Rendered, RenderInput, TextInput
from kvatlas.engines.adapter import EngineAdapter
from kvatlas.engines.models import ServedModel
from kvatlas.engines.prompts.rules import ConvertedPrompt, ServerOptions, TemplateTraits
from kvatlas.fleet.models import ModelServer
from kvatlas.gateway.tokenize.agreement import (
    CONFIRMATIONS,
    AgreementTable,
    TokenizerAgreement,
    TokenSource,
)
from kvatlas.gateway.tokenize.images import MultimodalChat, new_image_cache
from kvatlas.gateway.tokenize.loading import TokenizerLoader
from kvatlas.gateway.tokenize.remote import RemoteTokenizer, TokenizeRefusedError
from kvatlas.keys.own import scope_digest
from kvatlas.scope import Media, Scope
from kvatlas.tokenization.template import ChatTemplate
from kvatlas.warn_once import WarnOnce

_log = logging.getLogger(__name__)
_MAX_INLINE_BYTES = 8 << 10
_MAX_INLINE_MESSAGES = 256
_MAX_OTHER_READINGS = 3

_TextualInput = TextInput | ChatInput | RenderInput


class TokenizedInput(Struct):
    tokens: bytes
    """The token ids, packed as u32."""
    media: tuple[Media, ...] = ()
    agreement: TokenizerAgreement | None = None
    """The agreement for the input's shape, or None if the client sent token ids."""
    source: TokenSource = "local"
    options: ServerOptions = ServerOptions()
    """The server options that were assumed."""
    is_in_doubt: bool = False
    """The source is distrusted for this shape, but no other source has given any tokens."""

    def check_count(self, *, agrees: bool) -> None:
        """Learn whether the token count in the answer is the expected one."""
        if self.agreement is None:
            return
        if not agrees:
            self.agreement.after_wrong_count(
                self.source, self.options, was_in_doubt=self.is_in_doubt
            )
        elif self.is_in_doubt:
            self.agreement.after_right_count(self.source, self.options)


class _LocalResult(Struct):
    options: ServerOptions
    prompt: ConvertedPrompt | None
    """The engine's reading of the input, if that is known and has no images."""
    rendered: Rendered | None = None
    multimodal: MultimodalChat | None = None
    remembered: Rendered | None = None
    """What a worker has rendered for this very chat before."""


class ModelTokenizer:
    """Tokenizes the prompts of one base model, as one engine does."""

    def __init__(
        self, model: ServedModel, engine: EngineAdapter, template: ChatTemplate | None
    ) -> None:
        self.counts: Counter[str] = Counter()
        """The prompts by who tokenized them: `local`, `worker`, `memory` or `none`."""
        self._name = model.id
        self._rules = engine.prompt_rules
        self._warnings = WarnOnce(_log)
        self._remote = RemoteTokenizer(model.id, engine, self._warn)
        traits = TemplateTraits() if template is None else template.traits
        self._agreements = AgreementTable(self._warn, self._rules.likely_options(traits))
        self._images = new_image_cache()
        self._loader = TokenizerLoader(template, self._rules, self._assume_template, self._warn)

    def is_local(self) -> bool:
        """Tell whether the local tokenizer is in use, or before any request, whether it can be."""
        self._loader.load_if_due()
        if self._loader.tokenizer is None:
            return False
        in_use = self._agreements.uses_local_tokens()
        return self._loader.tokenizer.encodes_chats if in_use is None else in_use

    def worker_joined(self, tokenizer_source: str | None, template_file: str | None) -> None:
        """Check every shape anew, because the worker may have other flags."""
        self._loader.offer(tokenizer_source, template_file)
        self._agreements.clear()
        self._images.clear()
        self._remote.forget_refusals()

    async def tokenize(
        self,
        item: Input,
        scope: Scope,
        body_size: int,
        workers: list[ModelServer],
        authorization: str | None,
    ) -> TokenizedInput | None:
        """Return an input's tokens, or None if neither the gateway nor a worker can make them."""
        if isinstance(item, bytes):
            return TokenizedInput(item)
        agreement = self._agreements.of_shape(item.shape())
        if self._is_quick(item, body_size):
            local = self._tokenize_locally(item, scope, agreement, authorization)
        else:
            local = await asyncio.to_thread(
                self._tokenize_locally, item, scope, agreement, authorization
            )
        if isinstance(local.prompt, bytes):
            return TokenizedInput(local.prompt)
        agreement.uses += 1
        if local.rendered is not None and not agreement.needs_worker and local.remembered is None:
            self.counts["local"] += 1
            return TokenizedInput(*local.rendered, agreement, "local", local.options)
        if local.remembered is not None and not agreement.is_sample:
            self.counts["memory"] += 1
            return _from_source(local.remembered, "render", local.options, agreement)
        self._loader.load_if_due()
        try:
            remote = await self._remote.tokenize(
                item, local.prompt, workers, authorization, agreement
            )
        except TokenizeRefusedError:
            remote = None
            found = await self._try_other_options(item, workers, authorization, agreement)
            if found is not None:
                self.counts["worker"] += 1
                return found
        if remote is not None:
            _compare(local, remote.rendered, agreement)
            self.counts["worker"] += 1
            return _from_source(remote.rendered, remote.source, local.options, agreement)
        if local.rendered is None and "local" in agreement.distrusted:
            local = await asyncio.to_thread(
                self._tokenize_locally, item, scope, agreement, authorization, is_last_resort=True
            )
        if local.rendered is None:
            self.counts["none"] += 1
            return None
        self.counts["local"] += 1
        agreement.after_only_local_tokens()
        return _from_source(local.rendered, "local", local.options, agreement)

    async def _try_other_options(
        self,
        item: _TextualInput,
        workers: list[ModelServer],
        authorization: str | None,
        agreement: TokenizerAgreement,
    ) -> TokenizedInput | None:
        """Offer `/tokenize` the other readings of a chat that it has refused.

        A template that the gateway does not know may refuse a later system message, which the
        request's own route would have merged into the first.
        """
        given = item.chat if isinstance(item, RenderInput) else item
        if not isinstance(given, ChatInput):
            return None
        alternatives = []
        if agreement.refusals < CONFIRMATIONS or agreement.is_sample:
            alternatives = await asyncio.to_thread(
                self._rules.alternatives, given, agreement.options
            )
        for options in alternatives[1 : 1 + _MAX_OTHER_READINGS]:
            prompt = await asyncio.to_thread(self._rules.convert, given, options)
            if not isinstance(prompt, ChatInput) or prompt.media():
                continue
            with contextlib.suppress(TokenizeRefusedError):
                found = await self._remote.tokenize(item, prompt, workers, authorization, agreement)
                if found is not None:
                    agreement.assume(alternatives, options)
                    return _from_source(*found, options, agreement)
        agreement.after_refusal()
        self._remote.warn_of_refused_chat()
        return None

    def _assume_template(self, traits: TemplateTraits) -> None:
        self._agreements.options = self._rules.likely_options(traits)

    def _is_quick(self, item: _TextualInput, body_size: int) -> bool:
        """Tell whether an input may be tokenized on the event loop, without holding it up."""
        if body_size <= _MAX_INLINE_BYTES:
            return True
        tokenizer = self._loader.tokenizer
        if tokenizer is None or body_size > tokenizer.quick_bytes:
            return False
        if isinstance(item, ChatInput):
            return len(item.messages) <= _MAX_INLINE_MESSAGES
        return isinstance(item, TextInput)

    def _tokenize_locally(
        self,
        item: _TextualInput,
        scope: Scope,
        agreement: TokenizerAgreement,
        authorization: str | None,
        *,
        is_last_resort: bool = False,
    ) -> _LocalResult:
        """Do all that needs no worker. This may run in a thread."""
        given = item.chat if isinstance(item, RenderInput) else item
        if given is None:
            return _LocalResult(agreement.options, None)
        if agreement.wrong_guesses and agreement.alternatives is None:
            agreement.alternatives = self._rules.alternatives(given, agreement.options)
        options = agreement.options
        prompt = self._rules.convert(given, options)
        if prompt is None or isinstance(prompt, bytes):
            return _LocalResult(options, prompt)
        tokenizer = self._loader.tokenizer
        text_tokens = None
        if tokenizer is not None and (is_last_resort or "local" not in agreement.distrusted):
            text_tokens = tokenizer.tokenize(prompt, _cache_owner(scope, authorization))
            agreement.has_local_tokens = text_tokens is not None
        if isinstance(item, RenderInput) and isinstance(prompt, ChatInput) and prompt.media():
            try:
                chat = MultimodalChat(self._images, item, prompt, scope, text_tokens)
            except RecursionError:
                return _LocalResult(options, None)
            return _LocalResult(options, None, chat.assemble(), chat, chat.remembered())
        return _LocalResult(options, prompt, None if text_tokens is None else Rendered(text_tokens))

    def _warn(self, problem: str) -> None:
        self._warnings.warn(f"model {self._name}: {problem}")


def _from_source(
    rendered: Rendered, source: TokenSource, options: ServerOptions, agreement: TokenizerAgreement
) -> TokenizedInput:
    is_in_doubt = source in agreement.distrusted
    return TokenizedInput(*rendered, agreement, source, options, is_in_doubt)


def _compare(local: _LocalResult, remote: Rendered, agreement: TokenizerAgreement) -> None:
    """Learn from a worker's tokens: its images, and whether the gateway's tokens were right."""
    expected = local.rendered
    if local.multimodal is not None:
        local.multimodal.learn(remote)
        expected = expected or local.multimodal.assemble()
    if expected == remote:
        agreement.confirmations += 1
    elif expected is not None:
        agreement.after_disagreement()


def _cache_owner(scope: Scope, authorization: str | None) -> bytes:
    """Name whose earlier turns a request may reuse. It is a digest, since a key is a secret."""
    if authorization is None:
        return scope_digest(scope)
    return hashlib.sha256(scope_digest(scope) + ascii(authorization).encode()).digest()
