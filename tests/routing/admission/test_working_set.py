"""New conversations wait for space in the cache, and follow-ups do not."""

from kvatlas.routing.admission.limits import Priority, TenantLimits
from tests.support.queueing import SECONDS, QueuedFleet

CACHE_TOKENS = 4000
PREFILL_SECONDS = 5


def run(fleet, prompt):
    """Send a prompt, and give it its first token after a prefill."""
    number = fleet.ask(prompt)
    fleet.sleep(PREFILL_SECONDS)
    fleet.start(number)
    return number


def full_fleet(names="a"):
    """Return a fleet whose caches are full of running conversations, with their ids and prompts."""
    fleet = QueuedFleet(names, cache_tokens=CACHE_TOKENS)
    prompts = [fleet.fresh(1600) for _ in range(2 * len(names))]
    return fleet, [run(fleet, prompt) for prompt in prompts], prompts


def test_a_new_conversation_waits_beside_a_free_worker_until_an_idle_one_has_faded():
    fleet, running, _ = full_fleet()
    new = fleet.ask(1600)
    fleet.end(running[0])
    fleet.sleep(PREFILL_SECONDS)
    assert fleet.waits(new)
    fleet.sleep(PREFILL_SECONDS + 1)
    assert new in fleet.sent


def test_a_follow_up_passes_new_conversations_and_resumes_on_its_worker():
    fleet, running, prompts = full_fleet("ab")
    new = fleet.ask(1600)
    for number, prompt in zip(running, prompts, strict=True):
        worker = fleet.worker_of(number)
        fleet.end(number)
        follow_up = fleet.ask(prompt + fleet.fresh(300))
        assert fleet.worker_of(follow_up) == worker
        fleet.start(follow_up)
    assert fleet.waits(new)


def test_a_new_conversation_goes_to_the_worker_that_has_space():
    fleet = QueuedFleet("ab", cache_tokens=CACHE_TOKENS)
    big = run(fleet, 3000)
    other = {"a": "b", "b": "a"}[fleet.worker_of(big)]
    for _ in range(5):
        fleet.start(fleet.ask(20, allowed_targets=frozenset(other)))
    assert fleet.worker_of(fleet.ask(1600)) == other


def test_a_shared_prefix_counts_once_and_does_not_make_a_follow_up():
    fleet = QueuedFleet(cache_tokens=CACHE_TOKENS)
    system = fleet.fresh(1600)
    fleet.cache("a", system)
    while (number := fleet.ask(system + fleet.fresh(100))) in fleet.sent:
        fleet.start(number)
        assert len(fleet.sent) < 100
    assert len(fleet.sent) == 18


def test_neither_a_long_conversation_nor_a_short_one_is_refused_for_lack_of_space():
    fleet, _, _ = full_fleet()
    waiting = [fleet.ask(3900), fleet.ask(300)]
    fleet.sleep(SECONDS)
    assert list(fleet.sent)[-2:] == waiting


def test_the_highest_priority_an_empty_worker_and_a_cache_of_unknown_size_hold_nothing_back():
    fleet, _, _ = full_fleet()
    assert fleet.ask(1600, TenantLimits("chat", priority=Priority.HIGH)) in fleet.sent
    empty = QueuedFleet(cache_tokens=CACHE_TOKENS)
    assert empty.ask(3900) in empty.sent
    unknown = QueuedFleet()
    assert all(run(unknown, 3900) in unknown.sent for _ in range(5))


def test_a_host_tier_adds_to_the_space():
    fleet, _, _ = full_fleet()
    new = fleet.ask(1600)
    offloaded = fleet.fresh(3200)
    fleet.cache("a", offloaded)
    fleet.report("a", running=2, waiting=0)
    assert fleet.waits(new)
    fleet.cache("a", offloaded, medium="CPU")
    fleet.report("a", running=2, waiting=0)
    assert new in fleet.sent


def test_follow_ups_go_first_only_while_the_cache_is_short():
    for cache_tokens, goes_first in (CACHE_TOKENS, True), (100 * CACHE_TOKENS, False):
        fleet = QueuedFleet(cache_tokens=cache_tokens, requests_per_target=1)
        prompt = fleet.fresh(1600)
        fleet.cache("a", prompt)
        running = fleet.ask()
        fleet.ask(1600)
        fleet.ask(1600)
        fleet.sleep(1)
        follow_up = fleet.ask(prompt + fleet.fresh(100))
        fleet.end(running)
        assert (follow_up in fleet.sent) == goes_first
