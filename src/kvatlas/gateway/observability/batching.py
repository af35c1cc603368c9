"""Putting off bookkeeping until there is a batch of it, or until somebody reads its result."""

from collections.abc import Callable
from typing import Generic, TypeVar

_BATCH_SIZE = 64
_T = TypeVar("_T")


class Batcher(Generic[_T]):
    """Passes items to a function in batches.

    Between two requests the processor's caches go cold, so one loop over many records costs a
    fraction of what handling each at once does. A reader calls `flush` first.
    """

    def __init__(self, handle: Callable[[_T], None]) -> None:
        self._handle = handle
        self._items: list[_T] = []

    def add(self, item: _T) -> None:
        self._items.append(item)
        if len(self._items) >= _BATCH_SIZE:
            self.flush()

    def flush(self) -> None:
        items, self._items = self._items, []
        for item in items:
            self._handle(item)
