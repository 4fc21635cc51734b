"""Checksums of cached files, kept with their sizes and times so that an unchanged file is not read again."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pyllama import progress
from pyllama.errors import ModelFileError, OutputError
from pyllama.files import cache_folder, writing
from pyllama.files.cache import make_cache_folder
from pyllama.ggml import GgufFile

_MIN_SHOWN = 256 << 20
_COARSEST_TICK = 2 * 10**9  # of file times, in nanoseconds


class FileRecord(NamedTuple):
    """A file's size, time and checksum as pyllama wrote it, by which later damage is found."""

    size: int
    mtime_ns: int
    sha256: str
    # Of a conversion only:
    converter: int = 0
    commit: str = ""
    is_provisional: bool = False  # its checkpoint was in the cache, and may have lacked some of the hub's files


def digest(key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:12]


def checksum(path: Path) -> str:
    if path.stat().st_size >= _MIN_SHOWN:
        progress.report("Checking the file's contents")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _place(key: object) -> Path:
    return cache_folder() / "records" / digest(key)


def _key(path: Path) -> str:
    """Relative within pyllama's cache, which can then be moved."""
    root = cache_folder()
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else os.path.realpath(path)


def _write(key: object, value: object) -> None:
    with suppress(OSError, OutputError):  # the work is then redone
        make_cache_folder(_place(key).parent)
        with writing(_place(key)) as file:
            file.write(json.dumps(value).encode())


def remember(fact: object) -> None:
    _write(fact, True)


def is_remembered(fact: object) -> bool:
    return os.path.exists(_place(fact))


def read_record(path: Path) -> FileRecord | None:
    try:
        return FileRecord(**json.loads(_place(_key(path)).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def forget(path: Path) -> None:
    with suppress(OSError):
        _place(_key(path)).unlink()


def seal(path: Path, sha256: str | None, converter: int = 0, commit: str = "", is_provisional: bool = False) -> None:
    """Record a file that pyllama has just written. Without `sha256`, it is read.

    Its time is rounded down, so that a write in the same tick shows, and an archive's coarser times do not.
    """
    with suppress(OSError):
        stat = path.stat()
        if excess := stat.st_mtime_ns % _COARSEST_TICK:
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns - excess))
        with path.open("r+b") as file:
            os.fsync(file.fileno())  # or after a power cut the record could vouch for zeros
        sha256 = sha256 or checksum(path)  # after the time is set: a process that opens it meanwhile would see a write
        record = FileRecord(stat.st_size, path.stat().st_mtime_ns, sha256, converter, commit, is_provisional)
        _write(_key(path), record._asdict())


def is_intact(path: Path, record: FileRecord) -> bool:
    """Whether the file still has the recorded contents. It is read only if its time has changed."""
    try:
        stat = path.stat()
        if (stat.st_size, stat.st_mtime_ns) == (record.size, record.mtime_ns):
            return True
        if stat.st_size != record.size or checksum(path) != record.sha256:
            return False
    except OSError:
        return False
    _write(_key(path), record._replace(mtime_ns=stat.st_mtime_ns)._asdict())
    return True


def remembered_checksum(path: Path) -> str:
    """The checksum of another program's file, which is left as it is."""
    stat = path.stat()
    record = read_record(path)
    if not record or (record.size, record.mtime_ns) != (stat.st_size, stat.st_mtime_ns):
        record = FileRecord(stat.st_size, stat.st_mtime_ns, checksum(path))
        _write(_key(path), record._asdict())
    return record.sha256


def is_undamaged(path: Path) -> bool:
    """Whether a file matches its record. Without one, weights must at least be as long as their header says."""
    if record := read_record(path):
        return is_intact(path, record)
    try:
        if path.suffix == ".gguf":
            GgufFile(path, use_mmap=False)
        elif path.suffix == ".safetensors":
            from pyllama.convert.hf.tensor_files import Safetensors  # slow to import

            Safetensors([path])
    except ModelFileError:
        return False
    return path.is_file()
