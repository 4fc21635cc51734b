"""The terms in which a weight format is described.

A description is integer arithmetic on the 32-bit words of a block. It is run on NumPy arrays to
decode, and on SIMD values to build kernels, so it may use only the operators that both have.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

Word = Any  # unsigned 32-bit integers, with & | ^ << >> and *
Real = Any  # float32 values, with + - and *


@dataclass(frozen=True)
class Field:
    item_bytes: int
    count: int = 1


HALF = Field(2)


def words(count: int) -> Field:
    return Field(4, count)


class Block(Protocol):
    """Reads the fields of one block, or of many side by side."""

    def word(self, field: str, index: int = 0) -> Word:
        """An item of the field, zero-extended."""

    def half(self, field: str, index: int = 0) -> Real: ...

    def single(self, field: str, index: int = 0) -> Real: ...

    def real(self, integer: Word) -> Real:
        """The value of a small integer."""

    def from_bits(self, bits: Word) -> Real: ...


class Format:
    """A block of `weights` weights, whose `fields` lie in the order given."""

    weights: int
    fields: dict[str, Field]

    @property
    def nbytes(self) -> int:
        return sum(field.item_bytes * field.count for field in self.fields.values())

    def items(self) -> dict[tuple[str, int], tuple[int, int]]:
        """The offset and size of each item of each field."""
        found, offset = {}, 0
        for name, field in self.fields.items():
            for index in range(field.count):
                found[name, index] = offset, field.item_bytes
                offset += field.item_bytes
        return found


class Plain(Format, ABC):
    """Floating-point weights. Any number of them can be read as a block."""

    item_bytes: int

    def __init__(self, weights: int = 1) -> None:
        self.weights, self.fields = weights, {"x": Field(self.item_bytes, weights)}

    @abstractmethod
    def value(self, block: Block, index: int) -> Real: ...


class Quant(Format, ABC):
    """Weights that are `scale * (code - zero) + offset`, with one scale and offset for each group."""

    group = 32
    bits: int  # codes lie in range(2**bits)
    zero = 0
    has_offset = False

    @abstractmethod
    def codes(self, block: Block, quad: int) -> Word:
        """The codes of weights `4 * quad` to `4 * quad + 3`, one in each byte, the first lowest."""

    @abstractmethod
    def scale(self, block: Block, group: int) -> Real: ...

    def offset(self, block: Block, group: int) -> Real:
        raise TypeError(f"{type(self).__name__} has no offset")
