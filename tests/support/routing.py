"""A router over a real index, with no gateway, socket or clock around it."""

import itertools
from typing import NamedTuple

import numpy as np
import xxhash

from kvatlas import Index, Prompt
from kvatlas.api.usage import TokenUsage
from kvatlas.routing.admission.limits import Limits
from kvatlas.routing.ledger import LoadArrays
from kvatlas.routing.router import Router
from kvatlas.routing.types import Decision, RoutingRequest, Target, TokenizedRequest
from tests.support.wire import CLEARED, PLAIN, FedWorker, removed, stored

PREFIX = list(range(2000))
POOL = "m"


class Sent(NamedTuple):
    """A request that the router has placed."""

    router: Router
    id: int
    decision: Decision
    tokens: int

    @property
    def worker(self):
        return self.decision.target.name

    @property
    def costs(self):
        return [score.cost for score in self.decision.scores]

    def first_token(self, now):
        self.router.first_token(self.id, now)
        return self

    def finish(self, cached, now=0, tokens=None):
        usage = TokenUsage(tokens or self.tokens, cached, False)
        return self.router.finish(self.id, usage, now)

    def release(self):
        self.router.release(self.id, 0)


class RoutedFleet:
    """Workers of one model. Their blocks have one token by default, so that any hit can be set."""

    def __init__(
        self,
        names,
        policy="kvatlas",
        *,
        block_size=1,
        limit=1 << 40,
        events=True,
        transfer_rules=None,
    ):
        self.index = Index()
        self.router = Router(self.index, policy, Limits(requests_per_target=limit), transfer_rules)
        self.block_size = block_size
        self.workers = {name: FedWorker(self.index, name, block_size=block_size) for name in names}
        for name in names:
            self.index.worker(name).start_empty()
        self.targets = {
            name: Target(name, name, frozenset([POOL]), has_events=events, block_size=block_size)
            for name in names
        }
        self.router.set_targets(list(self.targets.values()))
        self._ids = itertools.count()

    def set_target(self, target):
        self.targets[target.name] = target
        self.router.set_targets(list(self.targets.values()))

    def cache(self, worker, tokens, **fields):
        """Publish the whole blocks of `tokens` as stored on a worker."""
        labels = self._labels(tokens)
        whole = list(tokens[: len(labels) * self.block_size])
        self.workers[worker].send(stored(labels, whole, block_size=self.block_size, **fields))

    def evict(self, worker, tokens):
        self.workers[worker].send(removed(*self._labels(tokens)))

    def clear(self, worker):
        self.workers[worker].send(CLEARED)

    def send(self, tokens, *, scope=PLAIN, now=0, **options):
        request = TokenizedRequest(POOL, len(tokens), [Prompt(tokens, scope)])
        return self.route(request, now=now, **options)

    def occupy(self, worker, tokens, now=0):
        """Put a request whose prompt is not known on a worker."""
        only = frozenset([worker])
        return self.route(TokenizedRequest(POOL, tokens), now=now, allowed_targets=only)

    def decoding(self, worker, count):
        for _ in range(count):
            self.occupy(worker, 0).first_token(0)

    def route(self, *variants, now=0, **options):
        """Return the placed request, or the router's rejection."""
        request = RoutingRequest(next(self._ids), list(variants), **options)
        decision = self.router.decide(request, now)
        if not isinstance(decision, Decision):
            return decision
        return Sent(self.router, request.id, decision, variants[decision.variant].tokens)

    def load(self, worker):
        return self.router.ledger.load(worker)

    def backlog(self, worker, now):
        fields = np.array(self.router.ledger.fields).reshape(-1, len(LoadArrays._fields))
        rows = fields[[self.load(worker).slot]].T
        return LoadArrays._make(rows).backlog(now).item()

    def _labels(self, tokens):
        labels = [0]
        for end in range(self.block_size, len(tokens) + 1, self.block_size):
            block = repr(list(tokens[end - self.block_size : end])).encode()
            labels.append(xxhash.xxh64_intdigest(block, labels[-1]))
        return labels[1:]
