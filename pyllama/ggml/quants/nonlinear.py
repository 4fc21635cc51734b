"""The formats in which four bits choose one of sixteen unevenly spaced levels."""

from collections.abc import Callable, Sequence

import numpy as np

from pyllama.ggml.quants.description import (
    HALF,
    Arithmetic,
    Block,
    CodePart,
    Field,
    FileFormat,
    Real,
    Word,
    byte,
    joined,
    nibbles,
    words,
)


class Nonlinear(FileFormat):
    """A group's bytes hold its first half in their low nibbles, and its second in their high ones."""

    table: tuple[int, ...]

    @property
    def levels(self) -> Sequence[int]:
        return sorted(set(self.table))

    def indices(self, block: Block, quad: int) -> Word:
        group, quad = divmod(quad, self.group // 4)
        half, word = divmod(quad, self.group // 8)
        return nibbles(block.word("qs", group * self.group // 8 + word), half)

    def codes(self, block: Block, quad: int) -> Word:
        return block.translate(self.indices(block, quad), [level + self.zero for level in self.table])

    def code_parts(self) -> dict[str, CodePart]:
        return {"indices": CodePart(self.weights // 4, self.indices)}

    def code_part(self, name: str, index: int, code: Callable[[int], Word], to: Arithmetic) -> Word:
        index_of = np.zeros(2**self.bits, np.uint32)
        for level in self.levels:
            index_of[level + self.zero] = self.table.index(level)
        return joined([*map(to.lookups(index_of, [code(4 * index + at) for at in range(4)]), range(4))], 8)


class IQ4_NL(Nonlinear):
    weights, fields = 32, {"d": HALF, "qs": words(4)}
    bits, zero = 8, 128
    table = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class IQ4_XS(IQ4_NL):
    """Eight groups of IQ4_NL, with six-bit multiples."""

    weights, fields = 256, {"d": HALF, "scales_h": Field(2), "scales_l": words(1), "qs": words(32)}
    multiples = range(-32, 32)

    def multiple(self, block: Block, group: int) -> Word:
        return block.word("scales_l") >> 4 * group & 0xF | (block.word("scales_h") >> 2 * group & 3) << 4


class MXFP4(Nonlinear):
    """E2M1 floats, doubled to make them integers, so the scale is half of the power of two in `e`."""

    weights, fields = 32, {"e": Field(1), "qs": words(4)}
    bits, zero = 5, 12
    table = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

    def scale_of(self, e: Word, to: Arithmetic) -> Real:
        return to.from_bits(to.where(e < 2, e + 1 << 21, e - 1 << 23))  # the two smallest are subnormal

    def exponent(self, block: Block, group: int) -> Word:
        return block.word("e")

    def scale(self, block: Block, group: int) -> Real:
        return self.scale_of(self.exponent(block, group), block)

    def scale_parts(self) -> dict[str, CodePart]:
        return {"e": CodePart(self.groups, self.exponent)}


class NVFP4(MXFP4):
    """MXFP4's levels, in groups whose scale is half of an unsigned E4M3 float. Its NaN stands for zero."""

    weights, fields = 64, {"e": words(1), "qs": words(8)}
    group = 16

    def scale_of(self, e: Word, to: Arithmetic) -> Real:
        return to.from_half_bits(to.where(e ^ 0x7F < 1, e ^ 0x7F, e & 0x7F) << 7) * 128.0  # F16's bias is 8 more

    def exponent(self, block: Block, group: int) -> Word:
        return byte(block.word("e"), group)
