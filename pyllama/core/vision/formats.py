"""Names the files that are refused as images: by Pillow's plugins, and by signature where it has none."""

import re
import struct
from contextlib import suppress

from PIL import Image

_TEXT = rb"(?i)(\xef\xbb\xbf)?\s*"
_SIGNATURES = {
    "empty": rb"\Z",
    "an AVIF file": rb"....ftyp(avi[fs]|mif1.{4,20}avif)",
    "a HEIC file": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "audio, which is not supported": rb"RIFF....WAVE|ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]|fLaC|OggS|....ftypM4A",
    "a video": rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ",
    "a JPEG XL file": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a PDF file": rb"%PDF-",
    "a ZIP archive": rb"PK\x03\x04",
    "an HTML page": _TEXT + rb"(<[?!].*)?<(!doctype html|html|head|body)",
    "an SVG drawing": _TEXT + rb"(<[?!].*)?<svg",
    "a Git LFS pointer": rb"version https://git-lfs",
    "text": rb"[^\0-\x08\x0e-\x1f]+\Z",
}


def has_format(data: bytes, name: str) -> bool:
    """Whether Pillow's plugin of that name knows the first bytes. Its decoder does not see them."""
    accept = Image.OPEN[name][1]
    with suppress(IndexError, struct.error):  # too few
        return bool(accept and accept(data[:16]))
    return False


def describe_file(data: bytes) -> str:
    """Words to follow "it is"."""
    for words, signature in _SIGNATURES.items():
        if re.match(signature, data[:1024], re.DOTALL):
            return words
    Image.init()
    return next((f"in the {name} format" for name in Image.ID if has_format(data, name)), "of no known format")
