"""Offloaded blocks that are announced before the store that tells their tokens.

vLLM names an offloaded block only by its label. Usually the device's store has come first. But a
worker that pulls a prefix from a peer gets it into its host tier, and only then onto its device.
"""

from array import array
from collections.abc import Iterator

from kvatlas.events.model import Removed, Stored, Tier

OFFLOAD_WITHOUT_SALT = "blocks were offloaded without their salt"
AWAITING_TOKENS = "blocks were offloaded, and no store has yet told their tokens and salt"
"""The reason for a partial view that ends once all such blocks are known."""
MAX_BLOCKS = 1 << 16


class EarlyOffloads:
    """The stores of one rank that wait for their labels to get keys."""

    def __init__(self) -> None:
        self._by_label: dict[int, dict[tuple[int, Tier], Stored]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_label)

    def add(self, event: Stored, label: bytes) -> bool:
        """Keep one block of a store. Return False if the oldest had to be given up for it."""
        places = self._by_label.setdefault(int.from_bytes(label, "little"), {})
        places[event.group, event.tier] = event
        if len(self._by_label) <= MAX_BLOCKS:
            return True
        del self._by_label[next(iter(self._by_label))]
        return False

    def remove(self, event: Removed) -> None:
        for label in self._by_label.keys() & array("Q", event.labels):
            self._by_label[label].pop((event.group, event.tier), None)
            if not self._by_label[label]:
                del self._by_label[label]

    def take(self, labels: bytes) -> Iterator[tuple[Stored, bytes]]:
        """Yield and forget the waiting blocks that have these labels, each with its store."""
        for label in array("Q", labels):
            for event in self._by_label.pop(label, {}).values():
                yield event, label.to_bytes(8, "little")

    def clear(self) -> None:
        self._by_label.clear()
