"""The default policy: the least delay, to this request and to the requests that it holds up.

    cost = backlog + (needed + missed x price) x crowd + 16 x requests

All work is measured by `prefill_cost`, so no clock or hardware sets a scale, and idle workers tie.

- `backlog` is the prefill that the worker has left at this moment.
- `needed` is this request's prefill on the warmest worker, and `missed` is how much more it is
  here.
- `price` is the price of computing something twice. Doing so uses up time and cache that other
  requests want, the more so the busier the fleet is. But a copy of a prefix that many requests
  share serves those that follow, so the price falls with their number, until the prefix has spread
  as far as its load needs. A long prefix needs more such requests, in proportion to its length.
- `crowd` counts who else is held up: the prefills that may share a batch with this request, and the
  answers in progress, relative to the fleet's mean. On a worker that is still computing a long
  prefix of this request, the prefills are mostly the same conversation's, and are left out.
- Each request in flight slows every step a little, which decides when there is almost no prefill.
"""

import numpy as np

from kvatlas.routing.ledger import Floats
from kvatlas.routing.policies.candidates import Candidates
from kvatlas.routing.prefill import prefill_cost

COST_PER_REQUEST = 16.0
_LONG_PREFIX = 8192


def least_delay(candidates: Candidates) -> Floats:
    return delay_with(candidates, candidates.effective_cached_tokens)


def delay_with(candidates: Candidates, cached: Floats) -> Floats:
    """Return the costs if the candidates had these hits, as they may after a pull."""
    load = candidates.load
    warmest = candidates.most_cached_tokens
    work: Floats | float = prefill_cost(warmest, candidates.prompt_tokens)
    if warmest > candidates.least_cached_tokens:
        work = work + prefill_cost(cached, warmest) * _recompute_price(candidates, warmest)
    elif cached is not candidates.effective_cached_tokens:
        work = work + prefill_cost(cached, warmest)
    if not candidates.total_requests:  # In an idle fleet, every other term is zero.
        return work + load.requests
    usual_requests = 1 + candidates.total_requests / len(cached)
    prefills = load.prefills
    if warmest > _LONG_PREFIX:
        prefills = prefills * (candidates.in_flight_tokens <= candidates.cached_tokens)
    crowd = 1.0 + prefills / 2.0 + load.requests / usual_requests
    return load.backlog(candidates.now) + work * crowd + COST_PER_REQUEST * load.requests


def _recompute_price(candidates: Candidates, warmest: float) -> float:
    """Return the price of a missed token. Some candidate must have fewer than `warmest`."""
    cached = candidates.effective_cached_tokens
    is_warm = cached == warmest
    warm = int(np.count_nonzero(is_warm))
    cold_and_prefilling = int(np.count_nonzero(candidates.load.prefills[~is_warm]))
    # Time is short only when the last idle workers go, so the scarcity stays near 1 until then.
    scarcity = 1 + (cold_and_prefilling / (len(cached) - warm)) ** 6
    sharers = candidates.sharers(int(warmest))
    if not sharers:
        return 2 * scarcity
    # A prefix that is still being computed spreads more slowly: n requests go to about √n workers.
    computing = int(np.count_nonzero(candidates.cached_tokens[is_warm] < warmest))
    demand = sharers / (warm * max(computing, 1)) * min(_LONG_PREFIX / warmest, 1.0)
    return 2 * scarcity / (1 + demand)
