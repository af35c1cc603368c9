"""Requests from a Mooncake trace, or generated ones of the same form."""

import itertools
import random
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

VOCABULARY = 128_256
SEGMENT_TOKENS = 512
"""Tokens per id in a trace."""


class Request(NamedTuple):
    length: int
    ids: list[int]

    def tokens(self) -> np.ndarray:
        return np.concatenate([_segment(number) for number in self.ids])[: self.length]


@lru_cache(maxsize=1 << 16)
def _segment(number: int) -> np.ndarray:
    return np.random.default_rng(number).integers(VOCABULARY, size=SEGMENT_TOKENS, dtype=np.uint32)


def read_trace(path: Path, count: int | None) -> list[Request]:
    """The first `count` requests. Raises ValueError, naming the line, for a bad one."""
    from kvatlas.simulate import trace  # the peers' environments import this module too

    return [Request(one.input_length, one.segments) for one in trace.read_trace(path, count)]


def generate(count: int) -> list[Request]:
    """Conversations of about 13,000 tokens that share a system prompt; a third are follow-ups."""
    rng, fresh = random.Random(0), itertools.count(1)
    requests: list[Request] = []
    for _ in range(count):
        if requests and rng.random() < 1 / 3:
            start, more = rng.choice(requests[-200:]).ids[:-1], rng.randint(1, 4)
        else:
            start, more = [0], 1 + int(rng.expovariate(1 / 24))
        ids = [*start, *itertools.islice(fresh, more)]
        requests.append(Request(SEGMENT_TOKENS * len(ids) - rng.randrange(SEGMENT_TOKENS), ids))
    return requests
