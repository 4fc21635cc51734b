"""The lock that makes threads take turns on a context."""

import os
import threading
import weakref
from contextlib import AbstractContextManager

from pyllama.errors import HandleError


class ContextLock:
    """A context's reentrant lock. Held across a fork, it raises in the child, which has lost the holder's work."""

    def __init__(self) -> None:
        self._lock, self._abandoned = threading.RLock(), False
        _locks.add(self)

    def held(self) -> AbstractContextManager[object]:
        """For `with`. This is the native lock, which an interrupt cannot leave taken."""
        if self._abandoned:
            raise HandleError("another thread was using this context when the process forked; make a new one")
        return self._lock

    def after_fork(self) -> None:
        self._abandoned = not self._lock.acquire(blocking=False)
        if not self._abandoned:
            self._lock.release()


def _after_fork() -> None:
    for lock in _locks:
        lock.after_fork()


_locks: weakref.WeakSet[ContextLock] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
