"""Reads text files: UTF-8, or the encoding that a byte order mark declares."""

import codecs
import os
from pathlib import Path

from pyllama.errors import ArgumentError

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CONTROLS = bytes(set(range(32)) - set(b"\a\b\t\n\v\f\r\x1b"))  # terminals' logs have the others
_MAX_CONTROL_SHARE = 0.01  # a scraped corpus has a stray one here and there
_ADVICE = "if it is UTF-16, it lacks a byte order mark; save it as UTF-8"


def decode_text(data: bytes, origin: str) -> str:
    """Decode text as editors save it. The byte order mark goes; line ends stay."""
    declared = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    try:
        text = data.decode(declared or "utf-8")
    except UnicodeDecodeError as error:
        name, advice = (declared.removesuffix("-sig").upper(), "save it as UTF-8") if declared else ("UTF-8", _ADVICE)
        raise ArgumentError(f"{origin} is not valid {name} at byte {error.start}; {advice}") from None
    # Latin, Greek, Cyrillic and Arabic UTF-16 is often valid UTF-8, in which every other byte is a control character.
    if not declared and len(data) - len(data.translate(None, _CONTROLS)) > _MAX_CONTROL_SHARE * len(data):
        first = min(at for at in map(data.find, _CONTROLS) if at >= 0)
        raise ArgumentError(f"{origin} is not UTF-8 text: it has control characters from byte {first} on; {_ADVICE}")
    return text


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        return decode_text(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from error
