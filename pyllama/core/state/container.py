"""The container of saved state: a JSON header and named sections of bytes, under one checksum.

docs/memory.md has the layout. Every version that was ever written must stay readable.
"""

import json
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from pyllama.errors import StateError
from pyllama.files import FileKind
from pyllama.ggml.types import Array, Bytes

MAGIC, VERSION = b"PYLLSTAT", 1
STATE_FILE = FileKind.starting_with(MAGIC, "state that pyllama saved", mode=0o600)  # it holds prompts
MAX_HEADER = 4 << 20  # bytes; as Python's objects, JSON can take thirty times its size
_PREFIX = struct.Struct("<8sIIQ")  # the magic, the version, the header's size, and the size of everything
_CHECKSUM = struct.Struct("<I")
_INTEGER = np.dtype("<i4")
_CHECKED_AT_ONCE = 1 << 20
_OTHER_KINDS = {
    b"nsgg": "a session file of llama.cpp, whose format pyllama does not read",
    b"qsgg": "a sequence file of llama.cpp, whose format pyllama does not read",
    b"GGUF": "a GGUF file, not saved state",
}


class Section(NamedTuple):
    """Its bytes are made only when they are written, so one section is in memory at a time."""

    nbytes: int
    make: Callable[[], Array]


def integers(values: Sequence[int]) -> Section:
    return Section(_INTEGER.itemsize * len(values), lambda: np.array(values, _INTEGER))


class Packed:
    def __init__(self, header: Mapping[str, Any], sections: Mapping[str, Section]) -> None:
        sizes = [[name, section.nbytes] for name, section in sections.items()]
        self._header, self._sections = json.dumps({**header, "sections": sizes}, separators=(",", ":")), sections
        body = sum(section.nbytes for section in sections.values())
        self.nbytes = _PREFIX.size + len(self._header) + body + _CHECKSUM.size

    def write(self, stream: BinaryIO) -> None:
        start = _PREFIX.pack(MAGIC, VERSION, len(self._header), self.nbytes) + self._header.encode("ascii")
        stream.write(start)
        checksum = zlib.crc32(start)
        for section in self._sections.values():
            data = section.make().reshape(-1).view(np.uint8).data
            stream.write(data)
            checksum = zlib.crc32(data, checksum)
        stream.write(_CHECKSUM.pack(checksum))


@dataclass(frozen=True)
class StateSource:
    name: str
    nbytes: int
    read: Callable[[int, int], Bytes]  # from a start to a stop

    @classmethod
    def of_memory(cls, data: Bytes) -> Self:
        return cls("the state", data.size, lambda start, stop: data[start:stop])

    @classmethod
    def of_file(cls, file: BinaryIO, name: str) -> Self:
        def read(start: int, stop: int) -> Bytes:
            file.seek(start)
            data = np.frombuffer(file.read(stop - start), np.uint8)
            if data.size != stop - start:
                raise StateError(f"{name} became shorter while it was being read")
            return data

        return cls(name, file.seek(0, os.SEEK_END), read)


class UnpackedState:
    """State that is whole, and has the right checksum. The source may go on after it."""

    def __init__(self, source: StateSource) -> None:
        self.name, self._source = source.name, source
        header_size, self.nbytes = self._sizes()
        body, end = _PREFIX.size + header_size, self.nbytes - _CHECKSUM.size
        checksum = 0
        for start in range(0, end, _CHECKED_AT_ONCE):
            checksum = zlib.crc32(source.read(start, min(start + _CHECKED_AT_ONCE, end)).data, checksum)
        if source.read(end, self.nbytes).tobytes() != _CHECKSUM.pack(checksum):
            raise StateError(f"{self.name} is damaged: its checksum is wrong")
        with self.parsing():
            self.header: dict[str, Any] = json.loads(source.read(_PREFIX.size, body).tobytes())
            sizes = {name: count(size, end) for name, size in self.header["sections"]}
            starts = list(accumulate(sizes.values(), initial=body))
            require(starts[-1] == end, "its sections do not add up to its size")
            self._spans = dict(zip(sizes, pairwise(starts), strict=True))

    def _sizes(self) -> tuple[int, int]:
        name, given = self.name, self._source.nbytes
        prefix = self._source.read(0, min(given, _PREFIX.size)).tobytes()
        if not MAGIC.startswith(prefix[: len(MAGIC)]):
            raise StateError(f"{name} is {_OTHER_KINDS.get(prefix[:4], 'not state that pyllama saved')}")
        if given < _PREFIX.size:
            raise StateError(f"{name} is cut short: it has only {given} bytes")
        _, version, header_size, nbytes = _PREFIX.unpack(prefix)
        if version != VERSION:
            raise StateError(f"{name} has format version {version}, but this release reads version {VERSION}")
        if not _PREFIX.size + header_size + _CHECKSUM.size <= nbytes <= given:
            raise StateError(f"{name} is cut short or damaged: it should have {nbytes} bytes, but has {given}")
        if header_size > MAX_HEADER:
            raise StateError(f"{name} is damaged: its header has {header_size} bytes, and the limit is {MAX_HEADER}")
        return header_size, nbytes

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """For reading the header, which another program may have written with a right checksum."""
        try:
            yield
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
            fault = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise StateError(f"{self.name} is malformed: {fault}") from None

    def __contains__(self, section: str) -> bool:
        return section in self._spans

    def size_of(self, section: str) -> int:
        start, stop = self._spans[section]
        return stop - start

    def count_of(self, section: str) -> int:
        """Of the integers in it."""
        return self.size_of(section) // _INTEGER.itemsize

    def read(self, section: str) -> Bytes:
        return self._source.read(*self._spans[section])

    def integers(self, section: str, limit: int) -> list[int]:
        """For use while `parsing`."""
        values = self.read(section).view(_INTEGER)
        fits = not values.size or 0 <= int(values.min()) <= int(values.max()) < limit
        require(fits, f"its {section} should be from 0 to {limit - 1}")
        listed: list[int] = values.tolist()
        return listed


def owner_of(file: BinaryIO) -> str:
    """The `owner` in the header of a file, without reading the rest. Empty if it has none, or is damaged."""
    file.seek(0)
    try:
        magic, _, header_size, _ = _PREFIX.unpack(file.read(_PREFIX.size))
        return str(json.loads(file.read(min(header_size, MAX_HEADER)))["owner"]) if magic == MAGIC else ""
    except (struct.error, LookupError, TypeError, ValueError, RecursionError):
        return ""


def require(condition: object, fault: str) -> None:
    """For use while `parsing`."""
    if not condition:
        raise ValueError(fault)


def count(value: object, most: int) -> int:
    """For use while `parsing`."""
    if type(value) is not int or not 0 <= value <= most:
        raise ValueError(f"{value!r:.40} should be a count from 0 to {most}")
    return value
