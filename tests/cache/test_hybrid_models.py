"""These are worked cases for hybrid models. The figures for vLLM are from version 0.33."""

import pytest

from kvatlas import Prompt
from kvatlas.cache import FullAttention, PrefixCache, RecurrentState, SlidingWindow, Tier
from tests.support.device import Device, serve
from tests.support.wire import scope


def prompt(length, shared=None, own=0):
    """Return a prompt that starts with `shared` common tokens. `own` chooses the other tokens."""
    shared = length if shared is None else shared
    return Prompt([*range(shared), *[100_000 + own] * (length - shared)], scope())


def hybrid(block, unit, slots=32, **options):
    """Return a device whose cache has a full attention group and a recurrent group."""
    groups = [FullAttention(block, pages=64), RecurrentState(slots, **options)]
    return Device(PrefixCache(groups, unit))


@pytest.mark.parametrize(
    ("block", "unit", "length", "load", "budget", "ends", "vllm", "resend"),
    [
        (1536, 128, 25297, 24960, 8192, [25216, 25297], 25216, 25216),
        (1536, 128, 30000, 24960, 8192, [29952, 30000], 29952, 29952),
        (1536, 128, 25297, None, 8192, [8192, 16384, 24576, 25216, 25297], 25216, 25216),
        (1536, 1536, 25297, None, 8192, [8192, 16384, 24576, 25297], 24576, 24576),
        (1536, 128, 4000, None, 1024, [1024, 2048, 3072, 3968, 4000], 3968, 3968),
        (1600, 1600, 2002, None, 364, [364, 728, 1092, 1456, 1600, 1964, 2002], 1600, 1600),
        (16, 16, 32, None, 64, [16, 32], 16, 16),
    ],
)
def test_a_resend_hits_at_least_what_vllm_does(
    block, unit, length, load, budget, ends, vllm, resend
):
    device = hybrid(block, unit)
    assert serve(device, prompt(length), budget, load=load) == (0, ends)
    assert serve(device, prompt(length))[0] == resend >= vllm


def test_a_local_hit_within_a_block_adds_the_next_state():
    device = hybrid(1536, 128)
    serve(device, prompt(24961))
    assert serve(device, prompt(25297)) == (24960, [25216, 25297])
    assert device.cache.probe(prompt(25297)) == 25216
    assert device.cache.probe(prompt(25000)) == 24960


def test_a_load_continues_a_local_hit_within_the_same_block():
    device = hybrid(1536, 128)
    serve(device, prompt(24705))
    assert serve(device, prompt(25297), load=24960) == (24704, [25216, 25297])
    assert serve(device, prompt(25000))[0] == 24960


@pytest.mark.parametrize(("length", "shared", "hit"), [(7000, 5000, 4992), (2000, 1400, 1280)])
def test_the_second_request_saves_the_branch_point_and_the_third_hits_it(length, shared, hit):
    device = hybrid(1536, 128)
    served = [serve(device, prompt(length, shared, own)) for own in range(3)]
    assert [cached for cached, _ in served] == [0, 0, hit]
    assert served[1][1][0] == hit


def test_a_branch_point_is_seen_although_the_first_request_was_not_done_at_the_opening():
    device = hybrid(16, 16)
    second = device.cache.open(prompt(100, 40, own=1))
    serve(device, prompt(100, 40))
    assert second.plan(8192).end == 32


def test_generated_tokens_are_reused_and_take_one_slot():
    device = hybrid(16, 16)
    serve(device, prompt(40), generate=range(40, 70))
    assert device.cache.usage()[1].cached == 2
    assert device.cache.probe(prompt(40)) == 32
    assert serve(device, prompt(90))[0] == 64


def test_an_engine_that_saves_within_steps_needs_no_stops():
    device = hybrid(1536, 128, saves_within_steps=True)
    served = [serve(device, prompt(7000, 5000, own)) for own in (0, 1, 2, 0)]
    assert served == [(0, [7000]), (0, [7000]), (4992, [7000]), (6912, [7000])]


def test_a_fork_hits_in_pages_that_have_left_the_window():
    device = Device(PrefixCache([FullAttention(16, 64), SlidingWindow(33, 16, 64)]))
    serve(device, prompt(100))
    assert serve(device, prompt(100, 70))[0] == 64


def test_pages_that_left_a_window_are_evicted_before_an_older_prompts_last_window():
    device = Device(PrefixCache([FullAttention(16, 256), SlidingWindow(33, 16, 10)]))
    serve(device, prompt(100), budget=16)
    serve(device, prompt(1000, 0), budget=16)
    assert device.cache.probe(prompt(100)) == 96
    assert device.cache.probe(prompt(1000, 0)) == 992


def test_a_window_runs_a_prompt_far_larger_than_its_pool():
    device = Device(PrefixCache([SlidingWindow(33, 16, pages=4, sinks=4)]))
    assert device.cache.max_tokens > 1000
    assert serve(device, prompt(1000))[1][-1] == 1000


def test_a_hit_is_a_fixed_point_and_not_a_minimum():
    """Attention has everything, states are at 32, 64 and 96, and window blocks 3 and 6 are gone."""
    groups = [FullAttention(16, 64), SlidingWindow(33, 16, 64), RecurrentState(32)]
    device = Device(PrefixCache(groups))
    for length in (33, 65, 100):
        serve(device, prompt(length))
    assert device.cache.probe(prompt(100)) == 96
    state = device.cache._state
    [root] = state.tree.roots.values()
    for page in root.pages[1][[2, 5]].tolist():
        state.groups[1].discard(page)
    # The window alone could resume at 80.
    assert serve(device, prompt(100))[0] == 32


def test_a_hit_within_a_block_copies_the_page_and_leaves_the_original():
    device = Device(PrefixCache([FullAttention(16, 8)], 4))
    serve(device, prompt(40))
    with device.cache.open(prompt(30, 26)) as lease:
        step = lease.plan(64)
        [copy] = step.copies
        assert (lease.cached_tokens, copy.source_tier) == (24, Tier.DEVICE)
        assert copy.targets.tolist() == step.pages[0][1:].tolist() != copy.sources.tolist()
    assert serve(device, prompt(41))[0] == 40


def test_a_pool_with_no_page_for_the_copy_still_serves_the_hit():
    device = Device(PrefixCache([FullAttention(16, 2), RecurrentState(2)], 4))
    serve(device, prompt(22))
    assert serve(device, prompt(32))[0] == 20


def test_generation_keeps_another_requests_state_and_a_hit_brings_it_to_the_device():
    device = hybrid(16, 16, slots=4, host_slots=32)
    serve(device, prompt(70))
    for own in range(5):
        serve(device, prompt(40, 0, own))
    serve(device, prompt(40), generate=range(40, 100))
    assert device.cache.probe(prompt(70)) == 64
    for own in range(5, 10):
        serve(device, prompt(40, 0, own))
    assert serve(device, prompt(70))[0] == 64
    with device.cache.open(prompt(70)) as lease:
        assert {copy.source_tier for copy in lease.plan(64).copies} == {Tier.DEVICE}


def test_a_large_step_does_not_flush_a_windows_pool():
    device = Device(PrefixCache([FullAttention(16, 2000), SlidingWindow(33, 16, 64)]))
    assert [serve(device, prompt(2000, 300, own))[0] for own in range(4)][2:] == [288, 288]


def test_a_lease_that_takes_no_step_leaves_its_hit_even_in_the_last_slot():
    device = hybrid(16, 16, slots=2)
    serve(device, prompt(100))
    with device.cache.open(prompt(5, 0)):
        device.cache.open(prompt(100)).close()
        assert serve(device, prompt(100))[0] == 96


def test_states_are_evicted_with_the_pages_that_they_need_whatever_their_priority():
    device = Device(PrefixCache([FullAttention(16, 8), RecurrentState(8)]))
    serve(device, prompt(100), priority=100)
    serve(device, prompt(128, 0))
    # Only the second prompt's states are left, at 112 and 128.
    assert device.cache.usage()[1].cached == 2


def test_several_expected_tokens_in_a_step_still_save_the_boundary():
    cache = hybrid(16, 16).cache
    with cache.open(prompt(21)) as lease:
        for first in range(21, 101, 4):
            lease.expect(4)
            while lease.unplanned:
                lease.commit(lease.plan(64))
            lease.append(range(first, first + 4))
    assert cache.probe(prompt(110)) == 96


def test_a_hit_within_a_block_is_found_among_many_forks():
    device = Device(PrefixCache([FullAttention(16, 400)], 4))
    serve(device, prompt(400))
    for shared in range(4, 400, 4):
        serve(device, prompt(shared + 5, shared))
    state = device.cache._state
    [root] = state.tree.roots.values()
    state.groups[0].discard(int(root.pages[0][-1]))
    assert serve(device, prompt(400))[0] == 396
