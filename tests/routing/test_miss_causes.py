"""Each cause of a miss, staged on the router alone."""

import pytest
from msgspec.structs import replace

from kvatlas import Prompt
from kvatlas.routing.miss_causes import MEANINGS
from kvatlas.routing.types import Explanation, MissCause, TokenizedRequest
from tests.support.routing import POOL, RoutedFleet
from tests.support.wire import PLAIN, scope

PROMPT = list(range(1025))


def served_once(fleet):
    """Have worker `a` compute PROMPT and publish its blocks."""
    sent = fleet.send(PROMPT, allowed_targets=frozenset("a"))
    fleet.cache("a", PROMPT)
    return sent.finish(cached=0)


def evicted(fleet):
    served_once(fleet)
    fleet.evict("a", PROMPT)
    return fleet.send(PROMPT).finish(cached=0)


def other_scope(fleet):
    served_once(fleet)
    return fleet.send(PROMPT, scope=scope(salt="other")).finish(cached=0)


def lost_state(fleet):
    served_once(fleet)
    fleet.clear("a")
    return fleet.send(PROMPT).finish(cached=0)


def traded_for_load(fleet):
    served_once(fleet)
    fleet.occupy("a", 100_000)
    return fleet.send(PROMPT).finish(cached=0)


def stale_view(fleet):
    served_once(fleet)
    return fleet.send(PROMPT).finish(cached=0)


STAGES = {
    MissCause.NEW_PROMPT: served_once,
    MissCause.EVICTED: evicted,
    MissCause.OTHER_SCOPE: other_scope,
    MissCause.LOST_STATE: lost_state,
    MissCause.TRADED_FOR_LOAD: traded_for_load,
    MissCause.STALE_VIEW: stale_view,
    MissCause.TOKENIZER_MISMATCH: lambda fleet: fleet.send(PROMPT).finish(cached=0, tokens=1024),
    MissCause.NOT_REPORTED: lambda fleet: fleet.send(PROMPT).finish(cached=None),
    MissCause.UNPREDICTABLE: lambda fleet: fleet.occupy("a", 1024).finish(cached=0),
}


@pytest.fixture
def fleet():
    return RoutedFleet("ab", block_size=16)


@pytest.mark.parametrize("cause", MissCause)
def test_every_cause_is_named_and_given_the_missed_tokens(fleet, cause):
    tokens = {MissCause.NEW_PROMPT: {cause: 1025}, MissCause.NOT_REPORTED: {}}
    assert STAGES[cause](fleet) == Explanation(cause, tokens.get(cause, {cause: 1024}))
    assert cause in MEANINGS


def test_a_full_hit_has_no_cause(fleet):
    served_once(fleet)
    assert fleet.send(PROMPT).finish(cached=1024) == Explanation()


def test_a_disproved_hit_is_not_predicted_again(fleet):
    stale_view(fleet)
    assert fleet.send(PROMPT).decision.best_tokens == 0


def test_a_hit_that_was_evicted_while_the_request_waited_is_no_stale_view(fleet):
    served_once(fleet)
    sent = fleet.send(PROMPT)
    fleet.evict("a", PROMPT)
    assert sent.finish(cached=0).cause == MissCause.EVICTED


@pytest.mark.parametrize("change", [{"epoch": 1}, {"pools": frozenset()}])
def test_a_restart_or_an_outage_is_lost_state_and_no_eviction(fleet, change):
    served_once(fleet)
    fleet.evict("a", PROMPT)
    fleet.set_target(replace(fleet.targets["a"], **change))
    assert fleet.send(PROMPT).finish(cached=0).cause == MissCause.LOST_STATE


def test_causes_share_a_prompt_and_a_small_one_is_not_the_main_cause(fleet):
    served_once(fleet)
    fleet.evict("a", PROMPT)
    explanation = fleet.send(PROMPT + [5] * 8000).finish(cached=0)
    missed = {MissCause.EVICTED: 1024, MissCause.NEW_PROMPT: 8001}
    assert explanation == Explanation(MissCause.NEW_PROMPT, missed)


@pytest.mark.parametrize(("prefilled", "cause"), [(True, "stale_view"), (False, "new_prompt")])
def test_an_abandoned_request_counts_as_sent_only_if_it_was_prefilled(fleet, prefilled, cause):
    fleet.cache("a", [9] * 16)
    sent = fleet.send(PROMPT, allowed_targets=frozenset("a"))
    if prefilled:
        sent.first_token(1)
    sent.release()
    assert fleet.send(PROMPT).finish(cached=0).cause == cause


def test_tokens_in_doubt_are_a_mismatch_even_if_their_count_is_right(fleet):
    prompts = [Prompt(PROMPT, PLAIN)]
    request = TokenizedRequest(POOL, len(PROMPT), prompts, predictable=False, tokens_in_doubt=True)
    assert fleet.route(request).finish(cached=0).cause == MissCause.TOKENIZER_MISMATCH
