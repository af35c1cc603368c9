"""Interleaved leases against a simulated device, and against listeners to the events."""

import os
import random
from collections import deque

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
from kvatlas.cache import FullAttention, LeaseError, PrefixCache, RecurrentState, SlidingWindow
from kvatlas.cache.holding import Holding
from kvatlas.cache.table import Table
from kvatlas.events.vllm_encoder import encode_batch
from tests.support.device import Device, digests
from tests.support.listener import Listener

EXAMPLES = int(os.environ.get("KVATLAS_EXAMPLES", 150))
SCOPES = [
    *[Scope("m", None, None)] * 6,
    Scope("m", None, ""),
    Scope("m", Adapter("a", "1"), None),
    Scope("m", Adapter("a", "2"), None),
]
LAYOUTS = ["F", "F", "FR", "RF", "FR", "WF", "FWR", "W", "R", "WR", "FF", "RFR", "WWF"]
PICK = st.integers(0, 11)
BUDGET = st.sampled_from([1, 2, 3, 5, 8, 64])
TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=4)


def make_group(letter, unit, rng):
    block, host = unit * rng.choice([1, 1, 2, 3, 4]), rng.choice([0, 0, 1, 3, 12])
    pages = -(-rng.choice([12, 24, 40, 100]) // block)
    if letter == "F":
        return FullAttention(block, pages, host_pages=host)
    if letter == "W":
        return SlidingWindow(
            rng.randint(2, 9), block, pages, rng.choice([0, 0, 3]), host_pages=host
        )
    slots = rng.choice([1, 2, 4, 6, 12])
    return RecurrentState(slots, host_slots=host, saves_within_steps=rng.random() < 0.3)


class Request:
    def __init__(self, lease, prompt):
        self.lease, self.prompt = lease, prompt
        self.tokens = prompt.tokens.tolist()
        self.unverified = []  # pairs of a token and whether it is a draft
        self.flights = deque()

    def truth(self):
        tokens = self.tokens + [token for token, _ in self.unverified]
        return digests(self.prompt.scope, self.prompt.media, tokens)

    def as_prompt(self):
        return Prompt([*self.tokens, 0], self.prompt.scope, self.prompt.media)


class Engine(RuleBasedStateMachine):
    @initialize(seed=st.integers(0, 1 << 32))
    def start(self, seed):
        self.rng = rng = random.Random(seed)
        unit = rng.randint(1, 3)
        groups = [make_group(letter, unit, rng) for letter in rng.choice(LAYOUTS)]
        self.cache = PrefixCache(groups, unit, max_leases=4, events=True)
        self.device, self.listener = Device(self.cache), Listener(len(groups))
        self.index, self.batches = Index(), 0
        self.index.add_worker("w", model="m", block_size=unit, engine="kvatlas")
        self.requests, self.seen = [], deque(maxlen=6)

    def pick(self, number, *, running=True):
        fitting = [r for r in self.requests if not (running and r.lease.suspended)]
        return fitting[number % len(fitting)] if fitting else None

    def new_prompt(self):
        """Most share a prefix with an earlier one, some of them under another scope."""
        rng, tokens, scope, media = self.rng, [], self.rng.choice(SCOPES), []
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

    def books(self):
        return self.cache.usage(), [self.cache.probe(prompt) for prompt in self.seen]

    def accept(self, request, plan):
        before = self.books()
        if (step := plan()) is None:
            assert self.books() == before
            return False
        assert step.start == (
            request.flights[-1][0].end if request.flights else request.lease.computed
        )
        request.flights.append((step, self.device.receive(request.lease, step), request.truth()))
        return True

    def land(self, request):
        flight = request.flights.popleft()
        self.device.run(*flight)
        request.lease.commit(flight[0])
        assert request.lease.computed == flight[0].end

    def drain(self, request, budget=64):
        while request.flights or (
            request.lease.unplanned and self.accept(request, lambda: request.lease.plan(budget))
        ):
            self.land(request)

    def leave(self, request, ran):
        """Steps in flight have either run, or never will."""
        for flight in request.flights if ran else ():
            self.device.run(*flight)
        request.flights.clear()
        request.unverified.clear()

    def admit(self):
        prompt, reuse = self.new_prompt(), self.rng.random() < 0.9
        promised, before = self.cache.probe(prompt), self.books()
        lease = self.cache.open(prompt, priority=self.rng.choice([35, 35, 0, 100]), reuse=reuse)
        if lease is None:
            assert self.books() == before
            return None
        assert lease.cached_tokens == lease.computed == promised * reuse
        self.requests.append(Request(lease, prompt))
        return self.requests[-1]

    def finish(self, request, ran=False):
        self.leave(request, ran)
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
        if (
            request
            and request.lease.unplanned
            and self.accept(request, lambda: request.lease.plan(budget))
        ):
            assert 0 < request.flights[-1][0].end - request.flights[-1][0].start <= budget

    @rule(number=PICK, length=st.integers(1, 12), fresh=st.booleans())
    def load(self, number, length, fresh):
        if request := self.admit() if fresh else self.pick(number):
            start = len(request.tokens) + len(request.unverified) - request.lease.unplanned
            if (end := min(start + length, len(request.tokens))) > start:
                self.accept(request, lambda: request.lease.plan_load(end))

    @rule(number=PICK)
    def commit(self, number):
        if flying := [request for request in self.requests if request.flights]:
            self.land(flying[number % len(flying)])

    @rule(number=PICK, budget=BUDGET)
    def catch_up(self, number, budget):
        if request := self.pick(number):
            self.drain(request, budget)

    @rule(number=PICK, tokens=TOKENS, draft=st.booleans(), run=st.booleans())
    def run_ahead(self, number, tokens, draft, run):
        if request := self.pick(number):
            request.lease.draft(tokens) if draft else request.lease.expect(len(tokens))
            request.unverified += [(token, draft) for token in tokens]
            if run:
                self.drain(request)

    @rule(number=PICK, tokens=TOKENS)
    def append(self, number, tokens):
        if request := self.pick(number, running=False):
            rest = list(request.unverified)
            for n in range(len(tokens)):
                token, draft = rest.pop(0) if rest else (tokens[n], False)
                tokens[n] = tokens[n] if draft else token
                rest = rest if tokens[n] == token else []
            try:
                request.lease.append(tokens)
            except LeaseError:
                assert request.flights
            else:
                request.tokens, request.unverified = request.tokens + tokens, rest

    @rule(number=PICK)
    def rollback(self, number):
        if (request := self.pick(number)) and not request.flights:
            request.lease.rollback()
            drafts = [draft for _, draft in request.unverified]
            del request.unverified[[*drafts, True].index(True) :]

    @rule(number=PICK)
    def stop_committing(self, number):
        if number < 4 and (request := self.pick(number, running=False)):
            request.lease.stop_committing()

    @rule(number=PICK, ran=st.booleans(), at_once=st.booleans())
    def preempt(self, number, ran, at_once):
        if request := self.pick(number):
            intact = not request.flights and not request.unverified
            computed = request.lease.computed
            self.leave(request, ran)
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
    def books_balance_and_events_tell_all(self):
        self.cache.check()
        self.listener.hear(events := self.cache.take_events())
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
            self.leave(request, ran=False)
            request.lease.suspend()
        for request in list(self.requests):
            assert request.lease.resume()
            self.drain(request)
            assert not request.lease.unplanned or len(request.tokens) > self.cache.max_tokens
            self.finish(request)
            self.books_balance_and_events_tell_all()
        assert not any(usage.in_use for usage in self.cache.usage())
        assert self.cache.clear()


SETTINGS = settings(max_examples=EXAMPLES, stateful_step_count=60)
TestEngine = Engine.TestCase
TestEngine.settings = SETTINGS


def skip_bookkeeping_on_an_external_resume(monkeypatch):
    """As in vLLM's pull request 51766: a load within a block does not record its new page."""
    plan = Table.plan

    def faulty(self, start, end, *, load):
        blocks, changed = len(self.pages), self._changed
        planned = plan(self, start, end, load=load)
        if load and start % self.store.block:
            self._changed = max(changed, blocks)
        return planned

    monkeypatch.setattr(Table, "plan", faulty)


def publish_a_state_under_a_later_position(monkeypatch):
    """As in vLLM's pull request 51113: a step ends between boundaries, and counts for the next."""
    plan = Holding.plan

    def faulty(self, start, end, needed, wanted, *, load):
        short = 0 if needed or wanted else -end % self._inventory.unit
        step = plan(self, start, end, needed, [end] if short else wanted, load=load)
        for state in self.states if step and short else ():
            if end in (slots := state._unwritten[-1]):
                slots[end + short] = slots.pop(end)
        return step

    monkeypatch.setattr(Holding, "plan", faulty)


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (skip_bookkeeping_on_an_external_resume, "the device's table differs"),
        (publish_a_state_under_a_later_position, "a state is wrong"),
    ],
)
def test_the_machine_catches_a_known_corruption(monkeypatch, fault, symptom):
    fault(monkeypatch)
    # The device alone has to notice.
    monkeypatch.setattr(PrefixCache, "check", lambda _: None)
    monkeypatch.setattr(Engine, "teardown", lambda _: None)
    search = settings(
        SETTINGS, max_examples=500, phases=[Phase.generate], report_multiple_bugs=False
    )
    with pytest.raises(AssertionError, match=symptom):
        run_state_machine_as_test(Engine, settings=search)
