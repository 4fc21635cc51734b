"""Reads rows of F32, F16 and BF16 numbers."""

from collections.abc import Iterable

from pyllama.backends.gpu.language import F32, Buffer, Operand, Value, fma, literal, minimum
from pyllama.backends.gpu.language.functions import from_half
from pyllama.backends.gpu.language.values import quad
from pyllama.ggml.types import GgmlType

ALIGNED = 16  # rows of a multiple of so many elements are read 16 bytes at a time


def widened(type: GgmlType, word: Value) -> list[Value]:
    """The one or two numbers in a word."""
    if type == GgmlType.F32:
        return [word.view(F32)]
    if type == GgmlType.F16:
        return [from_half(word), from_half(word >> 16)]
    return [(word << 16).view(F32), (word & 0xFFFF0000).view(F32)]


def element(type: GgmlType, row: Buffer, index: Operand) -> Value:
    return widened(type, row.pieces(type.block_bytes)[index])[0]


def read_run(type: GgmlType, row: Buffer, run: Value, length: int, width: Operand, *, is_aligned: bool) -> list[Value]:
    """The quads of elements `run * length` onwards. Past the width of a row that is not aligned, its last repeats."""
    count = length * type.block_bytes // 16
    if is_aligned:
        return [row.quads[run * count + at] for at in range(count)]
    words = [row.pieces(type.block_bytes)[minimum(run * length + at, width - 1)] for at in range(length)]
    if type.block_bytes == 2:
        words = [low | high << 16 for low, high in zip(words[::2], words[1::2], strict=True)]
    return [quad(words[at : at + 4]) for at in range(0, len(words), 4)]


def floats_of(type: GgmlType, quads: list[Value]) -> list[Value]:
    return [number for one in quads for word in one.words for number in widened(type, word)]


def dot_floats(a: Iterable[Value], b: Iterable[Value], total: Operand = 0.0) -> Value:
    """`total` plus the products, in order."""
    for x, y in zip(a, b, strict=True):
        total = fma(x, y, total)
    return literal(total)
