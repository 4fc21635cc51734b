"""Functions of run-time values. What only some devices have in hardware has a plain form for the others."""

from collections.abc import Sequence

from pyllama.backends.gpu.language.memory import Buffer
from pyllama.backends.gpu.language.routine import F32, I32, U32, features
from pyllama.backends.gpu.language.values import Operand, Value, literal, pure, statement, where
from pyllama.ggml.quants.description import joined

LOWEST = -1e30  # stands for minus infinity, which a shader compiler may take to be impossible
EACH_BYTE = 0x01010101
INFINITY_BITS = 0x7F800000


def exp(x: Value) -> Value:
    return pure("exp", F32, x)


def exp2(x: Value) -> Value:
    """One instruction on a GPU, where `exp` takes ten."""
    return pure("exp2", F32, x)


def sqrt(x: Value) -> Value:
    return pure("sqrt", F32, x)


def rounded(x: Value) -> Value:
    """The nearest integer, as a float. Ties go to even."""
    return pure("round", F32, x)


def magnitude(x: Value) -> Value:
    """The bits of `abs(x)`, which are in its order, with NaN above all."""
    return x.view(U32) & 0x7FFFFFFF


def is_nan(x: Value) -> Value:
    return magnitude(x) > INFINITY_BITS


def signed_byte(word: Value, index: int) -> Value:
    return (word << 24 - 8 * index).view(I32) >> 24


def from_half(bits: Value) -> Value:
    """The F16 in the low 16 bits."""
    return pure("from_half", F32, literal(bits, U32))


def to_half(x: Value) -> Value:
    """The bits of the nearest F16."""
    return pure("to_half", U32, literal(x, F32))


def to_halves(low: Value, high: Value) -> Value:
    """A word of the nearest two F16s, for matrix instructions."""
    return pure("to_halves", U32, low, high)


def store_half(to: Buffer, index: Operand, x: Value) -> None:
    """Write the nearest F16. A buffer that is written in this way may be used in no other."""
    if features().half_stores:
        to.storage.writes_halves = True
        statement("store_half", *to.place(index, 2, writes=True), from_half(to_half(x)))
    else:
        to.pieces(2)[index] = to_half(x)


def to_bfloat(x: Value) -> Value:
    """The bits of the nearest BF16."""
    bits = x.view(U32)
    return where(is_nan(x), bits >> 16 | 0x40, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


def dot_bytes(a: Value, b: Value, total: Operand) -> Value:
    """`total` plus the dot product of two words of signed bytes."""
    return pure("packed_dot" if features().packed_dot else "plain_dot", I32, a, b, literal(total, I32))


def high_product(a: Value, b: Operand) -> Value:
    """The top 32 bits of the product of two U32."""
    a_low, a_high, b_low, b_high = a & 0xFFFF, a >> 16, literal(b, U32) & 0xFFFF, literal(b, U32) >> 16
    first = a_high * b_low + (a_low * b_low >> 16)
    return a_high * b_high + (first >> 16) + (a_low * b_high + (first & 0xFFFF) >> 16)


def _permuted(low: Operand, high: Operand, nibbles: Operand) -> Value:
    return pure("byte_permute", U32, *(literal(one, U32) for one in (low, high, nibbles)))


def translate(indices: Value, table: Sequence[int]) -> Value:
    """Each byte of `indices`, which is under 16, replaced by that byte of `table`."""
    if features().byte_permute:  # it chooses among eight bytes, so each half is tried, and the top bit decides
        a, b, c, d = (joined(table[at : at + 4], 8) for at in range(0, 16, 4))
        nibbles = _permuted(indices | indices >> 4, 0, 0x20)
        return _permuted(
            _permuted(a, b, nibbles & 0x7777), _permuted(c, d, nibbles & 0x7777), nibbles >> 1 & 0x4444 | 0x3210
        )
    choices: list[Value | int] = [entry * EACH_BYTE for entry in table]
    for bit in range(4):  # a tree of choices, for four bytes at once
        ones = indices >> bit & EACH_BYTE
        mask = (ones << 8) - ones
        choices = [clear ^ (clear ^ set) & mask for clear, set in zip(choices[::2], choices[1::2], strict=True)]
    return literal(choices[0], U32)
