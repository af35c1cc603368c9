"""Whatever happens in whatever order, the queue keeps its invariants."""

from collections import Counter

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from msgspec.structs import replace

from kvatlas.routing.admission.limits import Priority, TenantLimits
from kvatlas.routing.admission.room import LEAST_WINDOW, RESERVED_WINDOW
from kvatlas.routing.admission.working_set import USABLE_SHARE
from tests.support.queueing import SECONDS, QueuedFleet
from tests.support.routing import POOL

REQUESTS = 14
BODY_BYTES = 3000
PER_TARGET = 4
CACHE_TOKENS = 1000
TENANTS = [
    TenantLimits("chat", has_rivals=True, priority=Priority.HIGH),
    TenantLimits("web", max_in_flight=5, has_rivals=True, weight=3),
    TenantLimits("proxy", has_rivals=True, member="x"),
    TenantLimits("proxy", has_rivals=True, member="y", priority=Priority.LOW),
]
_WORKERS = st.sampled_from("ab")
_PICK = st.integers(0, 1000)


class Queueing(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        limits = {"requests": REQUESTS, "body_bytes": BODY_BYTES, "requests_per_target": PER_TARGET}
        self.fleet = QueuedFleet("ab", cache_tokens=CACHE_TOKENS, **limits)
        self.arrivals = {}
        self.sizes = {}
        self.allowed = {}
        self.started = set()
        self.ended = []
        """The worker, the prompt and the time of each request that was served."""

    @rule(
        tenant=st.sampled_from(TENANTS),
        tokens=st.sampled_from([8, 100, 500]),
        size=st.sampled_from([0, 100, 900]),
        allowed=st.sampled_from(["ab", "ab", "a"]),
        stream=st.booleans(),
        continues=st.none() | _PICK,
        count=st.integers(1, 4),
    )
    def ask(self, tenant, tokens, size, allowed, stream, continues, count):
        for _ in range(count):
            prompt = self.fleet.fresh(tokens)
            if continues is not None and self.ended:
                prompt = self.ended[continues % len(self.ended)][1] + prompt[:20]
            options = {"size": size, "stream": stream, "allowed_targets": frozenset(allowed)}
            number = self.fleet.ask(prompt, tenant, **options)
            self.arrivals[number] = self.fleet.now
            self.sizes[number] = size
            self.allowed[number] = allowed

    @precondition(lambda self: self.fleet.sent)
    @rule(pick=_PICK, ends=st.booleans())
    def start_or_end(self, pick, ends):
        number = list(self.fleet.sent)[pick % len(self.fleet.sent)]
        self.started.add(number)
        self.fleet.start(number)
        if ends:
            prompt = self.fleet.requests[number][0]
            self.ended.append((self.fleet.worker_of(number), prompt, self.fleet.now))
            self.fleet.end(number)

    @precondition(lambda self: self.fleet.requests)
    @rule(pick=_PICK)
    def leave(self, pick):
        self.fleet.leave(list(self.fleet.requests)[pick % len(self.fleet.requests)])

    @rule(seconds=st.sampled_from([0.1, 5, 60]))
    def sleep(self, seconds):
        self.fleet.sleep(seconds)

    @rule(worker=_WORKERS, running=st.integers(0, 9), waiting=st.integers(0, 9))
    def report(self, worker, running, waiting):
        self.fleet.router.report_load(worker, running + waiting, self.fleet.now)
        self.fleet.report(worker, running, waiting)

    @rule(worker=_WORKERS, is_up=st.booleans())
    def fail_or_recover(self, worker, is_up):
        pools = frozenset([POOL] if is_up else [])
        self.fleet.set_target(replace(self.fleet.targets[worker], pools=pools))
        self.fleet.dispatch()

    @invariant()
    def no_limit_is_exceeded(self):
        fleet = self.fleet
        assert len(fleet.admission) == len(fleet.requests) <= REQUESTS
        assert len(fleet.requests) == len(fleet.sent) + len(fleet.queue.waiting)
        assert sum(self.sizes[number] for number in fleet.requests) <= BODY_BYTES
        assert fleet.admission.in_flight("web") <= 5
        assert max(Counter(map(fleet.worker_of, fleet.sent)).values(), default=0) <= PER_TARGET
        for number in filter(fleet.waits, fleet.requests):
            assert fleet.now < self.arrivals[number] + SECONDS

    @invariant()
    def nothing_waits_beside_a_free_worker_unless_its_cache_is_short(self):
        fleet = self.fleet
        for number in filter(fleet.waits, fleet.requests):
            tenant = fleet.requests[number][1]
            is_high = tenant.priority is Priority.HIGH
            rivals = [one for one in fleet.requests if fleet.requests[one][1] is tenant]
            longest = max(len(fleet.requests[one][0]) for one in rivals if fleet.waits(one))
            for worker in self.allowed[number]:
                own = [one for one in fleet.sent if fleet.worker_of(one) == worker]
                pending = len(set(own) - self.started)
                window = LEAST_WINDOW + RESERVED_WINDOW * is_high
                if fleet.targets[worker].pools and pending < window and len(own) < PER_TARGET:
                    prompts = [fleet.requests[one][0] for one in own]
                    prompts += [
                        p for w, p, at in self.ended if w == worker and fleet.now <= at + SECONDS
                    ]
                    assert not is_high
                    assert sum(map(len, prompts)) + longest > USABLE_SHARE * CACHE_TOKENS

    def teardown(self):
        """Check that nothing has leaked, once every request has left."""
        fleet = self.fleet
        while fleet.requests:
            fleet.leave(next(iter(fleet.requests)))
        fleet.sleep(SECONDS + 1)
        queue = fleet.queue
        assert not any(fleet.load(worker).requests for worker in "ab")
        assert not np.any(queue._working_sets._tokens)
        left = [queue.waiting.tokens, queue.waiting.by_priority.total(), queue.waiting._flows]
        left += [queue.waiting._accounts, queue._attempts, queue._first_asked, queue._room._sent]
        left += [queue._room.full.without_room, fleet.admission._member_requests]
        assert not any(left)


TestQueueing = Queueing.TestCase
TestQueueing.settings = settings(max_examples=120, stateful_step_count=40)
