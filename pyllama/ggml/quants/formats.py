"""Each weight format, described once. Decoders and kernels are built from these."""

from pyllama.ggml.quants.description import HALF, Block, Plain, Quant, Real, Word, words
from pyllama.ggml.types import GgmlType


def _nibbles(word: Word, half: int) -> Word:
    """The low (0) or high (1) four bits of each byte."""
    return word >> 4 * half & 0x0F0F0F0F


def _byte(word: Word, index: int) -> Word:
    return word >> 8 * index & 0xFF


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


class _OneScale(Quant):
    """32 weights with one scale."""

    weights = 32

    def scale(self, block: Block, group: int) -> Real:
        return block.half("d")


class Q8_0(_OneScale):
    """Signed bytes."""

    fields = {"d": HALF, "qs": words(8)}
    bits, zero = 8, 128

    def codes(self, block: Block, quad: int) -> Word:
        return block.word("qs", quad) ^ 0x80808080


class Q4_0(_OneScale):
    """Byte i holds weight i in its low nibble, and weight i + 16 in its high one."""

    fields = {"d": HALF, "qs": words(4)}
    bits, zero = 4, 8

    def codes(self, block: Block, quad: int) -> Word:
        return _nibbles(block.word("qs", quad % 4), quad // 4)


class Q4_1(Q4_0):
    """Q4_0's nibbles, counted up from a minimum."""

    fields = {"d": HALF, "m": HALF, "qs": words(4)}
    zero, has_offset = 0, True

    def offset(self, block: Block, group: int) -> Real:
        return block.half("m")


class Q5_0(Q4_0):
    """Q4_0's nibbles, with the fifth bit of weight i in bit i of `qh`."""

    fields = {"d": HALF, "qh": words(1), "qs": words(4)}
    bits, zero = 5, 16

    def codes(self, block: Block, quad: int) -> Word:
        four_bits = block.word("qh") >> 4 * quad & 0xF
        # The product has copies at shifts 4, 11, 18 and 25, which puts bit k at bit 4 of byte k.
        return super().codes(block, quad) | four_bits * 0x02040810 & 0x10101010


class Q4_K(Quant):
    """Eight groups, each with a 6-bit multiple of `d` for its scale and of `dmin` for its minimum.

    Each 32 bytes of `qs` hold one group in their low nibbles and the next in their high ones.
    """

    weights = 256
    fields = {"d": HALF, "dmin": HALF, "scales": words(3), "qs": words(32)}
    bits, has_offset = 4, True

    def codes(self, block: Block, quad: int) -> Word:
        group = quad // 8
        return _nibbles(block.word("qs", group // 2 * 8 + quad % 8), group % 2)

    def scale(self, block: Block, group: int) -> Real:
        return block.half("d") * self._multiple(block, 0, group)

    def offset(self, block: Block, group: int) -> Real:
        return -block.half("dmin") * self._multiple(block, 1, group)

    def _multiple(self, block: Block, which: int, group: int) -> Real:
        """Word `which` has groups 0 to 3 in its low six bits, and above them the top two bits of groups 4 to 7."""
        word = block.word("scales", which)
        four = word & 0x3F3F3F3F if group < 4 else _nibbles(block.word("scales", 2), which) | word >> 2 & 0x30303030
        return block.real(_byte(four, group % 4))


class Q6_K(Quant):
    """Sixteen groups, each with a signed 8-bit multiple of `d` for its scale.

    Each half of the block is four runs of 32 weights. They take their low bits from the low and then
    the high nibbles of 64 bytes of `ql`, and their top bits from successive bit pairs of 32 bytes of `qh`.
    """

    weights = 256
    fields = {"ql": words(32), "qh": words(16), "scales": words(4), "d": HALF}
    group, bits, zero = 16, 6, 32

    def codes(self, block: Block, quad: int) -> Word:
        half, run = quad // 32, quad // 8 % 4
        low = _nibbles(block.word("ql", 16 * half + quad % 16), run // 2)
        return low | (block.word("qh", 8 * half + quad % 8) >> 2 * run & 0x03030303) << 4

    def scale(self, block: Block, group: int) -> Real:
        biased = _byte(block.word("scales", group // 4) ^ 0x80808080, group % 4)
        return block.half("d") * (block.real(biased) - 128)


FORMATS: dict[GgmlType, Plain | Quant] = {
    GgmlType[described.__name__]: described() for described in (F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q4_K, Q6_K)
}
