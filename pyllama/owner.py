"""Whose request is being prepared. Caches of what requests hold are keyed by it, since a hit shows in the timing."""

import hashlib
import marshal
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, Generic, ParamSpec, TypeVar

from pyllama.lru import LruCache

P = ParamSpec("P")
T = TypeVar("T")

cache_owner = ContextVar("cache_owner", default="")  # the server sets it to a digest of the API key


def owned_cache(size: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """As `functools.lru_cache`, but an owner is served only its own results."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @lru_cache(size)
        def kept(_: str, /, *args: Any, **kwargs: Any) -> T:
            return function(*args, **kwargs)

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            cached: Callable[..., T] = kept
            return cached(cache_owner.get(), *args, **kwargs)

        return call

    return decorate


class OwnedCache(Generic[T]):
    """An LruCache that threads can share, keyed by plain data. An owner is served only its own values."""

    def __init__(self, values: LruCache[bytes, T]) -> None:
        self._values, self._lock = values, threading.Lock()

    def get_or_make(self, key: object, make: Callable[[], T]) -> T:
        """`make` runs outside the lock. Its value is not kept if the key is not plain data."""
        try:
            data = marshal.dumps([cache_owner.get(), key], 2)  # later versions write equal values differently
        except ValueError:
            return make()
        digest = hashlib.sha256(data).digest()
        with self._lock:
            value = self._values.get(digest)
        if value is None:
            value = make()
            with self._lock:
                self._values.put(digest, value)
        return value

    def discard(self, value: T) -> None:
        with self._lock:
            self._values.discard(value)
