"""Admission with its queue over a real router and index, with a clock that the test moves."""

import itertools

from msgspec.structs import replace

from kvatlas import Prompt
from kvatlas.api.usage import TokenUsage
from kvatlas.routing.admission.admission import Admission
from kvatlas.routing.admission.limits import NO_TENANT, Limits
from kvatlas.routing.types import Decision, RoutingRequest, TokenizedRequest
from tests.support.routing import POOL, RoutedFleet
from tests.support.wire import PLAIN

SECONDS = 100


class QueuedFleet(RoutedFleet):
    def __init__(self, names="a", *, cache_tokens=None, **limits):
        super().__init__(names, block_size=16)
        for target in list(self.targets.values()):
            self.set_target(replace(target, cache_tokens=cache_tokens))
        self.admission = Admission(Limits(queue_seconds=SECONDS, **limits), self.router)
        self.queue = self.admission.queue
        self.now = 0.0
        self.requests = {}
        """The tokens and the tenant of each request that has been admitted and not released."""
        self.sent = {}
        """The decision for each request on a worker, in the order of sending."""
        self.rejected = {}
        self._fresh_tokens = itertools.count(10_000)

    def fresh(self, count):
        return list(itertools.islice(self._fresh_tokens, count))

    def ask(self, tokens=40, tenant=NO_TENANT, *, size=0, stream=True, **options):
        """Send a prompt, or a new one of so many tokens. Return the request's id."""
        tokens = self.fresh(tokens) if isinstance(tokens, int) else tokens
        number = next(self._ids)
        if rejection := self.admission.offer(number, tenant, size):
            self.rejected[number] = rejection
            return number
        self.requests[number] = tokens, tenant
        variant = TokenizedRequest(POOL, len(tokens), [Prompt(tokens, PLAIN)], may_hand_off=True)
        request = RoutingRequest(number, [variant], shows_first_token=stream, **options)
        if outcome := self.admission.route(request, self.now):
            self._take(number, outcome)
        self.dispatch()
        return number

    def dispatch(self):
        for number, outcome in self.queue.dispatch(self.now):
            self._take(number, outcome)

    def waits(self, number):
        return self.queue.waiting.get(number) is not None

    def worker_of(self, number):
        return self.sent[number].target.name

    def start(self, number):
        self.router.first_token(number, self.now)
        self.dispatch()

    def end(self, number, output_tokens=1):
        """Serve a request to its end, with its prompt left in the worker's cache."""
        decision = self.sent.pop(number)
        tokens, _ = self.requests[number]
        self.cache(decision.target.name, tokens)
        usage = TokenUsage(len(tokens), decision.predicted_tokens, False, output_tokens)
        self.router.finish(number, usage, self.now)
        self.admission.end_attempt(number, usage, self.now)
        self.leave(number)

    def leave(self, number):
        self.sent.pop(number, None)
        del self.requests[number]
        self.admission.release(number, self.now)
        self.dispatch()

    def report(self, worker, running, waiting):
        self.queue.report(worker, running, waiting, self.now)
        self.dispatch()

    def sleep(self, seconds):
        """Move the clock, and dispatch whenever the queue has asked for it."""
        end = self.now + seconds
        while self.now < end:
            self.now = min(self.queue.next_dispatch(self.now), end)
            self.dispatch()

    def _take(self, number, outcome):
        if isinstance(outcome, Decision):
            self.sent[number] = outcome
        else:
            self.rejected[number] = outcome
            del self.requests[number]
            self.admission.release(number, self.now)
