"""The terms in which a weight format is described.

A description is integer arithmetic on the 32-bit words of a block. It is run on NumPy arrays to
decode, and on SIMD values to build kernels, so it may use only the operators that both have.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, Protocol

from pyllama.ggml.types import Array

Word = Any  # unsigned 32-bit integers, with + - * // & | ^ << >>, and < for those under 2**31
Real = Any  # float32 values, with + - and *
Items = dict[tuple[str, int], tuple[int, int]]  # the offset and size of each item, by its field and index


@dataclass(frozen=True)
class Field:
    item_bytes: int
    count: int = 1


HALF = Field(2)


def words(count: int) -> Field:
    return Field(4, count)


def byte(word: Word, index: int) -> Word:
    return word >> 8 * index & 0xFF


def nibbles(word: Word, half: int) -> Word:
    """The low (0) or high (1) four bits of each byte."""
    return word >> 4 * half & 0x0F0F0F0F


def spread(word: Word, first: int, to: int) -> Word:
    """Bit `first + k` of `word` at bit `to` of byte k, for k from 0 to 3. The product's four copies do not overlap."""
    return (word >> first & 0xF) * (0x00204081 << to) & 0x01010101 << to


def joined(pieces: Sequence[Word], bits: int) -> Word:
    """Pieces of `bits` bits in one word, the first lowest."""
    return reduce(or_, (piece << bits * at for at, piece in enumerate(pieces)))


class Arithmetic(Protocol):
    """What a description needs beyond operators."""

    def real(self, integer: Word) -> Real:
        """The value of a small integer."""

    def from_bits(self, bits: Word) -> Real: ...

    def from_half_bits(self, bits: Word) -> Real: ...

    def where(self, condition: Any, if_true: Word, if_false: Word) -> Word: ...

    def pick_bytes(self, word: Word, which: Sequence[int | None]) -> Word:
        """Those four of the word's bytes. None gives a zero."""

    def triple_bytes(self, word: Word) -> tuple[Word, Word]:
        """The high and the low bytes of three times each byte."""

    def translate(self, indices: Word, table: Sequence[int]) -> Word:
        """Each byte of `indices`, which is under 16, replaced by that byte of `table`."""

    def lookups(self, table: Array, words: Sequence[Word], bits: int = 32) -> Callable[[int], Word]:
        """A function from i to the uint32 entry at index i, where `words` are filled with indices of `bits` bits."""


class Block(Arithmetic, Protocol):
    """Reads the fields of one block, or of many side by side."""

    def word(self, field: str, index: int = 0) -> Word:
        """An item of the field, zero-extended."""

    def half(self, field: str, index: int = 0) -> Real: ...

    def single(self, field: str, index: int = 0) -> Real: ...

    def once(self, compute: Callable[..., Any], *arguments: int) -> Any:
        """`compute(self, *arguments)`, which is then kept, because it is costly and is asked for again."""


class Memoizing:
    """Gives a reader of blocks its `once`."""

    def __init__(self) -> None:
        self._kept: dict[tuple[object, ...], Any] = {}

    def once(self, compute: Callable[..., Any], *arguments: int) -> Any:
        if (compute, *arguments) not in self._kept:
            self._kept[compute, *arguments] = compute(self, *arguments)
        return self._kept[compute, *arguments]


@dataclass(frozen=True)
class CodePart:
    """Integers that an encoder chooses. `read` only moves and inverts bits, so that packing.py can undo it."""

    count: int
    read: Callable[[Block, int], Word]


def whole_field(name: str, count: int = 1) -> CodePart:
    return CodePart(count, lambda block, index: block.word(name, index))


class Format:
    """A block of `weights` weights, whose `fields` lie in the order given."""

    weights: int
    fields: dict[str, Field]

    @property
    def nbytes(self) -> int:
        return sum(field.item_bytes * field.count for field in self.fields.values())

    def items(self) -> Items:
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
    period: int | None = None  # if set, every run of so many weights has its codes as the first does, in the next items

    @abstractmethod
    def codes(self, block: Block, quad: int) -> Word:
        """The codes of weights `4 * quad` to `4 * quad + 3`, one in each byte, the first lowest."""

    @abstractmethod
    def scale(self, block: Block, group: int) -> Real: ...

    def offset(self, block: Block, group: int) -> Real:
        raise TypeError(f"{type(self).__name__} has no offset")


class FileFormat(Quant):
    """A format that files hold, and so one that can be encoded.

    A group's scale is `d * unit * multiples[i]`, for the F16 `d` of its block and a stored i. With offsets,
    the group has a minimum too, which is likewise a multiple of `dmin`.
    """

    multiples = range(1, 2)
    unit = 1.0

    @property
    def groups(self) -> int:
        return self.weights // self.group

    @property
    def levels(self) -> Sequence[int]:
        """The values that `code - zero` can take, in order."""
        return range(-self.zero, 2**self.bits - self.zero)

    def d(self, block: Block) -> Real:
        return block.half("d")

    def multiple(self, block: Block, group: int) -> Word:
        raise TypeError(f"{type(self).__name__} has one scale for a block")

    def minimum(self, block: Block, group: int) -> Word:
        raise TypeError(f"{type(self).__name__} has no minimum for a group")

    def scale(self, block: Block, group: int) -> Real:
        d = self.d(block) * self.unit
        if len(self.multiples) == 1:
            return d
        return d * (block.real(self.multiple(block, group) * self.multiples.step) - -self.multiples.start)

    def offset(self, block: Block, group: int) -> Real:
        return block.half("dmin") if self.groups == 1 else -block.half("dmin") * block.real(self.minimum(block, group))

    def scale_parts(self) -> dict[str, CodePart]:
        parts: dict[str, CodePart] = {name: whole_field(name) for name in ("d", "dmin") if name in self.fields}
        if len(self.multiples) > 1:
            parts["multiple"] = CodePart(self.groups, self.multiple)
            parts |= {"minimum": CodePart(self.groups, self.minimum)} if self.has_offset else {}
        return parts

    def code_parts(self) -> dict[str, CodePart]:
        return {"codes": CodePart(self.weights // 4, self.codes)}

    def code_part(self, name: str, index: int, code: Callable[[int], Word], to: Arithmetic) -> Word:
        """The inverse of `codes`: one of the `code_parts`, where `code(i)` is that of weight i."""
        return joined([code(4 * index + at) for at in range(4)], 8)
