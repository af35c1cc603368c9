"""Which targets may have a request, and what is predicted for it."""

import sys

import pytest
from msgspec.structs import replace

from kvatlas import Prompt
from kvatlas.routing.scoreboard import MAX_SCORES
from kvatlas.routing.types import TokenizedRequest
from tests.support.routing import POOL, PREFIX, RoutedFleet
from tests.support.wire import PLAIN, scope


def batch(*prompts, **options):
    prompts = [Prompt(tokens, PLAIN) for tokens in prompts]
    return TokenizedRequest(POOL, sum(map(len, prompts)), prompts, **options)


def two_ranks(**options):
    fleet = RoutedFleet(["w rank 0", "w rank 1"], **options)
    for rank, target in enumerate(list(fleet.targets.values())):
        fleet.set_target(replace(target, worker="w", rank=rank))
    return fleet


def test_the_owner_goes_to_its_cache_and_a_stranger_is_predicted_nothing():
    fleet = RoutedFleet("abc", block_size=16)
    fleet.cache("b", PREFIX)
    owner = fleet.send(PREFIX)
    assert (owner.worker, owner.decision.predicted_tokens) == ("b", 1984)
    assert fleet.send(PREFIX, scope=scope(salt="other")).decision.best_tokens == 0


def test_a_target_that_is_down_or_serves_another_model_is_no_candidate():
    fleet = RoutedFleet("abc")
    fleet.set_target(replace(fleet.targets["a"], pools=frozenset()))
    fleet.set_target(replace(fleet.targets["b"], pools=frozenset(["other"])))
    assert [score.worker for score in fleet.send(PREFIX).decision.scores] == ["c"]
    assert fleet.route(TokenizedRequest("nobody's", 10)).kind == "unavailable"


def test_a_failed_worker_is_left_out_with_all_its_ranks():
    assert two_ranks().send(PREFIX, failed_workers=frozenset("w")).kind == "unavailable"


@pytest.mark.parametrize("reason", ["busy", "full"])
def test_a_busy_or_full_worker_cannot_win_but_its_hit_is_still_shown(reason):
    fleet = RoutedFleet("ab", limit=3)
    fleet.cache("a", PREFIX[:1900])
    if reason == "full":
        fleet.router.report_load("a", 3, 0)
    sent = fleet.send(PREFIX, busy_workers=frozenset("a" if reason == "busy" else ""))
    assert (sent.worker, sent.decision.predicted_tokens) == ("b", 0)
    assert (sent.costs[0], sent.decision.best_tokens) == (None, 1900)


def test_a_full_fleet_rejects_a_request_until_one_ends():
    fleet = RoutedFleet("ab", limit=2)
    assert fleet.router.free_places([POOL], 0) == 4
    sent = [fleet.send(PREFIX) for _ in range(4)]
    assert fleet.router.free_places([POOL], 0) == 0
    assert fleet.send(PREFIX).kind == "overloaded"
    sent[0].release()
    assert fleet.send(PREFIX).worker == sent[0].worker


def test_a_request_with_two_variants_is_given_the_one_of_the_winners_pool():
    fleet = RoutedFleet("ab")
    fleet.set_target(replace(fleet.targets["b"], pools=frozenset(["other"])))
    fleet.cache("b", PREFIX[:1000])
    sent = fleet.route(batch(PREFIX[1:]), replace(batch(PREFIX), pool="other"))
    assert (sent.worker, sent.decision.variant, sent.decision.predicted_tokens) == ("b", 1, 1000)


@pytest.mark.parametrize(("rule", "predicted"), [("last", 20), ("sum", 120), ("unknown", 0)])
def test_a_batch_is_predicted_by_the_engines_rule_and_credited_in_full(rule, predicted):
    fleet = RoutedFleet("a")
    fleet.cache("a", PREFIX[:100])
    fleet.cache("a", [7] * 20)
    [score] = fleet.route(batch(PREFIX, [7] * 20 + [8], reported_hit=rule)).decision.scores
    assert (score.cached_tokens, score.likely_tokens) == (predicted, 120)


@pytest.mark.parametrize(("pooled", "predicted"), [(False, 100), (True, 40)])
def test_where_the_engine_chooses_the_rank_only_what_all_have_is_predicted(pooled, predicted):
    fleet = two_ranks()
    fleet.cache("w rank 0", PREFIX[:40])
    fleet.cache("w rank 1", PREFIX[:100])
    assert fleet.route(batch(PREFIX, pooled=pooled)).decision.predicted_tokens == predicted


def test_a_request_that_bypasses_the_cache_is_predicted_nothing():
    fleet = RoutedFleet("a")
    fleet.cache("a", PREFIX)
    assert fleet.route(batch(PREFIX, predictable=False)).decision.predicted_tokens == 0


def test_a_hit_in_host_memory_is_predicted_in_full_and_credited_less():
    fleet = RoutedFleet("a", block_size=4)
    fleet.cache("a", PREFIX[:400])
    fleet.cache("a", PREFIX[:400], medium="CPU")
    fleet.evict("a", PREFIX[:400])
    [score] = fleet.send(PREFIX).decision.scores
    assert (score.cached_tokens, score.likely_tokens) == (400, 300)


def test_the_router_sees_a_worker_lose_its_events_and_change_its_block_size():
    fleet = RoutedFleet("a", block_size=4)
    assert fleet.send(PREFIX).decision.predicted_tokens == 0
    fleet.block_size = 8
    fleet.cache("a", PREFIX[:80])
    assert fleet.send(PREFIX).decision.predicted_tokens == 80
    fleet.index.forget("a", "the connection broke")
    [score] = fleet.send(PREFIX).decision.scores
    assert (score.cached_tokens, score.view) == (0, "partial")


@pytest.mark.parametrize(("shows_first_token", "queued"), [(False, 0), (True, 2000)])
def test_events_end_the_prefill_of_an_answer_that_shows_no_first_token(shows_first_token, queued):
    fleet = RoutedFleet("a", block_size=16)
    fleet.send(PREFIX, shows_first_token=shows_first_token)
    fleet.cache("a", PREFIX[:1000])
    fleet.router.events_arrived("a", 1)
    assert fleet.load("a").queued_tokens == 2000
    fleet.cache("a", PREFIX)
    fleet.router.events_arrived("a", 2)
    assert fleet.load("a").queued_tokens == queued


def test_a_request_can_end_after_its_target_has_left():
    fleet = RoutedFleet("ab")
    fleet.cache("a", PREFIX[:100])
    sent = fleet.send(PREFIX)
    fleet.router.set_targets([fleet.targets["b"]])
    fleet.index.remove_worker("a")
    assert sent.first_token(1).finish(cached=0).cause == "stale_view"
    assert fleet.send(PREFIX).worker == "b"


def test_a_large_fleets_scores_keep_the_winner_and_the_warmest():
    fleet = RoutedFleet([str(number) for number in range(100)], block_size=16)
    fleet.cache("77", PREFIX)
    fleet.occupy("77", 100_000)
    sent = fleet.send(PREFIX)
    scored = [score.worker for score in sent.decision.scores]
    assert len(scored) == MAX_SCORES
    assert sent.worker != "77"
    assert {sent.worker, "77"} <= set(scored)


def test_a_decision_runs_no_more_python_for_a_thousand_workers_than_for_a_hundred():
    def lines_run(workers):
        fleet = RoutedFleet([str(number) for number in range(workers)], block_size=16)
        fleet.cache("7", PREFIX[:1000])
        fleet.send(PREFIX)
        lines = []

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            fleet.send(PREFIX).finish(cached=992)
        finally:
            sys.settrace(before)
        return len(lines)

    assert lines_run(1000) <= lines_run(100)


def test_a_workers_events_are_matched_on_that_worker_alone(monkeypatch):
    fleet = RoutedFleet("abc", block_size=16)
    sent = fleet.send(PREFIX, shows_first_token=False)
    fleet.cache(sent.worker, PREFIX)
    monkeypatch.delattr(type(fleet.index), "_match")
    fleet.router.events_arrived(sent.worker, 1)
    assert fleet.load(sent.worker).queued_tokens == 0
