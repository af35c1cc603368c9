"""Recounting a cache's books from scratch."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from kvatlas.cache.holding import Holding
from kvatlas.cache.inventory import Inventory
from kvatlas.cache.pool import DEVICE, HOST, NOBODY, TICKET_HOLDER, Pool
from kvatlas.cache.steps import NO_PAGE, Pages
from kvatlas.cache.store import Store
from kvatlas.cache.tree import Tree


def _require(holds: object, what: str) -> None:
    if not holds:
        raise AssertionError(f"the cache is corrupt: {what}")


def check_integrity(inventory: Inventory, holdings: Sequence[Holding]) -> None:
    _require(inventory.running == len(holdings), "the count of running leases is off")
    _check_tree(inventory.tree, holdings)
    pinned = [pair for holding in holdings for pair in holding.pinned()]
    for store in inventory.stores:
        _check_listing(inventory.tree, store)
        _check_pool(store.pool, [pages for owner, pages in pinned if owner is store])


def _check_tree(tree: Tree, holdings: Sequence[Holding]) -> None:
    reached, anchors = list(tree.roots.values()), Counter[tuple[int, int]]()
    for branch in reached:
        reached += [fork for forks in branch.forks.values() for fork in forks.values()]
        anchors.update((branch.number, position) for position in branch.anchors)
        needed = max(branch.start, *branch.held_to, *branch.forks, *branch.anchors)
        _require(branch.end == needed, "a branch is not as long as it is needed")
        _require(len(branch.tokens) == 4 * (branch.end - branch.start), "a branch has lost tokens")
        _require(branch.tokens or branch.forks or branch.anchors, "an empty branch is left")
    _require({b.number for b in reached} == tree.branches.keys(), "a branch is unreachable")
    places = Counter((holding.place.branch.number, holding.place.position) for holding in holdings)
    _require(anchors == places, "anchors are not where the leases are")


def _check_listing(tree: Tree, store: Store) -> None:
    owners = store.pool.owners
    count = 0
    for branch in tree.branches.values():
        row = branch.rows[store.number]
        indices = np.flatnonzero(row != NO_PAGE)
        ends, count = store.pool.ends[row[indices]], count + len(indices)
        _require((owners[row[indices]] == branch.number).all(), "a listed page has another owner")
        blocks = indices + branch.start // store.block
        _require(((ends - 1) // store.block == blocks).all(), "a page is under another position")
        _require((ends > branch.start).all(), "a page ends before its branch")
        _require(branch.held_to[store.number] == ends.max(initial=0), "a row's end is off")
    _require(count == np.count_nonzero(owners > NOBODY), "an owned page is not listed")


def _check_pool(pool: Pool, pinned: list[Pages]) -> None:
    pins = np.bincount(np.concatenate([np.empty(0, np.intp), *pinned]), minlength=len(pool.pins))
    _require((pins == pool.pins).all(), "pins are not those of the leases")
    deposited = set(np.flatnonzero(pool.owners == TICKET_HOLDER).tolist())
    _require(deposited <= pool.tickets.keys(), "a page is kept for nobody")
    for tier, pages in ((DEVICE, slice(pool.size)), (HOST, slice(pool.size, -1))):
        unpinned = pool.owners[pages][pins[pages] == 0]
        idle = np.count_nonzero(unpinned)
        _require(pool.idle(tier) == idle, "an idle page cannot be evicted")
        _require(pool.free(tier) == len(unpinned) - idle, "a page has leaked, or is free twice")
