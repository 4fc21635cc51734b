"""From an image file or a data URL to upright RGB pixels."""

import binascii
import io
import re
import struct
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import BmpImagePlugin, ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from pyllama.errors import ArgumentError
from pyllama.files import StrPath

FORMATS = "PNG, JPEG, WebP, GIF or BMP"
MAX_PIXELS = 8192 * 8192
MAX_SIDE = 65535
MAX_FILE_BYTES = 512 << 20

# Called directly, so that no other decoder sees the bytes. JPEG's reads the first image of an MPO.
_DECODERS: dict[str, Callable[[io.BytesIO], Image.Image]] = {
    "PNG": PngImagePlugin.PngImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
}
_TRANSPOSES: dict[Any, Image.Transpose] = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DATA_URL = re.compile(r"\s*data:([^,;]{0,200})([^,]{0,1000}),", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PROBE_COLOURS = 51 * np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).T
_decoding = threading.Lock()  # the filters of warnings are global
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


def check_size(width: int, height: int, name: str) -> None:
    if min(width, height) < 1:
        raise ArgumentError(f"{name} has no pixels: it is {width} x {height}")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ArgumentError(
            f"{name} is too large: it is {width} x {height}, and the limits are {MAX_PIXELS:,} pixels "
            f"and {MAX_SIDE:,} a side"
        )


def _has_format(data: bytes, name: str) -> bool:
    """Whether Pillow's plugin of that name knows the first bytes. Its decoder does not see them."""
    accept = Image.OPEN[name][1]
    with suppress(IndexError, struct.error):  # too few
        return bool(accept and accept(data[:16]))
    return False


def _describe_file(data: bytes) -> str:
    """Words to follow "it is", for a file that is refused: by signature, or else by Pillow's plugins."""
    for words, signature in _SIGNATURES.items():
        if re.match(signature, data[:1024], re.DOTALL):
            return words
    Image.init()
    return next((f"in the {name} format" for name in Image.ID if _has_format(data, name)), "of no known format")


def _format_of(data: bytes) -> str:
    """The key of its decoder, or else an empty string."""
    return next((kind for kind in _DECODERS if _has_format(data, kind.upper())), "")


def open_image(data: bytes, name: str) -> Image.Image:
    """Decode a file: RGB and upright, with white behind what is transparent. Errors call it `name`."""
    if not (kind := _format_of(data)):
        raise ArgumentError(f"{name} is {_describe_file(data)}; an image must be {FORMATS}")
    with _decoding, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        try:
            return _decoded(data, kind, name)
        except (ArgumentError, MemoryError):
            raise
        except Image.DecompressionBombError:
            raise ArgumentError(f"{name} is too large: the limit is {MAX_PIXELS:,} pixels") from None
        except Exception as error:  # noqa: BLE001 - decoders raise many kinds
            raise ArgumentError(f"{name} is a broken {kind} file: {error}") from None


def _decoded(data: bytes, kind: str, name: str) -> Image.Image:
    if kind == "JPEG" and _jpeg_is_cut(data):  # which Pillow allows if another library sets LOAD_TRUNCATED_IMAGES
        raise OSError("it is cut short")
    key = dict(_png_chunks(data)).get(b"tRNS") if kind == "PNG" else None
    image = _DECODERS[kind](io.BytesIO(data))
    check_size(*image.size, name)
    image.load()
    if key and image.mode in ("L", "RGB"):
        image.info["transparency"] = _in_eight_bits(key[: 2 * len(image.mode)], depth=data[24])
    return as_rgb(image)


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk's name and body. Only the pixels' checksums are checked, which Pillow's decoder skips.

    Its `verify` would also refuse a file with a damaged comment, which browsers show.
    """
    view, at = memoryview(data), 8
    while (chunk := data[at + 4 : at + 8]) != b"IEND":
        if (end := at + 8 + int.from_bytes(data[at : at + 4])) > len(data):
            raise OSError("it is cut short")
        if chunk == b"IDAT" and zlib.crc32(view[at + 4 : end]).to_bytes(4) != data[end : end + 4]:
            raise OSError("its pixels do not match their checksum")
        yield chunk, view[at + 8 : end]
        at = end + 4


def _jpeg_is_cut(data: bytes) -> bool:
    """A thumbnail among the first segments has an end marker of its own, and phones append data after the real one."""
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF and 0xC0 <= data[at + 1] < 0xFF and data[at + 1] != 0xDA:
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return data.find(b"\xff\xd9", at) < 0


def _in_eight_bits(key: memoryview, depth: int) -> int | tuple[int, ...]:
    """A PNG's transparent colour is given in the file's own depth."""
    most = 2**depth - 1
    samples = [one >> 8 if depth == 16 else (one & most) * 255 // most for one in np.frombuffer(key, ">u2").tolist()]
    return samples[0] if len(samples) == 1 else tuple(samples)


def as_rgb(image: Image.Image) -> Image.Image:
    """A new image with no metadata: in sRGB, upright, and with white behind what is transparent."""
    try:
        transpose = _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation))
    except Exception:  # noqa: BLE001 - the pixels are good without it
        transpose = None
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):
        image = _narrowed(image)
    if profile:
        image = _in_srgb(image, profile)
    if image.has_transparency_data:
        clear, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(clear, mask=clear)
    image = image.convert("RGB") if transpose is None else image.convert("RGB").transpose(transpose)
    image.info.clear()
    return image


def _narrowed(image: Image.Image) -> Image.Image:
    """From 16-bit grey, which Pillow would clip."""
    samples = np.asarray(image)
    grey = (samples.clip(0, 0xFFFF) >> 8).astype(np.uint8)
    if (key := image.info.get("transparency")) is not None:
        grey[samples == key] = 255
    return Image.fromarray(grey)


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert from a colour profile. One that is broken, or for another kind of pixel, counts as none."""
    from PIL import ImageCms

    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, ImportError):
        return image
    probe = Image.fromarray(_PROBE_COLOURS).convert(mode)
    changes = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    if mode != "CMYK" and np.abs(changes).max() <= 1:  # it is sRGB, whose pixels would only be rounded
        return image
    converted = transform.apply(image.convert(mode))
    if image.has_transparency_data:
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted


def image_from_file(path: StrPath, name: str | None = None) -> Image.Image:
    """Open an image file. Errors call it `name`, or else by its path."""
    return open_image(read_image_file(path, name), name or str(path))


def read_image_file(path: StrPath, name: str | None = None) -> bytes:
    _refuse_remote(str(path))
    try:
        with open(path, "rb") as file:
            data = file.read(1024)
            if _format_of(data):
                data += file.read(MAX_FILE_BYTES)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read the image {name or path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ArgumentError(f"{name or path} is too large: an image file can have {MAX_FILE_BYTES >> 20} MiB")
    return data


def _refuse_remote(url: str) -> None:
    if re.match(r"\s*https?:/", url, re.IGNORECASE):
        raise ArgumentError("images are never fetched from http or https URLs; download the file, and give that")


def _from_base64(text: bytes) -> bytes:
    """In either alphabet, with any whitespace, padded or not."""
    letters = text.translate(_URL_SAFE, b" \t\r\n\f\v").rstrip(b"=")
    try:
        return binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
    except binascii.Error:
        raise ArgumentError("the image is not valid base64") from None


def image_from_url(url: str) -> Image.Image:
    """From a data URL. The bytes decide the format, whatever type it states."""
    return open_image(_from_url(url), "the image")


def stated_pixels(url: str) -> int:
    """From the header of a data URL's image, which is quick. 0 for one that `image_from_url` will refuse."""
    with _decoding, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        try:
            data = _from_url(url)
            width, height = _DECODERS[_format_of(data)](io.BytesIO(data)).size
            check_size(width, height, "")
        except Exception:  # noqa: BLE001 - decoders raise many kinds
            return 0
    return width * height


def _from_url(url: str) -> bytes:
    _refuse_remote(url)
    if not (head := _DATA_URL.match(url)):
        raise ArgumentError(f"the image must be a data URL, as data:image/png;base64,..., but starts {url[:24]!r}")
    media_type = head[1].strip().lower()
    if media_type and not media_type.startswith("image/") and not media_type.endswith("/octet-stream"):
        raise ArgumentError(f"the image has the type {media_type}; an image must be {FORMATS}")
    payload = unquote_to_bytes(url[head.end() :].encode(errors="replace"))
    return _from_base64(payload) if "base64" in head[2].lower() else payload
