"""These tests cover the scheduler's budget, admission and preemption."""

import random

import pytest

from kvatlas import Media, Prompt
from kvatlas.cache import FullAttention, PrefixCache, RecurrentState, SlidingWindow
from kvatlas.scheduling.scheduler import Job, Scheduler
from tests.support.wire import scope


def make_scheduler(*prompts, pages=64, budget=32, running=8):
    """Return a scheduler, and the job that it has queued for each prompt."""
    scheduler = Scheduler(PrefixCache([FullAttention(4, pages)]), budget, running)
    jobs = [Job(prompt=Prompt(tokens, scope())) for tokens in prompts]
    for job in jobs:
        scheduler.add(job)
    return scheduler, jobs


def run_batch(scheduler):
    """Run a batch, and return its jobs and their token counts. Jobs past prefill sample a token."""
    batch = scheduler.schedule()
    for job, step in batch:
        job.lease.commit(step)
        if not job.lease.unplanned:
            job.lease.append(7)
    return [(job, step.end - step.start) for job, step in batch]


def test_decodes_and_chunks_of_prefill_share_the_budget():
    scheduler, [short, long] = make_scheduler(range(10), range(100, 170))
    assert run_batch(scheduler) == [(short, 10), (long, 22)]
    assert run_batch(scheduler) == [(short, 1), (long, 31)]


def test_no_more_jobs_run_than_allowed():
    scheduler, jobs = make_scheduler([1], [2], [3], running=2)
    assert [job for job, _ in run_batch(scheduler)] == jobs[:2]
    scheduler.remove(jobs[0])
    assert [job for job, _ in run_batch(scheduler)] == jobs[1:]


def test_the_newest_job_is_preempted_and_keeps_its_first_hit_count():
    scheduler, [old, new] = make_scheduler(range(8), range(100, 108), pages=4)
    run_batch(scheduler)
    assert run_batch(scheduler) == [(old, 1)]
    assert (scheduler.preemptions, new.lease.suspended) == (1, True)
    scheduler.remove(old)
    assert run_batch(scheduler) == [(new, 5)]
    assert new.cached_tokens == 0


def test_a_prompt_waits_for_a_prefill_that_it_can_reuse():
    scheduler, [first, second] = make_scheduler(range(20), [*range(17), 99], budget=100)
    assert run_batch(scheduler) == [(first, 20)]
    assert run_batch(scheduler) == [(first, 1), (second, 2)]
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
    scheduler = Scheduler(cache, rng.choice([1, 7, 64]), 8)
    for _ in range(12):
        scheduler.add(
            Job(prompt=Prompt([0] * rng.randint(0, 20) + [rng.randrange(3)] * 20, scope()))
        )
    for _ in range(2000):
        for job, _ in run_batch(scheduler):
            if job.lease.computed == cache.max_tokens:
                scheduler.remove(job)
    assert not scheduler.running
    assert not scheduler.waiting
    cache.check()


def test_equal_tokens_with_other_images_do_not_wait_for_each_other():
    scheduler, _ = make_scheduler(budget=100)
    for name in "ab":
        scheduler.add(Job(prompt=Prompt([0] * 20, scope(), [Media(name, 0, 20)])))
    assert len(run_batch(scheduler)) == 2


def test_a_load_leaves_the_last_token_and_a_prompt_must_fit():
    scheduler, _ = make_scheduler(pages=5)
    scheduler.add(Job(prompt=Prompt(range(20), scope()), loadable=99))
    assert [count for _ in range(2) for _, count in run_batch(scheduler)] == [19, 1]
    with pytest.raises(ValueError, match="from 1 to 20 tokens"):
        scheduler.add(Job(prompt=Prompt(range(21), scope())))
