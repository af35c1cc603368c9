"""Whether a target's cache can take one more conversation without evicting one that is active.

A target's working set is the prompts of its running requests, and of those that ended a short while
ago. A prefix that several prompts share counts once. So the turns of one conversation count once
too, and no session id is needed. An engine evicts what was used longest ago, so it keeps the whole
working set for as long as that fits.
"""

import heapq
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvatlas.routing.in_flight import KEY_BYTES, ROUTING_BLOCK_SIZE, InFlightPrefixes, sampled_keys

USABLE_SHARE = 0.85
"""The share of a cache that prompts may fill. The rest is for outputs and for the next turns."""

_FOLLOW_UP_SHARE = 0.8
_MOST_TURNS_FROM_ONE_PREFIX = 8
_REMEMBERED_PREFIXES = 100_000

Slots = NDArray[np.int64]


class _HeldPrompt(NamedTuple):
    slot: int
    sampled_keys: bytes
    tokens: int


class WorkingSets:
    """The working set of each target. A target whose capacity is not known always has space."""

    def __init__(self) -> None:
        self._prefixes = InFlightPrefixes()
        self._slots: dict[str, int] = {}
        self._tokens = np.zeros(0)
        self._capacity = np.zeros(0)
        """These two have an element for each slot."""
        self._running: dict[int, _HeldPrompt] = {}
        self._idle: list[tuple[float, _HeldPrompt]] = []
        """A heap of the prompts whose requests have ended, by the time at which each fades."""

    @property
    def next_fading(self) -> float:
        return self._idle[0][0] if self._idle else math.inf

    def set_targets(self, capacities: Mapping[str, int | None]) -> None:
        """Name all targets, each with the tokens that its cache holds."""
        for name, slot in list(self._slots.items()):
            if name not in capacities and not self._tokens[slot]:
                self._prefixes.remove_slot(self._slots.pop(name))
        for name, capacity in capacities.items():
            self.set_capacity(name, capacity)

    def set_capacity(self, name: str, tokens: int | None) -> None:
        if name not in self._slots:
            slot = self._slots[name] = self._prefixes.add_slot()
            if slot == len(self._tokens):
                self._tokens = np.append(self._tokens, 0.0)
                self._capacity = np.append(self._capacity, 0.0)
        self._capacity[self._slots[name]] = math.inf if tokens is None else USABLE_SHARE * tokens

    def slots_of(self, names: Sequence[str]) -> Slots:
        return np.array([self._slots[name] for name in names], np.int64)

    def add(self, request_id: int, name: str, keys: bytes, tokens: int) -> None:
        """Add the prompt of a request that has been sent. `keys` are its routing keys."""
        prompt = _HeldPrompt(self._slots[name], sampled_keys(keys), tokens)
        self._running[request_id] = prompt
        self._tokens[prompt.slot] += tokens - self._prefixes.add(
            prompt.slot, prompt.sampled_keys, 0
        )

    def end(self, request_id: int, fades_at: float) -> None:
        heapq.heappush(self._idle, (fades_at, self._running.pop(request_id)))

    def fade(self, now: float) -> None:
        while self._idle and self._idle[0][0] <= now:
            slot, keys, tokens = heapq.heappop(self._idle)[1]
            self._tokens[slot] -= tokens - self._prefixes.remove(slot, keys, 0)

    def free_tokens(self, slots: Slots) -> float:
        return float((self._capacity[slots] - self._tokens[slots]).sum())

    def lacks_space(self, slots: Slots, keys: bytes, tokens: int) -> NDArray[np.bool_] | None:
        """Return True for each target that a prompt does not fit on, or None if it fits on all."""
        held = self._tokens[slots]
        excess = held + tokens - self._capacity[slots]
        if excess.max() <= 0:
            return None
        shared = self._prefixes.tokens(sampled_keys(keys), slots)
        lacking: NDArray[np.bool_] = (excess > (0 if shared is None else shared)) & (held > 0)
        return lacking if lacking.any() else None


class FollowUps:
    """Tells the next turn of a conversation from the start of a new one.

    Both may hit the cache, the new conversation on its system prompt. But each turn hits a longer
    prefix than the turn before, whereas new conversations hit the same prefix over and over.
    """

    def __init__(self) -> None:
        self._hits: OrderedDict[bytes, int] = OrderedDict()
        """How many requests have hit exactly the prefix that ends with each routing key."""

    def is_follow_up(self, keys: bytes, tokens: int, hit: int) -> bool:
        if hit < _FOLLOW_UP_SHARE * tokens:
            return False
        return self._hits.get(_last_key(keys, hit), 0) < _MOST_TURNS_FROM_ONE_PREFIX

    def count(self, keys: bytes, hit: int) -> None:
        if key := _last_key(keys, hit):
            self._hits[key] = self._hits.pop(key, 0) + 1
            if len(self._hits) > _REMEMBERED_PREFIXES:
                self._hits.popitem(last=False)


def _last_key(keys: bytes, tokens: int) -> bytes:
    end = KEY_BYTES * (tokens // ROUTING_BLOCK_SIZE)
    return keys[max(end - KEY_BYTES, 0) : end]
