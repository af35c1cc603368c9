"""What a trace's requests have in common, whatever fleet serves them."""

import random
from collections.abc import Iterator, Sequence

from kvatlas.simulate.settings import SEGMENT
from kvatlas.simulate.trace import TraceRequest


class _Prefixes(dict[tuple[int, int], int]):
    """Numbers every distinct prefix, since a trace's ids need not depend on those before them."""

    def of(self, request: TraceRequest, root: int = -1) -> Iterator[int]:
        for segment in request.segments:
            yield (root := self.setdefault((root, segment), len(self)))


def assign_tenants(requests: Sequence[TraceRequest], count: int) -> list[int]:
    """A tenant for each request, drawn once for each session.

    Where the trace names none, a request continues the longest earlier one whose whole segments it
    begins with, unless another has done so: a system prompt does not make its users one session.
    """
    if count == 1:
        return [0] * len(requests)
    rng, prefixes, tenants = random.Random(0), _Prefixes(), []
    named: dict[int | str, int] = {}
    ends: dict[int, int] = {}
    for request in requests:
        tenant = rng.randrange(count)
        if request.session is not None:
            tenant = named.setdefault(request.session, tenant)
        elif whole := [*prefixes.of(request)][: request.input_length // SEGMENT]:
            earlier = next((prefix for prefix in reversed(whole) if prefix in ends), -1)
            tenant = ends[whole[-1]] = ends.pop(earlier, tenant)
        tenants.append(tenant)
    return tenants


def ceiling(requests: Sequence[TraceRequest], tenants: Sequence[int], block_size: int) -> float:
    """The hit rate of one cache that keeps every prompt."""
    prefixes, hits = _Prefixes(), 0
    seen: dict[int, int] = {}
    for request, tenant in zip(requests, tenants, strict=True):
        length, shared = request.input_length, 0
        for number, prefix in enumerate(prefixes.of(request, -1 - tenant), 1):
            end, before = min(number * SEGMENT, length), seen.get(prefix, 0)
            shared, seen[prefix] = max(shared, min(end, before)), max(end, before)
        hits += min(shared, length - 1) // block_size * block_size
    return hits / sum(request.input_length for request in requests)
