"""A least-recently-used cache whose limit is in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_V = TypeVar("_V")


class BoundedCache(Generic[_V]):
    """Keeps values up to a total size, as `size_of` measures it. Threads may share it."""

    def __init__(self, max_bytes: int, size_of: Callable[[_V], int]) -> None:
        self._max_bytes = max_bytes
        self._size_of = size_of
        self._values: OrderedDict[Hashable, _V] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _V | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def put(self, key: Hashable, value: _V) -> None:
        with self._lock:
            self._remove(key)
            self._values[key] = value
            self._bytes += self._size_of(value)
            while self._bytes > self._max_bytes:
                self._remove(next(iter(self._values)))

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._remove(key)

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            self._bytes = 0

    def _remove(self, key: Hashable) -> None:
        if key in self._values:
            self._bytes -= self._size_of(self._values.pop(key))
