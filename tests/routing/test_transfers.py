"""The router weighs computing locally, pulling and prefilling elsewhere, and books each leg."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from kvatlas import Prompt
from kvatlas.api.usage import TokenUsage
from kvatlas.routing.transfers.links import SAMPLE_LIFETIME_SECONDS, TransferSpeed
from kvatlas.routing.transfers.rules import (
    PULL_RULES,
    REMOTE_PREFILL_RULES,
    TransferRules,
)
from kvatlas.routing.types import Abilities, Decision, TokenizedRequest
from tests.support.routing import POOL, PREFIX, RoutedFleet
from tests.support.wire import PLAIN, removed, stored

PREFILLER = Abilities(generates=False, hands_off=True)
DECODER = Abilities(takes_handoffs=True)
PEER = Abilities(pulls=True, is_source=True)


class Fleet(RoutedFleet):
    """The first letter of a worker's name gives its abilities: p, d, or any other for a peer."""

    def __init__(self, names, remote_prefill="auto", pull="auto", changes=None, **options):
        rules = TransferRules(REMOTE_PREFILL_RULES[remote_prefill], PULL_RULES[pull])
        super().__init__(names, transfer_rules=rules, **options)
        for name, target in self.targets.items():
            abilities = {"p": PREFILLER, "d": DECODER}.get(name[0], PEER)
            self.set_target(replace(target, abilities=replace(abilities, **changes or {})))

    def send(self, tokens, *, now=0, safe=True, **options):
        prompts = [Prompt(tokens, PLAIN)]
        request = TokenizedRequest(POOL, len(tokens), prompts, may_hand_off=safe, may_pull=safe)
        return self.route(request, now=now, **options)

    def way(self, tokens, **options):
        """Return the worker and the source that a request would get, and take it back."""
        sent = self.send(tokens, **options)
        sent.release()
        return sent.worker, sent.decision.transfer and sent.decision.transfer.source.name

    def decoding(self, worker, count):
        for _ in range(count):
            self.occupy(worker, 1).first_token(0)

    def cordon(self, worker):
        self.set_target(replace(self.targets[worker], is_cordoned=True))


def test_a_long_prefill_leaves_a_busy_decoder_and_a_short_one_stays():
    fleet = Fleet(["p", "d"])
    assert fleet.way(PREFIX) == ("d", None)
    fleet.decoding("d", 4)
    assert fleet.way(PREFIX) == ("d", "p")
    fleet.cache("d", PREFIX[:1990])
    assert fleet.way(PREFIX) == ("d", None)


def test_the_decoder_computes_while_the_prefiller_has_a_long_queue():
    fleet = Fleet(["p", "d"])
    fleet.decoding("d", 4)
    ways = [fleet.send(range(n, n + 2000)).decision.transfer is None for n in range(6)]
    assert not ways[0]
    assert any(ways)


def test_a_handoff_takes_the_warm_prefiller_and_the_warm_decoder_and_predicts_the_prefillers_hit():
    fleet = Fleet(["p1", "p2", "d1", "d2"], "always")
    fleet.cache("p2", PREFIX[:1000])
    fleet.cache("d2", PREFIX[:1500])
    decision = fleet.send(PREFIX).decision
    assert (decision.prefill_target.name, decision.target.name) == ("p2", "d2")
    assert (decision.predicted_tokens, decision.transfer.tokens) == (1000, 500)


def test_each_leg_is_reserved_and_released_by_itself():
    fleet = Fleet(["p", "d"], "always")

    def loads():
        return [(fleet.load(name).requests, fleet.load(name).queued_tokens) for name in "pd"]

    sent = fleet.send(PREFIX)
    assert loads() == [(1, 2000), (1, 0)]
    fleet.router.hand_off(sent.id, None, 1)
    assert loads() == [(0, 0), (1, 0)]
    sent.first_token(2).finish(0)
    assert loads() == [(0, 0), (0, 0)]


def test_a_prompt_that_is_still_on_its_prefiller_is_no_hit_for_a_local_prefill():
    fleet = Fleet(["p", "d1", "d2"])
    fleet.decoding("d1", 4)
    fleet.decoding("d2", 4)
    first = fleet.send(PREFIX)
    assert fleet.way([*PREFIX, 1, 2]) == (first.worker, "p")


def test_a_wrong_prediction_corrects_the_prefiller_and_not_the_decoder():
    fleet = Fleet(["p", "d"], "always")
    for name in "pd":
        fleet.cache(name, PREFIX[:100])
    sent = fleet.send(PREFIX)
    fleet.router.hand_off(sent.id, TokenUsage(2000, 0, False), 1)
    sent.finish(0)
    matches = fleet.index.match(Prompt(PREFIX, PLAIN))
    assert [matches[name].cached_tokens for name in "pd"] == [0, 100]


def test_the_prefillers_events_date_a_first_leg_whose_answer_is_held_up():
    fleet = Fleet(["p", "d"], "always")
    fleet.cache("p", [7])
    usage = TokenUsage(2000, 0, False)
    punctual, held_up = fleet.send(range(5, 2005)), fleet.send(PREFIX)
    fleet.cache("p", PREFIX)
    fleet.router.events_arrived("p", 3)
    assert fleet.router.hand_off(punctual.id, usage, 50) == 50
    assert fleet.router.hand_off(held_up.id, usage, 50) == 3


def test_a_first_leg_that_fills_no_new_block_cannot_be_dated_by_events():
    fleet = Fleet(["p", "d"], "always")
    fleet.cache("p", PREFIX)
    sent = fleet.send(PREFIX, now=4)
    assert fleet.router.hand_off(sent.id, TokenUsage(2000, 1999, False), 50) == 4


def test_without_events_a_first_leg_may_have_ended_as_soon_as_it_began():
    fleet = Fleet(["p", "d"], "always", events=False)
    assert fleet.router.hand_off(fleet.send(PREFIX, now=4).id, None, 50) == 4


def test_a_prefiller_generates_only_if_nothing_else_can():
    fleet = Fleet(["p", "d"], "never", limit=1)
    fleet.cache("p", PREFIX)
    assert fleet.way(PREFIX) == ("d", None)
    assert fleet.way(PREFIX, failed_workers=frozenset("d")) == ("p", None)
    fleet.decoding("d", 1)
    assert fleet.send(PREFIX).kind == "overloaded"


def test_workers_that_cannot_serve_alone_always_hand_off():
    fleet = Fleet(["p", "d"], "never", changes={"serves_alone": False})
    assert fleet.way([1, 2]) == ("d", "p")
    assert fleet.send([1, 2], safe=False).kind == "unavailable"
    assert fleet.send([1, 2], failed_workers=frozenset("p")).kind == "unavailable"
    assert isinstance(fleet.route(TokenizedRequest(POOL, 0)).decision, Decision)


def test_only_permitted_targets_take_part_in_a_transfer():
    fleet = Fleet(["p1", "p2", "d"], "always")
    assert fleet.way(PREFIX, handoff_targets=frozenset(["p2", "d"])) == ("d", "p2")
    assert fleet.way(PREFIX, handoff_targets=frozenset(["p1", "p2"])) == ("d", None)
    assert fleet.way(PREFIX, safe=False) == ("d", None)


def test_vllms_prefiller_gets_no_prompt_that_ends_on_a_windows_edge():
    fleet = Fleet(["p", "d"], "always", changes={"loses_window_edge": True}, block_size=4)
    window = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 8}
    fleet.workers["p"].send(stored([1], [9] * 4, group_idx=0, **window))
    local = [n for n in range(2, 17) if fleet.way(PREFIX[:n]) == ("d", None)]
    assert local == [11, 15]


def test_vllms_prefiller_of_a_hybrid_cannot_hit_the_state_before_the_last_token():
    fleet = Fleet(["p", "d"], "always", changes={"skips_last_token": True}, block_size=4)
    attention = stored([1, 2], PREFIX[:8], group_idx=0, kv_cache_spec_kind="full_attention")
    states = stored([1, 2], PREFIX[:8], group_idx=1, kv_cache_spec_kind="mamba")
    fleet.workers["p"].send(attention, states)
    assert [fleet.send(PREFIX[:n]).decision.predicted_tokens for n in (9, 10)] == [4, 8]


def test_a_free_worker_pulls_from_a_busy_one_and_is_predicted_the_peers_hit():
    fleet = Fleet(["a", "b"])
    fleet.cache("a", PREFIX[:1900])
    assert fleet.way(PREFIX) == ("a", None)
    fleet.occupy("a", 3000)
    decision = fleet.send(PREFIX).decision
    assert (decision.target.name, decision.transfer.source.name) == ("b", "a")
    assert decision.predicted_tokens == decision.best_tokens == 1900
    assert fleet.load("b").queued_tokens == 100
    assert {one.transfer for one in decision.estimates} == {None, "pull"}


def test_a_vllm_peer_offers_only_what_its_host_tier_holds():
    fleet = Fleet(["a", "b"], changes={"host_tier_only": True}, block_size=4)
    fleet.cordon("a")
    labels = list(range(1, 501))
    fleet.workers["a"].send(stored(labels, PREFIX))
    assert fleet.way(PREFIX) == ("b", None)
    offloads = [stored([label], [], medium="CPU", block_size=0) for label in labels[:300]]
    fleet.workers["a"].send(*offloads, removed(*labels))
    assert fleet.send(PREFIX).decision.predicted_tokens == 1200


def test_a_slow_link_is_learned_from_first_tokens_and_tried_again_later():
    fleet = Fleet(["a", "b"])
    fleet.cordon("a")
    fleet.occupy("b", 1000).first_token(0.1).release()
    now = 1
    sources = []
    for start in range(8):
        tokens = [10**6 + start, *PREFIX]
        fleet.cache("a", tokens)
        sent = fleet.send(tokens, now=now)
        sources.append(sent.decision.transfer is not None)
        now += 5 if sources[-1] else 0.2
        sent.first_token(now).finish(sent.decision.predicted_tokens, now)
    assert sources == [True] * 4 + [False] * 4
    assert fleet.way(tokens, now=now + SAMPLE_LIFETIME_SECONDS) == ("b", "a")


def test_the_fitted_time_of_a_transfer_ignores_a_slow_handshake():
    speed = TransferSpeed()
    speed.learn(100, 9.0, 0)
    for tokens in 200, 1000, 3000, 8000, 20_000:
        speed.learn(tokens, 0.01 + tokens / 1e5, 0)
    assert speed.estimate(1) == pytest.approx((0.01, 1e-5))


def test_targets_whose_transfers_fail_in_a_row_are_paused_until_one_succeeds():
    fleet = Fleet(["p", "d"], "always")

    def fail(now):
        sent = fleet.send(PREFIX, now=now)
        fleet.router.transfer_failed(sent.id, now)
        sent.release()
        return sent.decision.transfer is not None

    assert [fail(now) for now in (0, 1, 2, 7, 16, 18)] == [True, True, False, True, False, True]
    fleet.send(PREFIX, now=100).finish(0, 100)
    assert [fail(now) for now in (101, 102, 103)] == [True, True, False]


@pytest.mark.parametrize(
    ("rule", "cached", "length", "is_remote"),
    [
        ("llm-d", 1985, 2000, False),
        ("llm-d", 1984, 2000, True),
        ("dynamo", 601, 2000, False),
        ("dynamo", 600, 2000, True),
        ("dynamo", 7000, 9048, True),
    ],
)
def test_the_thresholds_of_other_routers(rule, cached, length, is_remote):
    fleet = Fleet(["p", "d"], rule)
    fleet.cache("d", range(cached))
    assert fleet.way(range(length)) == ("d", "p" if is_remote else None)


def test_another_policy_still_chooses_the_worker():
    fleet = Fleet(["a", "b", "c"], policy="round-robin")
    fleet.cache("a", PREFIX)
    assert [fleet.way(PREFIX) for _ in range(3)] == [("a", None), ("b", "a"), ("c", "a")]


STEPS = st.sampled_from(["send", "hand off", "first token", "finish", "release", "fail", "cache"])


@given(
    st.lists(st.tuples(STEPS, st.integers(0, 5)), max_size=40), st.sampled_from(["auto", "always"])
)
def test_nothing_stays_reserved_whatever_the_order_of_events(steps, mode):
    names = ["p1", "p2", "d1", "d2"]
    fleet = Fleet(names, mode, mode, changes={"pulls": True, "is_source": True}, limit=3)
    router = fleet.router
    running = []
    for now, (step, number) in enumerate(steps):
        tokens = PREFIX[: 100 + 300 * number]
        if step == "cache":
            fleet.cache(names[number % 4], tokens)
            router.events_arrived(names[number % 4], now)
        elif step == "send":
            running += [sent for sent in [fleet.send(tokens, now=now)] if hasattr(sent, "id")]
        elif running:
            sent = running[number % len(running)]
            if step == "hand off" and sent.decision.prefill_target is not sent.decision.target:
                router.hand_off(sent.id, None, now)
            elif step == "first token":
                sent.first_token(now)
            elif step == "fail":
                router.transfer_failed(sent.id, now)
            elif step in ("finish", "release"):
                running.remove(sent)
                sent.finish(0, now) if step == "finish" else sent.release()
        assert all(fleet.load(name).requests <= 3 for name in names)
    for sent in running:
        sent.release()
    loads = [fleet.load(name) for name in names]
    assert {(one.requests, one.queued_cost, one.active_tokens) for one in loads} == {(0, 0, 0)}
