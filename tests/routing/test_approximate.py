"""Routing to workers that publish no events."""

import random

import numpy as np
from msgspec.structs import replace

from kvatlas.routing import approximate
from kvatlas.routing.approximate import LIFETIME_SECONDS
from tests.support.routing import RoutedFleet
from tests.support.wire import PLAIN, scope


def tokens(first, length=512):
    return range(first, first + length)


def serve(fleet, worker, prompt, cached=0, now=0):
    fleet.send(prompt, now=now, allowed_targets=frozenset([worker])).finish(cached, now)


def credited(fleet, prompt, now, owner=PLAIN):
    sent = fleet.send([*prompt, 0], scope=owner, now=now)
    sent.release()
    assert sent.decision.predicted_tokens == sent.decision.best_tokens == 0
    return [score.likely_tokens for score in sent.decision.scores]


def test_a_served_prompt_counts_for_its_worker_and_scope_until_it_expires():
    fleet = RoutedFleet("abc", events=False)
    serve(fleet, "a", tokens(0))
    serve(fleet, "b", tokens(0, 64), now=10)
    assert credited(fleet, tokens(0, 600), 20) == [512, 64, 0]
    assert credited(fleet, tokens(0), 20, scope(salt="x")) == [0, 0, 0]
    assert credited(fleet, tokens(0), LIFETIME_SECONDS + 1) == [0, 64, 0]


def test_a_restart_forgets_what_the_worker_was_sent():
    fleet = RoutedFleet("ab", events=False)
    serve(fleet, "a", tokens(0))
    serve(fleet, "b", tokens(0))
    fleet.set_target(replace(fleet.targets["a"], epoch=1))
    assert credited(fleet, tokens(0), 1) == [0, 512]


def test_a_new_worker_inherits_nothing_from_the_one_whose_slot_it_takes():
    fleet = RoutedFleet("a", events=False)
    serve(fleet, "a", tokens(0))
    slot = fleet.load("a").slot
    fleet.set_target(replace(fleet.targets.pop("a"), name="b", worker="b"))
    assert fleet.load("b").slot == slot
    assert credited(fleet, tokens(0), 1) == [0]


def test_a_worker_with_an_exact_view_is_credited_only_what_its_events_show():
    fleet = RoutedFleet("a")
    fleet.cache("a", tokens(9000))
    serve(fleet, "a", tokens(0))
    assert credited(fleet, tokens(0), 1) == [0]


def test_a_reported_miss_drops_the_older_prompts_but_not_the_newer():
    fleet = RoutedFleet("a", events=False)
    for first in (0, 1000, 2000):
        serve(fleet, "a", tokens(first))
    serve(fleet, "a", tokens(1000, 600), now=1)
    assert [credited(fleet, tokens(first), 2) for first in (0, 1000, 2000)] == [[0], [512], [512]]


def test_only_the_newest_prompts_are_kept(monkeypatch):
    monkeypatch.setattr(approximate, "MAX_KEYS", 100)
    fleet = RoutedFleet("a", events=False)
    for first in range(0, 10_000, 1000):
        serve(fleet, "a", tokens(first), cached=None)
    assert [credited(fleet, tokens(n), 1) for n in (6000, 7000, 9000)] == [[0], [512], [512]]


def test_many_expired_prompts_are_dropped_over_several_calls():
    index = approximate.ApproximateIndex()
    rng = random.Random(0)
    slots = np.arange(100)
    old = [rng.randbytes(8 * 500) for _ in slots]
    fresh = rng.randbytes(8 * 500)
    for slot, keys in enumerate(old):
        index.add(slot, keys, None, 0)
        if slot % 2:
            index.add(slot, fresh, None, 10)

    def remembered():
        return sum(index.leading_keys(keys, slots) is not None for keys in old)

    index.expire_if_due(LIFETIME_SECONDS)
    assert 50 < remembered() < 100
    for _ in range(10):
        index.expire_if_due(LIFETIME_SECONDS)
    assert remembered() == 0
    assert index.leading_keys(fresh, slots).tolist() == [0, 500] * 50
