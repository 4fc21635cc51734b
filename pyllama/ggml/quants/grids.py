"""The formats in which an index chooses four or eight weights at once, as a point of a fixed grid."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from pyllama.ggml.quants.description import (
    HALF,
    Arithmetic,
    Block,
    CodePart,
    FileFormat,
    Real,
    Word,
    joined,
    nibbles,
    words,
)
from pyllama.ggml.types import Array


def _two_points(block: Block, pair: int, high: Word, apart: int, bits: int) -> Word:
    """Two indices of 16 bits. Their low bytes are neighbours in `qs`, and their other bits lie `apart` in `high`."""
    first = pair % 2 * 2
    low = block.pick_bytes(block.word("qs", pair // 2), (first, None, first + 1, None))
    return low | (high & (1 << 2 * apart) - 1) * (1 << 8 | 1 << 24 - apart) & ((1 << bits) - 1) * 0x01000100


def _short_of(block: Block, field: str, index: int) -> Word:
    return block.word(field, index // 2) >> index % 2 * 16 & 0xFFFF


def _nibble_of(block: Block, field: str, index: int) -> Word:
    return block.word(field, index // 8) >> index % 8 * 4 & 0xF


def _with_parity(sevens: Word) -> Word:
    """Each byte has seven signs, and gets an eighth that makes the number of negatives even."""
    folded = sevens ^ sevens << 4
    folded = folded ^ folded << 2
    return sevens | (folded ^ folded << 1) & 0x80808080


def _sevens(word: Word) -> Word:
    """Four runs of seven bits, each in a byte."""
    halves = word & 0x3FFF | word << 2 & 0x3FFF0000
    return halves & 0x007F007F | halves << 1 & 0x7F007F00


class Grid(FileFormat):
    """Each coordinate of a point is a digit, which stands for one of the `coordinates`."""

    weights = 256
    dimensions, point_bits = 8, 16
    coordinates: tuple[int, ...]

    @abstractmethod
    def points(self, block: Block, word: int) -> Word:
        """A word of the points' indices, which take `point_bits` bits each."""

    def point(self, block: Block, index: int) -> Word:
        word, shift = divmod(index * self.point_bits, 32)
        return self.points(block, word) >> shift & (1 << self.point_bits) - 1

    @abstractmethod
    def digit(self, code: Word, to: Arithmetic) -> Word: ...

    @cached_property
    def digits(self) -> Array:
        """(points, dimensions). The grids are the gguf package's; compiled kernels hold their own copy."""
        import gguf

        published = getattr(gguf.quants, type(self).__name__)
        published.init_grid()
        return np.array(np.searchsorted(published.grid_map, published.grid.reshape(published.grid_shape)))

    @cached_property
    def _entries(self) -> Array:
        """A word for each point: four digits in the low nibbles of its bytes, and any others in the high ones."""
        place = np.arange(self.dimensions)
        entries: Array = (self.digits << place % 4 * 8 + place // 4 * 4).sum(axis=1).astype(np.uint32)
        return entries

    def _chosen_entries(self, block: Block) -> Callable[[int], Word]:
        count = self.weights // self.dimensions * self.point_bits // 32
        return block.lookups(self._entries, [self.points(block, word) for word in range(count)], self.point_bits)

    def entry(self, block: Block, index: int) -> Word:
        return block.once(self._chosen_entries)(index)

    @cached_property
    def _index_of(self) -> Array:
        """By a point's digits, read as one number."""
        base = len(self.coordinates)
        table = np.zeros(base**self.dimensions, np.uint32)
        table[self.digits @ base ** np.arange(self.dimensions)] = range(len(self.digits))
        return table

    def code_parts(self) -> dict[str, CodePart]:
        return {"point": CodePart(self.weights // self.dimensions, self.point)}

    def code_part(self, name: str, index: int, code: Callable[[int], Word], to: Arithmetic) -> Word:
        digits = [self.digit(code(index * self.dimensions + at), to) for at in range(self.dimensions)]
        return to.lookups(self._index_of, [sum(d * len(self.coordinates) ** at for at, d in enumerate(digits))])(0)


class SignedGrid(Grid):
    """Points are magnitudes, and each eight weights have a byte of signs."""

    multiples = range(1, 32, 2)
    even_signs = False  # only seven are stored
    sign_order = (0, 1, 2, 3)  # of the bytes of a sign word

    @property
    def levels(self) -> Sequence[int]:
        return sorted(sign * magnitude for magnitude in self.coordinates for sign in (1, -1))

    @abstractmethod
    def sign_word(self, block: Block, index: int) -> Word:
        """The signs of 32 weights."""

    def _sign_byte(self, block: Block, index: int) -> Word:
        return block.pick_bytes(block.once(self.sign_word, index // 4), [self.sign_order[index % 4]] * 4)

    def _signed_digits(self, block: Block, index: int) -> Word:
        """Eight weights, laid out as in an entry, with each sign above its digit."""
        # Byte k keeps signs k and k + 4, and the sum carries each to the top of its nibble.
        negative = (self._sign_byte(block, index) & 0x88442211) + 0x00446677 & 0x88888888
        if self.dimensions == 8:
            return self.entry(block, index) | negative
        return self.entry(block, 2 * index) | self.entry(block, 2 * index + 1) << 4 | negative

    def codes(self, block: Block, quad: int) -> Word:
        magnitudes = (*self.coordinates, *[0] * 8)[:8]
        table = [self.zero + sign * magnitude for sign in (1, -1) for magnitude in magnitudes]
        return block.translate(nibbles(block.once(self._signed_digits, quad // 2), quad % 2), table)

    def digit(self, code: Word, to: Arithmetic) -> Word:
        magnitude = to.where(code < self.zero, self.zero - code, code - self.zero)
        return sum(coordinate - magnitude >> 31 for coordinate in self.coordinates[:-1])  # counts the smaller ones

    def code_parts(self) -> dict[str, CodePart]:
        return super().code_parts() | {"signs": CodePart(self.weights // 8, self._sign_byte)}

    def code_part(self, name: str, index: int, code: Callable[[int], Word], to: Arithmetic) -> Word:
        if name == "signs":
            return joined([code(8 * index + at) - self.zero >> 31 for at in range(8)], 1)
        return super().code_part(name, index, code, to)


class IQ2_XXS(SignedGrid):
    """A group is a word of four points, and a word of their signs with the multiple on top."""

    fields = {"d": HALF, "qs": words(16)}
    coordinates, bits, zero, unit, even_signs = (8, 25, 43), 7, 43, 1 / 8, True
    point_bits = 8

    def points(self, block: Block, word: int) -> Word:
        return block.word("qs", 2 * word)

    def sign_word(self, block: Block, index: int) -> Word:
        return _with_parity(_sevens(block.word("qs", 2 * index + 1)))

    def multiple(self, block: Block, group: int) -> Word:
        return block.word("qs", 2 * group + 1) >> 28


class IQ2_XS(IQ2_XXS):
    """Each 16 bits of `qs` are a point in the low nine, and its signs."""

    fields = {"d": HALF, "qs": words(16), "scales": words(2)}
    group, point_bits, sign_order = 16, 16, (0, 2, 1, 3)

    def points(self, block: Block, word: int) -> Word:
        return block.word("qs", word) & 0x01FF01FF

    def sign_word(self, block: Block, index: int) -> Word:
        first, second = block.word("qs", 2 * index), block.word("qs", 2 * index + 1)
        return _with_parity(first >> 9 & 0x007F007F | second >> 1 & 0x7F007F00)

    def multiple(self, block: Block, group: int) -> Word:
        return _nibble_of(block, "scales", group)


class IQ2_S(IQ2_XS):
    """A point has its low byte in `qs`, and two more bits in `qh`."""

    fields = {"d": HALF, "qs": words(8), "signs": words(8), "qh": words(2), "scales": words(2)}
    even_signs, sign_order = False, (0, 1, 2, 3)

    def points(self, block: Block, word: int) -> Word:
        return _two_points(block, word, block.word("qh", word // 8) >> word % 8 * 4, apart=2, bits=2)

    def sign_word(self, block: Block, index: int) -> Word:
        return block.word("signs", index)


class IQ3_XXS(SignedGrid):
    """A byte for each point. A group has a word of signs, with its multiple on top."""

    fields = {"d": HALF, "qs": words(16), "signs": words(8)}
    coordinates = (4, 12, 20, 28, 36, 44, 52, 62)
    dimensions, bits, zero, unit, even_signs = 4, 7, 62, 1 / 4, True
    point_bits = 8

    def points(self, block: Block, word: int) -> Word:
        return block.word("qs", word)

    def sign_word(self, block: Block, index: int) -> Word:
        return _with_parity(_sevens(block.word("signs", index)))

    def multiple(self, block: Block, group: int) -> Word:
        return block.word("signs", group) >> 28


class IQ3_S(SignedGrid):
    """A point has its low byte in `qs`, and one more bit in `qh`."""

    fields = {"d": HALF, "qs": words(16), "qh": words(2), "signs": words(8), "scales": words(1)}
    coordinates = (1, 3, 5, 7, 9, 11, 13, 15)
    dimensions, bits, zero = 4, 5, 15

    def points(self, block: Block, word: int) -> Word:
        return _two_points(block, word, block.word("qh", word // 16) >> word % 16 * 2, apart=1, bits=1)

    def sign_word(self, block: Block, index: int) -> Word:
        return block.word("signs", index)

    def multiple(self, block: Block, group: int) -> Word:
        return _nibble_of(block, "scales", group)


class ShiftedGrid(Grid):
    """Points of -1, 0 and 1, with each run of weights shifted up or down by an eighth. Levels count in eighths."""

    coordinates, bits, zero, unit, multiples = (-8, 0, 8), 5, 9, 1 / 8, range(1, 16, 2)
    levels = (-9, -7, -1, 1, 7, 9)
    run: int

    @abstractmethod
    def is_down(self, block: Block, run: int) -> Word: ...

    def codes(self, block: Block, quad: int) -> Word:
        up = self.is_down(block, 4 * quad // self.run) - 1 & 0x02020202
        return (block.once(self.entry, quad // 2) >> quad % 2 * 4 & 0x03030303) << 3 | up

    def digit(self, code: Word, to: Arithmetic) -> Word:
        return code >> 3

    def code_parts(self) -> dict[str, CodePart]:
        return super().code_parts() | {"down": CodePart(self.weights // self.run, self.is_down)}

    def code_part(self, name: str, index: int, code: Callable[[int], Word], to: Arithmetic) -> Word:
        return code(index * self.run) >> 1 & 1 ^ 1 if name == "down" else super().code_part(name, index, code, to)


class IQ1_S(ShiftedGrid):
    """A group's 16 bits of `qh` are three more bits for each of its points, its multiple, and its shift."""

    fields = {"d": HALF, "qs": words(8), "qh": words(4)}
    run = 32

    def points(self, block: Block, word: int) -> Word:
        high = block.word("qh", word // 4) >> word // 2 % 2 * 16 + word % 2 * 6
        return _two_points(block, word, high, apart=3, bits=3)

    def multiple(self, block: Block, group: int) -> Word:
        return _short_of(block, "qh", group) >> 12 & 7

    def is_down(self, block: Block, run: int) -> Word:
        return _short_of(block, "qh", run) >> 15


class IQ1_M(ShiftedGrid):
    """A point's nibble of `qh` is three more bits and its shift.

    Each 16 bits of `scales` are four multiples, and on top a nibble of `d`.
    """

    fields = {"qs": words(8), "qh": words(4), "scales": words(2)}
    group, run = 16, 8

    def points(self, block: Block, word: int) -> Word:
        return _two_points(block, word, block.word("qh", word // 4) >> word % 4 * 8, apart=4, bits=3)

    def multiple(self, block: Block, group: int) -> Word:
        return _short_of(block, "scales", group // 4) >> group % 4 * 3 & 7

    def is_down(self, block: Block, run: int) -> Word:
        return _nibble_of(block, "qh", run) >> 3

    def _d_bits(self, block: Block, _: int = 0) -> Word:
        return joined([_short_of(block, "scales", at) >> 12 for at in range(4)], 4)

    def d(self, block: Block) -> Real:
        return block.from_half_bits(self._d_bits(block))

    def scale_parts(self) -> dict[str, CodePart]:
        return super().scale_parts() | {"d": CodePart(1, self._d_bits)}
