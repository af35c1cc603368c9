"""Finding the tokens that an engine will see: locally where that has proved right, else by asking.

A worker's flags can change its template in ways that it does not report, and often only for some
requests, such as those with tools. So each shape of request earns trust on its own. A shape's first
few requests, and a sample of the later ones, are also sent to a worker's /tokenize. One
disagreement, there or in the token count of an answer, hands the shape to the workers. If their
answers contradict /tokenize too, nothing is predicted for that shape while they do.
"""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from kvatlas.engines.vllm import EngineError, ServedModel
from kvatlas.gateway.worker import Worker
from kvatlas.prompts.inputs import Chat, Text
from kvatlas.prompts.template import ChatTemplate
from kvatlas.prompts.tokenizer import LocalTokenizer, load_tokenizer

PROOFS = 3
SAMPLE_EVERY = 64
MAX_SHAPES = 1024

_log = logging.getLogger(__name__)
_INLINE_BYTES = 8 << 10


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


class ModelTokenizer:
    def __init__(
        self, model: ServedModel, source: str | None, template: ChatTemplate | None
    ) -> None:
        self.sources: Counter[str] = Counter()
        self._name = model.id
        self._local: LocalTokenizer | None = None
        self._trust: dict[Hashable, Trust] = {}
        self._turn = 0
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

    async def tokenize(
        self, item: Text | Chat, size: int, workers: list[Worker], authorization: str | None
    ) -> Tokenized | None:
        """`size` is that of the request's body. None if nobody could do it."""
        trust = self._trust_in(item.shape())
        ours = None
        if self._local is not None and not trust.lost:
            tokenize = self._local.tokenize
            ours = (
                tokenize(item) if size <= _INLINE_BYTES else await asyncio.to_thread(tokenize, item)
            )
        trust.uses += 1
        if ours is None or trust.proofs < PROOFS or trust.uses % SAMPLE_EVERY == 0:
            theirs = await self._ask(item, workers, authorization, trust)
            if theirs is not None:
                if ours == theirs:
                    trust.proofs += 1
                elif ours is not None:
                    self._distrust(trust)
                self.sources["worker"] += 1
                return Tokenized(theirs, trust)
        self.sources["none" if ours is None else "local"] += 1
        return None if ours is None else Tokenized(ours, trust, local=True)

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
                "for some requests its workers see other tokens than their /tokenize gives, "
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
        self, item: Text | Chat, workers: list[Worker], authorization: str | None, trust: Trust
    ) -> bytes | None:
        body = {"model": self._name, **item.tokenize_body()}
        self._turn += 1
        for attempt in range(min(2, len(workers))):
            worker = workers[(self._turn + attempt) % len(workers)]
            try:
                return await worker.client.tokenize(body, authorization)
            except EngineError as error:
                if error.status in (404, 405):
                    # There will be no proof, so the token counts in answers have to do.
                    trust.proofs += 1
                    self._warn_once(f"worker {worker.url} has no /tokenize")
                elif error.status is not None:
                    break  # the request's own fault, which the engine will explain to the client
        return None

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("model %s: %s", self._name, message)
