"""Files that stay open for long, such as models, and that another program may overwrite or cut meanwhile."""

import os
import threading
import time
import weakref
from pathlib import Path
from typing import NamedTuple

from pyllama.errors import ModelFileError

_CLOCK_TICK_NS, _COARSE_CLOCK_TICK_NS = 20_000_000, 2_000_000_000  # the second is for times in whole seconds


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
        self._file, self._lock = path.open("rb"), threading.Lock()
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
        status = os.fstat(self.descriptor)  # a rename that is under way sets the time first
        self._seen = status.st_ctime_ns, (now := self._attributes(status))
        return now is not None and now == before  # so it was written, and its modification time was put back

    def check(self) -> None:
        """Raise if the file has been written to since it was opened. Call it after reading, not only before."""
        try:
            if self.is_changed or self._was_written():
                self.is_changed = True
                raise ModelFileError(
                    f"{self.path} was changed or cut while in use, and must be loaded again; "
                    "to update such a file, rename a new one over it"
                )
        except OSError as error:
            raise ModelFileError(f"cannot read {self.path}: {error.strerror}") from error

    def read_into(self, out: memoryview, offset: int) -> None:
        """Fill `out` with bytes that the file had when it was opened, or raise."""
        try:
            with self._lock:
                self._file.seek(offset)
                self.is_changed |= self._file.readinto(out) != out.nbytes
        except OSError as error:
            raise ModelFileError(f"cannot read {self.path}: {error.strerror}") from error
        self.check()
