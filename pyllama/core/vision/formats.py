"""What a file that was given as an image is, and whether it is whole, without decoding it."""

import re
import zlib
from collections.abc import Iterator

FORMATS = "PNG, JPEG, WebP, GIF or BMP"

_TEXT = rb"(?i)(\xef\xbb\xbf)?\s*"
_SIGNATURES = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{13}\0\0\0",
    "empty": rb"\Z",
    "an AVIF file": rb"....ftyp(avi[fs]|mif1.{4,20}avif)",
    "a HEIC file": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "audio, which is not supported": rb"RIFF....WAVE|ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]|fLaC|OggS|....ftypM4A",
    "a video": rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ",
    "a TIFF or camera raw file": rb"II[*+]\0|MM\0[*+]",
    "a JPEG XL file": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a JPEG 2000 file": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "a Photoshop file": rb"8BPS",
    "an icon file": rb"\0\0\x01\0|icns",
    "a PDF file": rb"%PDF-",
    "a PostScript file": rb"%!PS",
    "a ZIP archive": rb"PK\x03\x04",
    "an HTML page": _TEXT + rb"(<[?!].*)?<(!doctype html|html|head|body)",
    "an SVG drawing": _TEXT + rb"(<[?!].*)?<svg",
    "a Git LFS pointer": rb"version https://git-lfs",
    "text": rb"[^\0-\x08\x0e-\x1f]+\Z",
}


def format_of(data: bytes) -> str:
    """One of FORMATS, or else words to follow "it is"."""
    start = data[:1024]
    return next((name for name, sign in _SIGNATURES.items() if re.match(sign, start, re.DOTALL)), "of no known format")


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, slice]]:
    at = 8
    while at + 8 <= len(data):
        end = at + 8 + int.from_bytes(data[at : at + 4], "big")
        yield data[at + 4 : at + 8], slice(at + 8, end)
        at = end + 4


def png_chunk(data: bytes, name: bytes) -> bytes | None:
    return next((data[span] for own, span in _png_chunks(data) if own == name), None)


def _jpeg_is_cut(data: bytes) -> bool:
    """A thumbnail among the first segments has an end marker of its own, and phones append data after the real one."""
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF and 0xC0 <= data[at + 1] < 0xFF and data[at + 1] != 0xDA:
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return data.find(b"\xff\xd9", at) < 0


def _is_cut(data: bytes, kind: str) -> bool:
    """A GIF or a BMP shows it only when it is decoded."""
    if kind == "PNG":
        return png_chunk(data, b"IEND") is None
    if kind == "WebP":
        return 8 + int.from_bytes(data[4:8], "little") > len(data)
    return kind == "JPEG" and _jpeg_is_cut(data)


def _png_is_changed(data: bytes) -> bool:
    """Pillow checks the sums of the chunks before the pixels, but not those of the pixels."""
    view = memoryview(data)
    for name, span in _png_chunks(data):
        if name == b"IEND":
            break
        if name == b"IDAT" and zlib.crc32(view[span.start - 4 : span.stop]).to_bytes(4) != view[span.stop :][:4]:
            return True
    return False


def damage_of(data: bytes, kind: str) -> str | None:
    if _is_cut(data, kind):
        return "it is cut short"
    return "its pixels do not match their checksum" if kind == "PNG" and _png_is_changed(data) else None
