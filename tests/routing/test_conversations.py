"""Routing on fingerprints and sessions, when a request's tokens are unknown or in doubt."""

import json

from msgspec.structs import replace

from kvatlas import Prompt
from kvatlas.api.fingerprints import fingerprint
from kvatlas.api.request import ParsedRequest
from kvatlas.routing.approximate import LIFETIME_SECONDS
from kvatlas.routing.types import TokenizedRequest
from tests.support.routing import POOL, PREFIX, RoutedFleet
from tests.support.wire import PLAIN, scope

SYSTEM = "s" * 300
FIRST_TURN = [SYSTEM, "a" * 100]
SECOND_TURN = [*FIRST_TURN, "b" * 100]


def request(messages, *, session=None, owner=PLAIN, **fields):
    body = json.dumps({"messages": messages}).encode()
    conversation = fingerprint(body, ParsedRequest(model="m", session=session), {}, owner)
    return TokenizedRequest(POOL, 1001, conversation=conversation, **fields)


def serve(fleet, worker, tokenized):
    fleet.route(tokenized, allowed_targets=frozenset([worker])).finish(cached=0)


def credited(fleet, tokenized, now=0):
    sent = fleet.route(tokenized, now=now)
    sent.release()
    assert sent.decision.predicted_tokens == sent.decision.best_tokens == 0
    return [score.likely_tokens for score in sent.decision.scores]


def test_each_worker_is_credited_the_share_of_the_text_that_it_has_seen():
    fleet = RoutedFleet("abc")
    serve(fleet, "a", request([SYSTEM, "another conversation"]))
    serve(fleet, "b", request(FIRST_TURN))
    assert credited(fleet, request(SECOND_TURN)) == [600, 800, 0]
    assert fleet.route(request(SECOND_TURN)).worker == "b"
    assert credited(fleet, request(SECOND_TURN, owner=scope(salt="other"))) == [0, 0, 0]


def test_a_turn_with_known_tokens_is_remembered_but_not_routed_on_fingerprints():
    fleet = RoutedFleet("ab")
    prompts = [Prompt(PREFIX[:1001], PLAIN)]
    serve(fleet, "b", request(FIRST_TURN, prompts=prompts))
    assert credited(fleet, request(SECOND_TURN, prompts=prompts)) == [0, 0]
    assert credited(fleet, request(SECOND_TURN)) == [0, 800]
    in_doubt = request(SECOND_TURN, prompts=prompts, predictable=False, tokens_in_doubt=True)
    assert credited(fleet, in_doubt) == [0, 800]


def test_a_session_counts_for_half_and_yields_to_a_longer_match():
    fleet = RoutedFleet("ab")
    serve(fleet, "a", request(FIRST_TURN))
    serve(fleet, "b", request(["compacted"], session="s"))
    assert credited(fleet, request(["rewritten"], session="s")) == [0, 500]
    assert credited(fleet, request(SECOND_TURN, session="s")) == [800, 500]


def test_a_session_wins_over_a_worker_that_has_only_the_same_prefix():
    fleet = RoutedFleet("ab")
    serve(fleet, "a", request([SYSTEM, "another conversation"]))
    serve(fleet, "b", request(FIRST_TURN, session="s"))
    assert credited(fleet, request([SYSTEM, "c" * 100], session="s")) == [750, 875]


def test_hints_end_with_a_restart_or_with_time():
    fleet = RoutedFleet("ab")
    serve(fleet, "a", request(FIRST_TURN, session="one"))
    serve(fleet, "b", request(FIRST_TURN, session="two"))
    fleet.set_target(replace(fleet.targets["a"], epoch=1))
    assert credited(fleet, request(SECOND_TURN, session="one")) == [0, 800]
    assert credited(fleet, request(SECOND_TURN, session="two"), LIFETIME_SECONDS + 1) == [0, 0]


def test_a_request_that_failed_leaves_no_hint():
    fleet = RoutedFleet("ab")
    fleet.route(request(FIRST_TURN, session="s")).release()
    assert credited(fleet, request(SECOND_TURN, session="s")) == [0, 0]
