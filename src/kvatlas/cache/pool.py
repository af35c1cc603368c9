"""A pool tracks which of one group's pages are free, pinned or idle, and orders their eviction.

An idle page is not pinned, but its contents are kept. Idle pages are evicted from the lowest
eviction class first, and within a class the page that has been idle longest goes first. A lease
pins its whole path, releases it from the tail, and can only raise a page's class. So that order
alone evicts the leaves of the tree first.

Each priority has two eviction classes. The odd class, `2 * priority + 1`, is the usual one. The
even class just below it is for pages that have left a sliding window and are unlikely to be hit.

The loops are in native/pool.hpp, where an eviction class is called a rank.
"""

from dataclasses import dataclass

import numpy as np

from kvatlas._native import PagePool
from kvatlas.cache.steps import NO_PAGE, Pages

NO_OWNER = 0
"""A page without an owner is freed when its last pin goes. A positive owner is a branch's id."""
HANDLE_OWNER = -1
"""A page with this owner is not in the tree, and is kept only for a `PageHandle`."""

# The native pool names a tier by a boolean.
DEVICE = False
HOST = True

# This layout must match `PageRecord` in native/pool.hpp.
_RECORD = np.dtype(
    [
        ("owner", "i8"),
        ("end", "i4"),
        ("pins", "u4"),
        ("epoch", "u4"),
        ("previous", "u4"),
        ("next", "u4"),
        ("eviction_class", "u1"),
        ("pinned_since", "?"),
    ],
    align=True,
)


@dataclass(slots=True)
class PageHandle:
    """A handle is a weak reference to a page's contents, which a suspended lease keeps.

    The handle does not prevent eviction. It follows the contents if they are offloaded to the host.
    """

    page: int
    epoch: int
    references: int = 0


class GroupPool(PagePool):
    """A group pool has one layer group's pages. Host pages are numbered after the device's."""

    def __init__(self, size: int, host_size: int) -> None:
        # The extra record stays zero. Indexing any of the arrays with NO_PAGE reads that record.
        records = np.zeros(size + host_size + 1, _RECORD)
        super().__init__(records, size, host_size)
        self.size = size
        self.host_size = host_size
        self.owners = records["owner"]
        self.ends = records["end"]
        """A cached page holds the tokens of its block up to this position in the sequence."""
        self.pins = records["pins"]
        self.eviction_classes = records["eviction_class"]
        self.epochs = records["epoch"]
        """A page's epoch counts how often the page has been freed."""
        self.pinned_since = records["pinned_since"]
        """Every `pin` sets this flag, so clearing it shows whether a page is used afterwards."""
        self.handles: dict[int, PageHandle] = {}

    def transfer(self, sources: Pages, targets: Pages) -> None:
        """Give each target page the owner, the end and the handle of its source page."""
        self.owners[targets] = self.owners[sources]
        self.ends[targets] = self.ends[sources]
        if self.handles:
            for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
                handle = self.handles.pop(source, None)
                if handle is not None and self.locate(handle) == source:
                    handle.page = target
                    handle.epoch = int(self.epochs[target])
                    self.handles[target] = handle

    def open_handle(self, page: int) -> PageHandle:
        """Return a handle for a pinned page. Once unpinned, the page is kept like a cached page."""
        if page != NO_PAGE and self.owners[page] == NO_OWNER:
            self.owners[page] = HANDLE_OWNER
        handle = self.handles.get(page)
        if handle is None or self.locate(handle) != page:
            handle = self.handles[page] = PageHandle(page, int(self.epochs[page]))
        handle.references += 1
        return handle

    def locate(self, handle: PageHandle) -> int:
        """Return the page that has the handle's contents now, or NO_PAGE if they were evicted."""
        return handle.page if self.epochs[handle.page] == handle.epoch else NO_PAGE

    def close_handle(self, handle: PageHandle) -> None:
        """Drop one reference. After the last, a page that only the handle kept is not kept."""
        handle.references -= 1
        if not handle.references and self.handles.get(handle.page) is handle:
            del self.handles[handle.page]
            if self.owners[self.locate(handle)] == HANDLE_OWNER:
                self.disown(np.array([handle.page]))
