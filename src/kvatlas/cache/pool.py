"""One group's pages: which are free, pinned or idle, and in what order the idle ones go.

A page is free, or pinned by leases, or idle: unpinned, and kept because it has an owner. Host pages
are numbered after the device's. Every operation takes an array of distinct pages.

Idle pages queue by rank, in the runs in which they were released. Pinning a page leaves it in its
run, and clears its stamp, which eviction checks. A lease pins its whole path, releases it from the
tail, and can only raise a rank, so this order alone evicts leaves first.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kvatlas.cache.steps import NO_PAGE, Pages

NOBODY = 0
TICKET_HOLDER = -1
"""Owners. Any other is the number of a branch."""

_SCAN = 1024


@dataclass(slots=True)
class Ticket:
    """Follows an unpinned page's contents: to the host, or to NO_PAGE once they are gone."""

    page: int
    holders: int = 0


class TierPool:
    __slots__ = ("free", "idle", "queued", "queues", "size", "stack")

    def __init__(self, first: int, size: int) -> None:
        self.size = self.free = size
        self.stack: Pages = np.arange(first + size - 1, first - 1, -1, dtype=np.intp)
        self.idle = self.queued = 0
        self.queues: dict[int, deque[tuple[int, Pages]]] = {}


class Pool:
    def __init__(self, size: int, host_size: int) -> None:
        self.size = size
        self.device, self.host = TierPool(0, size), TierPool(size, host_size)
        count = size + host_size + 1  # NO_PAGE indexes the last, which stays 0
        self.pins = np.zeros(count, np.int32)
        self.owners = np.zeros(count, np.int64)
        self.ranks = np.zeros(count, np.uint8)
        self.stamps = np.zeros(count, np.int64)
        self.tickets: dict[int, Ticket] = {}
        self._clock = 0

    @property
    def available(self) -> int:
        return self.device.free + self.device.idle

    def take(self, tier: TierPool, count: int) -> Pages:
        """Free pages, pinned."""
        tier.free -= count
        pages = tier.stack[tier.free : tier.free + count][::-1].copy()
        self.pins[pages] = 1
        self.ranks[pages] = 0
        return pages

    def pin(self, pages: Pages) -> None:
        for tier, part in self.by_tier(pages):
            pins = self.pins[part]
            tier.idle -= len(part) - int(np.count_nonzero(pins))
            self.pins[part] = pins + 1
            self.stamps[part] = 0

    def release(self, pages: Pages, rank: int) -> None:
        """Unpin pages. The first of them will be evicted first."""
        self.ranks[pages] = np.maximum(self.ranks[pages], rank)
        for tier, part in self.by_tier(pages):
            self.pins[part] = pins = self.pins[part] - 1
            if np.count_nonzero(pins):
                part = part[pins == 0]
            owners = self.owners[part]
            if np.count_nonzero(owners) < len(part):
                self.free(tier, part[owners == NOBODY])
                part = part[owners != NOBODY]
            if len(part):
                self._enqueue(tier, part)

    def disown(self, pages: Pages) -> None:
        """The pages are freed now, or else when their last pin goes."""
        self.owners[pages] = NOBODY
        for tier, part in self.by_tier(pages[self.pins[pages] == 0]):
            tier.idle -= len(part)
            self.stamps[part] = 0
            self.free(tier, part)

    def victims(self, tier: TierPool, count: int, highest: int) -> Iterator[tuple[int, Pages]]:
        """Up to `count` idle pages up to a rank, in runs with their rank. The caller frees them."""
        while count > 0 and tier.queues and (rank := min(tier.queues)) <= highest:
            queue = tier.queues[rank]
            stamp, run = queue.popleft()
            looked = min(len(run), max(count, _SCAN))
            valid = np.flatnonzero(self.stamps[run[:looked]] == stamp)
            if len(valid) > count:
                looked, valid = int(valid[count]), valid[:count]
            tier.queued -= looked
            if looked < len(run):
                queue.appendleft((stamp, run[looked:]))
            elif not queue:
                del tier.queues[rank]
            if len(valid):
                pages = run[:looked] if len(valid) == looked else run[valid]
                self.stamps[pages] = 0
                tier.idle -= len(pages)
                count -= len(pages)
                yield rank, pages

    def free(self, tier: TierPool, pages: Pages) -> None:
        tier.stack[tier.free : tier.free + len(pages)] = pages
        tier.free += len(pages)
        if self.tickets:
            for page in self.tickets.keys() & pages.tolist():
                self.tickets.pop(page).page = NO_PAGE

    def hand_over(self, pages: Pages, copies: Pages) -> None:
        self.owners[copies] = self.owners[pages]
        if self.tickets:
            for page, copy in zip(pages.tolist(), copies.tolist(), strict=True):
                if (ticket := self.tickets.pop(page, None)) is not None:
                    ticket.page = copy
                    self.tickets[copy] = ticket

    def issue(self, page: int) -> Ticket:
        """A ticket for a pinned page, which from now on is kept like a cached one."""
        if page == NO_PAGE:
            return Ticket(page)
        if self.owners[page] == NOBODY:
            self.owners[page] = TICKET_HOLDER
        ticket = self.tickets.setdefault(page, Ticket(page))
        ticket.holders += 1
        return ticket

    def surrender(self, ticket: Ticket) -> None:
        ticket.holders -= 1
        if ticket.page != NO_PAGE and not ticket.holders:
            del self.tickets[ticket.page]
            if self.owners[ticket.page] == TICKET_HOLDER:
                self.disown(np.array([ticket.page]))

    def by_tier(self, pages: Pages) -> tuple[tuple[TierPool, Pages], ...]:
        if not self.host.size:
            return ((self.device, pages),)
        on_host = pages >= self.size
        return (self.device, pages[~on_host]), (self.host, pages[on_host])

    def _enqueue(self, tier: TierPool, pages: Pages) -> None:
        self._clock += 1
        self.stamps[pages] = self._clock
        tier.idle += len(pages)
        tier.queued += len(pages)
        ranks = self.ranks[pages]
        for rank in set(ranks.tobytes()) if np.count_nonzero(ranks != ranks[0]) else [ranks[0]]:
            tier.queues.setdefault(int(rank), deque()).append((self._clock, pages[ranks == rank]))
        if tier.queued > 2 * tier.idle + _SCAN:
            self._sweep(tier)

    def _sweep(self, tier: TierPool) -> None:
        """Without evictions, nothing else would take pinned pages out of their runs."""
        for rank, queue in list(tier.queues.items()):
            runs = ((stamp, run[self.stamps[run] == stamp]) for stamp, run in queue)
            tier.queues[rank] = deque(entry for entry in runs if len(entry[1]))
            if not tier.queues[rank]:
                del tier.queues[rank]
        tier.queued = tier.idle
