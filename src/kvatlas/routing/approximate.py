"""An approximate index of what was lately sent to targets whose events do not tell everything.

These are hints for routing. They expire, and never enter a prediction or a dump.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvatlas._native import Chain, Table, count_leading_keys
from kvatlas.routing.in_flight import KEY_BYTES

LIFETIME_SECONDS = 900.0
MAX_KEYS = 1 << 18
"""The limit for each target, counting a prefix as often as it was sent."""

_FEWEST_KEYS_TO_LEARN_FROM = 16
_KEYS_PER_EXPIRY = 1 << 13
"""One call drops about this many expired keys, which takes a millisecond."""
_KEYS_PER_CLEAR = 128
"""Clearing a slot takes about as long as dropping this many keys."""


@dataclass(slots=True)
class _SentPrompts:
    prompts: deque[tuple[float, bytes]] = field(default_factory=deque)
    """The time at which each prompt expires, and its keys, the oldest first."""
    key_count: int = 0


class ApproximateIndex:
    """Remembers chains of prefix keys by the slot of the target that served each."""

    def __init__(self) -> None:
        self._table = Table()
        self._slots: list[_SentPrompts] = []
        self._next_expiry = float("-inf")

    def leading_keys(self, keys: bytes, slots: NDArray[np.int64]) -> NDArray[np.intp] | None:
        """Return how many leading keys each slot was sent, or None if no slot was sent any."""
        counts = np.empty(len(slots))
        was_sent = count_leading_keys(self._table, keys, slots, counts)
        return counts.astype(np.intp) if was_sent else None

    def add(self, slot: int, keys: bytes, cached_keys: int | None, now: float) -> None:
        """Remember a served prompt. `cached_keys` is the hit that the engine reported, if any."""
        while len(self._slots) <= slot:
            self._table.add_holder()
            self._slots.append(_SentPrompts())
        chain = Chain.from_keys(keys)
        if cached_keys is not None:
            self._learn_from_miss(slot, chain, keys, cached_keys)
        self._table.store(slot, keys, None, chain, 0)
        sent = self._slots[slot]
        sent.prompts.append((now + LIFETIME_SECONDS, keys))
        sent.key_count += len(chain) + 1
        while sent.key_count > MAX_KEYS:
            self._drop_oldest(slot)

    def forget(self, slot: int) -> None:
        if slot < len(self._slots):
            self._table.clear(slot)
            self._slots[slot] = _SentPrompts()

    def expire_if_due(self, now: float) -> None:
        """Drop the prompts that have expired. This visits every slot, so it runs once a second.

        If very many have expired, as after a quiet spell, the following calls drop the rest.
        """
        if now < self._next_expiry:
            return
        work = 0
        for slot, sent in enumerate(self._slots):
            while sent.prompts and sent.prompts[0][0] <= now:
                if work >= _KEYS_PER_EXPIRY:
                    return
                if sent.prompts[-1][0] <= now:
                    work += len(sent.prompts) + _KEYS_PER_CLEAR
                    self.forget(slot)
                    break
                work += self._drop_oldest(slot)
        if not self._table.tidy(_KEYS_PER_CLEAR):
            self._next_expiry = now + 1

    def _learn_from_miss(self, slot: int, chain: Chain, keys: bytes, cached_keys: int) -> None:
        """Forget older prompts too if the engine has evicted most of this one, as LRU implies."""
        remembered = self._table.reach(slot, chain, 0)
        if remembered < _FEWEST_KEYS_TO_LEARN_FROM or 2 * cached_keys >= remembered:
            return
        prompts = self._slots[slot].prompts
        shared = keys[: KEY_BYTES * remembered]
        newest = max(n for n, (_, other) in enumerate(prompts) if other.startswith(shared))
        # A hybrid model may miss where two prompts merely branch, without having evicted anything.
        if len(prompts[newest][1]) <= len(shared) + 2 * KEY_BYTES:
            for _ in range(newest + 1):
                self._drop_oldest(slot)

    def _drop_oldest(self, slot: int) -> int:
        """Drop a slot's oldest prompt, and return what it counted towards the slot's limit."""
        sent = self._slots[slot]
        _, keys = sent.prompts.popleft()
        self._table.remove(slot, keys)
        count = len(keys) // KEY_BYTES + 1
        sent.key_count -= count
        return count
