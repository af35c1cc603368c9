"""The records of the latest requests, and sums over the last quarter of an hour."""

import itertools
import math
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from kvatlas.gateway.observability.batching import Batcher
from kvatlas.gateway.observability.record import RequestRecord
from kvatlas.routing.miss_causes import MEANINGS
from kvatlas.routing.types import MissCause

BUCKET_SECONDS = 5
BUCKETS = 180
_BINS_PER_DOUBLING = 8

_SumsByTenant = defaultdict[str | None, Counter[str]]


@dataclass
class _Bucket:
    """The requests that ended within one interval of BUCKET_SECONDS."""

    number: int
    sums: _SumsByTenant = field(default_factory=lambda: defaultdict(Counter))
    """Requests, failures and tokens. Only answers that report a hit or a miss add tokens."""
    first_token_bins: Counter[int] = field(default_factory=Counter)
    """A histogram of the times to the first token, with logarithmic bins."""
    requests_by_cause: Counter[MissCause] = field(default_factory=Counter)
    tokens_by_cause: Counter[MissCause] = field(default_factory=Counter)

    def add(self, record: RequestRecord) -> None:
        sums = self.sums[record.tenant]
        sums["requests"] += 1
        if record.status != 200 or record.error:
            sums["failures"] += 1
        if record.cached_tokens is not None and record.prompt_tokens:
            sums["prompt_tokens"] += record.prompt_tokens
            sums["cached_tokens"] += record.cached_tokens
            sums["best_tokens"] += max(record.best_tokens, record.cached_tokens)
        if record.first_token_seconds:
            doublings = math.log2(record.first_token_seconds)
            self.first_token_bins[round(doublings * _BINS_PER_DOUBLING)] += 1
        if record.cause is not None:
            self.requests_by_cause[record.cause] += 1
            for cause, tokens in record.missed_tokens.items():
                self.tokens_by_cause[cause] += tokens

    def merge(self, other: "_Bucket") -> None:
        for tenant, sums in other.sums.items():
            self.sums[tenant].update(sums)
        self.first_token_bins.update(other.first_token_bins)
        self.requests_by_cause.update(other.requests_by_cause)
        self.tokens_by_cause.update(other.tokens_by_cause)

    def totals(self) -> dict[str, float]:
        """Return the sums over all tenants, with the percentiles of the first-token time."""
        sums = Counter[str]()
        for of_tenant in self.sums.values():
            sums.update(of_tenant)
        return {**sums, **_percentiles(self.first_token_bins)}


class History:
    def __init__(self, max_records: int) -> None:
        self._records = deque[RequestRecord](maxlen=max_records)
        self._buckets = deque[_Bucket](maxlen=BUCKETS)
        self._unsummed = Batcher(self._add_to_bucket)

    def add(self, record: RequestRecord) -> None:
        self._records.append(record)
        self._unsummed.add(record)

    def _add_to_bucket(self, record: RequestRecord) -> None:
        number = int((record.time + record.seconds) / BUCKET_SECONDS)
        if not self._buckets or self._buckets[-1].number < number:
            self._buckets.append(_Bucket(number))
        self._buckets[-1].add(record)

    def latest(self, limit: int, wanted: dict[str, str]) -> list[RequestRecord]:
        """Return the newest records whose fields have the `wanted` values, the newest first."""

        def matches(record: RequestRecord) -> bool:
            return all(str(getattr(record, name)) == value for name, value in wanted.items())

        return list(itertools.islice(filter(matches, reversed(self._records)), limit))

    def overview(self) -> dict[str, Any]:
        """Return the figures that the dashboard shows."""
        self._unsummed.flush()
        now = time.time()
        recent = [one for one in self._buckets if one.number > now / BUCKET_SECONDS - BUCKETS]
        whole = _Bucket(0)
        for bucket in recent:
            whole.merge(bucket)
        return {
            "time": now,
            "bucket_seconds": BUCKET_SECONDS,
            "total": whole.totals(),
            "series": [{"time": one.number * BUCKET_SECONDS, **one.totals()} for one in recent],
            "causes": [
                {
                    "cause": cause,
                    "meaning": MEANINGS[cause],
                    "requests": whole.requests_by_cause[cause],
                    "tokens": whole.tokens_by_cause[cause],
                }
                for cause in MissCause
            ],
            "tenants": [
                {"name": name, **sums} for name, sums in whole.sums.items() if name is not None
            ],
        }


def _percentiles(bins: Counter[int]) -> dict[str, float]:
    percentiles: dict[str, float] = {}
    counted = 0
    for number in sorted(bins):
        counted += bins[number]
        for name, share in ("p50", 0.5), ("p90", 0.9):
            if counted >= share * bins.total():
                percentiles.setdefault(name, 2 ** (number / _BINS_PER_DOUBLING))
    return percentiles
