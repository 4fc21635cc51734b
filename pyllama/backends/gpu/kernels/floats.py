"""Reads rows of floating-point numbers."""

from collections.abc import Iterable

from pyllama.backends.gpu.language import F32, Buffer, Operand, Value, fma, literal, minimum
from pyllama.backends.gpu.language.functions import from_half
from pyllama.backends.gpu.language.values import quad
from pyllama.ggml.quants.description import joined
from pyllama.ggml.quants.formats import F8_E4M3
from pyllama.ggml.types import GgmlType

ALIGNED = 16  # rows of a multiple of so many elements are read 16 bytes at a time


def widened(type: GgmlType, word: Value) -> list[Value]:
    """The one, two or four numbers in a word."""
    if type == GgmlType.F32:
        return [word.view(F32)]
    if type == GgmlType.F16:
        return [from_half(word), from_half(word >> 16)]
    if type == GgmlType.F8_E4M3:
        even, odd = (F8_E4M3.half_bits(pair & 0x00FF00FF, 0x10001) for pair in (word, word >> 8))
        return [from_half(bits) * F8_E4M3.half_factor for bits in (even, odd, even >> 16, odd >> 16)]
    return [(word << 16).view(F32), (word & 0xFFFF0000).view(F32)]


def element(type: GgmlType, row: Buffer, index: Operand) -> Value:
    return widened(type, row.pieces(type.block_bytes)[index])[0]


def read_run(type: GgmlType, row: Buffer, run: Value, length: int, width: Operand, *, is_aligned: bool) -> list[Value]:
    """The quads of elements `run * length` onwards. Past the width of a row that is not aligned, its last repeats.

    A run of 8 bytes fills half of a quad.
    """
    size = type.block_bytes
    if is_aligned and (count := length * size // 16):
        return [row.quads[run * count + at] for at in range(count)]
    if is_aligned:
        return [quad([row.words[2 * run], row.words[2 * run + 1]])]
    items = [row.pieces(size)[minimum(run * length + at, width - 1)] for at in range(length)]
    words = [joined(items[at : at + 4 // size], 8 * size) for at in range(0, length, 4 // size)]
    return [quad(words[at : at + 4]) for at in range(0, len(words), 4)]


def floats_of(type: GgmlType, quads: list[Value]) -> list[Value]:
    return [number for one in quads for word in one.words for number in widened(type, word)]


def dot_floats(a: Iterable[Value], b: Iterable[Value], total: Operand = 0.0) -> Value:
    """`total` plus the products, in order."""
    for x, y in zip(a, b, strict=True):
        total = fma(x, y, total)
    return literal(total)
