"""Writes a GGUF file from tensors that arrive in pieces."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from pyllama.errors import ModelFileError
from pyllama.files import FileKind, writing
from pyllama.ggml.gguf.reader import ARRAY, DEFAULT_ALIGNMENT, NUMBER_CODES, STRING, leading_keys
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import Bytes, GgmlType, Shape, round_up

_VERSION = 3
_KINDS = {np.dtype(f"<{code}"): kind for kind, code in NUMBER_CODES.items()}
_PIECE_BYTES = 16 << 20
_OTHER_KINDS = {
    "adapter": "a LoRA adapter",
    "controlvector": "a control vector",
    "imatrix": "an importance matrix",
    "mmproj": "a vision projector",
    "clip": "a vision projector",
}


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: Shape
    type: GgmlType
    pieces: Callable[[], Iterable[Bytes]]  # each is written before the next is asked for

    @classmethod
    def copy_of(cls, tensor: Tensor, name: str) -> Self:
        def pieces() -> Iterator[Bytes]:
            for start in range(0, tensor.nbytes, _PIECE_BYTES):
                yield tensor.storage.read(start, min(start + _PIECE_BYTES, tensor.nbytes))
            tensor.storage.release()

        return cls(name, tensor.shape, tensor.type, pieces)

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(math.prod(self.shape))


def _string(text: str) -> bytes:
    try:
        data = text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise ModelFileError(f"{text!a:.60} has half of a surrogate pair, which a GGUF file cannot hold") from None
    return struct.pack("<Q", len(data)) + data


def _value(key: str, value: Any) -> bytes:
    """NumPy's scalars and arrays keep their type. Python's integers are uint32, and its floats float32."""
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", ARRAY, _KINDS[value.dtype], value.size) + value.tobytes()
    dtype = value.dtype if isinstance(value, np.generic) else np.dtype({bool: "?", int: "I", float: "f"}[type(value)])
    try:
        return struct.pack(f"<I{NUMBER_CODES[_KINDS[dtype]]}", _KINDS[dtype], value)
    except (struct.error, OverflowError):
        raise ModelFileError(f"{key} is {value}, which does not fit in a GGUF file") from None


def _header(keys: Mapping[str, Any], tensors: Sequence[PlannedTensor], alignment: int) -> bytes:
    parts = [struct.pack("<4sIQQ", b"GGUF", _VERSION, len(tensors), len(keys))]
    parts += [_string(key) + _value(key, value) for key, value in keys.items()]
    offset = 0
    for tensor in tensors:
        axes = len(tensor.shape)
        parts.append(_string(tensor.name) + struct.pack(f"<I{axes}QIQ", axes, *tensor.shape[::-1], tensor.type, offset))
        offset += round_up(tensor.nbytes, alignment)
    return b"".join(parts)


def _alignment(keys: Mapping[str, Any]) -> int:
    alignment = keys.get("general.alignment", DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int | np.uint32) or int(alignment).bit_count() != 1:
        raise ModelFileError(f"general.alignment is {alignment}, which is no power of two")
    return int(alignment)


@dataclass(frozen=True)
class PlannedFile:
    keys: Mapping[str, Any]
    tensors: Sequence[PlannedTensor]

    @property
    def nbytes(self) -> int:
        alignment = _alignment(self.keys)
        sizes = [len(_header(self.keys, self.tensors, alignment)), *(tensor.nbytes for tensor in self.tensors)]
        return sum(round_up(size, alignment) for size in sizes)

    @property
    def kind(self) -> FileKind:
        return gguf_kind(self.keys)

    def write(self, file: BinaryIO, advance: Callable[[int], None] = lambda nbytes: None) -> None:
        """`advance` hears the size of each piece of tensor data."""
        alignment = _alignment(self.keys)
        file.write(_header(self.keys, self.tensors, alignment))
        file.write(bytes(-file.tell() % alignment))
        for tensor in self.tensors:
            start = file.tell()
            for piece in tensor.pieces():
                advance(file.write(piece.data))
            assert file.tell() - start == tensor.nbytes, f"the pieces of {tensor.name} do not add up"
            file.write(bytes(-file.tell() % alignment))


def _kind_name(keys: Mapping[str, Any]) -> str:
    names = (_OTHER_KINDS.get(str(keys.get(key))) for key in ("general.architecture", "general.type"))
    return next(filter(None, names), "a GGUF model")


def gguf_kind(keys: Mapping[str, Any]) -> FileKind:
    """The kind of a file with these keys. Any shard but the first counts as a model, as it has no keys to tell by."""
    name = _kind_name(keys)
    return FileKind(name, lambda path: (found := leading_keys(path)) is not None and _kind_name(found) == name)


def write_gguf(target: Path, keys: Mapping[str, Any], tensors: Sequence[PlannedTensor]) -> None:
    """Write a file, which replaces `target` only when whole, and only if that is of its kind."""
    with writing(target, gguf_kind(keys)) as file:
        PlannedFile(keys, tensors).write(file)
