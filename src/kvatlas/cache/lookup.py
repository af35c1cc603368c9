"""This module finds the cached pages that one layer group has for a prefix."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvatlas.cache.group_cache import GroupCache
from kvatlas.cache.steps import NO_PAGE, Pages, no_pages
from kvatlas.cache.tree import Branch, TreePosition

_FEW_FORKS = 16
"""On a branch with fewer fork positions than this, every position is tried without filtering."""


class PrefixPages(NamedTuple):
    """These arrays have an entry for each block of a prefix."""

    pages: Pages
    """This is the cached page that holds the most of the block, or NO_PAGE."""
    ends: NDArray[np.int32]
    """The page holds the block's tokens up to this position, which is 0 if there is no page."""


def find_pages(group: GroupCache, path: list[TreePosition]) -> PrefixPages:
    """Return the group's best page for each block of the prefix that has this path."""
    block_size = group.block_size
    block_count = -(-path[-1].position // block_size)
    pages = no_pages(block_count)
    for branch, exit_position in path:
        first_block = branch.start // block_size
        cached = branch.pages[group.id][: exit_position // block_size - first_block]
        pages[first_block : first_block + len(cached)] = cached
    ends = group.pool.ends[pages]
    if block_size > group.unit:
        _add_partial_matches(group, path, pages, ends)
    return PrefixPages(pages, ends)


def _add_partial_matches(
    group: GroupCache, path: list[TreePosition], pages: Pages, ends: NDArray[np.int32]
) -> None:
    """Improve `pages` and `ends` with pages of which only the first tokens match the prefix.

    A sequence that diverges from the prefix within a block still has the block's first tokens in
    its page. Such a sequence either continues a branch that the prefix leaves, or is a fork.
    """
    block_size = group.block_size
    for branch, exit_position in reversed(path):
        if exit_position % block_size:
            block = exit_position // block_size
            page = group.page_at(branch, block)
            end = min(group.pool.ends[page], exit_position)
            if end > ends[block]:
                pages[block] = page
                ends[block] = end
        block_count = -(-exit_position // block_size)
        for fork_position in _fork_positions_to_try(group, branch, ends[:block_count]):
            block = fork_position // block_size
            end = min(fork_position, exit_position)
            if block * block_size < end and ends[block] < end:
                page = _page_in_forks(group, branch, fork_position)
                if page != NO_PAGE:
                    pages[block] = page
                    ends[block] = end


def _fork_positions_to_try(
    group: GroupCache, branch: Branch, ends: NDArray[np.int32]
) -> Iterable[int]:
    """Return the positions of the branch's forks in the blocks that `ends` shows as incomplete.

    All of the branch's fork positions are returned where filtering them would cost more.
    """
    if len(branch.forks) < _FEW_FORKS:
        return branch.forks
    block_size = group.block_size
    first_block = branch.start // block_size
    starts = np.arange(first_block, len(ends)) * block_size
    incomplete_starts = starts[ends[first_block:] < starts + block_size]
    if len(incomplete_starts) * block_size > len(branch.forks) * group.unit:
        return branch.forks
    offsets = np.arange(group.unit, block_size, group.unit)
    positions = (incomplete_starts[:, None] + offsets).ravel()
    return [position for position in positions.tolist() if position in branch.forks]


def _page_in_forks(group: GroupCache, branch: Branch, position: int) -> int:
    """Return a page for the block that contains `position`, from the branch's forks there.

    The search tries newer forks first, and goes on into their own forks within the same block. The
    result is NO_PAGE if none of them has a page for the block.
    """
    block = position // group.block_size
    stack = [reversed(branch.forks[position].values())]
    while stack:
        for fork in stack.pop():
            page = group.page_at(fork, block)
            if page != NO_PAGE:
                return page
            for child_position, children in fork.forks.items():
                if child_position // group.block_size == block:
                    stack.append(reversed(children.values()))
    return NO_PAGE
