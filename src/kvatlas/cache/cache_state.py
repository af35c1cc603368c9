"""The cache state is what all leases of a cache share: the tree, and each group's pages."""

from collections.abc import Sequence
from typing import NamedTuple

from kvatlas.cache.event_emitter import EventEmitter
from kvatlas.cache.group_cache import GroupCache
from kvatlas.cache.groups import FullAttention, Group, RecurrentState
from kvatlas.cache.hits import longest_hit
from kvatlas.cache.lookup import PrefixPages, find_pages
from kvatlas.cache.token_sequence import TokenSequence
from kvatlas.cache.tree import RadixTree, TreePosition


class PrefixMatch(NamedTuple):
    """A prefix match is the result of looking a sequence up in the cache."""

    prefix: TreePosition
    """This is the longest prefix whose tokens are in the tree, with or without pages."""
    group_pages: list[PrefixPages]
    """These are each group's cached pages for `prefix`."""
    hit: int
    """Every group can resume after this many tokens."""


class CacheState:
    """The cache state has all that is cached. `PrefixCache.clear` replaces it with a new one."""

    def __init__(
        self,
        specs: Sequence[Group],
        unit: int,
        emitter: EventEmitter | None,
        max_leases: int | None,
    ) -> None:
        self.unit = unit
        self.tree = RadixTree(unit, len(specs), emitter)
        self.groups = [
            GroupCache(group_id, spec, unit, self.tree, emitter)
            for group_id, spec in enumerate(specs)
        ]
        full = [group for group in self.groups if isinstance(group.spec, FullAttention)]
        windows = [group for group in self.groups if group.window is not None]
        self.attention_groups = full + windows
        """Full attention comes first, so that its events introduce the labels that others use."""
        self.recurrent_groups = [
            group for group in self.groups if isinstance(group.spec, RecurrentState)
        ]
        dependent_groups = [group for group in self.groups if group not in full]
        for group in full:
            group.dependent_groups = dependent_groups
        self.only_full_attention = not dependent_groups
        self.steps_end_at_saves = any(
            isinstance(spec, RecurrentState) and not spec.saves_within_steps for spec in specs
        )
        """This is true if the engine can save some group's state only at the end of a step."""
        self.running_leases = 0
        self.offload_round = 0
        """This counts the engine's calls of `take_offloads`."""
        self._max_leases = max_leases

    def match(self, root: TreePosition, sequence: TokenSequence, limit: int) -> PrefixMatch:
        """Look up the first `limit` tokens of a sequence under its scope's root."""
        prefix = self.tree.match(root, sequence, limit)
        path = prefix.path()
        group_pages = [find_pages(group, path) for group in self.groups]
        hit = longest_hit(self.groups, group_pages, prefix.position)
        return PrefixMatch(prefix, group_pages, hit)

    def last_boundary(self, length: int) -> int:
        """Return the longest hit that is possible for a sequence of `length` tokens.

        The last token is always computed, because the engine needs its logits.
        """
        return max(length - 1, 0) // self.unit * self.unit

    def saturated(self) -> bool:
        """Return whether `max_leases` or a lack of state slots keeps another lease from running."""
        if self.running_leases == self._max_leases:
            return True
        return any(not group.pool.available() for group in self.recurrent_groups)

    def has_offloads(self) -> bool:
        return any(group.offloads for group in self.groups)
