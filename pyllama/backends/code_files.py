"""The caches of compiled code. Where one cannot be used, kernels are compiled at every start, with a warning."""

import hashlib
import logging
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from pyllama.files.cache import exposed_folder, make_cache_folder, read_sealed, try_write_sealed

__all__ = ["digest_of", "is_private_folder", "read_sealed", "write_sealed"]

log = logging.getLogger(__name__)


def digest_of(sources: Iterable[Path]) -> str:
    """Names a state of the files that some code follows from."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()


def write_sealed(path: Path, payload: bytes) -> None:
    """Keep compiled code for `read_sealed`. A failure only warns."""
    if fault := try_write_sealed(path, payload):
        _warn(fault)


def is_private_folder(folder: Path) -> bool:
    """Create `folder` for a library that keeps code there with any modes, and say whether it may be used."""
    if not exposed_folder(folder):
        with suppress(OSError):
            make_cache_folder(folder, 0o700)
    if exposed := exposed_folder(folder):
        _warn(f"another user can write to {exposed}")
    elif not os.access(folder, os.W_OK):
        _warn(f"cannot write to {folder}")
    elif sys.platform != "win32" and folder.stat().st_mode & 0o011:
        _warn(f"other users can enter {folder}")
    else:
        return True
    return False


@cache
def _warn(fault: str) -> None:
    log.warning("%s, so kernels are compiled at every start; set PYLLAMA_CACHE to a folder of your own", fault)
