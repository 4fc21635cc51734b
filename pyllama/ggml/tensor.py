"""The tensor: a shape, a type, and either stored bytes or the op that computes it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pyllama.errors import ArgumentError
from pyllama.ggml.buffer import Buffer, HostBuffer, reserve
from pyllama.ggml.extent import Counts, Extent, batch_size, resized, same
from pyllama.ggml.quants import dequantize
from pyllama.ggml.types import NUMPY_TYPES, Array, GgmlType, Shape


@dataclass(frozen=True)
class Op:
    """What a node computes from its sources. Subclasses hold the op's parameters."""

    by_token: ClassVar[bool] = False  # row i of the result needs only row i of each source that is no vector


class Input(Op):
    """Given anew at each run."""


class Stored(Op):
    """Held in a buffer: a weight, or state that lasts between runs."""


class Constant(Stored):
    """Values that are no weight, and have no name. A scheduler copies them to wherever they are read."""


class Alias(Op):
    """An op whose result is the memory of its first source."""


class Reshape(Alias):
    pass


class Add(Op):
    pass


class Mul(Op):
    pass


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    """A contiguous array in NumPy's axis order. Making one computes nothing."""

    shape: Shape
    type: GgmlType
    op: Op
    sources: tuple[Tensor, ...] = ()
    buffer: Buffer | None = None
    name: str = ""
    limit: int = 0  # for indices: every value lies in range(limit)

    def __post_init__(self) -> None:
        if not self.shape or min(self.shape) < 1 or self.shape[-1] % self.type.block_size:
            raise ArgumentError(f"{self.shape} is no shape for a tensor of type {self.type.name}")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(math.prod(map(int, self.shape)))  # as plain ints, which multiply faster

    @property
    def base(self) -> Tensor:
        """The tensor that owns this one's memory."""
        return self.sources[0].base if isinstance(self.op, Alias) else self

    def reshape(self, *shape: int) -> Tensor:
        """The same elements in another shape. One extent may be -1."""
        size = self.size
        if shape.count(-1) == 1 and all(shape):
            at = shape.index(-1)
            shape = (*shape[:at], size // math.prod(shape[:at] + shape[at + 1 :]), *shape[at + 1 :])
        if not same((math.prod(shape),), (size,)):
            raise ArgumentError(f"cannot reshape {self} to {shape}")
        return self if same(shape, self.shape) else Tensor(shape, self.type, Reshape(), (self,), limit=self.limit)

    def at(self, counts: Counts, sources: tuple[Tensor, ...] = ()) -> Tensor:
        """A tensor like this one, over other sources, for when its varying axes have these counts."""
        shape = tuple([resized(extent, counts) for extent in self.shape])
        return Tensor(shape, self.type, self.op, sources, self.buffer, self.name, resized(self.limit, counts))

    @property
    def storage(self) -> Buffer:
        if self.buffer is None:
            raise ArgumentError(f"{self} holds no data; run a graph to compute it")
        return self.buffer

    def numpy(self) -> Array:
        """A stored tensor's values. Types that NumPy lacks are widened to float32."""
        data = self.storage.read()[: self.nbytes]  # a constant may have rows to spare
        values = data.view(NUMPY_TYPES[self.type]) if self.type in NUMPY_TYPES else dequantize(data, self.type)
        return values.reshape(self.shape)

    def __add__(self, other: Tensor) -> Tensor:
        return self._elementwise(Add(), other)

    def __mul__(self, other: Tensor) -> Tensor:
        return self._elementwise(Mul(), other)

    def _elementwise(self, op: Op, other: Tensor) -> Tensor:
        """`other` has this tensor's shape, or is one row for every row, or is a column with a number for each row."""
        shapes = (self.shape, self.shape[-1:], (*self.shape[:-1], 1))
        if not self.type == other.type == GgmlType.F32 or not any(same(other.shape, shape) for shape in shapes):
            raise ArgumentError(f"cannot {type(op).__name__.lower()} {self} and {other}")
        return Tensor(self.shape, self.type, op, (self, other))

    def __repr__(self) -> str:
        return f"{self.name or type(self.op).__name__}<{self.type.name} {'x'.join(map(str, self.shape))}>"


def placeholder(shape: Shape, name: str = "") -> Tensor:
    """A float32 input of a graph."""
    return Tensor(shape, GgmlType.F32, Input(), name=name)


def index_input(shape: Shape, limit: int, name: str = "") -> Tensor:
    """An int32 input whose values are checked against `range(limit)` at each run."""
    return Tensor(shape, GgmlType.I32, Input(), name=name, limit=limit)


def stored(buffer: Buffer, shape: Shape, type: GgmlType, name: str = "") -> Tensor:
    return Tensor(shape, type, Stored(), buffer=buffer, name=name)


def constant(values: Array, type: GgmlType | None = None, name: str = "") -> Tensor:
    """A stored tensor over a float array or, with `type`, over uint8 rows that are encoded in that type."""
    if type is None:
        type = GgmlType.F16 if values.dtype == np.float16 else GgmlType.F32
        values, shape = np.ascontiguousarray(values, NUMPY_TYPES[type]), values.shape
    elif values.dtype == np.uint8 and values.shape[-1] % type.block_bytes == 0:
        shape = (*values.shape[:-1], values.shape[-1] // type.block_bytes * type.block_size)
    else:
        raise ArgumentError(f"{type.name} rows must be uint8, in whole blocks of {type.block_bytes} bytes")
    buffer = HostBuffer(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
    return Tensor(shape, type, Stored() if name else Constant(), buffer=buffer, name=name)


def index_constant(values: Array, limit: int) -> Tensor:
    """Stored indices, which lie in `range(limit)`."""
    if values.min() < 0 or values.max() >= limit:
        raise ArgumentError(f"indices from {values.min()} to {values.max()} are not all below {limit}")
    buffer = HostBuffer(np.ascontiguousarray(values, np.int32).reshape(-1).view(np.uint8))
    return Tensor(values.shape, GgmlType.I32, Constant(), buffer=buffer, limit=int(limit))


def row_constant(values: Array, rows: int, limit: int = 0) -> Tensor:
    """A constant for `rows` rows, which may vary: a run with fewer reads the first ones. With `limit`, of indices."""
    tensor = index_constant(values, limit) if limit else constant(values)
    if len(values) != rows:
        raise ArgumentError(f"{tensor} does not have {rows} rows")
    if isinstance(limit, Extent):  # each prefix must keep to the limit of its own count
        count = batch_size(rows)
        is_below = values.reshape(count, -1).max(axis=1) < limit.factor * np.arange(1, count + 1)
        if not (isinstance(rows, Extent) and rows.axes == limit.axes and is_below.all()):
            raise ArgumentError(f"the first rows of {tensor} have indices of later ones")
    tensor.shape, tensor.limit = (rows, *tensor.shape[1:]), limit
    return tensor


def host_zeros(shape: Shape, type: GgmlType) -> Tensor:
    return stored(HostBuffer(reserve(type.nbytes(math.prod(shape)))), shape, type)


def on_host(tensor: Tensor) -> Tensor:
    """A stored tensor in this process's memory: itself if it is there already, or else a copy."""
    if isinstance(tensor.buffer, HostBuffer):
        return tensor
    return stored(HostBuffer(tensor.storage.read()), tensor.shape, tensor.type, tensor.name)
