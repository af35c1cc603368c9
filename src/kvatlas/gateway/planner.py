"""From a request to the workers that could take it, each with what it has cached."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kvatlas.engines.client import ServedModel
from kvatlas.engines.load import requests_by_rank, start_time
from kvatlas.engines.usage import Usage
from kvatlas.gateway.explaining.story import Standing
from kvatlas.gateway.fleet import Offer
from kvatlas.gateway.settings import Settings
from kvatlas.gateway.target import Target
from kvatlas.gateway.tokenizing import ModelTokenizer, Tokenized
from kvatlas.gateway.worker import Worker
from kvatlas.index import Index, Match, View
from kvatlas.prompts.inputs import Input, Opaque
from kvatlas.prompts.routes import Inference
from kvatlas.routing.credit import credit
from kvatlas.routing.ledger import Booking, Work
from kvatlas.routing.policy import Candidate
from kvatlas.routing.recollection import Recollection
from kvatlas.routing.router import Router
from kvatlas.scope import Prompt

_WATCHED_PREFILLS = 16
_BYTES_PER_TOKEN = 4
_MAX_PIECES = 1024
_UNKNOWN_TOKENS_CAP = 8192  # an image is large in bytes, and small in tokens


@dataclass
class Reading:
    """A request as the workers of one offer will see it."""

    offer: Offer
    tokens: int
    prompts: list[Prompt] = field(default_factory=list)
    """Empty if they are not known; `tokens` is then a guess."""
    predictable: bool = True
    tokenized: list[Tokenized] = field(default_factory=list)
    pooled: bool = False
    """An embedding. Engines take no rank header for those, and count all their prompts' hits."""

    @property
    def doubted(self) -> bool:
        """Whether the workers have lately counted other tokens for such a request."""
        return any(one.trust is not None and one.trust.probation for one in self.tokenized)

    @property
    def may_be_split(self) -> bool:
        return self.pooled and (not self.prompts or len(self.prompts) > len(self.tokenized))


@dataclass
class Choice:
    target: Target
    booking: Booking
    reading: Reading
    predicted: int
    """What the engine will report. Of a completion's several prompts, vLLM reports the last."""
    certain: bool
    """Whether the index knows all that it has of them."""
    drops: int
    scores: list[Standing]
    best: int
    """The longest hit that any worker had."""
    held: int
    """The most whole blocks that any had, which a hybrid may lack the state to use."""

    @property
    def worker(self) -> Worker:
        return self.target.worker

    @property
    def rank(self) -> int | None:
        return None if self.reading.pooled else self.target.rank


class Planner:
    def __init__(self, settings: Settings, index: Index) -> None:
        self._router, self._recollection = Router(settings.policy), Recollection()
        self.ledger = self._router.ledger
        self.tokenizers: dict[ServedModel, ModelTokenizer] = {}
        self._settings, self._index = settings, index
        self._targets: dict[str, Target] = {}

    def worker_joined(self, worker: Worker) -> None:
        for target in worker.targets:
            self._recollection.forget(target.name)
        if worker.base is not None:
            self.tokenizer(worker.base, worker.facts.tokenizer).start_over()

    def worker_left(self, worker: Worker) -> None:
        for target in worker.targets:
            self._recollection.forget(target.name)
            self._targets.pop(target.name, None)
        self.ledger.keep(self._targets)

    def served_elsewhere(self, work: Work) -> None:
        """By another replica."""
        if (target := self._targets.get(work.worker)) is not None and target.view is not View.EXACT:
            self._recollection.served_keys(target.name, work.keys, None, time.monotonic())

    def events_arrived(self, worker: Worker) -> None:
        """An answer that is not streamed shows no first token, but the events show its prefill."""
        for target in worker.targets:
            for booking in self.ledger.prefilling(target.name, _WATCHED_PREFILLS):
                if booking.prompt is not None and target.stream is not None:
                    held = target.match(self._index.match(booking.prompt)).longest_matched
                    if len(booking.prompt) - held <= target.block_size:
                        booking.prefilled(time.monotonic())

    async def read_load(self, worker: Worker) -> None:
        reported = requests_by_rank(metrics := await worker.client.metrics())
        worker.started = start_time(metrics) or worker.started
        self._targets.update({target.name: target for target in worker.targets})
        for target in worker.targets:
            self.ledger.reported(
                target.name, reported.total() if target.rank is None else reported[target.rank]
            )

    def in_flight(self, worker: Worker) -> tuple[int, int]:
        """Its requests, and the prompt tokens that it has yet to compute."""
        loads = [self.ledger.load(target.name) for target in worker.targets]
        return sum(load.requests for load in loads), sum(load.queued_tokens for load in loads)

    def others_requests(self, worker: Worker) -> int:
        """Those that only its metrics show."""
        return sum(self.ledger.load(target.name).foreign for target in worker.targets)

    def room(self, target: Target) -> int:
        """For how many more requests."""
        load = self.ledger.load(target.name)
        return max(self._settings.max_worker_requests - load.requests - load.foreign, 0)

    def answered(self, choice: Choice, usage: Usage | None) -> None:
        """Of a request that the worker has served."""
        reading, target = choice.reading, choice.target
        counted, cached, *_ = usage or (None, None)
        # What was reported is about the tokens that we have only if there are as many.
        reported = cached if counted == reading.tokens and len(reading.prompts) == 1 else None
        if reported is not None and 0 <= reported < choice.predicted:
            target.correct(reading.prompts[0], reported, choice.predicted, choice.drops)
        if not choice.certain and not choice.worker.gone:
            for prompt in reading.prompts:
                hit = reported if reading.predictable else None
                self._recollection.served(target.name, prompt, hit, time.monotonic())
        if counted is None:
            return
        for tokenized in reading.tokenized:
            self.tokenizer(reading.offer.base).check(
                tokenized,
                count_agrees=counted == reading.tokens,
                over_predicted=cached is not None and choice.predicted > cached,
            )

    def tokenizer(self, model: ServedModel, stated: str | None = None) -> ModelTokenizer:
        if model not in self.tokenizers:
            self.tokenizers[model] = ModelTokenizer(
                model, *self._settings.tokenizer_of(model, stated)
            )
        return self.tokenizers[model]

    async def read(
        self, inference: Inference, offer: Offer, size: int, authorization: str | None
    ) -> Reading:
        """`size` is that of the request's body."""
        longest, scope = offer.base.max_model_len, offer.scope(inference.salt)
        guess = min(size // _BYTES_PER_TOKEN, longest or size, _UNKNOWN_TOKENS_CAP)
        unknown = Reading(offer, guess, pooled=inference.pooled)
        if not inference.inputs:
            return unknown
        # Text that cannot possibly fit is not worth tokenizing.
        if longest and size - _media_bytes(inference.inputs[0]) > (1 << 20) + 64 * longest:
            return unknown

        async def tokenize(item: Input) -> Tokenized | None:
            if isinstance(item, bytes):
                return Tokenized(item)
            tokenizer = self.tokenizer(offer.base)
            return await tokenizer.tokenize(item, scope, size, offer.up(), authorization)

        if len(inference.inputs) == 1:
            results = [await tokenize(inference.inputs[0])]
        else:
            results = await asyncio.gather(*map(tokenize, inference.inputs))
        reading = Reading(offer, 0, [], inference.reads_cache, pooled=inference.pooled)
        for result in results:
            tokens = None if result is None else _truncate(result.tokens, inference, longest)
            if result is None or tokens is None:
                return unknown
            if longest and len(tokens) > longest * (_MAX_PIECES if inference.pooled else 1):
                return unknown  # the engine will refuse it
            if result.media and 4 * len(tokens) < len(result.tokens):
                return unknown
            reading.tokens += len(tokens)
            prompt = Prompt(tokens, scope, result.media)
            # A longer input is embedded in pieces, each a request of its own.
            reading.prompts += (
                prompt.pieces(longest) if longest and len(prompt) > longest else [prompt]
            )
            reading.tokenized.append(result)
        reading.predictable &= not reading.doubted
        return reading

    def choose(self, readings: list[Reading], allowed: Callable[[Target], bool]) -> Choice | None:
        """Does not wait, so no other request can choose between this choice and its booking."""
        candidates, options = [], {}
        for reading in readings:
            prompts = reading.prompts if reading.predictable else []
            matches = [self._index.match(prompt) for prompt in prompts]
            longest = max(prompts, key=len, default=None)
            sent = self._recollection.tokens(longest, time.monotonic()) if longest else {}
            for target in (t for w in reading.offer.up() for t in w.targets if allowed(t)):
                # Where the engine chooses the rank, only what every rank has is certain.
                ranks = target.worker.targets if reading.pooled else [target]
                found = [min((r.match(one) for r in ranks), key=_cached) for one in matches]
                likely = sum(map(_worth, found))
                certain = bool(found) and all(match.view is View.EXACT for match in found)
                if not (certain := certain and len(ranks) == 1):
                    likely = max(likely, sent.get(target.name, 0))
                candidates.append(Candidate(target.name, reading.tokens, likely, longest))
                options[target.name] = target, reading, found, certain
        if not candidates:
            return None
        booking, scores = self._router.route(candidates, time.monotonic())
        standings, held = [], 0
        for score in scores:
            target, reading, found, _ = options[score.worker]
            cached, view = sum(map(_cached, found if reading.pooled else found[-1:])), target.view
            if found:
                held, view = max(held, found[-1].longest_matched), found[-1].view
            standings.append(
                Standing(
                    score.worker,
                    score.cost,
                    cached,
                    score.known,
                    score.requests,
                    score.queued_tokens,
                    view,
                )
            )
        target, reading, _, certain = options[booking.worker]
        predicted = next(one.cached_tokens for one in standings if one.worker == booking.worker)
        best = max(one.cached_tokens for one in standings)
        return Choice(
            target, booking, reading, predicted, certain, target.drops(), standings, best, held
        )


def _media_bytes(item: Input) -> int:
    """Roughly. A worker is left to judge a body that we cannot follow."""
    if not isinstance(item, Opaque):
        return 0
    if item.chat is None:
        return len(item.body)
    sources = (one for part in item.chat.media() if isinstance(part, dict) for one in part.values())
    texts = (text for one in sources for text in (one.values() if isinstance(one, dict) else [one]))
    return sum(len(text) for text in texts if isinstance(text, str))


def _cached(match: Match) -> int:
    return match.cached_tokens


def _worth(match: Match) -> int:
    return max((credit(hit.cached_tokens, hit.loaded) for hit in match.ranks.values()), default=0)


def _truncate(packed: bytes, inference: Inference, longest: int | None) -> memoryview | None:
    """None if the engine will cut the prompt, but the request does not say where."""
    tokens = memoryview(packed).cast("I")
    limit = longest if inference.truncate == -1 else inference.truncate
    if limit is None or len(tokens) <= limit:
        return tokens
    if inference.truncate_side is None or inference.truncate == -1 or limit < 1:
        return None
    return tokens[-limit:] if inference.truncate_side == "left" else tokens[:limit]
