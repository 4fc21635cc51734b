"""Writes output files: beside their target, under a name that ends in `.partial`, and renamed when whole.

A writer holds a lock on its partial file, so one without a lock was left by a process that was killed.
"""

import os
import re
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pyllama.errors import ArgumentError, OutputError

_PARTIAL = r".*\.pyllama-[0-9a-f]{8}\.partial"
_MAX_STEM = 50  # characters of a target's name that its partial file's has, so that any name leaves room
_ACL = "system.posix_acl_access"


class FileKind(NamedTuple):
    """What an output is. It replaces only an empty file, or one that `matches`."""

    name: str  # such as "a model"
    matches: Callable[[Path], bool]
    mode: int = 0o666  # of a new file, before the umask

    @classmethod
    def starting_with(cls, magic: bytes, name: str, mode: int = 0o666) -> "FileKind":
        def matches(path: Path) -> bool:
            with path.open("rb") as file:
                return file.read(len(magic)) == magic

        return cls(name, matches, mode)


def output_path(text: str) -> Path:
    """A `Path` would forget a final separator, and so turn a folder's name into a file's."""
    if os.path.basename(text) in ("", ".", ".."):
        raise ArgumentError(f"the output must name a file, but {text!r} is a folder")
    return Path(text)


def check_output(target: Path, inputs: Mapping[Path, str], kind: FileKind | None = None) -> None:
    """Check, before slow work, that `target` can be written and is none of `inputs`. Each maps to what it is."""
    for path, what in inputs.items():
        with suppress(OSError):
            if target.samefile(path):
                raise OutputError(f"cannot write {target}: it is {what}")
    with _explained(target):
        _replaced(target, kind)
        with _partial_file(Path(os.path.realpath(target)), 0o600):
            pass


@contextmanager
def writing(target: Path, kind: FileKind | None = None) -> Iterator[BinaryIO]:
    """Yield a new file that takes the place of `target`, or of what it links to, once the block has written it.

    It gets the permissions of the file that it replaces. Without `kind`, it replaces any regular file.
    """
    with _explained(target):
        mode = 0o600 if _replaced(target, kind) else kind.mode if kind else 0o666
        final = Path(os.path.realpath(target))
        with _partial_file(final, mode) as file:
            yield file
            file.flush()
            if old := _replaced(target, kind):  # again, as the writing may have taken hours
                _inherit(file.fileno(), final, old)
            if sys.platform == "win32":  # which cannot rename an open file
                file.close()
            os.replace(file.name, final)


def remove_stale_partials(folder: Path, target_name: str | None = None) -> None:
    """Remove the partial files that killed writers left in `folder`.

    The older form NAME.1234abcd.partial could be a user's own file, so it goes only for `target_name`.
    """
    older = rf"|{re.escape(target_name)}\.[0-9a-f]{{8}}\.partial" if target_name else ""
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith(".partial") and re.fullmatch(_PARTIAL + older, name, re.DOTALL):
                with suppress(OSError):
                    _remove_if_unlocked(folder / name)


def _remove_if_unlocked(path: Path) -> None:
    if sys.platform == "win32":  # which refuses while it is open
        path.unlink()
    elif stat.S_ISREG(path.lstat().st_mode):
        import fcntl

        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()


@contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {target}: {error.strerror or error}") from error


def _replaced(target: Path, kind: FileKind | None) -> os.stat_result | None:
    """The status of the file that would be replaced, if there is one. Raises if it must be spared."""
    if re.fullmatch(_PARTIAL, target.name, re.DOTALL):
        raise OutputError(f"cannot write {target}: such names are for unfinished files, which are removed")
    try:
        old = target.stat()  # not of the resolved path: the system refuses a stranger's link in /tmp
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(old.st_mode):
        raise OutputError(f"cannot write {target}: it is not a regular file")
    if kind and old.st_size and not kind.matches(target):
        raise OutputError(f"cannot write {target}: it exists, and is not {kind.name}; remove it, or give another name")
    return old


@contextmanager
def _partial_file(final: Path, mode: int) -> Iterator[BinaryIO]:
    """A new file beside `final`. It is removed at the end, unless it has been renamed."""
    remove_stale_partials(final.parent, final.name)
    while True:
        path = final.with_name(f"{final.name[:_MAX_STEM]}.pyllama-{os.urandom(4).hex()}.partial")
        try:
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                if sys.platform != "win32":
                    import fcntl

                    with suppress(OSError):  # where there are no locks, nothing is taken for stale either
                        fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # else another process took it for stale before it was locked
                    yield file
                    return
        finally:
            with suppress(OSError):
                path.unlink()


def _inherit(descriptor: int, final: Path, old: os.stat_result) -> None:
    """Give a new file the owner, group and mode of the old, as far as this user may."""
    if sys.platform == "win32":
        return
    if final.parent.stat().st_mode & stat.S_ISVTX and old.st_uid != os.geteuid():
        return  # anyone can leave a file in /tmp, in order to read what replaces it
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    mode = old.st_mode & 0o777
    if os.fstat(descriptor).st_gid != old.st_gid:  # another group gets no more than everyone had
        mode &= 0o707 | (mode & 0o007) << 3
    if sys.platform == "linux":
        with suppress(OSError):  # with a list, the group's bits are only its mask
            os.setxattr(descriptor, _ACL, os.getxattr(final, _ACL))
    with suppress(OSError):  # FAT has no modes
        os.fchmod(descriptor, mode)
