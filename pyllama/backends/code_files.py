"""Compiled code on disk. Each file starts with a digest of its name and the rest, so that damage is never run."""

import hashlib
import logging
from functools import cache
from pathlib import Path

from pyllama.errors import OutputError
from pyllama.files import replacing

log = logging.getLogger(__name__)

_DIGEST_BYTES = 32


def _seal(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.stem.encode() + payload).digest()


def read_sealed(path: Path) -> bytes | None:
    """None if it is missing or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if data[:_DIGEST_BYTES] != _seal(path, data[_DIGEST_BYTES:]):
        log.info("%s is damaged, and will be compiled again", path)
        return None
    return data[_DIGEST_BYTES:]


def write_sealed(path: Path, payload: bytes) -> None:
    """A failure only warns."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_bytes(_seal(path, payload) + payload)
    except (OSError, OutputError):
        if read_sealed(path) is None:  # Windows cannot replace a copy that another process is reading
            _warn_unwritable(path.parent)


@cache
def _warn_unwritable(folder: Path) -> None:
    log.warning("cannot write to %s, so kernels are compiled at every start; set PYLLAMA_CACHE", folder)
