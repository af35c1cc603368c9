"""Requests for a router, with no gateway around it."""

from kvatlas import Prompt
from kvatlas.routing.policy import Candidate
from tests.support.wire import PLAIN

PREFIX = list(range(2000))


def decide(router, workers, tokens, cached=(), owner=PLAIN, now=0):
    prompt, cached = Prompt(tokens, owner), dict(cached)
    return router.route([Candidate(w, len(tokens), cached.get(w, 0), prompt) for w in workers], now)


def send(*args, **options):
    return decide(*args, **options).booking


def occupy(router, worker, tokens, now=0):
    """With a request whose prompt is not known."""
    return router.route([Candidate(worker, tokens, 0, None)], now).booking


def decoding(router, worker, count):
    for _ in range(count):
        occupy(router, worker, 0).prefilled(0)
