"""Finding the tokens that an engine will see: locally where that has proved right, else by asking.

A worker's flags can change its template in ways that it does not report, and often only for some
requests, such as those with tools. So each shape of request earns trust on its own. A shape's first
few requests, and a sample of the later ones, are also sent to a worker's /tokenize or render route.
One disagreement, there or in the token count of an answer, hands the shape to the workers. If their
answers contradict them too, nothing is predicted for that shape while they do.
"""

import asyncio
import hashlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvatlas.api.inputs import ChatInput, Rendered, RenderInput, TextInput
from kvatlas.api.json_edit import with_members
from kvatlas.clients.engine import EngineError
from kvatlas.engines.models import ServedModel
from kvatlas.gateway.images import Illustrated, Images
from kvatlas.gateway.worker import Worker
from kvatlas.scope import Media, Scope
from kvatlas.tokenization.template import ChatTemplate
from kvatlas.tokenization.tokenizer import LocalTokenizer, load_tokenizer

PROOFS = 3
SAMPLE_EVERY = 64
MAX_SHAPES = 1024

_log = logging.getLogger(__name__)
_INLINE_BYTES, _INLINE_MESSAGES = 8 << 10, 256
_NO_TENSORS = {"mm_payload": "none"}
_NOT_OFFERED = (403, 404, 405)


@dataclass(slots=True)
class Trust:
    uses: int = 0
    proofs: int = 0
    lost: bool = False
    """Our tokens were wrong, so the workers tokenize."""
    probation: int = 0
    """Even theirs were wrong. So many right counts must come before the next prediction."""


class Tokenized(NamedTuple):
    tokens: bytes
    trust: Trust | None = None
    """None for tokens that the client sent."""
    local: bool = False
    media: tuple[Media, ...] = ()


class _Attempt(NamedTuple):
    ours: Rendered | None
    illustrated: Illustrated | None = None
    repeated: Rendered | None = None


class ModelTokenizer:
    def __init__(
        self, model: ServedModel, source: str | None, template: ChatTemplate | None
    ) -> None:
        self.sources: Counter[str] = Counter()
        self._name = model.id
        self._local: LocalTokenizer | None = None
        self._trust: dict[Hashable, Trust] = {}
        self._images, self._turn = Images(), 0
        self._warned: set[str] = set()
        if source:
            # A daemon, so that a slow download cannot keep the process from ending.
            threading.Thread(target=self._load, args=(source, template), daemon=True).start()

    @property
    def is_local(self) -> bool:
        return self._local is not None

    def _load(self, source: str, template: ChatTemplate | None) -> None:
        try:
            self._local = load_tokenizer(source, template)
        except ValueError as error:
            _log.warning(
                "model %s: %s. Its workers will tokenize for us; --tokenizer saves that call",
                self._name,
                error,
            )

    def start_over(self) -> None:
        """A worker has joined, perhaps with other flags."""
        self._trust.clear()
        self._images.clear()

    async def tokenize(
        self,
        item: TextInput | ChatInput | RenderInput,
        scope: Scope,
        size: int,
        workers: list[Worker],
        authorization: str | None,
    ) -> Tokenized | None:
        """`size` is that of the request's body. None if nobody could do it."""
        trust = self._trust_in(item.shape())
        attempt = partial(self._attempt, item, scope, trust, authorization)
        quick = self._local.quick_bytes if self._local else _INLINE_BYTES
        if size <= quick and (size <= _INLINE_BYTES or _has_few_messages(item)):
            ours, illustrated, repeated = attempt()
        else:
            ours, illustrated, repeated = await asyncio.to_thread(attempt)
        trust.uses += 1
        sampled = trust.uses % SAMPLE_EVERY == 0
        if repeated is not None and not sampled:
            self.sources["memory"] += 1
            return Tokenized(repeated.tokens, trust, media=repeated.media)
        if ours is None or trust.proofs < PROOFS or sampled:
            theirs = await self._ask(item, workers, authorization, trust)
            if theirs is not None:
                if illustrated is not None:
                    illustrated.learn(theirs)
                    ours = ours or illustrated.assembled()
                if ours == theirs:
                    trust.proofs += 1
                elif ours is not None:
                    self._distrust(trust)
                self.sources["worker"] += 1
                return Tokenized(theirs.tokens, trust, media=theirs.media)
        self.sources["none" if ours is None else "local"] += 1
        return None if ours is None else Tokenized(ours.tokens, trust, True, ours.media)

    def _attempt(
        self,
        item: TextInput | ChatInput | RenderInput,
        scope: Scope,
        trust: Trust,
        authorization: str | None,
    ) -> _Attempt:
        """What can be done without a worker. It may run in a thread."""
        plain, text = item.chat if isinstance(item, RenderInput) else item, None
        if plain is not None and self._local is not None and not trust.lost:
            text = self._local.tokenize(plain, _owner(scope, authorization))
        if isinstance(item, RenderInput) and item.chat is not None and item.chat.media():
            try:
                illustrated = Illustrated(self._images, item, item.chat, scope, text)
            except RecursionError:
                return _Attempt(None)
            return _Attempt(illustrated.assembled(), illustrated, illustrated.repeated())
        return _Attempt(None if text is None else Rendered(text))

    def check(self, tokenized: Tokenized, *, count_agrees: bool, over_predicted: bool) -> None:
        """Learn from the usage in an answer."""
        if (trust := tokenized.trust) is None:
            return
        if count_agrees:
            trust.probation = max(0, trust.probation - 1)
        elif tokenized.local:
            self._distrust(trust)
        elif over_predicted or trust.probation:
            trust.probation = PROOFS
            self._warn_once(
                "for some requests its workers see other tokens than they have told us, "
                "so those are routed by load"
            )

    def _distrust(self, trust: Trust) -> None:
        trust.lost = True
        self._warn_once(
            "its workers tokenize some requests differently than we do, so they will tokenize "
            "those for us. If they run with --chat-template or --tokenizer, give kvatlas the same"
        )

    def _trust_in(self, shape: Hashable) -> Trust:
        if shape not in self._trust:
            if len(self._trust) >= MAX_SHAPES:
                del self._trust[min(self._trust, key=lambda known: self._trust[known].uses)]
            self._trust[shape] = Trust()
        return self._trust[shape]

    async def _ask(
        self,
        item: TextInput | ChatInput | RenderInput,
        workers: list[Worker],
        authorization: str | None,
        trust: Trust,
    ) -> Rendered | None:
        self._turn += 1
        plain = item.chat if isinstance(item, RenderInput) else item
        if isinstance(item, RenderInput):
            able = [worker for worker in workers if worker.may_render(item.path)]
            for worker in self._take_turns(able):
                try:
                    body = with_members(item.body, _NO_TENSORS)
                    return await worker.client.render(item.path, body, authorization)
                except EngineError as error:
                    if error.status in _NOT_OFFERED:
                        worker.unrendered[item.path] = time.monotonic()
                    elif error.status is not None or error.timed_out:
                        return None  # the request's own fault, which the engine will explain
            if item.chat is None or item.chat.media():
                if not any(worker.may_render(item.path) for worker in workers):
                    self._warn_once(
                        f"its workers do not offer {item.path}/render, so requests there with "
                        "images or unusual parts are routed by load; --enable-scale-out opens it"
                    )
                return None
        assert plain is not None
        request = {"model": self._name, **plain.tokenize_body()}
        for worker in self._take_turns(workers):
            try:
                return Rendered(await worker.client.tokenize(request, authorization))
            except EngineError as error:
                textual = worker.engine.may_not_tokenize_chats and error.status in (400, 422)
                if error.status in (404, 405) or (textual and isinstance(plain, ChatInput)):
                    # There will be no proof, so the token counts in answers have to do.
                    trust.proofs += 1
                    self._warn_once(
                        f"worker {worker.url} has no /tokenize" + " for chats" * textual
                    )
                elif error.status is not None:
                    break
        return None

    def _take_turns(self, workers: list[Worker]) -> list[Worker]:
        return [workers[(self._turn + n) % len(workers)] for n in range(min(2, len(workers)))]

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("model %s: %s", self._name, message)


def _owner(scope: Scope, authorization: str | None) -> bytes:
    """A digest, since a salt can have any size and a key is a secret."""
    return hashlib.sha256(ascii((scope.adapter, scope.salt, authorization)).encode()).digest()


def _has_few_messages(item: TextInput | ChatInput | RenderInput) -> bool:
    return isinstance(item, TextInput) or (
        isinstance(item, ChatInput) and len(item.messages) <= _INLINE_MESSAGES
    )
