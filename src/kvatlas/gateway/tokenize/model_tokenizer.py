"""Tokenizing one prompt: locally where that has proved right, and otherwise by asking a worker."""

import asyncio
import hashlib
import logging
import threading
from collections import Counter
from typing import NamedTuple

from kvatlas.api.inputs import ChatInput, Input, Rendered, RenderInput, TextInput
from kvatlas.engines.models import ServedModel
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.tokenize.agreement import AgreementTable, TokenizerAgreement
from kvatlas.gateway.tokenize.images import MultimodalChat, new_image_cache
from kvatlas.gateway.tokenize.remote import RemoteTokenizer
from kvatlas.keys.own import scope_digest
from kvatlas.scope import Media, Scope
from kvatlas.tokenization.template import ChatTemplate
from kvatlas.tokenization.tokenizer import LocalTokenizer, load_tokenizer
from kvatlas.warn_once import WarnOnce

_log = logging.getLogger(__name__)
_MAX_INLINE_BYTES = 8 << 10
_MAX_INLINE_MESSAGES = 256

_TextualInput = TextInput | ChatInput | RenderInput


class TokenizedInput(NamedTuple):
    tokens: bytes
    """The token ids, packed as u32."""
    media: tuple[Media, ...] = ()
    agreement: TokenizerAgreement | None = None
    """The agreement for the input's shape, or None if the client sent token ids."""
    is_local: bool = False
    """The gateway made the tokens itself, and no worker has confirmed these very ones."""


class _LocalResult(NamedTuple):
    rendered: Rendered | None
    multimodal: MultimodalChat | None = None
    remembered: Rendered | None = None
    """What a worker has rendered for this very chat before."""


class ModelTokenizer:
    """Tokenizes the prompts of one base model."""

    def __init__(
        self, model: ServedModel, source: str | None, template: ChatTemplate | None
    ) -> None:
        self.counts: Counter[str] = Counter()
        """The prompts by who tokenized them: `local`, `worker`, `memory` or `none`."""
        self._name = model.id
        self._warnings = WarnOnce(_log)
        self._local: LocalTokenizer | None = None
        self._remote = RemoteTokenizer(model.id, self._warn)
        self._agreements = AgreementTable(self._warn)
        self._images = new_image_cache()
        if source:
            # The thread is a daemon, so that a slow download cannot keep the process from ending.
            threading.Thread(target=self._load, args=(source, template), daemon=True).start()

    @property
    def is_local(self) -> bool:
        return self._local is not None

    def forget_agreements(self) -> None:
        """Check every shape anew, because a worker has joined, perhaps with other flags."""
        self._agreements.clear()
        self._images.clear()
        self._remote.forget_refusals()

    async def tokenize(
        self,
        item: Input,
        scope: Scope,
        body_size: int,
        workers: list[Worker],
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
        agreement.uses += 1
        if local.remembered is not None and not agreement.is_sample:
            self.counts["memory"] += 1
            return TokenizedInput(*local.remembered, agreement)
        if local.rendered is None or agreement.needs_confirmation:
            remote = await self._remote.tokenize(item, workers, authorization, agreement)
            if remote is not None:
                _compare(local, remote, agreement)
                self.counts["worker"] += 1
                return TokenizedInput(*remote, agreement)
        if local.rendered is None:
            self.counts["none"] += 1
            return None
        self.counts["local"] += 1
        return TokenizedInput(*local.rendered, agreement, is_local=True)

    def _load(self, source: str, template: ChatTemplate | None) -> None:
        try:
            self._local = load_tokenizer(source, template)
        except ValueError as error:
            self._warn(f"{error}. Its workers will tokenize instead; --tokenizer saves that call")

    def _is_quick(self, item: _TextualInput, body_size: int) -> bool:
        """Tell whether an input may be tokenized on the event loop, without holding it up."""
        if body_size <= _MAX_INLINE_BYTES:
            return True
        if self._local is None or body_size > self._local.quick_bytes:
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
    ) -> _LocalResult:
        """Do all that needs no worker. This may run in a thread."""
        plain = item.chat if isinstance(item, RenderInput) else item
        text_tokens = None
        if plain is not None and self._local is not None and not agreement.local_is_wrong:
            text_tokens = self._local.tokenize(plain, _cache_owner(scope, authorization))
        if isinstance(item, RenderInput) and item.chat is not None and item.chat.media():
            try:
                multimodal = MultimodalChat(self._images, item, item.chat, scope, text_tokens)
            except RecursionError:
                return _LocalResult(None)
            return _LocalResult(multimodal.assemble(), multimodal, multimodal.remembered())
        return _LocalResult(None if text_tokens is None else Rendered(text_tokens))

    def _warn(self, problem: str) -> None:
        self._warnings.warn(f"model {self._name}: {problem}")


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
    return hashlib.sha256(scope_digest(scope) + ascii(authorization).encode()).digest()
