"""Holding requests to their tenants' quotas, and telling clients in OpenAI's headers.

A request reserves its prompt and the most output that it may get, before it waits for a worker. So
a quota also holds for a burst. When the request ends, the reservation is replaced by its real use.
"""

import math
import time
from typing import TYPE_CHECKING, NamedTuple

from kvatlas.gateway.coordination.interface import RequestNeeds
from kvatlas.routing.admission.limits import Quota
from kvatlas.routing.admission.quotas import (
    QuotaBuckets,
    QuotaUse,
    allowances,
    seconds_until_covered,
)
from kvatlas.web.http import Headers, HttpError

if TYPE_CHECKING:  # The Redis client is slow to load.
    from kvatlas.gateway.replicas.shared_quotas import SharedQuotas

_UNLIMITED_OUTPUT_TOKENS = 1024
_UNLIMITED_OUTPUT_SHARE = 0.1
"""A request without an output limit reserves the lesser of these tokens and this share."""
_CODE = "rate_limit_exceeded"


class QuotaReservation(NamedTuple):
    quota: Quota
    amount: QuotaUse
    headers: Headers


class QuotaKeeper:
    """Counts in the shared state while that answers, and otherwise in this replica alone."""

    def __init__(self, shared: "SharedQuotas | None") -> None:
        self._shared = shared
        self._buckets = QuotaBuckets()
        """With a shared state, these buckets follow its latest answers."""

    def refuse_if_used_up(self, quota: Quota) -> None:
        """Raise HttpError for a tenant that has nothing left, before its prompt is tokenized."""
        least = QuotaUse(requests=1, tokens=1)
        used = self._buckets.used(quota, time.monotonic())
        if any(seconds_until_covered(quota, used, least)):
            raise _refusal(quota, used, least)

    async def reserve(self, quota: Quota, needs: RequestNeeds) -> QuotaReservation:
        """Reserve what a request may use, or raise HttpError."""
        wanted = QuotaUse(1, self._tokens_to_reserve(quota, needs))
        answer = None if self._shared is None else await self._shared.take(quota, wanted)
        now = time.monotonic()
        if answer is None:
            is_taken = self._buckets.take(quota, wanted, now)
        else:
            is_taken = answer.is_taken
            self._buckets.set(quota, answer.used, now)
        used = self._buckets.used(quota, now)
        if not is_taken:
            raise _refusal(quota, used, wanted)
        return QuotaReservation(quota, wanted, _headers(quota, used))

    def settle(self, reservation: QuotaReservation, used: QuotaUse) -> None:
        reserved = reservation.amount
        change = QuotaUse(used.requests - reserved.requests, used.tokens - reserved.tokens)
        self._buckets.add(reservation.quota, change, time.monotonic())
        if self._shared is not None and any(change):
            self._shared.add(reservation.quota, change)

    def _tokens_to_reserve(self, quota: Quota, needs: RequestNeeds) -> int:
        allowance = quota.tokens_per_minute
        if allowance is None:
            return 0
        tokenized = needs.pools[0].tokenized
        if tokenized.prompts and tokenized.tokens > allowance:
            message = (
                f"the prompt has {tokenized.tokens:,} tokens, but this tenant may use only "
                f"{allowance:,} tokens a minute"
            )
            headers = _headers(quota, self._buckets.used(quota, time.monotonic()))
            raise HttpError(429, message, _CODE, [*headers, ("retry-after", "60")])
        output = needs.most_output_tokens
        if output is None:
            output = min(_UNLIMITED_OUTPUT_TOKENS, int(_UNLIMITED_OUTPUT_SHARE * allowance))
        return min(tokenized.tokens + output, allowance)


def _refusal(quota: Quota, used: QuotaUse, wanted: QuotaUse) -> HttpError:
    waits = seconds_until_covered(quota, used, wanted)
    if waits.tokens > waits.requests:
        message = f"this tenant may use {quota.tokens_per_minute:,} tokens a minute"
        if wanted.tokens > 1:
            message += f", and the prompt and its most output would take {wanted.tokens:,.0f}"
    else:
        message = f"this tenant may send {quota.requests_per_minute:,} requests a minute"
    seconds = max(math.ceil(max(waits)), 1)
    headers = [*_headers(quota, used), ("retry-after", str(seconds))]
    return HttpError(429, f"{message}; try again in {seconds} s", _CODE, headers)


def _headers(quota: Quota, used: QuotaUse) -> Headers:
    """Return each allowance, what is left of it, and the time until all of it is free again."""
    limits = allowances(quota)
    resets = seconds_until_covered(quota, used, limits)
    headers = []
    for name, limit, level, reset in zip(QuotaUse._fields, limits, used, resets, strict=True):
        if limit:
            headers += [
                (f"x-ratelimit-limit-{name}", str(limit)),
                (f"x-ratelimit-remaining-{name}", str(max(math.floor(limit - level), 0))),
                (f"x-ratelimit-reset-{name}", f"{round(reset, 3):g}s"),
            ]
    return headers
