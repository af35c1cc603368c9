"""A round has a fixed number of polls, and the workers that need attention get theirs soon."""

from collections import Counter

import pytest

from kvatlas.fleet.schedule import POLLS_PER_ROUND, TURNS_PER_ROUND, PollSchedule


def schedule_of(size, needs_attention=lambda worker: False):
    schedule = PollSchedule(needs_attention)
    for worker in range(size):
        schedule.add(worker)
    return schedule


def polls_in(schedule, rounds):
    turns = (schedule.next_turn() for _ in range(rounds * TURNS_PER_ROUND))
    return Counter(worker for turn in turns for worker in turn)


@pytest.mark.parametrize("size", [1, 2, 7, 9, POLLS_PER_ROUND])
def test_a_small_fleet_is_polled_once_in_every_round(size):
    schedule = schedule_of(size, lambda worker: worker == 0)
    for _ in range(3):
        schedule.prefer(0)
        assert polls_in(schedule, 1) == Counter(range(size))


def test_a_large_fleet_is_polled_in_rotation_with_the_same_number_in_each_turn():
    schedule = schedule_of(4 * POLLS_PER_ROUND)
    assert polls_in(schedule, 4) == Counter(range(4 * POLLS_PER_ROUND))
    assert {len(schedule.next_turn()) for _ in range(20)} == {POLLS_PER_ROUND // TURNS_PER_ROUND}


def test_a_worker_of_a_large_fleet_that_needs_attention_is_polled_in_every_round():
    schedule = schedule_of(1024, lambda worker: worker in (3, 1000))
    for _ in range(20):
        polls = polls_in(schedule, 1)
        assert (polls[3], polls[1000], polls.total()) == (1, 1, POLLS_PER_ROUND)


def test_workers_that_need_attention_neither_add_polls_nor_starve_the_others():
    schedule = schedule_of(4 * POLLS_PER_ROUND, lambda worker: worker < 200)
    for _ in range(3):
        polls = polls_in(schedule, 8)
        assert (len(polls), polls.total()) == (4 * POLLS_PER_ROUND, 8 * POLLS_PER_ROUND)


def test_a_preferred_worker_is_polled_in_the_next_turn_unless_it_has_left():
    schedule = schedule_of(1024)
    schedule.prefer(900)
    schedule.prefer(901)
    schedule.remove(901)
    assert 900 in schedule.next_turn()
    assert 901 not in polls_in(schedule, 9)
