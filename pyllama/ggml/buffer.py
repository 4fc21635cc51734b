"""Storage for tensors."""

import mmap
import sys
from abc import ABC, abstractmethod
from contextlib import suppress

import numpy as np

from pyllama.errors import OutOfMemoryError, UnsupportedError
from pyllama.files.watched import WatchedFile
from pyllama.ggml.types import Bytes

HUGE_PAGE = 2 << 20
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Buffer(ABC):
    """A tensor's bytes, wherever they live. Offsets are those of the tensor in a GGUF file."""

    writable = False
    mapped_file: WatchedFile | None = None  # whoever reads the bytes in place checks it afterwards

    @abstractmethod
    def read(self, start: int = 0, stop: int | None = None) -> Bytes:
        """The bytes, possibly as a view."""

    def write(self, start: int, data: Bytes) -> None:
        raise UnsupportedError(f"a {type(self).__name__} cannot be written")

    def release(self) -> None:  # noqa: B027 - optional
        """End a reading: give back memory that a later one can fill again, and raise if the bytes changed meanwhile."""


class HostBuffer(Buffer):
    """Bytes in this process's memory."""

    def __init__(self, data: Bytes) -> None:
        self.data, self.writable = data, data.flags.writeable
        self.address: int = data.ctypes.data

    def read(self, start: int = 0, stop: int | None = None) -> Bytes:
        return self.data[start:stop]

    def write(self, start: int, data: Bytes) -> None:
        self.data[start : start + data.size] = data


def reserve(nbytes: int, *, huge_pages: bool = False) -> Bytes:
    """Page-aligned zeros that cost no memory until they are written."""
    size = max(nbytes, 1) + (HUGE_PAGE if huge_pages else 0)
    try:
        if sys.platform == "win32":
            region = mmap.mmap(-1, size)
        else:  # Python's default is a shared mapping, through which a forked child would write to its parent
            region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except (OSError, OverflowError) as error:
        raise OutOfMemoryError(f"cannot reserve {nbytes / 2**20:.0f} MiB of memory: {error}") from error
    data = np.frombuffer(region, np.uint8)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel built without them
            region.madvise(mmap.MADV_HUGEPAGE)
        data = data[-data.ctypes.data % HUGE_PAGE :]
    return data[:nbytes]
