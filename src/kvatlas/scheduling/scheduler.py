"""Which sequences take a step next.

Sequences are served in the order of their arrival. One that lacks pages takes them from the
youngest, so the oldest always gets on, provided that it is within the cache's `max_tokens`.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from kvatlas._native import equal_tokens
from kvatlas.cache import Lease, PrefixCache, Step
from kvatlas.scope import Prompt


@dataclass(eq=False, kw_only=True)
class Job:
    prompt: Prompt
    reuse: bool = True
    publish: bool = True
    loadable: int = 0
    """So many leading tokens can be loaded from outside."""
    cached_tokens: int | None = field(default=None, init=False)
    """The hit in this cache, once it has been admitted."""
    lease: Lease | None = field(default=None, init=False)


_J = TypeVar("_J", bound=Job)


class Scheduler(Generic[_J]):
    def __init__(self, cache: PrefixCache, budget: int, max_running: int) -> None:
        self.running: list[_J] = []
        self.waiting: deque[_J] = deque()
        self.preemptions = 0
        self._cache, self._budget, self._max_running = cache, budget, max_running

    def add(self, job: _J) -> None:
        """Its owner must end it before it generates its way past the cache's `max_tokens`."""
        if not 0 < len(job.prompt) <= (most := self._cache.max_tokens):
            raise ValueError(f"a prompt must have from 1 to {most} tokens, not {len(job.prompt)}")
        self.waiting.append(job)

    def remove(self, job: _J) -> None:
        """Not while the engine runs a step of it."""
        (self.running if job in self.running else self.waiting).remove(job)
        if job.lease is not None:
            job.lease.close()

    def schedule(self, riders: int = 0) -> list[tuple[_J, Step]]:
        """The next batch. Commit its steps, and append what they sample, before the next call.

        `riders` are sequences that the owner steps by itself. Each takes a place and a token.
        """
        batch: list[tuple[_J, Step]] = []
        left, preemptions = self._budget - riders, self.preemptions
        while left > 0 and (len(batch) < len(self.running) or self._admit(preemptions, riders)):
            job = self.running[len(batch)]
            if (step := self._plan(job, left)) is None:
                if not self._make_room():
                    break
                continue
            assert job.lease is not None
            if job.cached_tokens is None:
                job.cached_tokens = job.lease.cached_tokens
            batch.append((job, step))
            left -= 0 if step.load else step.end - step.start
        return batch

    def _plan(self, job: _J, budget: int) -> Step | None:
        lease = job.lease
        assert lease is not None
        end = min(job.loadable, len(job.prompt) - 1)  # the last token is computed, for its logits
        loaded = lease.plan_load(end) if lease.computed < end else None
        return loaded or lease.plan(budget)

    def _admit(self, preemptions: int, riders: int) -> bool:
        """Nobody is admitted to a batch for which someone has had to leave."""
        full = len(self.running) + riders >= self._max_running or self.preemptions > preemptions
        if full or not self.waiting:
            return False
        job = self.waiting[0]
        if job.lease is None:
            if self._is_being_computed(job):
                return False
            job.lease = self._cache.open(job.prompt, reuse=job.reuse)
            if job.lease is not None and not job.publish:
                job.lease.stop_committing()
        if job.lease is None or not job.lease.resume():
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _make_room(self) -> bool:
        """Send the youngest back to wait. False if it had not begun, which frees nothing."""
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

    def _is_being_computed(self, job: _J) -> bool:
        """Whether a prefill in progress will give it a longer hit, which is worth the wait."""
        prompt, unit = job.prompt, self._cache.match_unit
        for other in self.running if job.reuse else ():
            assert other.lease is not None
            count = min(len(prompt) - 1, len(other.prompt))
            alike = other.prompt.scope == prompt.scope and other.prompt.media == prompt.media
            if alike and other.publish and other.lease.computed < count:
                shared = equal_tokens(bytes(prompt), 0, bytes(other.prompt), 0, count)
                if shared - shared % unit > other.lease.computed:
                    return True
        return False
