"""A memory-mapped GGUF reader that checks every count, length and offset against the file."""

import math
import mmap
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from pyllama.errors import ModelFileError, OutOfMemoryError
from pyllama.files import StrPath
from pyllama.files.mapping import FileMapping, map_file
from pyllama.files.watched import WatchedFile
from pyllama.ggml.buffer import HUGE_PAGE, Buffer, HostBuffer
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.tensor import Tensor, stored
from pyllama.ggml.types import Bytes, GgmlType, Shape, round_up

STRING, ARRAY = 8, 9
NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
DEFAULT_ALIGNMENT = 32
_MAX_AXES = 4
_MAX_ENTRIES = 1 << 20  # of keys, and of tensors
MAX_STRINGS = 1 << 24  # in one array
_MAX_HEADER = 256 << 20  # bytes; in a large file, a damaged length could otherwise have most of it copied
_STRING_WINDOW = 1 << 15
_SMALLEST_KEY, _SMALLEST_TENSOR_INFO = 13, 24
_OTHER_FILES = (
    ((b"lmgg", b"fmgg", b"tjgg", b"algg"), "a GGML file from before GGUF; convert the original model again"),
    ((b"PK\x03\x04", b"\x80\x02"), "a zip archive or a PyTorch checkpoint"),
    ((b"version https://git-lfs",), "a Git LFS pointer; run `git lfs pull` to get the model"),
    ((b"\x1f\x8b",), "compressed with gzip"),
)


class MappedBuffer(HostBuffer):
    """A tensor's part of a mapped file."""

    def __init__(self, region: FileMapping, start: int, nbytes: int) -> None:
        super().__init__(np.frombuffer(region, np.uint8, nbytes, start))
        self._region, self._start, self.mapped_file = region, start, region.file

    def read(self, start: int = 0, stop: int | None = None) -> Bytes:
        self._region.file.check()
        return super().read(start, stop)

    def release(self) -> None:
        _drop_pages(self._region, self._start, self._start + self.data.size)
        self._region.file.check()


class FileBuffer(Buffer):
    """A tensor's part of a file, copied to memory at each read."""

    def __init__(self, file: WatchedFile, start: int, nbytes: int) -> None:
        self._file, self._span = file, range(start, start + nbytes)

    def read(self, start: int = 0, stop: int | None = None) -> Bytes:
        span = self._span[start:stop]
        try:
            return self._file.read(span.start, len(span))
        except MemoryError:
            path = self._file.path
            raise OutOfMemoryError(f"there is no memory left to read {path} into; try it with mmap") from None


def _drop_pages(region: mmap.mmap, start: int, stop: int) -> None:
    """Unmap pages from this process. They stay in the system's file cache, and come back when read.

    Reading one byte can map a huge page's worth around it, so the neighbourhood goes too.
    """
    if hasattr(mmap, "MADV_DONTNEED"):
        start = max(0, start - start % mmap.PAGESIZE - HUGE_PAGE)
        with suppress(OSError):  # locked pages
            region.madvise(mmap.MADV_DONTNEED, start, stop + HUGE_PAGE - start)


class _Cursor:
    def __init__(self, data: FileMapping) -> None:
        self.data, self.offset = data, 0

    def need(self, nbytes: int, what: str) -> None:
        if self.offset + nbytes > len(self.data):
            raise ModelFileError(
                f"the file is cut short or damaged: it would need at least {self.offset + nbytes} bytes "
                f"to hold {what}, but has {len(self.data)}"
            )
        if self.offset + nbytes > _MAX_HEADER:
            raise ModelFileError(
                f"the file may be damaged: with {what}, its header would take {self.offset + nbytes} bytes, "
                f"but the limit is {_MAX_HEADER}"
            )

    def take(self, nbytes: int, what: str) -> bytes:
        self.need(nbytes, what)
        self.offset += nbytes
        return self.data[self.offset - nbytes : self.offset]

    def number(self, code: str, what: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}"), what))[0]

    def string(self, what: str) -> str:
        return self.take(self.number("Q", what), what).decode(errors="surrogateescape")

    def strings(self, count: int, what: str) -> list[str]:
        self.need(8 * count, what)
        if count > MAX_STRINGS:
            raise ModelFileError(f"{what} has {count} strings, but the limit is {MAX_STRINGS}")
        found: list[str] = []
        while len(found) < count:
            found += (run := self._short_strings(count - len(found)))
            # Whatever ended that run goes singly, with enough more to repay a run that found little.
            found += [self.string(what) for _ in range(min(count - len(found), max(64 - len(run), 1)))]
        return found

    def _short_strings(self, most: int) -> list[str]:
        """The next strings, for as long as each has 1 to 255 bytes and no NUL. A loop takes five times as long.

        The length of such a string is one byte and seven zeros, so runs of zeros show where the strings are.
        """
        window = np.frombuffer(self.data[self.offset : self.offset + _STRING_WINDOW], np.uint8)
        is_text = window != 0
        edges = np.flatnonzero(is_text[1:] != is_text[:-1]) + 1
        zeros, texts, next_zeros = (edges[first::2][: min(most, (len(edges) - 1) // 2)] for first in range(3))
        if not len(zeros) or zeros[0] != 1 or not is_text[0]:
            return []
        regular = (texts - zeros == 7) & (texts + window[zeros - 1] == next_zeros - 1)
        count = len(regular) if regular.all() else int(regular.argmin())
        if count == 0:
            return []
        size = int(next_zeros[count - 1]) - 1
        run = window[:size].copy()
        run[zeros[:count] - 1] = 0  # each length byte becomes a separator
        self.offset += size
        return bytes(run[is_text[:size]]).decode(errors="surrogateescape").split("\0")[1:]

    def value(self, key: str) -> Any:
        what = f"the value of {key:.100}"
        kind, count = self.number("I", what), 1
        if is_array := kind == ARRAY:
            kind, count = self.number("I", what), self.number("Q", what)
        if kind == STRING:
            return self.strings(count, what) if is_array else self.string(what)
        if kind in NUMBER_CODES:
            dtype = np.dtype(f"<{NUMBER_CODES[kind]}")
            values = np.frombuffer(self.take(count * dtype.itemsize, what), dtype)
            return values if is_array else values[0]
        raise ModelFileError(f"{what} has type {kind}, which is unknown or not allowed there")


class GgufFile:
    """The metadata and tensors of a file. Tensors are views of a memory map or, without `use_mmap`, read on demand."""

    def __init__(self, path: StrPath, *, use_mmap: bool = True) -> None:
        self.path = Path(path)
        try:
            self.source = WatchedFile(self.path)
            region = _map(self.source)
            cursor = _Cursor(region)
            self.version, n_tensors, n_keys = _read_header(cursor)
            self.typed_keys = _unique(_read_keys(cursor, n_keys))  # with NumPy's scalars, for writing a copy
            self.metadata = Metadata(self.typed_keys)
            infos = [_read_tensor_info(cursor) for _ in range(n_tensors)]
            self.tensors = self._locate(infos, cursor, use_mmap)
        except OSError as error:
            raise ModelFileError(f"cannot open {self.path}: {error.strerror}") from error
        except ModelFileError as error:
            raise ModelFileError(f"{self.path}: {error}") from None
        _drop_pages(region, 0, cursor.offset)
        self.source.check()

    def _locate(self, infos: list[tuple[str, Shape, GgmlType, int]], at: _Cursor, use_mmap: bool) -> dict[str, Tensor]:
        alignment = self.metadata.count("general.alignment", DEFAULT_ALIGNMENT)
        if alignment & (alignment - 1):
            raise ModelFileError(f"general.alignment is {alignment}, which is no power of two")
        data_start = round_up(at.offset, alignment)
        sizes = [type.nbytes(math.prod(shape)) for _, shape, type, _ in infos]
        expected = max((data_start + info[3] + size for info, size in zip(infos, sizes, strict=True)), default=0)
        if expected > len(at.data):
            raise ModelFileError(
                f"the file is cut short or damaged: its tensors end at {expected} bytes, but it has {len(at.data)}"
            )
        tensors: dict[str, Tensor] = {}
        for (name, shape, type, offset), size in zip(infos, sizes, strict=True):
            if name in tensors:
                raise ModelFileError(f"the tensor {name} appears twice")
            if offset % alignment:
                raise ModelFileError(f"the tensor {name} is at offset {offset}, not at a multiple of {alignment}")
            start = data_start + offset
            buffer = MappedBuffer(at.data, start, size) if use_mmap else FileBuffer(self.source, start, size)
            tensors[name] = stored(buffer, shape, type, name)
        spans = sorted((offset, offset + size, name) for (name, _, _, offset), size in zip(infos, sizes, strict=True))
        for (_, stop, first), (start, _, second) in pairwise(spans):
            if start < stop:
                raise ModelFileError(f"the file is damaged: the tensors {first:.100} and {second:.100} overlap")
        return tensors


def leading_keys(path: Path) -> dict[str, Any] | None:
    """The keys of a file, up to any damage. None if it is no GGUF file."""
    file, keys = WatchedFile(path), {}
    if not file.stamp.nbytes or not b"GGUF".startswith((region := _map(file))[:4]):
        return None
    with suppress(ModelFileError):
        cursor = _Cursor(region)
        for key, value in _read_keys(cursor, _read_header(cursor)[2]):
            keys[key] = value  # those before an error are kept
    return keys


def _map(file: WatchedFile) -> FileMapping:
    if file.stamp.nbytes == 0:
        raise ModelFileError("the file is empty: it has 0 bytes, and a GGUF header alone takes 24")
    return map_file(file)


def _identify(start: bytes) -> str:
    for marks, description in _OTHER_FILES:
        if start.startswith(marks):
            return description
    if start[4:9] == b"\0\0\0\0{":
        return "a safetensors file; give its folder, or convert that with llama-convert"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith(b"<"):
        return "an HTML or XML page, probably the error page of a failed download"
    if text.startswith(b"{"):
        return "a JSON document"
    return f"of an unknown kind that starts with {start[:4]!r}"


def _read_header(cursor: _Cursor) -> tuple[int, int, int]:
    if not b"GGUF".startswith(cursor.data[:4]):
        raise ModelFileError(f"not a GGUF file: it is {_identify(cursor.data[:256])}")
    _, version, n_tensors, n_keys = struct.unpack("<4sIQQ", cursor.take(24, "the header"))
    if version and version & 0xFFFF == 0:
        raise ModelFileError("this GGUF file is big-endian; only little-endian files can be read")
    if version not in (2, 3):
        raise ModelFileError(f"this is GGUF version {version}; only versions 2 and 3 can be read")
    cursor.need(n_keys * _SMALLEST_KEY + n_tensors * _SMALLEST_TENSOR_INFO, f"{n_keys} keys and {n_tensors} tensors")
    if max(n_keys, n_tensors) > _MAX_ENTRIES:
        raise ModelFileError(f"it has {n_keys} keys and {n_tensors} tensors, but the limit is {_MAX_ENTRIES} of each")
    return version, n_tensors, n_keys


def _read_keys(cursor: _Cursor, n_keys: int) -> Iterator[tuple[str, Any]]:
    for _ in range(n_keys):
        key = cursor.string("a key")
        yield key, cursor.value(key)


def _unique(pairs: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise ModelFileError(f"the key {key!r:.100} appears twice")
        values[key] = value
    return values


def _read_tensor_info(cursor: _Cursor) -> tuple[str, Shape, GgmlType, int]:
    name = cursor.string("a tensor's name")
    what = f"the tensor {name:.100}"
    n_axes = cursor.number("I", what)
    if n_axes > _MAX_AXES:
        raise ModelFileError(f"{what} has {n_axes} axes, but the limit is {_MAX_AXES}")
    shape = tuple(cursor.number("Q", what) for _ in range(n_axes))[::-1] or (1,)
    number = cursor.number("I", what)
    try:
        type = GgmlType(number)
    except ValueError:
        raise ModelFileError(f"{what} has type {number}, which is unknown or no longer in use") from None
    if 0 in shape or shape[-1] % type.block_size:
        raise ModelFileError(f"{what} has shape {shape}, which type {type.name} cannot hold")
    return name, shape, type, cursor.number("Q", what)
