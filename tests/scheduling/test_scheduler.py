import random

import pytest

from kvatlas import Media, Prompt
from kvatlas.cache import FullAttention, PrefixCache, RecurrentState, SlidingWindow
from kvatlas.scheduling.scheduler import Job, Scheduler
from tests.support.wire import scope


def scheduler(*prompts, pages=64, budget=32, running=8):
    made = Scheduler(PrefixCache([FullAttention(4, pages)]), budget, running)
    jobs = [Job(prompt=Prompt(tokens, scope())) for tokens in prompts]
    for job in jobs:
        made.add(job)
    return made, jobs


def turn(made):
    """Runs a batch, in which each job that has caught up samples a token."""
    batch = made.schedule()
    for job, step in batch:
        job.lease.commit(step)
        if not job.lease.unplanned:
            job.lease.append(7)
    return [(job, step.end - step.start) for job, step in batch]


def test_decodes_and_chunks_of_prefill_share_the_budget():
    made, [short, long] = scheduler(range(10), range(100, 170))
    assert turn(made) == [(short, 10), (long, 22)]
    assert turn(made) == [(short, 1), (long, 31)]


def test_no_more_run_than_allowed():
    made, jobs = scheduler([1], [2], [3], running=2)
    assert [job for job, _ in turn(made)] == jobs[:2]
    made.remove(jobs[0])
    assert [job for job, _ in turn(made)] == jobs[1:]


def test_the_youngest_gives_way_and_keeps_its_first_hit_count():
    made, [old, young] = scheduler(range(8), range(100, 108), pages=4)
    turn(made)
    assert turn(made) == [(old, 1)]
    assert (made.preemptions, young.lease.suspended) == (1, True)
    made.remove(old)
    assert turn(made) == [(young, 5)]
    assert young.cached_tokens == 0


def test_a_prompt_waits_for_a_prefill_that_it_can_reuse():
    made, [first, second] = scheduler(range(20), [*range(17), 99], budget=100)
    assert turn(made) == [(first, 20)]
    assert turn(made) == [(first, 1), (second, 2)]
    assert second.cached_tokens == 16


@pytest.mark.parametrize("seed", range(30))
def test_every_job_finishes_however_tight_the_cache(seed):
    rng = random.Random(seed)
    groups = [
        FullAttention(8, 8),
        SlidingWindow(6, 4, rng.randint(3, 8)),
        RecurrentState(rng.randint(1, 5)),
    ]
    cache = PrefixCache(groups, 2)
    made = Scheduler(cache, rng.choice([1, 7, 64]), 8)
    for _ in range(12):
        made.add(Job(prompt=Prompt([0] * rng.randint(0, 20) + [rng.randrange(3)] * 20, scope())))
    for _ in range(2000):
        for job, _ in turn(made):
            if job.lease.computed == cache.max_tokens:
                made.remove(job)
    assert not made.running
    assert not made.waiting
    cache.check()


def test_equal_tokens_with_other_images_do_not_wait_for_each_other():
    made, _ = scheduler(budget=100)
    for name in "ab":
        made.add(Job(prompt=Prompt([0] * 20, scope(), [Media(name, 0, 20)])))
    assert len(turn(made)) == 2


def test_a_load_leaves_the_last_token_and_a_prompt_must_fit():
    made, _ = scheduler(pages=5)
    made.add(Job(prompt=Prompt(range(20), scope()), loadable=99))
    assert [count for _ in range(2) for _, count in turn(made)] == [19, 1]
    with pytest.raises(ValueError, match="from 1 to 20 tokens"):
        made.add(Job(prompt=Prompt(range(21), scope())))
