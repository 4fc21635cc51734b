"""Opaque handles. A freed or wrong one raises; one that is never freed is collected like any object."""

from typing import Any, Generic, TypeVar

from pyllama.errors import HandleError

T = TypeVar("T")


class Handle(Generic[T]):
    """An opaque reference to a core object. Freeing it frees the handles that it owns."""

    __slots__ = ("_owned", "_target")

    def __init__(self, target: T) -> None:
        self._target: T | None = target
        self._owned: list[Handle[Any]] = []

    def __repr__(self) -> str:
        return f"<{'freed ' if self._target is None else ''}{type(self).__name__} at {id(self):#x}>"


def unwrap(handle: Handle[T], kind: type[Handle[T]]) -> T:
    if not isinstance(handle, kind):
        raise HandleError(f"expected a {kind.__name__}, but got {handle!r:.80}")
    target = handle._target
    if target is None:
        raise HandleError(f"this {kind.__name__} has been freed")
    return target


def owned_by(handle: Handle[Any]) -> list[Any]:
    """The live list of handles that `handle` owns."""
    return handle._owned


def free(handle: Handle[T], kind: type[Handle[T]]) -> None:
    """A call that is running on another thread keeps what it needs, and finishes."""
    unwrap(handle, kind)
    handle._target = None
    while handle._owned:
        owned = handle._owned.pop()
        free(owned, type(owned))
