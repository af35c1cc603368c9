"""Read requests from a trace, or generate requests of the same form."""

import itertools
import random
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

VOCABULARY = 128_256
SEGMENT_TOKENS = 512
"""Each id of a generated request stands for this many tokens, as in Mooncake's traces."""


class Request(NamedTuple):
    """A prompt, whose equal ids stand for equal runs of random tokens."""

    length: int
    ids: list[int]
    segment_tokens: int = SEGMENT_TOKENS

    def tokens(self) -> np.ndarray:
        segments = [_segment(number, self.segment_tokens) for number in self.ids]
        return np.concatenate(segments)[: self.length]


@lru_cache(maxsize=1 << 16)
def _segment(number: int, size: int) -> np.ndarray:
    return np.random.default_rng(number).integers(VOCABULARY, size=size, dtype=np.uint32)


def read_trace(path: Path, count: int | None) -> list[Request]:
    """Return the first `count` requests. Raise ValueError with the number of a bad line."""
    # The import is local, because the peers' environments have no kvatlas.
    from kvatlas.simulate import trace

    requests = trace.read_trace(path, count).requests
    return [Request(one.input_length, one.segments, one.segment_tokens) for one in requests]


def generate(count: int) -> list[Request]:
    """Return prompts of about 13,000 tokens with one system prompt. A third are follow-ups."""
    rng = random.Random(0)
    fresh = itertools.count(1)
    requests: list[Request] = []
    for _ in range(count):
        if requests and rng.random() < 1 / 3:
            start = rng.choice(requests[-200:]).ids[:-1]
            more = rng.randint(1, 4)
        else:
            start = [0]
            more = 1 + int(rng.expovariate(1 / 24))
        ids = [*start, *itertools.islice(fresh, more)]
        requests.append(Request(SEGMENT_TOKENS * len(ids) - rng.randrange(SEGMENT_TOKENS), ids))
    return requests
