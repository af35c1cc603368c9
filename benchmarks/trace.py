"""Requests from a Mooncake trace, or generated ones of the same form."""

import gzip
import itertools
import json
import random
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

VOCABULARY = 128_256
SEGMENT = 512
"""Tokens per id in a trace."""


class Request(NamedTuple):
    length: int
    ids: list[int]

    def tokens(self) -> np.ndarray:
        return np.concatenate([_segment(number) for number in self.ids])[: self.length]


@lru_cache(maxsize=1 << 16)
def _segment(number: int) -> np.ndarray:
    return np.random.default_rng(abs(number)).integers(VOCABULARY, size=SEGMENT, dtype=np.uint32)


def read_trace(path: Path, count: int | None) -> list[Request]:
    """The first `count` requests. Raises ValueError, naming the line, for a bad one."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as lines:
        filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
        requests = [_parse(*numbered) for numbered in itertools.islice(filled, count)]
    if not requests:
        raise ValueError("it has no requests")
    return requests


def _parse(number: int, line: str) -> Request:
    try:
        fields = {name.lower(): value for name, value in json.loads(line).items()}
        request = Request(int(fields["input_length"]), [int(i) for i in fields["hash_ids"]])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"line {number} is not JSON with input_length and hash_ids") from None
    if not 0 < request.length <= SEGMENT * len(request.ids):
        raise ValueError(f"line {number} needs one hash id per {SEGMENT} tokens of input_length")
    return request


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
        requests.append(Request(SEGMENT * len(ids) - rng.randrange(SEGMENT), ids))
    return requests
