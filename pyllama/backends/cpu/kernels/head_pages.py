"""Reads the KV cache as float32, a head page at a time. ggml/ops/paged.py gives the layout.

Q4_0 is first widened to Q8_0 in scratch, which is exact, and costs less than unpacking it beside a tile's sums.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from pyllama.backends.cpu.simd.flow import loop, pieces
from pyllama.backends.cpu.simd.forms import from_half
from pyllama.backends.cpu.simd.values import (
    F32,
    I8,
    I16,
    I32,
    Operand,
    Value,
    lane_numbers,
    load,
    prefetch,
    store,
    target,
    where,
)
from pyllama.backends.cpu.specs import CACHE_LINE, CellSpec
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.types import GgmlType

SCALE_BYTES = 2
Q8_0, Q4_0 = GgmlType.Q8_0, GgmlType.Q4_0


def mixed_runs(cells: CellSpec, head: Value) -> Iterator[tuple[int, Value]]:
    """The (start, floats) of the head at that address, after the Hadamard transform that `cells` has, if any."""
    size = cells.mixed
    for start, count in pieces(cells.width, max(size, cells.type.block_size, target().lanes)):
        x = load(head + 4 * start, F32, count)
        for bit in (1 << step for step in range(size.bit_length() - 1)):
            other = x.pick([lane ^ bit for lane in range(size)])
            x = other + where((lane_numbers(size) & bit).equals(0), x, -x)
        yield start, x * size**-0.5 if size > 1 else x


def _widen(source: Value, count: int, low: Value, high: Value) -> None:
    both = load(source, I8, count)
    store(low, (both & 15) - 8)
    store(high, (both >> 4) - 8)


def widened_values(cells: CellSpec, head_page: Value, span: tuple[Operand, Operand], scratch: Value) -> Value:
    """Where those cells of a value head page can be read, in any type but Q4_0."""
    if cells.type != Q4_0:
        return head_page
    half = Q4_0.block_size // 2
    for cell in loop(*span):
        for start in range(0, cells.width, Q4_0.block_size):
            source = head_page + cell * cells.row_bytes + Q4_0.nbytes(start)
            block = scratch + cell * Q8_0.nbytes(cells.width) + Q8_0.nbytes(start)
            store(block, load(source, I16))
            _widen(source + SCALE_BYTES, half, block + SCALE_BYTES, block + SCALE_BYTES + half)
    return scratch


@dataclass(frozen=True)
class Lines(ABC):
    """Lines of `width` numbers, and where the same lines are in the head page that will be read next."""

    type: GgmlType
    width: int
    address: Value
    following: Value

    @abstractmethod
    def floats(self, line: Value, start: int, count: int) -> Value: ...

    @abstractmethod
    def prefetch(self, line: Value, start: int, count: int) -> None: ...


class GgufRows(Lines):
    """As in a GGUF tensor: the cells of any value head page, or the elements of a key head page that has no blocks."""

    def floats(self, line: Value, start: int, count: int) -> Value:
        type = Q8_0 if self.type == Q4_0 else self.type
        at = self.address + type.nbytes(self.width) * line + type.nbytes(start)
        if type == GgmlType.F32:
            return load(at, F32, count)
        if type == GgmlType.F16:
            return from_half(load(at, I16, count))
        if type == GgmlType.BF16:
            return (load(at, I16, count).to(I32, signed=False) << 16).view(F32)
        codes = load(at + SCALE_BYTES + start % type.block_size, I8, count)
        return codes.to(I32).to(F32) * from_half(load(at, I16).splat(count))

    def prefetch(self, line: Value, start: int, count: int) -> None:
        type = self.type
        if start % type.block_size == 0:
            for at in range(type.nbytes(start), type.nbytes(start + max(count, type.block_size)), CACHE_LINE):
                prefetch(self.following + type.nbytes(self.width) * line + at, locality=2)


class KeyCodes(Lines):
    """The codes of one block of a key head page, without their scales."""

    @classmethod
    def of_block(cls, type: GgmlType, block: Value, following: Value, scratch: Value) -> Self:
        codes, half_bytes = block + SCALE_BYTES * PAGE_CELLS, type.block_size // 2 * PAGE_CELLS
        for at in range(0, SCALE_BYTES * PAGE_CELLS, CACHE_LINE):
            prefetch(following + at, locality=2)
        if type == Q4_0:
            for offset in loop(0, half_bytes, PAGE_CELLS):
                _widen(codes + offset, PAGE_CELLS, scratch + offset, scratch + half_bytes + offset)
        return cls(type, PAGE_CELLS, scratch if type == Q4_0 else codes, following + SCALE_BYTES * PAGE_CELLS)

    def floats(self, line: Value, start: int, count: int) -> Value:
        return load(self.address + line * self.width + start, I8, count).to(I32).to(F32)

    def prefetch(self, line: Value, start: int, count: int) -> None:
        if start == 0:
            prefetch(self.following + line * (self.width // 2 if self.type == Q4_0 else self.width), locality=2)
