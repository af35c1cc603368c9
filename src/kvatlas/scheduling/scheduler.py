"""The scheduler chooses which sequences take a step in the next batch.

Sequences are served in the order of their arrival. When a sequence lacks pages, the newest running
sequence is preempted. So the oldest sequence always makes progress, provided that it is within the
cache's `max_tokens`.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from kvatlas._native import equal_tokens
from kvatlas.cache import Lease, PrefixCache, Step
from kvatlas.scope import Prompt


@dataclass(eq=False, kw_only=True)
class Job:
    """A job is one sequence to be scheduled. An engine adds its own fields in a subclass."""

    prompt: Prompt
    reuse: bool = True
    """If this is false, the job ignores what is cached and computes its whole prompt."""
    publish: bool = True
    """If this is false, the job adds nothing to the cache."""
    loadable: int = 0
    """The engine can load this many leading tokens from outside instead of computing them."""
    stop_at: int = 0
    """No step runs past this position, so that the engine can copy out the state there."""
    cached_tokens: int | None = field(default=None, init=False)
    """This is the job's hit in this cache. It is None until the job's first step is planned."""
    lease: Lease | None = field(default=None, init=False)


_JobT = TypeVar("_JobT", bound=Job)


class Scheduler(Generic[_JobT]):
    """The scheduler makes batches that compute at most `budget` tokens for `max_running` jobs."""

    def __init__(self, cache: PrefixCache, budget: int, max_running: int) -> None:
        self.running: list[_JobT] = []
        self.waiting: deque[_JobT] = deque()
        self.preemptions = 0
        self._cache = cache
        self._budget = budget
        self._max_running = max_running

    def add(self, job: _JobT) -> None:
        """Queue a job. The caller must remove it before it grows past the cache's `max_tokens`."""
        max_tokens = self._cache.max_tokens
        if not 0 < len(job.prompt) <= max_tokens:
            raise ValueError(
                f"a prompt must have from 1 to {max_tokens} tokens, not {len(job.prompt)}"
            )
        self.waiting.append(job)

    def remove(self, job: _JobT) -> None:
        """Remove a job and close its lease. The engine must not be running a step of that job."""
        if job in self.running:
            self.running.remove(job)
        else:
            self.waiting.remove(job)
        if job.lease is not None:
            job.lease.close()

    def schedule(self, external_decodes: int = 0) -> list[tuple[_JobT, Step]]:
        """Plan and return the next batch.

        The caller must commit the batch's steps, and append the tokens that they sample, before the
        next call. `external_decodes` counts sequences that the caller decodes without the
        scheduler. Each of those counts against `max_running` and takes one token of the budget.
        """
        batch: list[tuple[_JobT, Step]] = []
        budget = self._budget - external_decodes
        preemptions_before = self.preemptions
        while budget > 0:
            if len(batch) == len(self.running):
                # No job is admitted to a batch for which another job had to be preempted.
                if self.preemptions > preemptions_before:
                    break
                if not self._admit_next(external_decodes):
                    break
            job = self.running[len(batch)]
            step = self._plan(job, budget)
            if step is None:
                if not self._preempt_newest():
                    break
                continue
            assert job.lease is not None
            if job.cached_tokens is None:
                job.cached_tokens = job.lease.cached_tokens
            batch.append((job, step))
            if not step.load:
                budget -= step.end - step.start
        return batch

    def _plan(self, job: _JobT, budget: int) -> Step | None:
        """Plan a load if the job has tokens to load, or else a computed step."""
        lease = job.lease
        assert lease is not None
        # The last token is always computed, because the engine needs its logits.
        load_end = min(job.loadable, len(job.prompt) - 1)
        if lease.computed < load_end:
            return lease.plan_load(load_end)
        if lease.computed < job.stop_at:
            budget = min(budget, job.stop_at - lease.computed)
        return lease.plan(budget)

    def _admit_next(self, external_decodes: int) -> bool:
        """Start or resume the first waiting job if possible, and return whether it now runs."""
        if not self.waiting or len(self.running) + external_decodes >= self._max_running:
            return False
        job = self.waiting[0]
        if job.lease is None:
            if self._should_wait_for_prefill(job):
                return False
            job.lease = self._cache.open(job.prompt, reuse=job.reuse)
            if job.lease is not None and not job.publish:
                job.lease.stop_committing()
        if job.lease is None or not job.lease.resume():
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _preempt_newest(self) -> bool:
        """Move the newest running job to the front of the queue, and return whether that made room.

        A job that has not had a step frees nothing, and is not counted as preempted.
        """
        job = self.running.pop()
        self.waiting.appendleft(job)
        assert job.lease is not None
        if job.cached_tokens is None:
            job.lease.close()
            job.lease = None
            return False
        job.lease.suspend()
        self.preemptions += 1
        return True

    def _should_wait_for_prefill(self, job: _JobT) -> bool:
        """Return whether a running job has yet to compute a prefix that this job could then hit."""
        if not job.reuse:
            return False
        prompt = job.prompt
        unit = self._cache.match_unit
        for other in self.running:
            assert other.lease is not None
            limit = min(len(prompt) - 1, len(other.prompt))
            can_share = other.prompt.scope == prompt.scope and other.prompt.media == prompt.media
            if can_share and other.publish and other.lease.computed < limit:
                shared = equal_tokens(bytes(prompt), 0, bytes(other.prompt), 0, limit)
                if shared - shared % unit > other.lease.computed:
                    return True
        return False
