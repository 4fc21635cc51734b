"""Importance matrices: how strongly each column of each weight is driven by some text, in llama.cpp's two forms."""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pyllama.errors import ModelFileError, file_errors
from pyllama.files import FileKind, StrPath, writing
from pyllama.ggml import GgmlType, GgufFile, Tensor, constant
from pyllama.ggml.gguf.writer import PlannedFile, PlannedTensor, gguf_kind
from pyllama.ggml.types import Floats, ceil_div

_SUMS, _COUNTS = ".in_sum2", ".counts"
_MAX_ROWS = 1 << 48
_MAX_CHUNKS = 2**31 - 1
_MAX_ENTRIES, _LONGEST_NAME = 1 << 20, 4096  # the old form has no magic number, so these tell it from other files


@dataclass(frozen=True, eq=False)
class Importance:
    """Of one weight. A weight without experts counts as one expert."""

    sums: Floats  # (experts, columns): of the squares of the activations
    counts: NDArray[np.int64]  # (experts,): the rows of activations that were summed

    def means(self) -> Floats:
        """Flat. An expert that was never used has ones."""
        counts = self.counts.astype(np.float32)[:, None]
        with np.errstate(invalid="ignore"):
            return np.where(counts > 0, self.sums / np.maximum(counts, 1), np.float32(1)).reshape(-1)


@dataclass(frozen=True, eq=False)
class ImportanceMatrix:
    entries: dict[str, Importance]  # by the name of the weight
    datasets: list[str]
    chunk_count: int
    chunk_size: int

    def means(self) -> dict[str, Floats]:
        """The mean square activation of each column, which is what an encoder weighs its errors by."""
        return {name: entry.means() for name, entry in self.entries.items()}

    def merged(self, other: Self) -> Self:
        """As if both had been collected in one run, with this one's chunk size."""
        entries = dict(self.entries)
        for name, entry in other.entries.items():
            entries[name] = _added(name, entries[name], entry) if name in entries else entry
        rows = max((int(entry.counts.max()) for entry in entries.values()), default=0)
        chunk_count = min(rows // self.chunk_size, _MAX_CHUNKS)
        return type(self)(entries, self.datasets + other.datasets, chunk_count, self.chunk_size)


def _added(name: str, first: Importance, second: Importance) -> Importance:
    """The old form has one count for all of a weight's experts."""
    experts = max(len(first.counts), len(second.counts))
    if first.sums.size != second.sums.size or {len(first.counts), len(second.counts)} - {1, experts}:
        shapes = f"{first.sums.shape} in one and {second.sums.shape} in the other"
        raise ModelFileError(f"the matrices are of different models: {name} has shape {shapes}")
    with np.errstate(over="ignore", invalid="ignore"):
        sums = first.sums.reshape(experts, -1) + second.sums.reshape(experts, -1)
    return Importance(sums, first.counts + second.counts)


def read_importance(path: StrPath, chunk_size: int = 512) -> ImportanceMatrix:
    """Either form. The old one counts chunks and does not record their size, so it is taken to be `chunk_size`."""
    try:
        with open(path, "rb") as file:
            magic = file.read(4)
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if magic else None
    except OSError as error:
        raise ModelFileError(f"cannot open {path}: {error.strerror}") from error
    gguf = GgufFile(path) if magic == b"GGUF" else None
    with file_errors(path):
        if data is None:
            raise ModelFileError("the file is empty")
        matrix = _from_gguf(gguf) if gguf else _from_dat(_DatReader(data), chunk_size)
        matrix.entries.pop("", None)  # stored matrices of RWKV have the sums of a constant, which is no weight
        if not matrix.entries:
            raise ModelFileError("this is no importance matrix, or a damaged one: it names no weight")
        return matrix


def _from_gguf(file: GgufFile) -> ImportanceMatrix:
    keys, tensors = file.metadata, file.tensors
    names = sorted({name.rpartition(".")[0] for name in tensors if name.endswith((_SUMS, _COUNTS))})
    if not names:
        kind = keys.string("general.type", "model" if "general.architecture" in keys else "unknown")
        if kind == "imatrix":
            raise ModelFileError("this importance matrix has no entries")
        raise ModelFileError(f"this is {'a model' if kind == 'model' else 'a GGUF file'}, not an importance matrix")
    entries = {name: _entry(name, tensors.get(name + _SUMS), tensors.get(name + _COUNTS)) for name in names}
    chunk_count, chunk_size = keys.integer("imatrix.chunk_count"), keys.count("imatrix.chunk_size")
    if not 0 <= chunk_count <= _MAX_CHUNKS or chunk_size > _MAX_CHUNKS:
        raise ModelFileError(f"the file is damaged: it claims {chunk_count} chunks of {chunk_size} tokens")
    return ImportanceMatrix(entries, keys.strings("imatrix.datasets"), chunk_count, chunk_size)


def _entry(name: str, sums: Tensor | None, counts: Tensor | None) -> Importance:
    if sums is None or counts is None:
        raise ModelFileError(f"the tensor {name}{_SUMS if sums is None else _COUNTS} is missing")
    if not sums.type == counts.type == GgmlType.F32 or sums.size % counts.size:
        raise ModelFileError(f"{name} needs F32 sums that divide among F32 counts, but has {sums} and {counts}")
    rows = counts.numpy().reshape(-1)
    if (wrong := rows[~((rows >= 0) & (rows <= _MAX_ROWS))]).size:
        raise ModelFileError(f"the file is damaged: {name} has a count of {wrong[0]:g}")
    return Importance(sums.numpy().reshape(counts.size, -1).copy(), np.rint(rows).astype(np.int64))


class _DatReader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._offset = data, 0

    @property
    def at_end(self) -> bool:
        return self._offset == len(self._data)

    def take(self, nbytes: int, what: str) -> bytes:
        start, self._offset = self._offset, self._offset + nbytes
        if self._offset > len(self._data):
            raise ModelFileError(
                f"the file is cut short or damaged: it would need at least {self._offset} bytes "
                f"to hold {what}, but has {len(self._data)}"
            )
        return self._data[start : self._offset]

    def count(self, what: str, lowest: int = 0, highest: int = 2**31 - 1) -> int:
        value = int.from_bytes(self.take(4, what), "little", signed=True)
        if not lowest <= value <= highest:
            raise ModelFileError(f"this is no importance matrix, or a damaged one: {what} would be {value}")
        return value

    def text(self, what: str) -> str:
        length = self.count(f"the length of {what}", 0, _LONGEST_NAME)
        return self.take(length, what).decode(errors="surrogateescape")


def _from_dat(reader: _DatReader, chunk_size: int) -> ImportanceMatrix:
    """Each entry is a name, a number of chunks, and the means times that number. Early files end after the last."""
    entries: dict[str, Importance] = {}
    for _ in range(reader.count("the number of entries", 1, _MAX_ENTRIES)):
        name = reader.text("a weight's name")
        if name in entries:
            raise ModelFileError(f"the entry {name!r:.100} appears twice")
        chunks = reader.count(f"the count of {name!r:.100}") or 1  # with none, the values are the means
        size = reader.count(f"the length of {name!r:.100}", 1)
        values = np.frombuffer(reader.take(4 * size, f"the values of {name!r:.100}"), "<f4")
        with np.errstate(over="ignore", invalid="ignore"):
            entries[name] = Importance(values[None] * np.float32(chunk_size), np.array([chunks * chunk_size], np.int64))
    chunk_count = 0 if reader.at_end else reader.count("the number of chunks")
    dataset = "" if reader.at_end else reader.text("the dataset's name")
    return ImportanceMatrix(entries, [dataset] if dataset else [], chunk_count, chunk_size)


def _is_importance(path: Path) -> bool:
    if gguf_kind({"general.type": "imatrix"}).matches(path):
        return True
    try:
        read_importance(path)  # the old form has no magic number
    except ModelFileError:
        return False
    return True


IMPORTANCE_FILE = FileKind("an importance matrix", _is_importance)


def write_importance(target: Path, matrix: ImportanceMatrix) -> None:
    """The GGUF form."""
    keys = {
        "general.type": "imatrix",
        "imatrix.datasets": matrix.datasets,
        "imatrix.chunk_count": matrix.chunk_count,
        "imatrix.chunk_size": matrix.chunk_size,
    }
    tensors = [
        PlannedTensor.copy_of(constant(values), name + suffix)
        for name, entry in sorted(matrix.entries.items())
        for suffix, values in ((_SUMS, entry.sums), (_COUNTS, entry.counts[:, None]))
    ]
    with writing(target, IMPORTANCE_FILE) as file:
        PlannedFile(keys, tensors).write(file)


def write_importance_dat(target: Path, matrix: ImportanceMatrix) -> None:
    """The old form. It keeps the means, but only the last dataset's name, and one count for each weight."""
    with writing(target, IMPORTANCE_FILE) as file:
        file.writelines(_dat_parts(matrix))


def _dat_parts(matrix: ImportanceMatrix) -> Iterator[bytes]:
    def text(value: str) -> bytes:
        data = value.encode(errors="surrogateescape")
        return struct.pack("<i", len(data)) + data

    used = {name: entry for name, entry in sorted(matrix.entries.items()) if entry.counts.any()}
    if not used:
        raise ModelFileError("the importance matrix has no data, which the old form cannot hold")
    yield struct.pack("<i", len(used))
    for name, entry in used.items():
        chunks = min(ceil_div(int(entry.counts.max()), matrix.chunk_size), _MAX_CHUNKS)
        yield text(name) + struct.pack("<ii", chunks, entry.sums.size) + (entry.means() * np.float32(chunks)).tobytes()
    yield struct.pack("<i", matrix.chunk_count) + text(matrix.datasets[-1] if matrix.datasets else "")
