"""Where pyllama keeps files, and how it reads and writes them safely."""

import os
import sys
from pathlib import Path

from pyllama.files.output import FileKind, check_output, output_path, remove_stale_partials, writing
from pyllama.files.text import decode_text, read_text

__all__ = [
    "FileKind",
    "StrPath",
    "cache_folder",
    "check_output",
    "decode_text",
    "output_path",
    "read_text",
    "remove_stale_partials",
    "system_cache_folder",
    "writing",
]

StrPath = str | os.PathLike[str]


def system_cache_folder() -> Path:
    """Where the system has each of a user's programs keep its cache."""
    if sys.platform == "win32":
        root = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        root = "~/Library/Caches"
    else:
        root = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(root))


def cache_folder() -> Path:
    """The root of the kernel and model caches. It may not exist, and may not be writable."""
    chosen = os.environ.get("PYLLAMA_CACHE")
    return Path(os.path.expanduser(chosen)) if chosen else system_cache_folder() / "pyllama"
