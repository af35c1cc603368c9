"""The LMetric rule (arXiv 2603.15202), which needs no tuning. The lowest cost wins:

    (tokens queued for prefill + this request's uncached tokens) x (requests in flight + 1)

To that we add one term. On its own the rule gives each request of a burst to the next idle worker,
and all of them compute the prefix that the burst shares. So tokens that other workers are already
computing count once more for each such worker. A burst of n requests then spreads over about the
square root of n workers, and other traffic is not affected.
"""

from collections.abc import Sequence

from kvatlas.routing.policy import Option


class LMetric:
    def costs(self, options: Sequence[Option], now: float) -> list[float]:
        computing = [(c.cached, known) for c, _, known in options if known > c.cached]
        costs: list[float] = []
        for candidate, load, known in options:
            repeated = sum(max(0, end - max(start, known)) for start, end in computing)
            work = load.queued_tokens + candidate.tokens - known + repeated
            costs.append(work * (load.requests + load.foreign + 1))
        return costs
