"""The cache as an engine sees it."""

from collections.abc import Iterable
from typing import NamedTuple

from kvatlas.cache.announcer import Announcer
from kvatlas.cache.content import Content
from kvatlas.cache.groups import MAX_TOKENS, Group, choose_unit, whole
from kvatlas.cache.integrity import check_integrity
from kvatlas.cache.inventory import Inventory
from kvatlas.cache.lease import Lease
from kvatlas.cache.pool import DEVICE, HOST
from kvatlas.cache.steps import Copy
from kvatlas.cache.tree import Place
from kvatlas.events.model import Cleared, Event
from kvatlas.keys.own import scope_digest
from kvatlas.scope import Prompt

DEFAULT_PRIORITY = 35
MAX_PRIORITY = 100


class Usage(NamedTuple):
    """One group's pages, or slots. The first three add up to the device's."""

    in_use: int
    cached: int
    """Not in use, and evicted when needed."""
    free: int
    on_host: int


class PrefixCache:
    """Decides which pages each sequence reads and writes. Use it from one thread at a time.

    A hit is a multiple of `match_unit`, which must divide every block size, and defaults to the
    largest number that does. With `events`, changes are kept for `take_events`.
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
        self._unit = choose_unit(self._groups, match_unit)
        self._max_leases = None if max_leases is None else whole("max_leases", max_leases, 1)
        self._announcer = Announcer(self._groups, self._unit) if events else None
        self._inventory = Inventory(self._groups, self._unit, self._announcer, self._max_leases)
        self._leases: set[Lease] = set()

    @property
    def groups(self) -> tuple[Group, ...]:
        return self._groups

    @property
    def match_unit(self) -> int:
        return self._unit

    @property
    def max_tokens(self) -> int:
        """The longest sequence that is sure to get its pages once it is the only one."""
        limits = [MAX_TOKENS]
        for store in self._inventory.paged:
            pages, block = store.pool.size, store.block
            if store.window is None or pages <= store.sink_blocks - (1 - store.window) // block:
                limits.append(pages * block)
        return min(limits)

    def probe(self, prompt: Prompt) -> int:
        """How many tokens a lease would reuse now. Changes nothing, not even recency."""
        _require_prompt(prompt)
        inventory = self._inventory
        root = inventory.tree.roots.get(scope_digest(prompt.scope))
        if root is None:
            return 0
        limit = inventory.last_boundary(len(prompt))
        return inventory.find(Place(root, 0), Content(prompt), limit).hit

    def open(
        self, prompt: Prompt, *, priority: int = DEFAULT_PRIORITY, reuse: bool = True
    ) -> Lease | None:
        """A lease that holds the prompt's longest hit, or without `reuse` starts from nothing.

        None if `max_leases` are running, or if every slot of a recurrent group is in use. What the
        lease uses is evicted after all of a lower `priority`, which is from 0 to 100.
        """
        _require_prompt(prompt)
        # The rank below each priority's is for pages that a window has merely passed over.
        rank = 2 * whole("priority", priority, 0, MAX_PRIORITY) + 1
        if self._inventory.saturated():
            return None
        lease = Lease(self._inventory, prompt, rank, reuse, self._leases.remove)
        self._leases.add(lease)
        return lease

    def take_offloads(self) -> list[Copy]:
        """The copies to the host that evictions have planned since the last call.

        They make room for the steps planned so far, and must be complete before any of those runs.
        """
        self._inventory.offload_round += 1
        return [store.take_offloads() for store in self._inventory.stores if store.offloads]

    def take_events(self) -> list[Event]:
        """What was stored, moved or removed since the last call, in order."""
        if self._announcer is None:
            raise ValueError("this cache keeps no events; make it with events=True")
        events, self._announcer.events = self._announcer.events, []
        return events

    def clear(self) -> bool:
        """Drop everything. False, with nothing dropped, while any lease is open."""
        if self._leases:
            return False
        self._inventory = Inventory(self._groups, self._unit, self._announcer, self._max_leases)
        if self._announcer is not None:
            self._announcer.events.append(Cleared())
        return True

    def usage(self) -> list[Usage]:
        """For each group."""
        return [
            Usage(
                pool.size - pool.available(),
                pool.idle(DEVICE),
                pool.free(DEVICE),
                pool.host_size - pool.free(HOST),
            )
            for pool in (store.pool for store in self._inventory.stores)
        ]

    def check(self) -> None:
        """Recount everything, and raise AssertionError if the books disagree. For tests: slow."""
        holdings = [lease._holding for lease in self._leases if lease._holding is not None]
        check_integrity(self._inventory, holdings)


def _require_prompt(prompt: object) -> None:
    if not isinstance(prompt, Prompt):
        raise TypeError(f"expected Prompt(tokens, scope), not {type(prompt).__name__}")
