"""Reads and writes a paged cache, whose layout and bytes are as paged.py says."""

from dataclasses import dataclass
from typing import NamedTuple

from pyllama.backends.gpu.kernels.floats import element, floats_of, widened
from pyllama.backends.gpu.language import F32, I32, U32, Buffer, Operand, Operands, Value, Var, loop, minimum, where
from pyllama.backends.gpu.language.functions import (
    INFINITY_BITS,
    from_half,
    magnitude,
    signed_byte,
    store_half,
    to_bfloat,
    to_half,
)
from pyllama.ggml.ops import BELOW_HALF
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.types import GgmlType

_BLOCK = 32  # of both quantized types


class HeadPage(NamedTuple):
    """One head's part of one page. Its readers give two neighbours, which is a word of F16."""

    data: Buffer
    type: GgmlType
    width: int

    def keys(self, index: Value, pair: Value) -> list[Value]:
        """Element `index` of cells `2 * pair` and the next."""
        type, pairs = self.type, PAGE_CELLS // 2
        if type.block_size == 1:
            return floats_of(type, [self.data.pieces(2 * type.block_bytes)[index * pairs + pair]])
        block = index // _BLOCK * (type.block_bytes * pairs)  # in 16-bit words
        codes = self.data.pieces(2)[block + (index % (type.block_bytes - 2) + 2) * pairs + pair]
        scales = widened(GgmlType.F16, self.data.words[block // 2 + pair])
        return [scale * level for scale, level in zip(scales, self._levels(codes, index), strict=True)]

    def values(self, cell: Value, pair: Value) -> list[Value]:
        """Elements `2 * pair` and the next of a cell. Past its width, the last repeat."""
        type, width = self.type, self.width
        if width % 2:
            return [element(type, self.data, cell * width + minimum(2 * pair + at, width - 1)) for at in range(2)]
        pair = minimum(pair, width // 2 - 1)
        if type.block_size == 1:
            return floats_of(type, [self.data.pieces(2 * type.block_bytes)[cell * (width // 2) + pair]])
        size, words = type.block_bytes // 2, self.data.pieces(2)
        block = (cell * (width // _BLOCK) + pair // (_BLOCK // 2)) * size
        scale = from_half(words[block])
        return [scale * level for level in self._levels(words[block + 1 + pair % (size - 1)], 2 * pair)]

    def _levels(self, codes: Value, index: Value) -> list[Value]:
        if self.type == GgmlType.Q8_0:
            return [signed_byte(codes, at).to(F32) for at in range(2)]
        return [((codes >> (index & 16) // 4 + 8 * at & 15).view(I32) - 8).to(F32) for at in range(2)]


@dataclass(frozen=True)
class Cache(Operands):
    data: Buffer
    type: GgmlType
    width: int

    def head_page(self, number: Value) -> HeadPage:
        """`number` is the page times the heads, plus the head."""
        return HeadPage(self.data.at(number, PAGE_CELLS * self.type.nbytes(self.width)), self.type, self.width)


class CellWriter(NamedTuple):
    head_page: HeadPage
    number: Value
    is_transposed: bool

    def _index(self, byte: Operand, size: int) -> Value:
        """Of the item of `size` bytes that starts at that byte of the cell's row."""
        if self.is_transposed:
            return self.number + byte * (PAGE_CELLS // size)
        return (self.number * self.head_page.type.nbytes(self.head_page.width) + byte) // size

    def write(self, index: Value, x: Value) -> None:
        """One element of a plain type."""
        data, type, _ = self.head_page
        at = self._index(index * type.block_bytes, type.block_bytes)
        if type == GgmlType.F16:
            store_half(data, at, x)
        else:
            data.pieces(type.block_bytes)[at] = x.view(U32) if type == GgmlType.F32 else to_bfloat(x)

    def write_block(self, block: Value, row: Buffer) -> None:
        """One block of a quantized type, from a row of floats."""
        (data, type, _), first, peak = self.head_page, block * _BLOCK, Var("peak", row.floats[block * _BLOCK])
        for at in loop("at", 1, _BLOCK):
            x = row.floats[first + at]
            peak.value = where(magnitude(x) > magnitude(peak.value), x, peak.value)
        scale = abs(peak.value) / 127.0 if type == GgmlType.Q8_0 else peak.value * -0.125
        inverse, start = 1.0 / scale, block * type.block_bytes

        def code(index: Value) -> Value:
            product = row.floats[first + index] * inverse
            x = where(magnitude(product) < INFINITY_BITS, product, 0.0)
            level = x + where(x < 0.0, -BELOW_HALF, BELOW_HALF) if type == GgmlType.Q8_0 else minimum(x + 8.5, 15.0)
            return level.to(I32).view(U32)

        data.pieces(2)[self._index(start, 2)] = to_half(scale)
        for at in loop("at", 0, type.block_bytes - 2):
            codes = code(at) if type == GgmlType.Q8_0 else code(at) | code(at + 16) << 4
            data.pieces(1)[self._index(start + 2 + at, 1)] = codes
