"""Files that stay open for long, such as models, and that another program may overwrite or cut meanwhile."""

import os
import threading
import time
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllama.errors import ModelFileError

_CLOCK_TICK_NS, _COARSE_CLOCK_TICK_NS = 20_000_000, 2_000_000_000  # the second is for times in whole seconds
_SETTLING_SECONDS = 0.05


class FileStamp(NamedTuple):
    """Tells one content of a file from any other, without reading it. No program can set `changed_ns` back."""

    inode: int
    nbytes: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileStamp":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class WatchedFile:
    """An open file. Renaming, replacing or deleting it leaves its bytes as they were, and writing to it does not."""

    def __init__(self, path: Path) -> None:
        self.path, self._absolute = path, path.absolute()
        self._file, self._lock = path.open("rb", buffering=0), threading.Lock()
        weakref.finalize(self, self._file.close).atexit = False
        self.descriptor = self._file.fileno()
        status = os.fstat(self.descriptor)
        self.stamp = FileStamp.of(status)
        self._seen = status.st_ctime_ns, self._attributes(status)
        tick = _CLOCK_TICK_NS if status.st_ctime_ns % 10**9 else _COARSE_CLOCK_TICK_NS
        self.has_final_stamp = time.time_ns() - status.st_ctime_ns > tick  # else a write might not change it
        self.is_changed = False

    def _attributes(self, status: os.stat_result) -> tuple[int, ...] | None:
        """What else moves a file's change time. None once it has lost its name, after which anything may."""
        try:
            is_there = os.path.samestat(status, self._absolute.stat())
        except OSError:
            return None
        return (status.st_nlink, status.st_mode, status.st_uid, status.st_gid) if is_there else None

    def _was_written(self) -> bool:
        (changed_ns, before), status = self._seen, os.fstat(self.descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.stamp.nbytes, self.stamp.modified_ns):
            return True
        if status.st_ctime_ns == changed_ns:
            return False
        if (now := self._attributes(status)) is not None and now == before:
            return True  # and its modification time was put back
        self._seen = status.st_ctime_ns, now
        return False

    def _stays_written(self) -> bool:
        """A rename that is under way has set the change time, but not yet the name."""
        time.sleep(_SETTLING_SECONDS)
        return self._was_written()

    def check(self) -> None:
        """Raise if the file has been written to since it was opened. Call it after reading, not only before."""
        try:
            if self.is_changed or (self._was_written() and self._stays_written()):
                self.is_changed = True
                raise ModelFileError(
                    f"{self.path} was changed or cut while in use, and must be loaded again; "
                    "to update such a file, rename a new one over it"
                )
        except OSError as error:
            raise ModelFileError(f"cannot read {self.path}: {error.strerror}") from error

    def read(self, offset: int, nbytes: int) -> NDArray[np.uint8]:
        """A copy of bytes that the file had when it was opened."""
        try:
            with self._lock:
                self._file.seek(offset)
                data = np.fromfile(self._file, np.uint8, nbytes)
        except OSError as error:
            raise ModelFileError(f"cannot read {self.path}: {error.strerror}") from error
        if data.size != nbytes:
            self.is_changed = True
        self.check()
        return data
