"""From a request to the workers that could take it, each with what it has cached."""

import time
from collections.abc import Callable, Container
from dataclasses import dataclass

from kvatlas.api.usage import TokenUsage
from kvatlas.clients.engine import EngineError
from kvatlas.engines.prometheus import read_load
from kvatlas.gateway.explaining.story import Standing
from kvatlas.gateway.reading import Reader, Reading
from kvatlas.gateway.settings import GatewaySettings
from kvatlas.gateway.target import Target
from kvatlas.gateway.worker import Worker
from kvatlas.index import Index, Match, View
from kvatlas.routing.credit import credit
from kvatlas.routing.ledger import Booking, Work
from kvatlas.routing.policy import Candidate
from kvatlas.routing.recollection import Recollection
from kvatlas.routing.router import Router

_WATCHED_PREFILLS = 16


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
    evicted: bool = False
    """The hit that we predicted was removed while the request waited."""

    @property
    def worker(self) -> Worker:
        return self.target.worker

    @property
    def rank(self) -> int | None:
        return None if self.reading.pooled else self.target.rank


class Planner:
    def __init__(self, settings: GatewaySettings, index: Index) -> None:
        self._router, self._recollection = Router(settings.policy), Recollection()
        self.ledger = self._router.ledger
        self.reader = Reader(settings)
        self._settings, self._index = settings, index
        self._targets: dict[str, Target] = {}

    def worker_joined(self, worker: Worker) -> None:
        for target in worker.targets:
            self._recollection.forget(target.name)
        if worker.base is not None:
            self.reader.tokenizer(worker.base, worker.facts.tokenizer).start_over()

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
        try:
            metrics = await worker.client.page(worker.engine.metrics.path)
        except EngineError:
            return
        reported, started = read_load(metrics or b"", worker.engine.metrics)
        worker.started = started or worker.started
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

    def answered(self, choice: Choice, usage: TokenUsage | None) -> None:
        """Of a request that the worker has served."""
        reading, target = choice.reading, choice.target
        counted, cached, *_ = usage or (None, None)
        # What was reported is about the tokens that we have only if there are as many.
        reported = cached if counted == reading.tokens and len(reading.prompts) == 1 else None
        if reported is not None and 0 <= reported < choice.predicted:
            choice.evicted = target.correct(
                reading.prompts[0], reported, choice.predicted, choice.drops
            )
        if not choice.certain and not choice.worker.gone:
            for prompt in reading.prompts:
                hit = reported if reading.predictable else None
                self._recollection.served(target.name, prompt, hit, time.monotonic())
        if counted is None:
            return
        for tokenized in reading.tokenized:
            self.reader.tokenizer(reading.offer.base).check(
                tokenized,
                count_agrees=counted == reading.tokens,
                over_predicted=cached is not None and choice.predicted > cached,
            )

    def choose(
        self, readings: list[Reading], eligible: Callable[[Target], bool], busy: Container[Worker]
    ) -> Choice | None:
        """Does not wait, so no other request can choose between this choice and its booking.

        Workers that are `busy` or full cannot win, but what they have still counts as on offer.
        """
        candidates, options, standings, held = [], {}, {}, 0
        for reading in readings:
            prompts = reading.prompts if reading.predictable else []
            matches = [self._index.match(prompt) for prompt in prompts]
            longest = max(prompts, key=len, default=None)
            sent = self._recollection.tokens(longest, time.monotonic()) if longest else {}
            for target in (t for w in reading.offer.up() for t in w.targets if eligible(t)):
                # Where the engine chooses the rank, only what every rank has is certain.
                name, ranks = target.name, target.worker.targets if reading.pooled else [target]
                found = [min((r.match(one) for r in ranks), key=_cached) for one in matches]
                cached = sum(map(_cached, found if reading.pooled else found[-1:]))
                likely, view = sum(map(_worth, found)), found[-1].view if found else target.view
                held = max(held, found[-1].longest_matched if found else 0)
                certain = bool(found) and all(match.view is View.EXACT for match in found)
                if not (certain := certain and len(ranks) == 1):
                    likely = max(likely, sent.get(name, 0))
                load = self.ledger.load(name)
                requests = load.requests + load.foreign
                standings[name] = Standing(
                    name, None, cached, likely, requests, load.queued_tokens, view
                )
                if target.worker not in busy and requests < self._settings.max_worker_requests:
                    candidates.append(Candidate(name, reading.tokens, likely, longest))
                    options[name] = target, reading, certain
        if not candidates:
            return None
        booking, scores = self._router.route(candidates, time.monotonic())
        for score in scores:
            standings[score.worker].cost = score.cost
            standings[score.worker].likely_tokens = score.known
        target, reading, certain = options[booking.worker]
        predicted, listed = standings[booking.worker].cached_tokens, [*standings.values()]
        best = max(one.cached_tokens for one in listed)
        return Choice(
            target, booking, reading, predicted, certain, target.drops(), listed, best, held
        )


def _cached(match: Match) -> int:
    return match.cached_tokens


def _worth(match: Match) -> int:
    return max((credit(hit.cached_tokens, hit.loaded) for hit in match.ranks.values()), default=0)
