"""The LRU cache for values that `functools.lru_cache` cannot keep: those bounded by size, or stored by the caller."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class LruCache(Generic[K, V]):
    """A mapping that drops its least recently used values to stay within a count and a total size. Not thread-safe.

    A value that is above `max_size` by itself empties the cache, and is not kept.
    """

    def __init__(
        self, max_items: int = sys.maxsize, *, max_size: int = 0, size_of: Callable[[V], int] = lambda _: 0
    ) -> None:
        self._max_items, self._max_size, self._size_of = max_items, max_size, size_of
        self._values: OrderedDict[K, V] = OrderedDict()

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: K) -> V | None:
        if key not in self._values:
            return None
        self._values.move_to_end(key)
        return self._values[key]

    def peek(self, key: K) -> V | None:
        """As `get`, but not counted as a use."""
        return self._values.get(key)

    def put(self, key: K, value: V) -> V:
        values = self._values
        values[key] = value
        values.move_to_end(key)
        size = sum(map(self._size_of, values.values()))
        while len(values) > self._max_items or size > self._max_size:
            size -= self._size_of(values.popitem(last=False)[1])
        return value

    def get_or_make(self, key: K, make: Callable[[], V]) -> V:
        """The kept value, even if that is None, or else what `make` gives, which is then kept."""
        return self.put(key, self._values[key] if key in self._values else make())

    def pop(self, key: K) -> V | None:
        return self._values.pop(key, None)

    def discard(self, value: V) -> None:
        """Drop this very value, under whatever keys it is kept."""
        for key in [key for key, each in self._values.items() if each is value]:
            del self._values[key]

    def values(self) -> Iterator[V]:
        return iter(self._values.values())

    def clear(self) -> None:
        self._values.clear()
