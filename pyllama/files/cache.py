"""Cache files whose contents are acted on unchecked, such as machine code.

Each starts with a digest of its name and the rest, against damage. None is used if another user could have written it.
"""

import hashlib
import logging
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

from pyllama.errors import OutputError
from pyllama.files.output import FileKind, writing

log = logging.getLogger(__name__)

_DIGEST_BYTES = 32
_SEALED = FileKind("a cache file", lambda path: True, 0o644)


def _is_private_group(path: str, group: int) -> bool:
    """Whether only this user is in it. Systems that give each user such a group have a umask of 002."""
    if sys.platform != "linux" or group == 0:  # containers put any user in root's group
        return False
    import grp
    import pwd

    with suppress(OSError):
        if "system.posix_acl_access" in os.listxattr(path):  # the group's bits then stand for other users too
            return False
    try:
        user, entry = pwd.getpwuid(os.geteuid()), grp.getgrgid(group)
    except KeyError:
        return False
    return (user.pw_gid, user.pw_name) == (group, entry.gr_name) and set(entry.gr_mem) <= {user.pw_name}


def _others_can_write(path: str, status: os.stat_result, *, is_above: bool = False) -> bool:
    """In a sticky folder that `is_above` ours, such as /tmp, others can add entries but cannot swap ours."""
    if sys.platform == "win32":  # its modes say nothing, and the default folder is private
        return False
    # In a sandbox, root may go by another number.
    if status.st_uid not in (0, os.geteuid()) and status.st_uid != os.stat("/").st_uid:
        return True
    mode = status.st_mode
    if stat.S_ISLNK(mode) or (is_above and mode & stat.S_ISVTX):
        return False
    return bool(mode & stat.S_IWOTH or (mode & stat.S_IWGRP and not _is_private_group(path, status.st_gid)))


def exposed_folder(folder: Path) -> str | None:
    """`folder`, or one on the way to it, if another user can write there. Those that do not exist yet are passed."""
    for start in dict.fromkeys((os.path.abspath(folder), os.path.realpath(folder))):
        path, below = start, None
        while path != below:
            with suppress(OSError):
                if _others_can_write(path, os.lstat(path), is_above=path != start):
                    return path
            path, below = os.path.dirname(path), path
    return None


def make_cache_folder(folder: Path, mode: int = 0o755) -> None:
    """Create `folder` and those above it, so that others cannot write to them whatever the umask."""
    if not folder.is_dir():
        if folder.parent != folder:
            make_cache_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)


def _seal(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.stem.encode() + payload).digest()


def read_sealed(path: Path) -> bytes | None:
    """The payload, or None if the file is missing, damaged or open to another user."""
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or _others_can_write(str(path), status) or exposed_folder(path.parent):
            log.info("%s is not used, because another user could have written it", path)
            return None
        data = path.read_bytes()
    except OSError:
        return None
    if data[:_DIGEST_BYTES] != _seal(path, data[_DIGEST_BYTES:]):
        log.info("%s is damaged, and will be made again", path)
        return None
    return data[_DIGEST_BYTES:]


def try_write_sealed(path: Path, payload: bytes) -> str | None:
    """Write the file. The result is None, or else why it could not be kept."""
    if exposed := exposed_folder(path.parent):
        return f"another user can write to {exposed}"
    try:
        make_cache_folder(path.parent)
        with suppress(FileNotFoundError):
            if path.is_symlink() or _others_can_write(str(path), path.lstat()):
                path.unlink()  # or the new file would be as open as the old
        with writing(path, _SEALED) as file:
            file.write(_seal(path, payload) + payload)
    except (OSError, OutputError):
        if read_sealed(path) is None:  # Windows cannot replace a copy that another process is reading
            return f"cannot write to {path.parent}"
    return None
