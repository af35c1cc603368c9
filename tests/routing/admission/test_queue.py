"""When requests wait, and in which order they go on."""

from collections import Counter

import pytest
from msgspec.structs import replace

from kvatlas.routing.admission.limits import Priority, TenantLimits
from kvatlas.routing.admission.room import (
    IDLE_WINDOW,
    LEAST_WINDOW,
    REPORT_SECONDS,
    RESERVED_WINDOW,
)
from kvatlas.routing.types import NO_WORKER, Abilities, TokenizedRequest
from tests.support.queueing import SECONDS, QueuedFleet

HIGH = TenantLimits("chat", priority=Priority.HIGH)
LOW = TenantLimits("batch", priority=Priority.LOW)


def fill(fleet, **options):
    """Send requests until one waits. Return the ids of the others, and take that one back."""
    numbers = []
    while not fleet.waits(number := fleet.ask(**options)):
        numbers.append(number)
        assert len(numbers) < 200
    fleet.leave(number)
    return numbers


def serve(fleet, turns, output_tokens=lambda tenant: 1, tokens=lambda tenant: 40):
    """End so many requests, each of which its tenant replaces. Return their tenants in order."""
    tenants = []
    for _ in range(turns):
        number = next(iter(fleet.sent))
        tenants.append(tenant := fleet.requests[number][1])
        fleet.end(number, output_tokens(tenant))
        fleet.ask(tokens(tenant), tenant)
    return tenants


def test_any_number_of_requests_may_run_as_long_as_they_start():
    fleet = QueuedFleet()
    for _ in range(100):
        fleet.start(fleet.ask())
    assert len(fleet.sent) == 100


def test_a_request_waits_until_any_worker_has_room_and_gets_its_worker_only_then():
    fleet = QueuedFleet("ab")
    pending = fill(fleet)
    assert len(pending) == 2 * IDLE_WINDOW
    prompt = fleet.fresh(400)
    waiting = fleet.ask(prompt)
    fleet.cache("b", prompt)
    fleet.start(pending[0])
    assert (fleet.worker_of(waiting), fleet.sent[waiting].predicted_tokens) == ("b", 399 // 16 * 16)


def test_the_window_narrows_when_the_engine_queues_and_widens_when_it_keeps_up():
    fleet = QueuedFleet()
    fleet.report("a", running=0, waiting=5)
    first, _ = fill(fleet)
    fleet.start(first)
    assert len(fill(fleet)) == 1
    fleet.report("a", running=1, waiting=0)
    for number in fill(fleet):
        fleet.start(number)
    assert len(fill(fleet)) > IDLE_WINDOW - LEAST_WINDOW


def test_requests_that_show_no_start_are_limited_by_what_the_engine_says_it_runs():
    fleet = QueuedFleet()
    slots = 30
    fleet.report("a", 0, 0)
    for _ in range(100):
        fleet.ask(8, stream=False)
    for _ in range(6):
        sent = len(fleet.sent)
        assert sent > slots or [*fleet.queue.targets_to_ask()] == ["a"]
        fleet.report("a", min(sent, slots), max(sent - slots, 0))
    assert [*fleet.queue.targets_to_ask()] == []
    while len(fleet.sent) > slots + LEAST_WINDOW:
        fleet.end(next(iter(fleet.sent)))
    fleet.end(next(iter(fleet.sent)))
    assert len(fleet.sent) == slots + LEAST_WINDOW


def test_gauges_that_stand_still_or_count_others_requests_do_not_widen_the_window():
    fleet = QueuedFleet()
    for _ in range(50):
        fleet.ask()
    for running, waiting in [(0, 0)] * 5 + [(500, 100)] * 5:
        fleet.report("a", running, waiting)
    assert len(fleet.sent) == IDLE_WINDOW


def test_stale_metrics_never_stop_traffic():
    fleet = QueuedFleet(requests_per_target=50)
    fleet.router.report_load("a", 1000, 0)
    fleet.report("a", running=500, waiting=500)
    for _ in range(20):
        fleet.ask(8, stream=False)
    assert len(fleet.sent) == LEAST_WINDOW
    fleet.sleep(REPORT_SECONDS + 2)
    assert len(fleet.sent) == 20


def test_events_start_only_a_request_whose_prompt_was_not_cached_before():
    fleet = QueuedFleet()
    fleet.report("a", 0, 1)
    cached, new = fleet.fresh(100), fleet.fresh(100)
    fleet.cache("a", cached)
    *_, waiting = [fleet.ask(prompt, stream=False) for prompt in (cached, new, 100)]
    fleet.router.events_arrived("a", 0)
    fleet.dispatch()
    assert fleet.waits(waiting)
    fleet.cache("a", new)
    fleet.router.events_arrived("a", 0)
    fleet.dispatch()
    assert not fleet.waits(waiting)


def test_the_highest_priority_has_a_reserve_in_each_window_and_in_each_limit():
    fleet = QueuedFleet()
    fill(fleet)
    assert len(fill(fleet, tenant=HIGH)) == RESERVED_WINDOW
    fleet = QueuedFleet(requests_per_target=20, requests=40)
    for _ in range(50):
        if (number := fleet.ask()) in fleet.sent:
            fleet.start(number)
    assert (len(fleet.sent), len(fleet.admission)) == (18, 38)
    assert [fleet.ask(tenant=HIGH) in fleet.sent for _ in range(3)] == [True, True, False]


def test_priorities_go_in_order_and_each_in_its_order_of_arrival():
    fleet = QueuedFleet(requests_per_target=1)
    fleet.ask()
    tenants = [LOW, TenantLimits("web"), HIGH] * 2
    low, normal, high, low2, normal2, high2 = [fleet.ask(tenant=one) for one in tenants]
    order = []
    while fleet.queue.waiting:
        fleet.end(*fleet.sent)
        order += fleet.sent
    assert order == [high, high2, normal, normal2, low, low2]


@pytest.mark.parametrize("costly", ["prompt", "output"])
def test_tenants_share_tokens_by_weight_whatever_the_size_and_number_of_their_requests(costly):
    fleet = QueuedFleet()
    light, heavy = TenantLimits("light"), TenantLimits("heavy", weight=3)
    prompt = {light: 400 if costly == "prompt" else 40, heavy: 40}.get
    output = {light: 370 if costly == "output" else 10, heavy: 10}.get
    for tenant in [light] * 60 + [heavy] * 10:
        fleet.ask(prompt(tenant), tenant)
    serve(fleet, 100, output, prompt)
    turns = Counter(serve(fleet, 1000, output, prompt))
    assert 50 * turns[heavy] / (410 * turns[light]) == pytest.approx(3, rel=0.1)


def test_cached_tokens_cost_no_share():
    fleet = QueuedFleet(requests_per_target=1)
    warm, cold = TenantLimits("warm"), TenantLimits("cold")
    prefix = fleet.fresh(800)
    fleet.cache("a", prefix)

    def prompt(tenant):
        return prefix + fleet.fresh(40) if tenant is warm else 40

    for tenant in [warm, cold] * 3:
        fleet.ask(prompt(tenant), tenant)
    turns = Counter(serve(fleet, 100, tokens=prompt))
    assert abs(turns[warm] - turns[cold]) <= 4


def test_a_newcomer_goes_next_but_gets_no_credit_for_its_absence():
    fleet = QueuedFleet(requests_per_target=1)
    old, new = TenantLimits("old"), TenantLimits("new")
    for _ in range(20):
        fleet.ask(tenant=old)
    serve(fleet, 100)
    for _ in range(20):
        fleet.ask(tenant=new)
    assert 4 <= serve(fleet, 12).count(new) <= 6


def test_members_split_their_tenants_share_and_cannot_add_to_it():
    fleet = QueuedFleet(requests_per_target=1)
    members = [TenantLimits("proxy", member=name) for name in "xyz"]
    other = TenantLimits("other")
    for tenant in [members[0]] * 20 + [*members, other] * 3:
        fleet.ask(tenant=tenant)
    turns = Counter(serve(fleet, 300))
    assert [turns[one] for one in (other, *members)] == pytest.approx([150, 50, 50, 50], abs=3)


def test_a_low_priority_ages_into_a_small_share_under_a_flood_of_the_highest():
    fleet = QueuedFleet()
    for _ in range(8):
        fleet.ask(tenant=HIGH)
    for _ in range(20):
        fleet.ask(tenant=LOW)
    assert LOW not in serve(fleet, 40)
    for _ in range(6):
        fleet.sleep(SECONDS / 10)
        serve(fleet, 8)
    assert 8 <= serve(fleet, 80).count(LOW) <= 11


def test_a_request_is_refused_exactly_at_its_deadline():
    fleet = QueuedFleet(requests_per_target=1)
    fleet.ask()
    number = fleet.ask()
    fleet.sleep(SECONDS - 0.001)
    assert fleet.waits(number)
    fleet.sleep(0.001)
    assert fleet.rejected[number].kind == "timed_out"


def test_a_request_for_a_full_worker_holds_up_no_request_for_another():
    fleet = QueuedFleet("ab", requests_per_target=1)
    only_a = {"allowed_targets": frozenset("a")}
    fleet.ask(**only_a)
    stuck = fleet.ask(tenant=HIGH, **only_a)
    assert fleet.worker_of(fleet.ask(tenant=LOW)) == "b"
    assert fleet.waits(stuck)


def test_waiting_requests_follow_the_fleet():
    fleet = QueuedFleet("ab", requests_per_target=1)
    b = fleet.targets["b"]
    fleet.set_target(replace(b, pools=frozenset()))
    _, second, third = fleet.ask(), fleet.ask(), fleet.ask()
    fleet.set_target(b)
    fleet.dispatch()
    assert fleet.worker_of(second) == "b"
    fleet.router.set_targets([])
    fleet.dispatch()
    assert fleet.rejected[third] is NO_WORKER


def test_with_handoffs_both_a_prefiller_and_a_decoder_must_have_room():
    fleet = QueuedFleet("pd")
    fleet.set_target(
        replace(fleet.targets["p"], abilities=Abilities(generates=False, hands_off=True))
    )
    decoder = Abilities(serves_alone=False, takes_handoffs=True)
    fleet.set_target(replace(fleet.targets["d"], abilities=decoder))
    first_legs = fill(fleet)
    assert len(first_legs) == IDLE_WINDOW
    for number in first_legs:
        fleet.router.hand_off(number, None, 0)
    assert fill(fleet) == []
    fleet.start(first_legs[0])
    assert len(fill(fleet)) == IDLE_WINDOW


def test_a_request_that_computes_nothing_does_not_wait():
    fleet = QueuedFleet(requests_per_target=1)
    fleet.ask()
    fleet.ask()
    fleet.admission.offer(-1, LOW, 0)
    request = replace(
        fleet.queue.waiting.oldest().request, id=-1, variants=[TokenizedRequest("m", 0)]
    )
    assert fleet.admission.route(request, 0).target.name == "a"
