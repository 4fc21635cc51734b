"""Every weight format, by its type. Each is described once; decoders, encoders and kernels are built from that."""

from typing import Any

from pyllama.ggml.quants import grids, linear, nonlinear
from pyllama.ggml.quants.description import Block, FileFormat, Plain, Real, Word
from pyllama.ggml.types import GgmlType


class F32(Plain):
    item_bytes = 4

    def value(self, block: Block, index: int) -> Real:
        return block.single("x", index)


class F16(Plain):
    item_bytes = 2

    def value(self, block: Block, index: int) -> Real:
        return block.half("x", index)


class BF16(Plain):
    item_bytes = 2

    def value(self, block: Block, index: int) -> Real:
        return block.from_bits(block.word("x", index) << 16)


class F8_E4M3(Plain):
    """A sign, four bits of exponent and three of mantissa. It has no infinity, and all ones are NaN."""

    item_bytes = 1
    largest = 448.0
    half_factor = 256.0  # F16's bias is 8 more

    @staticmethod
    def half_bits(codes: Word, each: int = 1) -> Word:
        """The F16 that is `half_factor` times smaller. With `each` 0x10001, that of each half of the word.

        The added bit carries the sign up to its place. A NaN's carry inverts that bit, which fills F16's exponent.
        """
        moved = codes << 7
        return moved + (moved + 0x80 * each & 0x4000 * each)

    def value(self, block: Block, index: int) -> Real:
        return block.from_half_bits(self.half_bits(block.word("x", index))) * self.half_factor


_CLASSES: dict[str, Any] = {plain.__name__: plain for plain in (F32, F16, BF16, F8_E4M3)}
_CLASSES |= vars(linear) | vars(nonlinear) | vars(grids)
FORMATS: dict[GgmlType, Plain | FileFormat] = {
    type: _CLASSES[type.name]() for type in GgmlType if type.name in _CLASSES
}
