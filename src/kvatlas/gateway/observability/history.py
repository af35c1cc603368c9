"""The records of the latest requests, and sums over the last quarter of an hour."""

import itertools
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvatlas.gateway.observability.batching import Batcher
from kvatlas.gateway.observability.failures import meaning_of
from kvatlas.gateway.observability.record import RequestRecord
from kvatlas.routing.divergence.kinds import REMEDIES, DivergenceKind
from kvatlas.routing.miss_causes import MEANINGS
from kvatlas.routing.types import MissCause

BUCKET_SECONDS = 5
BUCKETS = 180
_BINS_PER_DOUBLING = 8
_LISTED_DIVERGENCES = 20

_SumsByTenant = defaultdict[str | None, Counter[str]]
_DivergenceKey = tuple[str | None, str | None, DivergenceKind]
"""A tenant, a model and a kind."""

FILTERS: dict[str, Callable[[RequestRecord, str], bool]] = {
    "search": lambda record, text: text in record.request_id,
    "failed": lambda record, wanted: (record.failure is not None) == (wanted == "true"),
    "diverged": lambda record, wanted: (record.divergence is not None) == (wanted == "true"),
}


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
    failures: Counter[str] = field(default_factory=Counter)
    diverged_requests: Counter[_DivergenceKey] = field(default_factory=Counter)
    diverged_tokens: Counter[_DivergenceKey] = field(default_factory=Counter)
    diverged_examples: dict[_DivergenceKey, tuple[str, str | None]] = field(default_factory=dict)
    """The id of the latest such request, and the part at which it diverged."""

    def add(self, record: RequestRecord) -> None:
        sums = self.sums[record.tenant]
        sums["requests"] += 1
        if record.failure is not None:
            sums["failures"] += 1
            self.failures[record.failure] += 1
        if record.divergence is not None and record.diverged_tokens:
            key = record.tenant, record.model, record.divergence
            self.diverged_requests[key] += 1
            self.diverged_tokens[key] += record.diverged_tokens
            self.diverged_examples[key] = record.request_id, record.diverged_at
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
        self.failures.update(other.failures)
        self.diverged_requests.update(other.diverged_requests)
        self.diverged_tokens.update(other.diverged_tokens)
        self.diverged_examples.update(other.diverged_examples)

    def costliest_divergences(self) -> list[dict[str, Any]]:
        ranked = []
        for key, tokens in self.diverged_tokens.most_common(_LISTED_DIVERGENCES):
            tenant, model, kind = key
            request_id, part = self.diverged_examples[key]
            figures = {"requests": self.diverged_requests[key], "tokens": tokens}
            example = {"request_id": request_id, "diverged_at": part}
            subject = {"tenant": tenant, "model": model, "divergence": kind}
            ranked.append({**subject, **figures, **example, "remedy": REMEDIES[kind]})
        return ranked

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
        """Return the newest records that have the `wanted` values, the newest first.

        A value is a field's, or that of a filter in `FILTERS`.
        """

        def matches(record: RequestRecord) -> bool:
            return all(
                FILTERS[name](record, value)
                if name in FILTERS
                else str(getattr(record, name)) == value
                for name, value in wanted.items()
            )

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
            "failures": [
                {"failure": failure, "meaning": meaning_of(failure), "requests": count}
                for failure, count in whole.failures.most_common()
            ],
            "divergences": whole.costliest_divergences(),
            "records_kept": self._records.maxlen,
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
