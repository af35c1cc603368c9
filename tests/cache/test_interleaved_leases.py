"""A state machine interleaves random operations on leases, over random layer groups.

A simulated device checks that every step reads the right values. A slow model and the real index
both follow the cache's events, and must predict every hit.
"""

import os
import random
from collections import deque
from typing import NamedTuple

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from kvatlas import Adapter, Index, Media, Prompt, Scope
from kvatlas.cache import (
    FullAttention,
    LeaseError,
    PrefixCache,
    RecurrentState,
    SlidingWindow,
    Step,
)
from kvatlas.events.vllm_encoder import encode_batch
from tests.support.corruptions import (
    publish_a_state_under_a_later_position,
    skip_bookkeeping_on_an_external_resume,
)
from tests.support.device import Device, digests
from tests.support.listener import ReferenceIndex

EXAMPLES = int(os.environ.get("KVATLAS_EXAMPLES", 150))
SCOPES = [
    *[Scope("m", None, None)] * 6,
    Scope("m", None, ""),
    Scope("m", Adapter("a", "1"), None),
    Scope("m", Adapter("a", "2"), None),
]
# Each letter is a group: F is full attention, W a sliding window, and R a recurrent state.
LAYOUTS = ["F", "F", "FR", "RF", "FR", "WF", "FWR", "W", "R", "WR", "FF", "RFR", "WWF"]
PICK = st.integers(0, 11)
BUDGET = st.sampled_from([1, 2, 3, 5, 8, 64])
TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=4)


def make_group(letter, unit, rng):
    block = unit * rng.choice([1, 1, 2, 3, 4])
    host = rng.choice([0, 0, 1, 3, 12])
    pages = -(-rng.choice([12, 24, 40, 100]) // block)
    if letter == "F":
        return FullAttention(block, pages, host_pages=host)
    if letter == "W":
        return SlidingWindow(
            rng.randint(2, 9), block, pages, rng.choice([0, 0, 3]), host_pages=host
        )
    slots = rng.choice([1, 2, 4, 6, 12])
    return RecurrentState(slots, host_slots=host, saves_within_steps=rng.random() < 0.3)


class PlannedStep(NamedTuple):
    """These are the arguments with which the device will run a step."""

    step: Step
    tables: list
    expected: list


class Request:
    """A request is the engine's own record of one lease."""

    def __init__(self, lease, prompt):
        self.lease = lease
        self.prompt = prompt
        self.tokens = prompt.tokens.tolist()
        # Each entry is a token, and whether that token is a draft.
        self.unverified = []
        self.pending_steps = deque()

    def expected_digests(self):
        tokens = self.tokens + [token for token, _ in self.unverified]
        return digests(self.prompt.scope, self.prompt.media, tokens)

    def as_prompt(self):
        """Return a prompt that could hit all of the request's verified tokens."""
        return Prompt([*self.tokens, 0], self.prompt.scope, self.prompt.media)


class Engine(RuleBasedStateMachine):
    """Each rule is one thing that an engine may do with the cache."""

    @initialize(seed=st.integers(0, 1 << 32))
    def start(self, seed):
        self.rng = rng = random.Random(seed)
        unit = rng.randint(1, 3)
        groups = [make_group(letter, unit, rng) for letter in rng.choice(LAYOUTS)]
        self.cache = PrefixCache(groups, unit, max_leases=4, events=True)
        self.device = Device(self.cache)
        self.listener = ReferenceIndex(len(groups))
        self.index = Index()
        self.batches = 0
        self.index.add_worker("w", model="m", block_size=unit, engine="kvatlas")
        self.requests = []
        self.seen = deque(maxlen=6)

    def pick(self, number, *, running=True):
        """Return one of the open requests, or None. With `running`, skip suspended requests."""
        candidates = self.requests
        if running:
            candidates = [request for request in candidates if not request.lease.suspended]
        return candidates[number % len(candidates)] if candidates else None

    def new_prompt(self):
        """Return a prompt that usually extends an earlier prefix, sometimes in another scope."""
        rng = self.rng
        scope = rng.choice(SCOPES)
        tokens = []
        media = []
        if self.seen and rng.random() < 0.85:
            earlier = rng.choice(self.seen)
            tokens = earlier.tokens[: rng.randint(0, 2 * len(earlier))].tolist()[:24]
            scope = earlier.scope if rng.random() < 0.9 else scope
            fitting = [m for m in earlier.media if m.offset + m.length <= len(tokens)]
            media = fitting if rng.random() < 0.8 else []
        tokens += rng.choices([0, 1], k=rng.randint(0 if tokens else 1, 9))
        if rng.random() < 0.1 and len(media) < 3:
            offset = rng.randrange(len(tokens))
            media.append(Media(rng.choice("xy"), offset, rng.randint(1, len(tokens) - offset)))
        self.seen.append(Prompt(tokens, scope, set(media)))
        return self.seen[-1]

    def observe(self):
        """Return what an engine can see of the cache, to show that a call changed nothing."""
        return self.cache.usage(), [self.cache.probe(prompt) for prompt in self.seen]

    def try_plan(self, request, plan, argument):
        """Call one of the lease's planning methods, and return whether it gave a step."""
        before = self.observe()
        step = plan(argument)
        if step is None:
            assert self.observe() == before
            return False
        planned = (
            request.pending_steps[-1].step.end if request.pending_steps else request.lease.computed
        )
        assert step.start == planned
        tables = self.device.receive(request.lease, step)
        request.pending_steps.append(PlannedStep(step, tables, request.expected_digests()))
        return True

    def run_oldest_step(self, request):
        planned = request.pending_steps.popleft()
        self.device.run(*planned)
        request.lease.commit(planned.step)
        assert request.lease.computed == planned.step.end

    def drain(self, request, budget=64):
        """Run steps until every token is computed or the cache has no pages for the next."""
        while request.pending_steps:
            self.run_oldest_step(request)
        while request.lease.unplanned and self.try_plan(request, request.lease.plan, budget):
            self.run_oldest_step(request)

    def abandon_steps(self, request, ran):
        """Forget the steps in flight. With `ran`, the device has run them without a commit."""
        if ran:
            for planned in request.pending_steps:
                self.device.run(*planned)
        request.pending_steps.clear()
        request.unverified.clear()

    def admit(self):
        prompt = self.new_prompt()
        reuse = self.rng.random() < 0.9
        promised = self.cache.probe(prompt) if reuse else 0
        before = self.observe()
        lease = self.cache.open(prompt, priority=self.rng.choice([35, 35, 0, 100]), reuse=reuse)
        if lease is None:
            assert self.observe() == before
            return None
        assert lease.cached_tokens == lease.computed == promised
        self.requests.append(Request(lease, prompt))
        return self.requests[-1]

    def finish(self, request, ran=False):
        self.abandon_steps(request, ran)
        request.lease.close()
        self.requests.remove(request)
        self.seen.append(request.as_prompt())

    @rule()
    def open(self):
        self.admit()

    @rule(budget=BUDGET, generate=st.integers(0, 4))
    def whole_request(self, budget, generate):
        if request := self.admit():
            self.drain(request, budget)
            for token in self.rng.choices([0, 1], k=generate):
                request.tokens.append(token)
                request.lease.append(token)
                self.drain(request, budget)
            self.finish(request)

    @rule(number=PICK, budget=BUDGET)
    def plan(self, number, budget):
        request = self.pick(number)
        if request is None or not request.lease.unplanned:
            return
        if self.try_plan(request, request.lease.plan, budget):
            step = request.pending_steps[-1].step
            assert 0 < step.end - step.start <= budget

    @rule(number=PICK, length=st.integers(1, 12), fresh=st.booleans())
    def load(self, number, length, fresh):
        request = self.admit() if fresh else self.pick(number)
        if request is not None:
            start = len(request.tokens) + len(request.unverified) - request.lease.unplanned
            end = min(start + length, len(request.tokens))
            if end > start:
                self.try_plan(request, request.lease.plan_load, end)

    @rule(number=PICK)
    def commit(self, number):
        if busy := [request for request in self.requests if request.pending_steps]:
            self.run_oldest_step(busy[number % len(busy)])

    @rule(number=PICK, budget=BUDGET)
    def catch_up(self, number, budget):
        if request := self.pick(number):
            self.drain(request, budget)

    @rule(number=PICK, tokens=TOKENS, draft=st.booleans(), run=st.booleans())
    def run_ahead(self, number, tokens, draft, run):
        if request := self.pick(number):
            if draft:
                request.lease.draft(tokens)
            else:
                request.lease.expect(len(tokens))
            request.unverified += [(token, draft) for token in tokens]
            if run:
                self.drain(request)

    @rule(number=PICK, tokens=TOKENS)
    def append(self, number, tokens):
        if request := self.pick(number, running=False):
            rest = list(request.unverified)
            for index in range(len(tokens)):
                if not rest:
                    break
                token, is_draft = rest.pop(0)
                if not is_draft:
                    # An expected token arrives as the value that the device has computed with.
                    tokens[index] = token
                elif tokens[index] != token:
                    rest = []
            try:
                request.lease.append(tokens)
            except LeaseError:
                assert request.pending_steps
            else:
                request.tokens += tokens
                request.unverified = rest

    @rule(number=PICK)
    def rollback(self, number):
        request = self.pick(number)
        if request is not None and not request.pending_steps:
            request.lease.rollback()
            is_draft = [draft for _, draft in request.unverified]
            if True in is_draft:
                del request.unverified[is_draft.index(True) :]

    @rule(number=PICK)
    def stop_committing(self, number):
        request = self.pick(number, running=False)
        if request is not None and number < 4:
            request.lease.stop_committing()

    @rule(number=PICK, ran=st.booleans(), at_once=st.booleans())
    def preempt(self, number, ran, at_once):
        if request := self.pick(number):
            intact = not request.pending_steps and not request.unverified
            computed = request.lease.computed
            self.abandon_steps(request, ran)
            request.lease.suspend()
            if at_once:
                assert request.lease.resume()
                assert not intact or request.lease.computed >= computed

    @rule(number=PICK)
    def resume(self, number):
        if waiting := [request for request in self.requests if request.lease.suspended]:
            waiting[number % len(waiting)].lease.resume()

    @rule(number=PICK, ran=st.booleans())
    def close(self, number, ran):
        if request := self.pick(number, running=False):
            self.finish(request, ran)

    @invariant()
    def cache_is_consistent_and_events_predict_hits(self):
        self.cache.check()
        events = self.cache.take_events()
        self.listener.apply(events)
        self.index.feed("w", [b"", self.batches.to_bytes(8), encode_batch(events, self.batches)])
        self.batches += 1
        for prompt in [*self.seen, *(request.as_prompt() for request in self.requests)]:
            assert self.listener.probe(prompt) == self.cache.probe(prompt)
            assert self.index.match(prompt)["w"].cached_tokens == self.cache.probe(prompt)
        assert self.index.status("w").counts.skipped_blocks == 0

    def teardown(self):
        """Whatever has happened, each request can finish once it is alone, and nothing leaks."""
        if not hasattr(self, "cache"):
            return
        for request in self.requests:
            self.abandon_steps(request, ran=False)
            request.lease.suspend()
        for request in list(self.requests):
            assert request.lease.resume()
            self.drain(request)
            assert not request.lease.unplanned or len(request.tokens) > self.cache.max_tokens
            self.finish(request)
            self.cache_is_consistent_and_events_predict_hits()
        assert not any(usage.in_use for usage in self.cache.usage())
        assert self.cache.clear()


SETTINGS = settings(max_examples=EXAMPLES, stateful_step_count=60)
TestEngine = Engine.TestCase
TestEngine.settings = SETTINGS


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (skip_bookkeeping_on_an_external_resume, "the device's table differs"),
        (publish_a_state_under_a_later_position, "a state is wrong"),
    ],
)
def test_the_machine_catches_a_known_corruption(monkeypatch, fault, symptom):
    fault(monkeypatch)
    # The integrity check is switched off, so that the device alone has to notice the fault.
    monkeypatch.setattr(PrefixCache, "check", lambda _: None)
    monkeypatch.setattr(Engine, "teardown", lambda _: None)
    search = settings(
        SETTINGS, max_examples=500, phases=[Phase.generate], report_multiple_bugs=False
    )
    with pytest.raises(AssertionError, match=symptom):
        run_state_machine_as_test(Engine, settings=search)
