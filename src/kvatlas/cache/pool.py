"""One group's pages: which are free, pinned or idle, and in what order the idle ones go.

native/pool.hpp has the loops. Idle pages go by rank, and then the longest idle first. A lease pins
its whole path, releases it from the tail, and can only raise a rank, so that order alone evicts
leaves first.
"""

from dataclasses import dataclass

import numpy as np

from kvatlas._native import PagePool
from kvatlas.cache.steps import NO_PAGE, Pages

NOBODY = 0
TICKET_HOLDER = -1
"""Owners. Any other is the number of a branch."""

DEVICE, HOST = False, True

_RECORD = np.dtype(
    [
        *[("owner", "i8"), ("end", "i4"), ("pins", "u4"), ("epoch", "u4")],
        *[("previous", "u4"), ("next", "u4"), ("rank", "u1"), ("pinned_since", "?")],
    ],
    align=True,
)


@dataclass(slots=True)
class Ticket:
    """Follows the contents of an unpinned page, also to the host."""

    page: int
    epoch: int
    holders: int = 0


class Pool(PagePool):
    def __init__(self, size: int, host_size: int) -> None:
        records = np.zeros(size + host_size + 1, _RECORD)  # NO_PAGE reads the last, which stays 0
        super().__init__(records, size, host_size)
        self.size, self.host_size = size, host_size
        self.owners, self.ends, self.pins = records["owner"], records["end"], records["pins"]
        self.ranks, self.epochs = records["rank"], records["epoch"]
        self.pinned_since = records["pinned_since"]
        self.tickets: dict[int, Ticket] = {}

    def hand_over(self, pages: Pages, copies: Pages) -> None:
        self.owners[copies], self.ends[copies] = self.owners[pages], self.ends[pages]
        if self.tickets:
            for page, copy in zip(pages.tolist(), copies.tolist(), strict=True):
                if (ticket := self.tickets.pop(page, None)) and self.locate(ticket) == page:
                    ticket.page, ticket.epoch = copy, int(self.epochs[copy])
                    self.tickets[copy] = ticket

    def issue(self, page: int) -> Ticket:
        """A ticket for a pinned page, which from now on is kept like a cached one."""
        if page != NO_PAGE and self.owners[page] == NOBODY:
            self.owners[page] = TICKET_HOLDER
        ticket = self.tickets.get(page)
        if ticket is None or self.locate(ticket) != page:
            ticket = self.tickets[page] = Ticket(page, int(self.epochs[page]))
        ticket.holders += 1
        return ticket

    def locate(self, ticket: Ticket) -> int:
        """NO_PAGE if the contents are gone."""
        return ticket.page if self.epochs[ticket.page] == ticket.epoch else NO_PAGE

    def surrender(self, ticket: Ticket) -> None:
        ticket.holders -= 1
        if not ticket.holders and self.tickets.get(ticket.page) is ticket:
            del self.tickets[ticket.page]
            if self.owners[self.locate(ticket)] == TICKET_HOLDER:
                self.disown(np.array([ticket.page]))
