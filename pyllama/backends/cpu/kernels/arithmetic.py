"""The arithmetic that lets format descriptions run on SIMD values."""

from collections.abc import Callable, Sequence

from pyllama.backends.cpu.simd import tables
from pyllama.backends.cpu.simd.forms import from_half
from pyllama.backends.cpu.simd.values import F32, I8, I16, Value, constant, where
from pyllama.ggml.types import Array


class VectorArithmetic:
    def real(self, integer: Value) -> Value:
        return integer.to(F32)

    def from_bits(self, bits: Value) -> Value:
        return bits.view(F32)

    def from_half_bits(self, bits: Value) -> Value:
        return from_half(bits.to(I16))

    def where(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return where(condition, if_true, if_false)

    def pick_bytes(self, word: Value, which: Sequence[int | None]) -> Value:
        size = 4 * len(word)
        order = [size if index is None else first + index for first in range(0, size, 4) for index in which]
        return word.view(I8).pick(order, constant(0, I8, size)).cast(word.raw.type)

    def triple_bytes(self, word: Value) -> tuple[Value, Value]:
        small, signed = word.view(I8), (word ^ 0x80808080).view(I8)
        high = -((signed > 85 - 128).to(I8) + (signed > 170 - 128).to(I8))  # a true comparison widens to -1
        return high.cast(word.raw.type), (small + small + small).cast(word.raw.type)

    def translate(self, indices: Value, table: Sequence[int]) -> Value:
        return tables.translate(indices, table)

    def lookups(self, table: Array, words: Sequence[Value], bits: int = 32) -> Callable[[int], Value]:
        return tables.lookups(table, words, bits)
