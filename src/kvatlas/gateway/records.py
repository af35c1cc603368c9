"""Everything that is told of a request: the history, the metrics and the logs."""

import time

from kvatlas.api.usage import TokenUsage
from kvatlas.gateway.explaining.causes import Causes, Past
from kvatlas.gateway.explaining.history import History
from kvatlas.gateway.explaining.logs import Lines, Trace
from kvatlas.gateway.explaining.story import Story
from kvatlas.gateway.metrics import GatewayMetrics
from kvatlas.gateway.planner import Choice
from kvatlas.gateway.visitors import Visitor

MAX_SCORES = 32


class Records:
    def __init__(
        self, history: History, metrics: GatewayMetrics, log: Lines | None, trace: Trace | None
    ) -> None:
        self.metrics, self._history, self._causes = metrics, history, Causes()
        self._log, self._trace = log, trace

    def begin(self, visitor: Visitor) -> Story:
        return Story(visitor.request_id, time.time(), visitor.request.path, visitor.name)

    def chosen(self, story: Story, choice: Choice) -> Past | None:
        offer, story.scores = choice.reading.offer, choice.scores
        story.model, story.worker = (
            offer.adapter.name if offer.adapter else offer.base.id,
            choice.target.name,
        )
        story.best_tokens, story.predicted_tokens = choice.best, choice.predicted
        story.prompt_tokens = choice.reading.tokens if choice.reading.prompts else None
        if len(story.scores) > MAX_SCORES:  # the cheapest, and one with the best hit
            warmest = max(story.scores, key=lambda one: one.cached_tokens)
            story.scores = sorted(
                story.scores,
                key=lambda one: (one.worker != story.worker and one is not warmest, one.rank()),
            )[:MAX_SCORES]
        return self._causes.recall(choice)

    def served(
        self, story: Story, choice: Choice, past: Past | None, usage: TokenUsage | None
    ) -> None:
        story.cause, story.missed_tokens = self._causes.settle(choice, past, usage)
        if usage is not None:
            story.prompt_tokens = usage.prompt_tokens or story.prompt_tokens
            story.cached_tokens, story.output_tokens = usage.cached_tokens, usage.output_tokens
        self.metrics.served(choice.worker, story)
        if self._trace is not None:
            self._trace.add(story, choice.reading.prompts)

    def left(self, choice: Choice, past: Past | None) -> None:
        """Its client has, after the worker computed the prompt."""
        self._causes.note(choice, past)

    def end(self, story: Story) -> None:
        story.seconds = since(story)
        self._history.add(story)
        if self._log is not None:
            self._log.add(story)


def since(story: Story) -> float:
    return round(max(time.time() - story.time, 1e-6), 6)
