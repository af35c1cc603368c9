"""`PrefixCache` is the object that an engine creates, and from which it opens leases."""

from collections.abc import Iterable
from typing import NamedTuple

from kvatlas.cache.cache_state import CacheState
from kvatlas.cache.event_emitter import EventEmitter
from kvatlas.cache.groups import MAX_TOKENS, Group, check_integer, choose_match_unit
from kvatlas.cache.integrity import check_integrity
from kvatlas.cache.lease import Lease
from kvatlas.cache.pool import DEVICE, HOST
from kvatlas.cache.steps import Copy
from kvatlas.cache.token_sequence import TokenSequence
from kvatlas.cache.tree import TreePosition
from kvatlas.events.model import Cleared, Event
from kvatlas.keys.own import scope_digest
from kvatlas.scope import Prompt

DEFAULT_PRIORITY = 35
MAX_PRIORITY = 100


class Usage(NamedTuple):
    """This counts one group's pages or slots. The first three fields add up to the device's."""

    in_use: int
    """Running leases have pinned these device pages."""
    cached: int
    """These device pages are not in use, and are evicted when room is needed."""
    free: int
    on_host: int


class PrefixCache:
    """The cache decides which pages each sequence reads and writes. It is not thread-safe.

    A hit is a multiple of `match_unit`, which must divide every block size, and defaults to the
    largest number that does. With `events`, the cache records its changes for `take_events`.
    """

    def __init__(
        self,
        groups: Iterable[Group],
        match_unit: int | None = None,
        *,
        max_leases: int | None = None,
        events: bool = False,
    ) -> None:
        if not isinstance(groups, Iterable):
            raise TypeError(f"groups must be a list of layer groups, not {type(groups).__name__}")
        self._groups = tuple(groups)
        self._unit = choose_match_unit(self._groups, match_unit)
        if max_leases is not None:
            max_leases = check_integer("max_leases", max_leases, 1)
        self._max_leases = max_leases
        self._emitter = EventEmitter(self._groups, self._unit) if events else None
        self._state = CacheState(self._groups, self._unit, self._emitter, self._max_leases)
        self._leases: set[Lease] = set()

    @property
    def groups(self) -> tuple[Group, ...]:
        return self._groups

    @property
    def match_unit(self) -> int:
        return self._unit

    @property
    def max_tokens(self) -> int:
        """A sequence of up to this many tokens is sure to get its pages once it runs alone."""
        limit = MAX_TOKENS
        for group in self._state.attention_groups:
            if group.window is not None:
                window_blocks = -(-(group.window - 1) // group.block_size)
                if group.pool.size > group.sink_blocks + window_blocks:
                    # With one page to spare, the window can slide over a sequence of any length.
                    continue
            limit = min(limit, group.pool.size * group.block_size)
        return limit

    def probe(self, prompt: Prompt) -> int:
        """Return how many tokens a lease would reuse now. A probe does not count as a use."""
        _require_prompt(prompt)
        state = self._state
        root = state.tree.roots.get(scope_digest(prompt.scope))
        if root is None:
            return 0
        limit = state.last_boundary(len(prompt))
        return state.match(TreePosition(root, 0), TokenSequence(prompt), limit).hit

    def open(
        self, prompt: Prompt, *, priority: int = DEFAULT_PRIORITY, reuse: bool = True
    ) -> Lease | None:
        """Return a lease that holds the prompt's longest hit, or starts from 0 without `reuse`.

        The result is None if `max_leases` are running, or if every slot of a recurrent group is in
        use. `priority` is from 0 to 100. The pages that the lease uses are evicted only after all
        pages of a lower priority.
        """
        _require_prompt(prompt)
        priority = check_integer("priority", priority, 0, MAX_PRIORITY)
        # The even class below this one is for the pages that leave a sliding window.
        eviction_class = 2 * priority + 1
        if self._state.saturated():
            return None
        lease = Lease(self._state, prompt, eviction_class, reuse, self._leases.remove)
        self._leases.add(lease)
        return lease

    def take_offloads(self) -> list[Copy]:
        """Return the copies to the host that evictions have planned since the last call.

        The copies make room for the steps planned so far, and must be complete before any of those
        steps runs.
        """
        self._state.offload_round += 1
        return [group.take_offloads() for group in self._state.groups if group.offloads]

    def take_events(self) -> list[Event]:
        """Return the events for what was stored, moved or removed since the last call, in order."""
        if self._emitter is None:
            raise ValueError("this cache keeps no events; make it with events=True")
        events = self._emitter.events
        self._emitter.events = []
        return events

    def clear(self) -> bool:
        """Drop everything that is cached. While any lease is open, return False and do nothing."""
        if self._leases:
            return False
        self._state = CacheState(self._groups, self._unit, self._emitter, self._max_leases)
        if self._emitter is not None:
            self._emitter.events.append(Cleared())
        return True

    def usage(self) -> list[Usage]:
        """Return the counts of each group's pages, in the order of `groups`."""
        pools = (group.pool for group in self._state.groups)
        return [
            Usage(
                in_use=pool.size - pool.available(),
                cached=pool.idle(DEVICE),
                free=pool.free(DEVICE),
                on_host=pool.host_size - pool.free(HOST),
            )
            for pool in pools
        ]

    def check(self) -> None:
        """Recount all pages and pins, and raise AssertionError if the cache is inconsistent.

        The check is slow, and is meant for tests.
        """
        allocations = [lease._allocation for lease in self._leases if lease._allocation is not None]
        check_integrity(self._state, allocations)


def _require_prompt(prompt: object) -> None:
    if not isinstance(prompt, Prompt):
        raise TypeError(f"expected Prompt(tokens, scope), not {type(prompt).__name__}")
