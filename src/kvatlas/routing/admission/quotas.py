"""Counting each tenant's requests and tokens against its allowances for a minute.

Each allowance is a leaky bucket. A request adds to what is used, and that drains evenly at the
allowance per minute. So a tenant that has been quiet may use a minute's allowance at once.
"""

from typing import NamedTuple

from kvatlas.routing.admission.limits import Quota

_MINUTE = 60.0


class QuotaUse(NamedTuple):
    """An amount of each of the two things that a quota limits."""

    requests: float = 0.0
    tokens: float = 0.0


def allowances(quota: Quota) -> QuotaUse:
    """Return a quota's allowances, with 0 for one that is unlimited."""
    return QuotaUse(quota.requests_per_minute or 0, quota.tokens_per_minute or 0)


def seconds_until_covered(quota: Quota, used: QuotaUse, wanted: QuotaUse) -> QuotaUse:
    """Return how long each bucket must drain until it has room for what is wanted."""
    return QuotaUse._make(
        max(level + amount - allowance, 0.0) * _MINUTE / allowance if allowance else 0.0
        for allowance, level, amount in zip(allowances(quota), used, wanted, strict=True)
    )


class QuotaBuckets:
    """The buckets of one replica."""

    def __init__(self) -> None:
        self._used: dict[str, tuple[QuotaUse, float]] = {}
        """What each quota's buckets held, and when."""

    def used(self, quota: Quota, now: float) -> QuotaUse:
        used, at = self._used.get(quota.key, (QuotaUse(), now))
        return QuotaUse._make(
            max(level - allowance * (now - at) / _MINUTE, 0.0) if allowance else 0.0
            for allowance, level in zip(allowances(quota), used, strict=True)
        )

    def set(self, quota: Quota, used: QuotaUse, now: float) -> None:
        self._used[quota.key] = used, now

    def take(self, quota: Quota, wanted: QuotaUse, now: float) -> bool:
        """Add to both buckets if both have room, and tell whether they had."""
        if any(seconds_until_covered(quota, self.used(quota, now), wanted)):
            return False
        self.add(quota, wanted, now)
        return True

    def add(self, quota: Quota, amount: QuotaUse, now: float) -> None:
        """Correct what was taken. The amount may be negative, and may overfill a bucket."""
        used = self.used(quota, now)
        self.set(quota, QuotaUse(used.requests + amount.requests, used.tokens + amount.tokens), now)
