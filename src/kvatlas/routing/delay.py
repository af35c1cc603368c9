"""Our rule: the least delay, to this request and to those that it holds up.

    cost = backlog + (needed + missed x price) x crowd + 16 x requests

All work is in the units of `effort`, so no clock or hardware sets a scale, and idle workers tie.

- `backlog` is the prefill that the worker has left at this moment.
- `needed` is this request's prefill on the warmest worker, and `missed` what it takes more here.
- `price` is that of computing something twice. It uses up time and cache that others want, the
  more so the busier the fleet. But a copy of a prefix that many requests share serves those that
  follow, so the price falls with their number, until it has spread as far as its load needs.
- `crowd` counts who else is held up: the prefills that may share a batch with it, and the answers
  in progress, relative to the fleet's mean.
- Each request in flight slows every step a little, which decides where there is next to no prefill.
"""

from collections.abc import Sequence

from kvatlas.routing.pace import effort
from kvatlas.routing.policy import Option

_PER_REQUEST = 16


def least_delay(options: Sequence[Option], now: float) -> list[float]:
    warmest = max(options, key=lambda option: option.known)
    price = _price(options, warmest)
    usual = 1 + sum([option.requests for option in options]) / len(options)
    costs = []
    for candidate, load, known, requests, _ in options:
        most = min(warmest.known, candidate.tokens)
        work = effort(most, candidate.tokens) + effort(known, most) * price
        crowd = 1 + len(load.prefilling) / 2 + requests / usual
        costs.append(load.backlog(now) + work * crowd + _PER_REQUEST * requests)
    return costs


def _price(options: Sequence[Option], warmest: Option) -> float:
    holders = computing = busy = 0
    for option in options:
        if option.known == warmest.known:
            holders += 1
            computing += option.known > option.candidate.cached
        elif option.load.prefilling:
            busy += 1
    if holders == len(options):
        return 1.0
    # Time is short only when the last idle workers go, so this stays near 1 until then.
    scarcity = 1 + (busy / (len(options) - holders)) ** 6
    # A prefix that is still being computed spreads more slowly: n requests to about √n workers.
    demand = warmest.hints.sharers(warmest.known) / (holders * max(computing, 1))
    return 2 * scarcity / (1 + demand)
