"""Whose request is being prepared. Caches of what requests hold are keyed by it, since a hit shows in the timing."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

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
