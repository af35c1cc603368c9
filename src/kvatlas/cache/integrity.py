"""The integrity check recounts a cache's branches, pages and pins from scratch."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from kvatlas.cache.allocation import Allocation
from kvatlas.cache.cache_state import CacheState
from kvatlas.cache.group_cache import GroupCache
from kvatlas.cache.pool import DEVICE, HANDLE_OWNER, HOST, NO_OWNER, GroupPool
from kvatlas.cache.steps import NO_PAGE, Pages
from kvatlas.cache.tree import RadixTree


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(f"the cache is corrupt: {problem}")


def check_integrity(cache: CacheState, allocations: Sequence[Allocation]) -> None:
    """Raise AssertionError unless the tree, the pools and the running leases all agree."""
    _require(cache.running_leases == len(allocations), "the count of running leases is wrong")
    _check_tree(cache.tree, allocations)
    pinned = [pair for allocation in allocations for pair in allocation.pinned()]
    for group in cache.groups:
        _check_cached_pages(cache.tree, group)
        _check_pool(group.pool, [pages for pinned_group, pages in pinned if pinned_group is group])


def _check_tree(tree: RadixTree, allocations: Sequence[Allocation]) -> None:
    """Check that every branch is reachable and trimmed, and is pinned where the leases are."""
    reached = list(tree.roots.values())
    tree_pins = Counter[tuple[int, int]]()
    for branch in reached:
        reached += [fork for forks in branch.forks.values() for fork in forks.values()]
        tree_pins.update((branch.id, position) for position in branch.pins)
        needed_end = max(branch.start, *branch.cached_ends, *branch.forks, *branch.pins)
        _require(branch.end == needed_end, "a branch does not end at its last page, fork or pin")
        _require(len(branch.tokens) == 4 * (branch.end - branch.start), "a branch has lost tokens")
        _require(branch.tokens or branch.forks or branch.pins, "an empty branch was not removed")
    _require({branch.id for branch in reached} == tree.branches.keys(), "a branch is unreachable")
    lease_pins = Counter(
        (allocation.prefix.branch.id, allocation.prefix.position) for allocation in allocations
    )
    _require(tree_pins == lease_pins, "the tree's pins are not at the leases' positions")


def _check_cached_pages(tree: RadixTree, group: GroupCache) -> None:
    """Check that the branches list exactly the pages that they own, each under its own block."""
    owners = group.pool.owners
    count = 0
    for branch in tree.branches.values():
        indices = np.flatnonzero(branch.pages[group.id] != NO_PAGE)
        pages = branch.pages[group.id][indices]
        ends = group.pool.ends[pages]
        count += len(pages)
        _require((owners[pages] == branch.id).all(), "a branch lists a page that it does not own")
        blocks = indices + branch.start // group.block_size
        _require(
            ((ends - 1) // group.block_size == blocks).all(),
            "a page is listed under the wrong block",
        )
        _require((ends > branch.start).all(), "a page ends before its branch starts")
        _require(
            branch.cached_ends[group.id] == ends.max(initial=0),
            "a branch's cached end is not the end of its last page",
        )
    _require(count == np.count_nonzero(owners > NO_OWNER), "a page is missing from its branch")


def _check_pool(pool: GroupPool, pinned: list[Pages]) -> None:
    """Check the pin counts against the leases' pages, and that all other pages are idle or free."""
    pins = np.bincount(np.concatenate([np.empty(0, np.intp), *pinned]), minlength=len(pool.pins))
    _require((pins == pool.pins).all(), "the pages' pins are not those that the leases hold")
    kept_for_handles = set(np.flatnonzero(pool.owners == HANDLE_OWNER).tolist())
    _require(kept_for_handles <= pool.handles.keys(), "a page is kept for a closed handle")
    for tier, pages in ((DEVICE, slice(pool.size)), (HOST, slice(pool.size, -1))):
        unpinned_owners = pool.owners[pages][pins[pages] == 0]
        idle = np.count_nonzero(unpinned_owners)
        free = len(unpinned_owners) - idle
        _require(pool.idle(tier) == idle, "the eviction queues do not hold exactly the idle pages")
        _require(pool.free(tier) == free, "a page has leaked, or was freed twice")
