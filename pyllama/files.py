"""Where pyllama keeps files, and how it reads and writes them safely."""

import codecs
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from pyllama.errors import ArgumentError, OutputError

StrPath = str | os.PathLike[str]

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def cache_folder() -> Path:
    """The root of the kernel and model caches. It may not exist, and may not be writable."""
    if chosen := os.environ.get("PYLLAMA_CACHE"):
        return Path(os.path.expanduser(chosen))
    if sys.platform == "win32":
        root = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        root = "~/Library/Caches"
    else:
        root = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(root), "pyllama")


def output_path(text: str) -> Path:
    """A `Path` would forget a final separator, and so turn a folder's name into a file's."""
    if os.path.basename(text) in ("", ".", ".."):
        raise ArgumentError(f"the output must name a file, but {text!r} is a folder")
    return Path(text)


def _beside(target: Path) -> Path:
    if os.path.exists(target) and not os.path.isfile(target):
        raise OutputError(f"cannot write {target}: it is not a regular file")
    return target.with_name(f"{target.name}.{os.urandom(4).hex()}.partial")


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path beside `target`, and rename it to `target` once the block has written it whole."""
    partial = _beside(target)
    try:
        yield partial
        os.replace(partial, target)
    except OSError as error:
        raise OutputError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def decode_text(data: bytes, origin: str) -> str:
    """Decode text as editors save it: UTF-8, UTF-16 or UTF-32. The byte order mark goes; line ends stay."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    encoding = encoding or _unmarked_utf16(data) or "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        name = encoding.removesuffix("-sig").upper()
        raise ArgumentError(f"{origin} is not valid {name} at byte {error.start}; save it as UTF-8") from None


def _unmarked_utf16(data: bytes) -> str | None:
    """Mostly Latin text in UTF-16 has a zero in every other byte, which no UTF-8 text has."""
    if len(data) % 2 == 0:
        for encoding, high, low in (("utf-16-le", data[1::2], data[::2]), ("utf-16-be", data[::2], data[1::2])):
            if high.count(0) > len(high) / 2 and low.count(0) <= len(low) / 20:
                return encoding
    return None


def read_text(path: StrPath) -> str:
    try:
        return decode_text(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from error


def check_output(target: Path, inputs: Mapping[Path, str]) -> None:
    """Before slow work: `target` can be written, and is none of `inputs` under any name. Each maps to what it is."""
    for path, what in inputs.items():
        with suppress(OSError):
            if target.samefile(path):
                raise OutputError(f"cannot write {target}: it is {what}")
    try:
        probe = _beside(target)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise OutputError(f"cannot write {target}: {error.strerror}") from error
