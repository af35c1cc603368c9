"""The latest requests, and sums over the last quarter of an hour."""

import itertools
import math
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from kvatlas.gateway.explaining.story import MEANINGS, Cause, Story

BUCKET_SECONDS, BUCKETS = 5, 180
_STEPS_PER_DOUBLING = 8


@dataclass
class _Bucket:
    number: int
    sums: defaultdict[str | None, Counter[str]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    """By tenant. Tokens are those of the answers that reported a hit or a miss."""
    first_tokens: Counter[int] = field(default_factory=Counter)
    causes: Counter[Cause] = field(default_factory=Counter)
    missed: Counter[Cause] = field(default_factory=Counter)


class History:
    def __init__(self, size: int) -> None:
        self._stories, self._buckets = deque[Story](maxlen=size), deque[_Bucket](maxlen=BUCKETS)

    def add(self, story: Story) -> None:
        self._stories.append(story)
        number = int((story.time + story.seconds) / BUCKET_SECONDS)
        if not self._buckets or self._buckets[-1].number < number:
            self._buckets.append(_Bucket(number))
        bucket = self._buckets[-1]
        sums = bucket.sums[story.tenant]
        sums["requests"] += 1
        if story.status != 200 or story.error:
            sums["failures"] += 1
        if story.cached_tokens is not None and story.prompt_tokens:
            sums["prompt_tokens"] += story.prompt_tokens
            sums["cached_tokens"] += story.cached_tokens
            sums["best_tokens"] += max(story.best_tokens, story.cached_tokens)
        if story.first_token_seconds:
            bucket.first_tokens[
                round(math.log2(story.first_token_seconds) * _STEPS_PER_DOUBLING)
            ] += 1
        if story.cause is not None:
            bucket.causes[story.cause] += 1
            for cause, tokens in story.missed_tokens.items():
                bucket.missed[cause] += tokens

    def latest(self, limit: int, wanted: dict[str, str]) -> list[Story]:
        """The newest first, of those whose fields have the `wanted` values."""
        stories = (
            s
            for s in reversed(self._stories)
            if all(str(getattr(s, k)) == v for k, v in wanted.items())
        )
        return list(itertools.islice(stories, limit))

    def overview(self) -> dict[str, Any]:
        now, series = time.time(), []
        tenants, times = defaultdict[str | None, Counter[str]](Counter), Counter[int]()
        causes, missed = Counter[Cause](), Counter[Cause]()
        for bucket in self._buckets:
            if bucket.number > now / BUCKET_SECONDS - BUCKETS:
                total = Counter[str]()
                for tenant, sums in bucket.sums.items():
                    total.update(sums)
                    tenants[tenant].update(sums)
                series.append(
                    {
                        "time": bucket.number * BUCKET_SECONDS,
                        **total,
                        **_percentiles(bucket.first_tokens),
                    }
                )
                times.update(bucket.first_tokens)
                causes.update(bucket.causes)
                missed.update(bucket.missed)
        return {
            "time": now,
            "bucket_seconds": BUCKET_SECONDS,
            "total": {**sum(tenants.values(), Counter[str]()), **_percentiles(times)},
            "series": series,
            "causes": [
                {"cause": c, "meaning": MEANINGS[c], "requests": causes[c], "tokens": missed[c]}
                for c in Cause
            ],
            "tenants": [
                {"name": name, **sums} for name, sums in tenants.items() if name is not None
            ],
        }


def _percentiles(times: Counter[int]) -> dict[str, float]:
    found, below = dict[str, float](), 0
    for step in sorted(times):
        below += times[step]
        for name, share in ("p50", 0.5), ("p90", 0.9):
            if below >= share * times.total():
                found.setdefault(name, 2 ** (step / _STEPS_PER_DOUBLING))
    return found
