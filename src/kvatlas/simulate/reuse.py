"""Finds the prefixes that a trace's requests share, whatever fleet serves them."""

import random
from collections.abc import Sequence

from kvatlas.simulate.requests import TraceRequest


class _PrefixIds:
    """Numbers every distinct prefix, since a trace's hash ids need not depend on earlier ones."""

    def __init__(self) -> None:
        self._ids: dict[tuple[int, int], int] = {}

    def of(self, request: TraceRequest, tenant: int = 0) -> list[int]:
        """Return the id of the prefix that ends with each segment. Tenants share no ids."""
        prefix_ids = []
        prefix_id = -1 - tenant
        for segment in request.segments:
            prefix_id = self._ids.setdefault((prefix_id, segment), len(self._ids))
            prefix_ids.append(prefix_id)
        return prefix_ids


def assign_sessions(requests: Sequence[TraceRequest]) -> list[int]:
    """Return, for each request, the position of its session's first request.

    A request without a session id continues the longest earlier prompt whose whole segments it
    begins with. Each prompt can be continued only once, so that a shared system prompt does not
    turn all its users into one session.
    """
    prefixes = _PrefixIds()
    by_session: dict[int | str, int] = {}
    by_last_prefix: dict[int, int] = {}
    firsts = []
    for position, request in enumerate(requests):
        first = position
        whole_segments = request.input_length // request.segment_tokens
        if request.session is not None:
            first = by_session.setdefault(request.session, position)
        elif whole_segments:
            whole_prefixes = prefixes.of(request)[:whole_segments]
            for prefix in reversed(whole_prefixes):
                if prefix in by_last_prefix:
                    first = by_last_prefix.pop(prefix)
                    break
            by_last_prefix[whole_prefixes[-1]] = first
        firsts.append(first)
    return firsts


def assign_tenants(sessions: Sequence[int], count: int) -> list[int]:
    """Draw one of `count` tenants for each session that `assign_sessions` has found."""
    rng = random.Random(0)
    drawn = [rng.randrange(count) for _ in sessions]
    return [drawn[first] for first in sessions]


def ceiling(requests: Sequence[TraceRequest], tenants: Sequence[int], block_size: int) -> float:
    """Return the hit rate of one cache that keeps every prompt, and keeps the tenants apart."""
    prefixes = _PrefixIds()
    # A prompt may end inside its last segment, so each prefix has a length that is cached.
    cached_lengths: dict[int, int] = {}
    hit_tokens = 0
    for request, tenant in zip(requests, tenants, strict=True):
        shared = 0
        for number, prefix in enumerate(prefixes.of(request, tenant), 1):
            end = min(number * request.segment_tokens, request.input_length)
            cached = cached_lengths.get(prefix, 0)
            shared = max(shared, min(end, cached))
            cached_lengths[prefix] = max(end, cached)
        # An engine reuses only whole blocks, and always computes the last token.
        hit_tokens += min(shared, request.input_length - 1) // block_size * block_size
    return hit_tokens / sum(request.input_length for request in requests)
