"""From a request to the workers that could take it, each with what it has cached."""

import asyncio
import time
from dataclasses import dataclass, field

from kvatlas.engines.vllm import ServedModel, Usage
from kvatlas.gateway.fleet import Offer
from kvatlas.gateway.settings import ANY_MODEL, Settings
from kvatlas.gateway.tokenizing import ModelTokenizer, Tokenized
from kvatlas.gateway.worker import Worker
from kvatlas.index import Index
from kvatlas.prompts.inputs import Input
from kvatlas.prompts.routes import Inference
from kvatlas.routing.ledger import Booking, Ledger
from kvatlas.routing.lmetric import Candidate, route
from kvatlas.routing.recollection import Recollection
from kvatlas.scope import Prompt

_WATCHED_PREFILLS = 16
_BYTES_PER_TOKEN = 4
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


@dataclass
class Choice:
    worker: Worker
    booking: Booking
    reading: Reading
    predicted: int
    """What the engine will report. Of several prompts, vLLM reports the last."""
    drops: dict[str, int]


class Planner:
    def __init__(self, settings: Settings, index: Index) -> None:
        self.ledger, self._recollection = Ledger(), Recollection()
        self.tokenizers: dict[ServedModel, ModelTokenizer] = {}
        self._settings, self._index = settings, index

    def worker_joined(self, worker: Worker) -> None:
        self._recollection.forget(worker.url)
        if worker.base is not None:
            self.tokenizer(worker.base).start_over()

    def events_arrived(self, worker: Worker) -> None:
        """An answer that is not streamed shows no first token, but the events show its prefill."""
        for booking in self.ledger.prefilling(worker.url, _WATCHED_PREFILLS):
            prompt = booking.prompt
            if prompt is not None and worker.has_computed(self._index.match(prompt), len(prompt)):
                booking.prefilled()

    def answered(self, choice: Choice, usage: Usage | None) -> None:
        """Of a request that the worker has served."""
        reading, worker = choice.reading, choice.worker
        counted, cached, _ = usage or (None, None, None)
        # What was reported is about the tokens that we have only if there are as many.
        reported = cached if counted == reading.tokens and len(reading.prompts) == 1 else None
        if reported is not None and 0 <= reported < choice.predicted:
            worker.correct(reading.prompts[0], reported, choice.predicted, choice.drops)
        if not worker.is_transparent():
            for prompt in reading.prompts:
                hit = reported if reading.predictable else None
                self._recollection.served(worker.url, prompt, hit, time.monotonic())
        if counted is None:
            return
        for tokenized in reading.tokenized:
            self.tokenizer(reading.offer.base).check(
                tokenized,
                count_agrees=counted == reading.tokens,
                over_predicted=cached is not None and choice.predicted > cached,
            )

    def tokenizer(self, model: ServedModel) -> ModelTokenizer:
        if model not in self.tokenizers:
            sources, templates = self._settings.tokenizers, self._settings.chat_templates
            source = sources.get(model.id) or sources.get(ANY_MODEL) or model.root
            template = templates.get(model.id) or templates.get(ANY_MODEL)
            self.tokenizers[model] = ModelTokenizer(model, source, template)
        return self.tokenizers[model]

    async def read(
        self, inference: Inference, offer: Offer, size: int, authorization: str | None
    ) -> Reading:
        """`size` is that of the request's body."""
        longest = offer.base.max_model_len
        unknown = Reading(
            offer, min(size // _BYTES_PER_TOKEN, longest or size, _UNKNOWN_TOKENS_CAP)
        )
        # Text that cannot possibly fit is not worth tokenizing.
        if not inference.inputs or (longest and size > (1 << 20) + 64 * longest):
            return unknown

        async def tokenize(item: Input) -> Tokenized | None:
            if isinstance(item, bytes):
                return Tokenized(item)
            return await self.tokenizer(offer.base).tokenize(item, size, offer.up(), authorization)

        if len(inference.inputs) == 1:
            results = [await tokenize(inference.inputs[0])]
        else:
            results = await asyncio.gather(*map(tokenize, inference.inputs))
        reading, scope = Reading(offer, 0, [], inference.reads_cache), offer.scope(inference.salt)
        for result in results:
            tokens = None if result is None else _truncate(result.tokens, inference, longest)
            if result is None or tokens is None:
                return unknown
            reading.tokens += len(tokens)
            # A longer input is refused, or embedded in pieces of which only the first is predicted.
            reading.prompts.append(Prompt(tokens[:longest], scope))
            reading.tokenized.append(result)
            if result.trust is not None and result.trust.probation:
                reading.predictable = False
        return reading

    def choose(self, readings: list[Reading], tried: set[Worker]) -> Choice | None:
        """Does not wait, so no other request can choose between this choice and its booking."""
        candidates, options = [], {}
        for reading in readings:
            prompts = reading.prompts if reading.predictable else []
            matches = [self._index.match(prompt) for prompt in prompts]
            longest = max(prompts, key=len, default=None)
            sent = self._recollection.tokens(longest, time.monotonic()) if longest else {}
            for worker in reading.offer.up():
                if worker not in tried:
                    cached = [worker.cached_tokens(found) for found in matches]
                    hint = sent.get(worker.url, 0)
                    likely = (
                        sum(cached)
                        if not hint or worker.is_transparent()
                        else max(sum(cached), hint)
                    )
                    candidates.append(Candidate(worker.url, reading.tokens, likely, longest))
                    options[worker.url] = worker, reading, cached[-1] if cached else 0
        if not candidates:
            return None
        booking = route(self.ledger, candidates)
        worker, reading, predicted = options[booking.worker]
        return Choice(worker, booking, reading, predicted, worker.drops())


def _truncate(packed: bytes, inference: Inference, longest: int | None) -> memoryview | None:
    """None if the engine will cut the prompt, but the request does not say where."""
    tokens = memoryview(packed).cast("I")
    limit = longest if inference.truncate == -1 else inference.truncate
    if limit is None or len(tokens) <= limit:
        return tokens
    if inference.truncate_side is None or inference.truncate == -1 or limit < 1:
        return None
    return tokens[-limit:] if inference.truncate_side == "left" else tokens[:limit]
